"""Compares stored tables with the model's, for a Publisher that is to take them over."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embank import Batch, Client, Feature
from embank_kernels import cpu
from embank_kernels.formats import FP32, RowFormat, row_format
from embank_server.store.errors import InvalidInput, IsAlias
from embank_server.store.layout import StorePath
from embank_server.store.reader import Store
from embank_server.store.tables.arrays import encode_rows
from embank_server.store.tables.sources import RowSource
from embank_server.training.changes.dirty_rows import Int64s
from embank_server.training.shard import Changes, Shape
from embank_server.training.sharded_tables import CHUNK_VALUES, ShardedTables

Floats = NDArray[np.float32]
Chunks = Iterator[tuple[Int64s, Floats]]

_WAY_OUT = "load the checkpoint that it came from, or write it anew with publish(replace=True)"


class StoredTable(NamedTuple):
    name: str
    shape: Shape
    format: RowFormat
    generation: int
    read: Callable[[Int64s], Chunks]  # Ids and their values: at least those asked for that it has.


def stored_tables(store: StorePath | Client, names: list[str]) -> Iterator[StoredTable]:
    if isinstance(store, Client):
        served = store.tables()
        for name in names:
            if (info := served[_require(name, served)]).name != name:
                raise IsAlias(name)
            shape, read = Shape(info.rows, info.dim, info.keyed), partial(_look_up, store, info)
            yield StoredTable(name, shape, row_format(info.format), info.generation, read)
        return
    opened = Store(store)
    state = opened.state(opened.head())
    for name in names:
        state.check_no_alias(name)
        entry, source = state.tables[_require(name, state.tables)], state.read_table(name)
        assert source.rows is not None
        shape = Shape(source.rows, entry.dim, entry.keyed)
        yield StoredTable(name, shape, entry.format, entry.generation, partial(_decode, source))


def rows_to_write(tables: ShardedTables, name: str, stored: StoredTable) -> Int64s:
    """The model's rows that the stored table lacks or has rounded another way, ascending.

    Raises if it differs by more. A missing row, or one of zeros, may have been erased.
    """
    shape = tables.shapes[name]
    if (theirs := _describe(stored.shape)) != (ours := _describe(shape)):
        raise InvalidInput(f"table {stored.name!r} is {theirs}, but the model's is {ours}")
    rows, ids, _ = tables.owned(name) or Changes(every := np.arange(shape.rows), every)
    by_id = np.argsort(ids)
    is_equal, shared, is_related = np.zeros(len(ids), np.bool_), 0, not len(ids)
    for stored_ids, values in stored.read(ids) if len(ids) else ():
        places = by_id[np.searchsorted(ids, stored_ids, sorter=by_id).clip(max=len(ids) - 1)]
        [known] = (ids[places] == stored_ids).nonzero()
        known = known[np.argsort(places[known])]
        places, values = places[known], values[known]
        exact = tables.read({name: rows[places]})[name]
        is_equal[places], is_close = _compare(stored, exact, values)
        if (wrong := ~is_close & values.any(axis=1)).any():
            raise InvalidInput(
                f"table {stored.name!r} has other values than the model, as in the model's row "
                f"{rows[places[wrong.argmax()]]}; {_WAY_OUT}"
            )
        shared, is_related = shared + len(places), is_related or bool(is_close.any())
    if extra := stored.shape.rows - shared if shape.keyed else 0:
        raise InvalidInput(
            f"table {stored.name!r} has {extra:,} ids that the model lacks; {_WAY_OUT}"
        )
    if not is_related:
        raise InvalidInput(f"table {stored.name!r} has none of the model's rows; {_WAY_OUT}")
    return rows[~is_equal]


def _compare(stored: StoredTable, exact: NDArray[Any], values: Floats) -> tuple[Any, Any]:
    """For each row: whether a flush would store these values, and whether any rounding could."""
    format = stored.format
    codes = encode_rows(stored.name, exact, format)
    is_equal = (cpu.dequantize_rows(codes, format, exact.shape[1], FP32) == values).all(axis=1)
    if format.kind == "plain":
        return is_equal, is_equal
    exact = exact.astype(np.float32)
    largest = abs(exact).max(axis=1)
    if format.kind == "fp8":
        step = largest * float(np.spacing(np.ones((), format.dtype)))
    else:  # TorchRec rounds the scale and the bias to fp16 as well.
        step = np.ptp(exact, axis=1) / format.largest + largest / 512
    return is_equal, is_equal | (abs(values - exact).max(axis=1) <= step)


def _decode(source: RowSource, wanted: Int64s) -> Chunks:
    end = 0
    for rows, keys in source.chunks:
        start, end = end, end + len(rows)
        values = cpu.dequantize_rows(rows, source.format, source.dim, FP32)
        yield np.arange(start, end) if keys is None else keys, values


def _look_up(client: Client, info: Any, wanted: Int64s) -> Chunks:
    features = [Feature(info.name, output="jagged", missing="zero")]
    step = max(1, CHUNK_VALUES // info.dim)
    for start in range(0, len(wanted), step):
        ids = wanted[start : start + step]
        reply = client.lookup(features, Batch(ids, [len(ids)]), report_missing=True)
        is_held = ~np.isin(ids, reply.missing_ids[info.name])
        yield ids[is_held], reply[info.name][is_held]


def _require(name: str, tables: Any) -> str:
    if name not in tables:
        raise InvalidInput(f"there is no table {name!r} to resume; call publish()")
    return name


def _describe(shape: Shape) -> str:
    kind = "keyed" if shape.keyed else f"dense with {shape.rows} rows"
    return f"{kind}, of dim {shape.dim}"
