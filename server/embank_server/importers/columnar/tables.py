"""Parquet and Arrow IPC (Feather): one file, or a folder of parts as Spark writes it."""

import bisect
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embank.inputs.arrays import first_changed_integer
from embank_kernels.formats import FP16, FP32
from embank_server.importers.columnar import arrow_values
from embank_server.importers.columnar.columns import Column, Kind, choose_columns
from embank_server.importers.columnar.part import UNNAMED_INDEX, Part
from embank_server.importers.file_types import default_name
from embank_server.importers.ids.overlooked import could_be_ids, looks_like_ids, noted_ids
from embank_server.importers.options import IdKind, ImportOptions
from embank_server.importers.parts import part_files
from embank_server.importers.source import Array, BadValue, Block, Source, block_rows
from embank_server.store.errors import InvalidInput

Batch = Mapping[str, pa.Array]

_SAMPLE_ROWS = 100
_SPARK_VECTOR_FIELDS = ["type", "size", "indices", "values"]
_LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def read_parquet(options: ImportOptions) -> Source:
    return _read(options, parquet=True)


def read_arrow(options: ImportOptions) -> Source:
    return _read(options, parquet=False)


def _read(options: ImportOptions, parquet: bool) -> Source:
    parts = [Part(path, parquet) for path in part_files(options.file)]
    if not parts:
        raise InvalidInput(f"{options.file} is empty")
    if len(parts) > 1:  # A part without rows may have any columns, of any types.
        parts = [part for part in parts if part.has_rows] or parts[:1]
    if _index_counts_rows(parts):
        for part in parts:
            part.index = None
    table = _ColumnarTable(parts, options)
    return Source(
        name=default_name(options.file),
        dim=table.dim,
        format=table.format,
        ids=table.ids,
        rows=None,
        blocks=table.blocks(),
        locate=table.locate,
        id_column=table.id_column,
    )


def _index_counts_rows(parts: Sequence[Part]) -> bool:
    """Whether pandas' index is just the default, within each part or through all of them."""
    ranges = [part.index for part in parts if part.index]
    if any((each.name, each.step) != (UNNAMED_INDEX, 1) for each in ranges):
        return False
    starts = [each.start for each in ranges]
    return not any(starts) or starts == [0, *(each.stop for each in ranges[:-1])]


class _ColumnarTable:
    def __init__(self, parts: Sequence[Part], options: ImportOptions) -> None:
        self._parts = parts
        self._starts: list[int] = []  # The first row of each part.
        schema, indexes = parts[0].schema, parts[0].index_names
        columns = [
            Column(at, field.name, _kind(field.type), field.name in indexes)
            for at, field in enumerate(schema)
        ]
        if not columns:
            raise InvalidInput(f"{options.file} has no columns")
        choice = choose_columns(columns, True, options)
        self._id, self._values = choice.id, choice.values
        self.id_column = str(choice.id) if choice.id else None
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
        self._noted = {}  # Lists in the metadata, to be compared with the count of rows.
        if choice.id is None and options.ids is None and options.keys is None:
            notes = (schema.metadata or {}).items()
            texts = {key.decode(errors="replace"): text.decode("latin-1") for key, text in notes}
            self._noted = noted_ids(options.file, texts)
            if options.vector_columns is None and self._values[0].kind != "vector":
                self._refuse_float_ids()

    def blocks(self) -> Iterator[Block]:
        rows = 0
        for number, part in enumerate(self._parts):
            self._starts.append(rows)
            for batch, progress in part.batches(self._names, block_rows(self.dim)):
                try:
                    values, keys = self._read_values(batch), self._read_keys(batch)
                except BadValue as error:
                    raise InvalidInput(f"{self.locate(rows + error.index)} {error}") from None
                rows += len(values)
                yield Block(values, keys, (number + progress) / len(self._parts))
        for name, ids in self._noted.items():
            if could_be_ids(name, ids, rows):
                raise InvalidInput(
                    f"{ids.file}: {name} in its metadata may be its ids; save them as a column, "
                    "pass them as --keys, or pass --ids none to number the rows from 0"
                )

    def locate(self, row: int) -> str:
        number = bisect.bisect_right(self._starts, row) - 1
        return f"{self._parts[number].path}, row {row - self._starts[number]}"

    def _refuse_float_ids(self) -> None:
        """A first or last column of whole numbers, among fractions, is probably no dimension."""
        for batch, _ in self._parts[0].batches(self._names, _SAMPLE_ROWS):
            whole = list(map(looks_like_ids, self._read_values(batch).T))
            if any(whole[:1] + whole[-1:]) and sum(whole) == 1 < len(whole):
                raise InvalidInput(
                    f"{self._parts[0].path}: column {self._values[whole.index(True)]} may be ids "
                    "that were saved as floats; save them as integers, or pass --ids none"
                )
            return

    def _vector_dim(self) -> int:
        name = self._values[0].name
        for part in self._parts:
            for batch, _ in part.batches([name], _SAMPLE_ROWS):
                return arrow_values.usual_length(_lists(batch[name]))
        raise InvalidInput(f"{self._parts[0].path} has no rows")

    def _read_values(self, batch: Batch) -> Array:
        """The value columns as one array. A null becomes NaN, which is refused later."""
        if self._values[0].kind != "vector":
            columns = [batch[each.name].to_numpy(zero_copy_only=False) for each in self._values]
            return np.stack([_exact(each) for each in columns]).T
        vectors = batch[self._values[0].name]
        if pa.types.is_struct(vectors.type):
            sparse = arrow_values.first_true(pc.equal(vectors.field("type"), 0))
            if sparse >= 0:
                raise BadValue(sparse, "is a sparse Spark vector; convert with vector_to_array")
        items: Array = arrow_values.list_items(_lists(vectors), self.dim).to_numpy(False)
        return items.reshape(-1, self.dim)

    def _read_keys(self, batch: Batch) -> NDArray[np.int64] | None:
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


def _exact(values: Array) -> Array:
    """Refuses integers that fp32 would change."""
    is_integer = values.dtype.kind in "iu"
    if is_integer and (changed := first_changed_integer(values, values.astype(np.float32))):
        row, number = changed
        problem = f"has the integer {number}, which fp32 would change"
        raise BadValue(row, f"{problem}; if it is a value, save it as a float")
    return values


def _check_columns(part: Part, used: Sequence[Column], id: Column | None, first: Part) -> None:
    schema = part.schema
    for column in used:
        found = schema.get_field_index(column.name)
        if found < 0:
            raise InvalidInput(f"{part.path} needs exactly one column called {column}")
        stored = schema.field(found).type
        has = f"{part.path}: column {column} is {stored}"
        if _kind(stored) != column.kind:
            raise InvalidInput(f"{has}, unlike in {first.path}")
        if column == id and column.kind not in ("integer", "string"):
            why = "; floats lose digits" if column.kind == "float" else ""
            raise InvalidInput(f"{has}, but ids are integers, strings or UUIDs{why}")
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
    """The item type of a list or a Spark ML vector. Any other type is returned as it is."""
    if pa.types.is_struct(type) and [field.name for field in type] == _SPARK_VECTOR_FIELDS:
        type = type.field("values").type
    return type.value_type if isinstance(type, _LIST_TYPES) else type


def _lists(vectors: pa.Array) -> pa.Array:
    return pc.struct_field(vectors, "values") if pa.types.is_struct(vectors.type) else vectors
