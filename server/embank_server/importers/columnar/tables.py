"""Parquet and Arrow IPC (Feather): one file, or a folder of parts as Spark writes it."""

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from embank_kernels.formats import FP16, FP32
from embank_server.importers.columnar import arrow_values
from embank_server.importers.columnar.columns import Column, Kind, choose_columns
from embank_server.importers.options import IdKind, ImportOptions
from embank_server.importers.source import (
    Array,
    BadValue,
    Block,
    Source,
    block_rows,
    default_name,
    part_files,
)
from embank_server.store.errors import InvalidInput

_SAMPLE_ROWS = 100
_READ_BUFFER_BYTES = 1 << 16  # Without one, a whole row group is read at once.
_SPARK_VECTOR_FIELDS = ["type", "size", "indices", "values"]


def read_columnar(options: ImportOptions, parquet: bool) -> list[Source]:
    parts = [_Part(path, parquet) for path in part_files(options.file)]
    if not parts:
        raise InvalidInput(f"{options.file} is empty")
    table = _ColumnarTable(parts, options)
    name = default_name(options.file)
    return [Source(name, table.dim, table.format, table.ids, None, table.blocks(), table.locate)]


class _Part:
    def __init__(self, path: Path, parquet: bool) -> None:
        self.path, self._parquet = path, parquet
        with self._naming_damage(0), pa.memory_map(str(path)) as file:
            self.schema = pq.read_schema(file) if parquet else _open_ipc(file).schema
        self._range = _pandas_range(self.schema)
        if self._range:
            self.schema = self.schema.append(pa.field(self._range[0], pa.int64()))

    def batches(self, names: Sequence[str], rows: int) -> Iterator[tuple[pa.RecordBatch, float]]:
        """Each with the share of the file that has been read."""
        stored = [name for name in names if not self._range or name != self._range[0]]
        done = 0
        batches = self._read_parquet(stored, rows) if self._parquet else self._read_ipc(rows)
        while True:
            with self._naming_damage(done):
                batch, progress = next(batches, (None, 1))
            if batch is None:
                return
            if self._range:
                name, start, step = self._range
                index = start + step * np.arange(done, done + len(batch))
                batch = batch.append_column(name, pa.array(index))
            done += len(batch)
            yield batch, progress

    def _read_parquet(self, names: list[str], rows: int) -> Iterator[tuple[pa.RecordBatch, float]]:
        with pq.ParquetFile(
            self.path,
            buffer_size=_READ_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        ) as file:
            done, total = 0, file.metadata.num_rows
            for batch in file.iter_batches(rows, columns=names, use_threads=False):
                done += len(batch)
                yield batch, done / total

    def _read_ipc(self, rows: int) -> Iterator[tuple[pa.RecordBatch, float]]:
        with pa.memory_map(str(self.path)) as file:
            reader = _open_ipc(file)
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                count = reader.num_record_batches
                stored = ((reader.get_batch(at), (at + 1) / count) for at in range(count))
            else:
                stored = ((batch, file.tell() / file.size()) for batch in reader)
            for batch, progress in stored:
                batch.validate(full=True)
                for start in range(0, len(batch), rows):
                    yield batch.slice(start, rows), progress

    @contextlib.contextmanager
    def _naming_damage(self, row: int) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            kind, place = (
                "Parquet" if self._parquet else "Arrow",
                f" after row {row}" if row else "",
            )
            raise InvalidInput(
                f"{self.path} is cut off, damaged or not {kind}{place}: {error}"
            ) from error


class _ColumnarTable:
    def __init__(self, parts: Sequence[_Part], options: ImportOptions) -> None:
        self._parts = parts
        self._starts: list[int] = []  # The first row of each part.
        schema = parts[0].schema
        columns = [Column(at, field.name, _kind(field.type)) for at, field in enumerate(schema)]
        if not columns:
            raise InvalidInput(f"{options.file} has no columns")
        choice = choose_columns(columns, True, options)
        self._id, self._values = choice.id, choice.values
        used = [*choice.values, *([choice.id] if choice.id else [])]
        self._names = [column.name for column in used]
        for part in parts:
            _check_columns(part, used, choice.id, parts[0])

        self.ids: IdKind = "none"
        if choice.id:
            self.ids = "string" if (options.ids or choice.id.kind) == "string" else "integer"
        types = {_item_type(schema.field(column.name).type) for column in choice.values}
        self.format = FP16 if types == {pa.float16()} else FP32
        self.dim = self._vector_dim() if self._values[0].kind == "vector" else len(self._values)

    def blocks(self) -> Iterator[Block]:
        rows = 0
        for number, part in enumerate(self._parts):
            self._starts.append(rows)
            for batch, progress in part.batches(self._names, block_rows(self.dim)):
                try:
                    values, keys = self._read_values(batch), self._read_keys(batch)
                except BadValue as error:
                    raise InvalidInput(f"{self.locate(rows + error.index)} {error}") from None
                rows += len(batch)
                yield Block(values, keys, (number + progress) / len(self._parts))

    def locate(self, row: int) -> str:
        number = bisect.bisect_right(self._starts, row) - 1
        return f"{self._parts[number].path}, row {row - self._starts[number]}"

    def _vector_dim(self) -> int:
        name = self._values[0].name
        for part in self._parts:
            for batch, _ in part.batches([name], _SAMPLE_ROWS):
                return arrow_values.usual_length(_lists(batch[name]))
        raise InvalidInput(f"{self._parts[0].path} has no rows")

    def _read_values(self, batch: pa.RecordBatch) -> Array:
        """A null becomes NaN, which is refused like any other."""
        if self._values[0].kind != "vector":
            columns = [batch[each.name].to_numpy(zero_copy_only=False) for each in self._values]
            return np.stack(columns).T
        vectors = batch[self._values[0].name]
        if pa.types.is_struct(vectors.type):
            sparse = arrow_values.first_true(pc.equal(vectors.field("type"), 0))
            if sparse >= 0:
                raise BadValue(sparse, "is a sparse Spark vector; convert with vector_to_array")
        items: Array = arrow_values.list_items(_lists(vectors), self.dim).to_numpy(False)
        return items.reshape(-1, self.dim)

    def _read_keys(self, batch: pa.RecordBatch) -> NDArray[np.int64] | None:
        if self._id is None:
            return None
        ids = batch[self._id.name]
        if pa.types.is_dictionary(ids.type):
            ids = ids.dictionary_decode()
        if ids.null_count:
            raise BadValue(arrow_values.first_true(ids.is_null()), "has no id")
        if pa.types.is_integer(ids.type) and self.ids == "integer":
            keys: NDArray[np.int64] = ids.to_numpy().astype(np.int64, copy=False)
            return keys
        return arrow_values.text_keys(ids.cast(pa.string()), self.ids, stated=True)


def _open_ipc(file: pa.NativeFile) -> pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader:
    is_file = file.read_at(6, 0) == b"ARROW1"
    return pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)


def _pandas_range(schema: pa.Schema) -> tuple[str, int, int] | None:
    """pandas saves an index of evenly spaced ids as a name, a start and a step, with no column."""
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict) and index["name"] not in schema.names:
            name, start, step = index["name"], index["start"], index["step"]
            if (name, start, step) != (None, 0, 1):
                return "__index_level_0__" if name is None else str(name), start, step
    return None


def _check_columns(part: _Part, used: Sequence[Column], id: Column | None, first: _Part) -> None:
    for column in used:
        found = part.schema.get_field_index(column.name)
        if found < 0:
            raise InvalidInput(f"{part.path} needs exactly one column called {column}")
        stored = part.schema.field(found).type
        has = f"{part.path}: column {column} is {stored}"
        if _kind(stored) != column.kind:
            raise InvalidInput(f"{has}, unlike in {first.path}")
        if column == id and column.kind not in ("integer", "string"):
            raise InvalidInput(f"{has}, but ids are integers or strings; floats lose digits")
        if column != id and (column.kind in ("string", "other") or pa.types.is_decimal(stored)):
            raise InvalidInput(f"{has}, but values are floats or lists of floats")


def _kind(type: pa.DataType) -> Kind:
    if pa.types.is_dictionary(type):
        type = type.value_type
    if _item_type(type) != type:
        return "vector" if pa.types.is_floating(_item_type(type)) else "other"
    if pa.types.is_floating(type):
        return "float"
    if pa.types.is_integer(type) or (pa.types.is_decimal(type) and type.scale == 0):
        return "integer"
    return "string" if type in (pa.string(), pa.large_string(), pa.string_view()) else "other"


def _item_type(type: pa.DataType) -> pa.DataType:
    """Of a list or of a Spark ML vector; any other type is returned as it is."""
    if pa.types.is_struct(type) and [field.name for field in type] == _SPARK_VECTOR_FIELDS:
        type = type.field("values").type
    is_list = isinstance(type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return type.value_type if is_list else type


def _lists(vectors: pa.Array) -> pa.Array:
    return pc.struct_field(vectors, "values") if pa.types.is_struct(vectors.type) else vectors
