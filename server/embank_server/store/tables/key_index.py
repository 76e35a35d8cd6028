"""The hash index of a keyed table: int64 [capacity, 2] of (key, row), with linear probing.

Bases hold it as it is, so the hash function is part of the store's format.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from embank_kernels.cpu.jit import kernel
from embank_kernels.cpu.memory import instruction, prefetch
from embank_server.store.errors import DuplicateKey

EMPTY = -1  # The row of a free slot, and of an id that was not found.
SLOT_BYTES = 16
_PREFETCH_DISTANCE = 16


@instruction(types.int64, types.int64, types.int64)
def home_slot(builder: Any, key: Any, capacity: Any) -> Any:
    """Where the probe for `key` starts; for use inside kernels.

    It is output number `capacity` of SplitMix64 seeded with the key, scaled to the capacity. Each
    size thus has its own hash, and keys taken in the order of one index do not pile up in another.
    """
    word, wide = ir.IntType(64), ir.IntType(128)
    mixed = builder.add(key, builder.mul(capacity, word(0x9E3779B97F4A7C15)))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = builder.mul(builder.xor(mixed, builder.lshr(mixed, word(shift))), word(factor))
    product = builder.mul(builder.zext(mixed, wide), builder.zext(capacity, wide))
    return builder.trunc(builder.lshr(product, wide(64)), word)


def build_index(table: str, keys: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Gives row i to the i-th key of the chunks. At least one slot stays free, to end probes."""
    count = sum(len(chunk) for chunk in keys)
    index = np.full((max(count * 3 // 2, count + 1), 2), EMPTY, np.int64)
    first_row = 0
    for chunk in keys:
        stopped = _insert(index, _read_only(chunk), first_row)
        if stopped < len(chunk):
            earlier = find_rows(index, chunk[stopped : stopped + 1])
            raise DuplicateKey(table, int(chunk[stopped]), int(earlier[0]), first_row + stopped)
        first_row += len(chunk)
    return index


def find_rows(index: NDArray[np.int64], ids: NDArray[np.int64]) -> NDArray[np.int64]:
    """The row of each id, or EMPTY."""
    rows = np.empty(len(ids), np.int64)
    _find(_read_only(index), _read_only(ids), rows)
    return rows


def keys_by_row(index: NDArray[np.int64], rows: int) -> NDArray[np.int64]:
    keys = np.empty(rows + 1, np.int64)
    keys[index[:, 1]] = index[:, 0]  # Free slots, whose row is -1, all land on the spare element.
    return keys[:rows]


def _read_only(array: NDArray[np.int64]) -> NDArray[np.int64]:
    """One Numba type for every input, so that each kernel compiles once."""
    view = np.require(array, np.int64, ["C", "A", "E"]).view()
    view.flags.writeable = False
    return view


@kernel(inline="always")
def _probe(index: Any, keys: Any, position: int) -> Any:
    """The slot that has keys[position], or the free one where it belongs."""
    capacity = len(index)
    if position + _PREFETCH_DISTANCE < len(keys):
        ahead = home_slot(keys[position + _PREFETCH_DISTANCE], capacity)
        prefetch(np.int64(index.ctypes.data) + ahead * SLOT_BYTES)
    slot = home_slot(keys[position], capacity)
    while index[slot, 1] != EMPTY and index[slot, 0] != keys[position]:
        slot = slot + 1 if slot + 1 < capacity else 0
    return slot


@kernel
def _insert(index: Any, keys: Any, first_row: int) -> int:
    """Stops at the first key that is there already, and returns how many went in."""
    for position in range(len(keys)):
        slot = _probe(index, keys, position)
        if index[slot, 1] != EMPTY:
            return position
        index[slot, 0] = keys[position]
        index[slot, 1] = first_row + position
    return len(keys)


@kernel
def _find(index: Any, ids: Any, rows: Any) -> None:
    for position in range(len(ids)):
        rows[position] = index[_probe(index, ids, position), 1]
