"""What `lookup`, `tables` and `erase` return."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from embank.errors import InvalidRequest
from embank.inputs.arrays import CODE_DTYPES
from embank.inputs.features import Schema
from embank.protobuf.fields import field_numbers, read_fields, read_integers, read_tensor
from embank.protobuf.wire import DTYPES, FORMAT_NAMES, decode_tensor
from embank.results.quantized import Quantized, read_quantized
from embank.v1 import table_pb2
from embank.v1.lookup_pb2 import LookupResponse, MissingIds, Pooled, Sequence

_VERSION, _POOLED, _SHARED, _SEQUENCES, _MISSING = field_numbers(
    LookupResponse, "version", "pooled", "shared_pooled", "sequences", "missing_counts"
)
[_MISSING_IDS] = field_numbers(LookupResponse, "missing_ids")
[_IDS] = field_numbers(MissingIds, "ids")
_POOLED_VALUES, _OFFSETS = field_numbers(Pooled, "values", "column_offsets")
_SCALES, _BIASES = field_numbers(Pooled, "scales", "biases")
_CODE_FORMATS = {DTYPES[number]: name for name, number in CODE_DTYPES.items()}
_NAME, _LENGTHS, _VALUES, _QUANTIZED = field_numbers(
    Sequence, "name", "lengths", "values", "quantized"
)
_PLACEMENTS = {
    number: name.removeprefix("PLACEMENT_").lower() for name, number in table_pb2.Placement.items()
}


class Reply(Mapping[str, Any]):
    """Each feature's array by its name, or its `Quantized`. All arrays are the caller's to change.

    Attributes:
        version: The one version of the store that every row was read from.
        pooled: [batch, total dim]: the per-sample pooled features side by side, or None if there
            are none. Their entries in the reply are views of it. With a dtype of 8 bits it is a
            `Quantized`, and so is every entry.
        shared_pooled: [1, total dim]: the same for shared pooled features.
        lengths: For each jagged or padded feature, the number of rows that each bag kept.
    """

    pooled: Any = None
    shared_pooled: Any = None

    def __init__(self, schema: Schema, message: memoryview, seed: int | None = None) -> None:
        fields, self._seed = read_fields(message), seed
        self.version: int = fields[_VERSION][-1] if _VERSION in fields else 0
        self.lengths: dict[str, NDArray[np.int32]] = {}
        self._schema = schema
        self._missing = read_integers(fields[_MISSING]) if _MISSING in fields else None
        self._missing_ids = list(map(bytes, fields[_MISSING_IDS])) if schema.reports_missing else []
        self._offsets: list[tuple[tuple[str, ...], list[Any]]] = []
        self._sequences: dict[str, Any] = {}
        if schema.pooled:
            self.pooled = self._read_pooled(fields[_POOLED][-1], schema.pooled)
        if schema.shared_pooled:
            self.shared_pooled = self._read_pooled(fields[_SHARED][-1], schema.shared_pooled)
        for sequence in fields.get(_SEQUENCES, ()):
            self._read_sequence(sequence)

    @cached_property
    def columns(self) -> dict[str, slice]:
        """Where each pooled feature is in `pooled` or `shared_pooled`."""
        return {
            name: slice(*bounds)
            for names, offsets in self._offsets
            for name, bounds in zip(names, pairwise(read_integers(offsets)), strict=True)
        }

    @cached_property
    def missing_counts(self) -> dict[str, int]:
        """For each feature, how many of its ids its table lacks."""
        return dict(zip(self, self._missing or [0] * len(self), strict=True))

    @cached_property
    def missing_ids(self) -> dict[str, NDArray[np.int64]]:
        """For each feature, the ids that its table lacks, in the order and as often as sent."""
        if not self._schema.reports_missing:
            raise InvalidRequest("missing_ids needs a lookup with report_missing=True")
        lists = (read_fields(memoryview(each))[_IDS][-1] for each in self._missing_ids)
        return dict(zip(self, map(read_tensor, lists), strict=True))

    def __getitem__(self, name: str) -> Any:
        if name in self._sequences:
            return self._sequences[name]
        columns = self.columns[name]
        is_shared = name in self._schema.shared
        pooled = self.shared_pooled if is_shared else self.pooled
        if not isinstance(pooled, Quantized):
            return pooled[:, columns]
        at = (self._schema.shared_pooled if is_shared else self._schema.pooled).index(name)
        scales, biases = (
            None if each is None else each[:, at : at + 1]
            for each in (pooled.scales, pooled.biases)
        )
        dim = columns.stop - columns.start
        return Quantized(pooled.format, dim, pooled.codes[:, columns], scales, biases, pooled.seed)

    def __iter__(self) -> Iterator[str]:
        return iter(self._schema.names)

    def __len__(self) -> int:
        return len(self._schema.names)

    def __repr__(self) -> str:
        return f"Reply(version={self.version}, features={list(self)})"

    def _read_pooled(self, message: memoryview, names: tuple[str, ...]) -> Any:
        fields = read_fields(message)
        # Read only if asked for. A view would keep the whole message alive until then.
        offsets = [each if type(each) is int else each.tobytes() for each in fields[_OFFSETS]]
        self._offsets.append((names, offsets))
        values = read_tensor(fields[_POOLED_VALUES][-1])
        if _SCALES not in fields:
            return values
        return Quantized(
            _CODE_FORMATS[values.dtype],
            values.shape[1],
            values,
            read_tensor(fields[_SCALES][-1]),
            read_tensor(fields[_BIASES][-1]) if _BIASES in fields else None,
            self._seed,
            tuple(end - start for start, end in pairwise(read_integers(offsets))),
        )

    def _read_sequence(self, message: memoryview) -> None:
        fields = read_fields(message)
        name = str(fields[_NAME][-1], "utf-8")
        self.lengths[name] = read_tensor(fields[_LENGTHS][-1])
        if _QUANTIZED in fields:
            seed = None if name in self._schema.quantized else self._seed  # Its table's own codes.
            self._sequences[name] = read_quantized(fields[_QUANTIZED][-1], seed)
        else:
            self._sequences[name] = read_tensor(fields[_VALUES][-1])


@dataclass(frozen=True)
class TableInfo:
    """One table at one version.

    Attributes:
        keyed: The table has any 64-bit ids, and not those from 0 to `rows` - 1.
        generation: Changes on import and rollback; see `if_generation`.
        size_bytes: The memory that its rows, key index and updates take.
        placement: "cpu", "gpu" or "pinned_host".
        sample_ids: Some ids of a keyed table, if they were asked for.
        string_ids: Whether its ids are hashes of strings. None if the store does not know.
    """

    name: str
    format: str
    dim: int
    rows: int
    keyed: bool
    generation: int
    size_bytes: int
    placement: str
    sample_ids: NDArray[np.int64] = field(repr=False, compare=False)
    string_ids: bool | None = None


def table_info(table: table_pb2.TableInfo) -> TableInfo:
    return TableInfo(
        table.name,
        FORMAT_NAMES.get(table.format, "unknown"),
        table.dim,
        table.rows,
        table.keyed,
        table.generation,
        table.size_bytes,
        _PLACEMENTS.get(table.placement, "unknown"),
        decode_tensor(table.sample_ids, "sample_ids").astype(np.int64),
        None if table.any_ids else table.string_ids,
    )


class Erasure(int):
    """The version that an erasure made.

    Attributes:
        rows: How many rows it took out of the tables as they were just before.
    """

    rows: int

    def __new__(cls, version: int, rows: int = 0) -> Self:
        self = super().__new__(cls, version)
        self.rows = rows
        return self
