"""One Parquet or Arrow IPC file, as batches of a few plain types."""

import contextlib
import functools
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embank_server.store.errors import InvalidInput

UNNAMED_INDEX = "__index_level_0__"

_READ_BUFFER_BYTES = 1 << 16  # Without one, a whole row group is read at once.


class IndexRange(NamedTuple):
    """An index of evenly spaced ids, which pandas saves as metadata and not as a column."""

    name: str
    start: int
    stop: int
    step: int


class Part:
    def __init__(self, path: Path, parquet: bool) -> None:
        self.path, self._parquet = path, parquet
        with self._naming_damage(0), pa.memory_map(str(path)) as file:
            if parquet:
                self._stored = pq.ParquetFile(file).schema_arrow
            elif file.read_at(4, 0) == b"FEA1":
                raise InvalidInput(f"{path} is Feather version 1; save it again as version 2")
            else:
                self._stored = _open_ipc(file).schema
            self.index = _pandas_range(self._stored)  # Read as a column unless it is set to None.

    @property
    def schema(self) -> pa.Schema:
        fields = [field.with_type(_plain_type(field.type)) for field in self._stored]
        index = [pa.field(self.index.name, pa.int64())] if self.index else []
        return pa.schema(fields + index, self._stored.metadata)

    @property
    def index_names(self) -> set[str]:
        """The names of pandas' index. `set_index(drop=False)` leaves a column of the same name."""
        notes = self._stored.pandas_metadata or {}
        stored = {each.get("field_name"): each for each in notes.get("columns", [])}
        levels = (
            each if isinstance(each, dict) else stored.get(each, {})
            for each in notes.get("index_columns", [])
        )
        return {str(each["name"]) for each in levels if each.get("name") is not None}

    @functools.cached_property
    def has_rows(self) -> bool:
        return any(len(batch) for batch, _ in self._batches(self._stored.names[:1], 1))

    def batches(
        self, names: Sequence[str], rows: int
    ) -> Iterator[tuple[dict[str, pa.Array], float]]:
        """The named columns of some rows, with the share of the file that has been read."""
        stored = [name for name in names if name in self._stored.names]
        done = 0
        for batch, progress in self._batches(stored, rows):
            with self._naming_damage(done):
                whole = {name: _plain(batch[name]) for name in stored}
            for start in range(0, len(batch), rows):
                columns = {name: column.slice(start, rows) for name, column in whole.items()}
                first, done = done, done + min(rows, len(batch) - start)
                if self.index:
                    ids = self.index.start + self.index.step * np.arange(first, done)
                    columns[self.index.name] = pa.array(ids)
                yield columns, progress
        # Arrow and Dask keep the note of a frame's index on a part of its rows too.
        if self.index and self.index.name in names and done != len(range(*self.index[1:])):
            raise InvalidInput(
                f"{self.path} has {done} rows, but the pandas index in its metadata is that of "
                "another frame; save the ids as a column, or pass --ids none"
            )

    def _batches(self, names: list[str], rows: int) -> Iterator[tuple[pa.RecordBatch, float]]:
        done = 0
        batches = self._read_parquet(names, rows) if self._parquet else self._read_ipc()
        while True:
            with self._naming_damage(done):
                batch, progress = next(batches, (None, 1))
            if batch is None:
                return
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
            for batch in file.iter_batches(rows, columns=names, use_threads=False) if total else ():
                done += len(batch)
                yield batch, done / total

    def _read_ipc(self) -> Iterator[tuple[pa.RecordBatch, float]]:
        with pa.memory_map(str(self.path)) as file:
            reader = _open_ipc(file)
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                count = reader.num_record_batches
                stored = ((reader.get_batch(at), (at + 1) / count) for at in range(count))
            else:
                stored = ((batch, file.tell() / file.size()) for batch in reader)
            for batch, progress in stored:
                batch.validate(full=True)
                yield batch, progress

    @contextlib.contextmanager
    def _naming_damage(self, row: int) -> Iterator[None]:
        kind = "Parquet" if self._parquet else "Arrow"
        try:
            yield
        except InvalidInput:
            raise
        except pa.ArrowNotImplementedError as error:
            raise InvalidInput(f"{self.path} uses what pyarrow cannot read: {error}") from error
        except (pa.ArrowException, OSError, ValueError) as error:
            place = f" after row {row}" if row else ""
            raise InvalidInput(
                f"{self.path} is cut off, damaged or not {kind}{place}: {error}"
            ) from error


def _open_ipc(file: pa.NativeFile) -> pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader:
    is_file = file.read_at(6, 0) == b"ARROW1"
    return pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)


def _pandas_range(schema: pa.Schema) -> IndexRange | None:
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict):
            name = UNNAMED_INDEX if index["name"] is None else str(index["name"])
            if name not in schema.names:
                return IndexRange(name, index["start"], index["stop"], index["step"])
    return None


def _extension(type: pa.DataType) -> str | None:
    return type.extension_name if isinstance(type, pa.BaseExtensionType) else None


def _plain_type(type: pa.DataType) -> pa.DataType:
    if _extension(type) == "arrow.uuid":
        return pa.string()
    if _extension(type) == "arrow.fixed_shape_tensor" and sum(n > 1 for n in type.shape) <= 1:
        return type.storage_type
    if pa.types.is_dictionary(type) and type.value_type == pa.string_view():
        return pa.dictionary(type.index_type, pa.large_string())  # Arrow cannot decode the former.
    return type


def _plain(array: pa.Array) -> pa.Array:
    type = _plain_type(array.type)
    if type == array.type:
        return array
    if _extension(array.type) == "arrow.uuid":
        cells = array.storage.to_pylist()
        return pa.array([each and str(uuid.UUID(bytes=each)) for each in cells], type)
    if _extension(array.type):
        return array.storage
    return pa.DictionaryArray.from_arrays(array.indices, array.dictionary.cast(type.value_type))
