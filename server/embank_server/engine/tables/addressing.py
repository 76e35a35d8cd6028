"""Kernels that find the address of an id's row, and that make updated rows findable.

Updated rows are reached through a hash index from an id to its newest entry. One thread links
entries while others read: an entry is complete before a slot points to it, and a reader skips those
that are newer than its version.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from embank_kernels.cpu.entry import EntryPoint, subroutine
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.memory import (
    instruction,
    load_acquire,
    load_int64,
    prefetch,
    store_release,
)
from embank_kernels.cpu.records import STACK_LENGTH, stack_ints, viewer
from embank_kernels.records import Span
from embank_server.engine.tables.descriptors import MISSING, Descriptor, Entry, Index, Partition
from embank_server.store.tables.key_index import EMPTY, SLOT_BYTES, home_slot
from embank_server.store.tables.partitions import partition_of

_AHEAD = 16
_WINDOW_BYTES = 4 * SLOT_BYTES
_entry_at = viewer(Entry)


def index_of(slots: NDArray[np.int64] | None) -> Index:
    """`slots` is [capacity, 2]."""
    return Index() if slots is None else Index(slots=slots.ctypes.data, capacity=len(slots))


def find_ids(table: Descriptor, version: int, ids: NDArray[np.int64]) -> NDArray[np.int64]:
    """`find_addresses`, for Python."""
    addresses = Span.empty(int, len(ids))
    find_addresses(table, version, Span(np.ascontiguousarray(ids, np.int64)), addresses)
    return addresses.array


@instruction(types.int64, types.int64, types.int64)
def _row_in_window(builder: Any, at: Any, id: Any) -> Any:
    """The row of `id` if one of the four slots from `at` has it, or EMPTY, which is all ones."""
    word, lane = ir.IntType(64), ir.IntType(32)

    def pick(vector: Any, *lanes: int) -> Any:
        return builder.shuffle_vector(vector, vector, ir.VectorType(lane, 4)(lanes))

    slots = builder.load(builder.inttoptr(at, ir.VectorType(word, 8).as_pointer()), align=8)
    keys, rows = pick(slots, 0, 2, 4, 6), pick(slots, 1, 3, 5, 7)
    wanted = pick(builder.insert_element(keys, id, lane(0)), 0, 0, 0, 0)
    rows = builder.or_(rows, builder.sext(builder.icmp_signed("!=", keys, wanted), rows.type))
    rows = builder.and_(rows, pick(rows, 2, 3, 0, 1))
    return builder.extract_element(builder.and_(rows, pick(rows, 1, 0, 3, 2)), lane(0))


@subroutine
def _prefetch_window(at: int) -> None:
    prefetch(at)
    prefetch(at + _WINDOW_BYTES - SLOT_BYTES)


@subroutine
def _home(index: Index, id: int) -> int:
    """The address of the slot at which the search for an id starts."""
    return int(index.slots + home_slot(id, index.capacity) * SLOT_BYTES)


@subroutine
def _partition(table: Descriptor, id: int) -> Partition:
    partitions = table.partitions
    return partitions[int(partition_of(id, len(partitions), partitions[0].keys.slots != 0))]


@subroutine
def _probe(at: int, first: int, end: int, id: int) -> int:
    """The row of `id` in the key index from `first` to `end`, or EMPTY. `at` is its home slot."""
    # Nine ids in ten lie in the window, where no branch depends on their slot.
    row: int = _row_in_window(at, id) if at + _WINDOW_BYTES <= end else EMPTY
    if row != EMPTY:
        return row
    while (load_int64(at + 8) != EMPTY) & (load_int64(at) != id):
        at = at + SLOT_BYTES if at + SLOT_BYTES < end else first
    return int(load_int64(at + 8))


@routine
def _find_partitioned_rows(table: Descriptor, ids: Span[int], rows: Span[int]) -> None:
    count = len(ids)
    if table.partitions[0].keys.slots == 0:
        for i in range(count):
            own = _partition(table, ids[i])
            row = int(np.int64(np.uint64(ids[i]) // np.uint64(len(table.partitions))))
            rows[i] = own.first_row + row if (ids[i] >= 0) & (row < own.rows) else EMPTY
        return
    for i in range(count):
        rows[i] = _home(_partition(table, ids[i]).keys, ids[i])
    for i in range(min(count, 2 * _AHEAD)):
        _prefetch_window(rows[i])
    for i in range(count):
        _prefetch_window(rows[min(i + 2 * _AHEAD, count - 1)])
        own = _partition(table, ids[i])
        first = own.keys.slots
        row = _probe(rows[i], first, first + own.keys.capacity * SLOT_BYTES, ids[i])
        rows[i] = EMPTY if row == EMPTY else own.first_row + row


@routine
def _find_base_rows(table: Descriptor, ids: Span[int], rows: Span[int]) -> None:
    """The row of each id in the base, or EMPTY."""
    if len(table.partitions):
        _find_partitioned_rows(table, ids, rows)
        return
    count, first, capacity = len(ids), table.keys.slots, table.keys.capacity
    if first == 0:
        limit = table.base_rows
        for i in range(count):
            rows[i] = ids[i] if (ids[i] >= 0) & (ids[i] < limit) else EMPTY
        return
    for i in range(count):
        rows[i] = first + home_slot(ids[i], capacity) * SLOT_BYTES
    for i in range(min(count, 2 * _AHEAD)):
        _prefetch_window(rows[i])
    end = first + capacity * SLOT_BYTES
    for i in range(count):
        _prefetch_window(rows[min(i + 2 * _AHEAD, count - 1)])
        rows[i] = _probe(rows[i], first, end, ids[i])


@subroutine
def update_slot(index: Index, id: int) -> tuple[int, int]:
    """The address of the slot that has `id` and its newest entry, or of a free one and 0."""
    at, end = _home(index, id), index.slots + index.capacity * SLOT_BYTES
    while True:
        entry = load_acquire(at + 8)
        if entry == 0 or load_int64(at) == id:
            return at, entry
        at = at + SLOT_BYTES if at + SLOT_BYTES < end else index.slots


@EntryPoint
def find_addresses(table: Descriptor, version: int, ids: Span[int], addresses: Span[int]) -> int:
    """Writes the address of each id's row at `version`, and returns how many are MISSING."""
    _find_base_rows(table, ids, addresses)
    count, base, stride, bits = len(ids), table.base, table.stride, table.updated_bits
    missing, is_partitioned = 0, len(table.partitions) != 0
    if table.updates.slots == 0:
        for i in range(count):
            if is_partitioned:
                base = _partition(table, ids[i]).origin
            missing += addresses[i] == EMPTY
            addresses[i] = MISSING if addresses[i] == EMPTY else base + addresses[i] * stride
        return missing

    for i in range(min(count, 4 * _AHEAD)):
        prefetch(bits + (addresses[i] >> 3))
    suspects, suspect_count = stack_ints(), 0  # The positions of ids that may have been updated.
    for i in range(count):
        prefetch(bits + (addresses[min(i + 4 * _AHEAD, count - 1)] >> 3))
        row = addresses[i]
        if is_partitioned:
            base = _partition(table, ids[i]).origin
        addresses[i] = MISSING if row == EMPTY else base + row * stride
        missing += row == EMPTY
        # There is no branch on the bit, which would be mispredicted whenever it is set.
        marked = load_int64(bits + (max(row, 0) >> 6) * 8) >> (row & 63) & 1
        suspects[suspect_count] = i
        suspect_count += marked | (row == EMPTY)
        if suspect_count == STACK_LENGTH or i == count - 1:
            missing += _use_updates(table, version, ids, addresses, suspects[:suspect_count])
            suspect_count = 0
    return missing


@routine
def _use_updates(
    table: Descriptor, version: int, ids: Span[int], addresses: Span[int], suspects: Span[int]
) -> int:
    """Returns by how many the MISSING addresses have grown.

    A pass for each level of pointers lets the cache misses of one level overlap.
    """
    entries = stack_ints()
    for i in suspects:
        prefetch(_home(table.updates, ids[i]))
    for k, i in enumerate(suspects):
        entries[k] = update_slot(table.updates, ids[i])[1]
        prefetch(entries[k])
    missing = 0
    for k, i in enumerate(suspects):
        entry = entries[k]
        while entry and _entry_at(entry).version > version:
            entry = _entry_at(entry).previous
        if entry:
            missing -= addresses[i] == MISSING
            addresses[i] = _entry_at(entry).address
            missing += addresses[i] == MISSING
    return missing


@EntryPoint
def link_entries(
    table: Descriptor, ids: Span[int], entries: Span[Entry], rows: Span[int]
) -> tuple[int, int]:
    """Makes entries[i] the newest of ids[i]. Returns the slots taken and the rows gained.

    `rows` is room to work in, as long as `ids`.
    """
    _find_base_rows(table, ids, rows)
    taken = gained = 0
    for i, entry in enumerate(entries):
        at, entry.previous = update_slot(table.updates, ids[i])
        row = rows[i]
        existed = _entry_at(entry.previous).address != MISSING if entry.previous else row != EMPTY
        gained += int(entry.address != MISSING) - int(existed)
        taken += entry.previous == 0
        if row != EMPTY:
            word = table.updated_bits + (row >> 6) * 8
            store_release(word, load_int64(word) | 1 << (row & 63))
        store_release(at, ids[i])
        store_release(at + 8, entries[i:].address)
    return taken, gained


@EntryPoint
def copy_slots(old: Index, new: Index) -> None:
    """Fills a larger update index that no reader has seen yet."""
    for source in range(old.slots, old.slots + old.capacity * SLOT_BYTES, SLOT_BYTES):
        id, entry = load_int64(source), load_int64(source + 8)
        if entry:
            at = update_slot(new, id)[0]
            store_release(at, id)
            store_release(at + 8, entry)
