"""A table held in Python, and its conversion to chunks of encoded rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from embank.inputs.ids import ids_of_one_kind
from embank_kernels.formats import RowFormat, row_format
from embank_server.store.errors import InvalidInput
from embank_server.store.log.commits import TableEntry
from embank_server.store.tables.arrays import (
    as_matrix,
    encode_rows,
    naming_table,
    own_format,
    rounding_seed,
)
from embank_server.store.tables.sources import Chunk, RowSource

_CHUNK_VALUES = 1 << 20


@dataclass(frozen=True, eq=False)
class Table:
    """An embedding table to `publish`.

    Attributes:
        rows: [n, dim], as a NumPy array (a memory map too) or a torch tensor on any device, or an
            iterable of such chunks. It is read a few megabytes at a time.
        keys: One distinct id for each row: 64-bit integers, or else strings, which are hashed, or
            `Hashed`. Writes must then use that kind. Without keys the table is dense, and its ids
            are the row numbers.
        format: "uint8", "uint4", "uint2", "fp8_e4m3", "fp8_e5m2", "fp16", "bf16" or "fp32". The
            default is that of the table which this one replaces, or else the dtype of `rows`, with
            fp32 for fp64 and for integers. An integer that fp32 would change is refused.
        rounding, seed: For the quantized formats. The same seed gives the same bytes, however the
            rows are chunked; without one, stochastic rounding draws its own.
        partitions: How many parts to store it in, so that `serve --partition` can spread it over
            machines. Only one part's keys are then indexed at a time. The default is that of the
            table which this one replaces, or else 1.
    """

    rows: Any
    keys: Any = None
    format: str | None = None
    rounding: Literal["nearest", "stochastic"] = "nearest"
    seed: int | None = None
    partitions: int | None = None


def to_source(name: str, table: Table, replaced: TableEntry | None = None) -> RowSource:
    """Reads the first chunk, to learn the dim."""
    if not isinstance(table, Table):
        raise InvalidInput(f"table {name!r} must be a Table(rows), not a {type(table).__name__}")
    chunked = _is_chunked(table.rows)
    matrices = (as_matrix(name, each) for each in (table.rows if chunked else [table.rows]))
    first = next(matrices, None)
    if first is None:
        raise InvalidInput(f"table {name!r} has no chunks; an empty table is an array of [0, dim]")
    keys, strings = _keys(name, table.keys)
    if keys is not None and not chunked and len(keys) != first.shape[0]:
        raise _wrong_key_count(name, keys, first.shape[0])

    own = own_format(name, first)
    chosen = replaced.format if replaced else None
    with naming_table(name):
        if table.format is not None:
            chosen = row_format(table.format)
        format = chosen or own
        seed = rounding_seed(table.rounding, table.seed, format)
    dim = first.shape[1]
    pieces = _pieces(name, chain([first], matrices), dim, None if chosen else own)
    chunks = _encode(name, pieces, keys, format, seed)
    partitions = table.partitions
    if partitions is None:
        partitions = len(replaced.partitions) if replaced else 1
    return RowSource(dim, format, keys is not None, chunks, None, strings, partitions)


def _keys(name: str, given: Any) -> tuple[NDArray[np.int64] | None, bool | None]:
    """And whether they are strings, which an empty list does not tell."""
    if given is None:
        return None, None
    with naming_table(name):
        keys, strings = ids_of_one_kind(given, "keys")
    return keys, strings if strings or len(keys) else None


def _is_chunked(rows: Any) -> bool:
    if isinstance(rows, list | tuple):  # Of chunks, or of rows.
        return not rows or len(getattr(rows[0], "shape", ())) == 2
    return isinstance(rows, Iterable) and not hasattr(rows, "shape")


def _pieces(name: str, matrices: Iterable[Any], dim: int, own: RowFormat | None) -> Iterator[Any]:
    step = max(1, _CHUNK_VALUES // dim)
    for number, matrix in enumerate(matrices):
        if matrix.shape[1] != dim:
            raise InvalidInput(
                f"table {name!r}: chunk {number} has dim {matrix.shape[1]}, and chunk 0 has {dim}"
            )
        if own and own_format(name, matrix) != own:
            raise InvalidInput(
                f"table {name!r}: chunk {number} is {own_format(name, matrix).name}, and chunk 0 "
                f"is {own.name}; choose a format"
            )
        for start in range(0, matrix.shape[0], step):
            yield matrix[start : start + step]


def _encode(
    name: str,
    pieces: Iterable[Any],
    keys: NDArray[np.int64] | None,
    format: RowFormat,
    seed: int | None,
) -> Iterator[Chunk]:
    start = 0
    for piece in pieces:
        rows = encode_rows(name, piece, format, seed, first_row=start)
        end = start + len(rows)
        if keys is not None and len(keys) < end:
            raise _wrong_key_count(name, keys, f"at least {end}")
        yield Chunk(rows, None if keys is None else keys[start:end])
        start = end
    if keys is not None and len(keys) != start:
        raise _wrong_key_count(name, keys, start)


def _wrong_key_count(name: str, keys: NDArray[np.int64], rows: int | str) -> InvalidInput:
    return InvalidInput(f"table {name!r} has {len(keys)} keys for {rows} rows; give one for each")
