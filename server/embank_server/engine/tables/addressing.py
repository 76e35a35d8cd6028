"""Kernels that find the address of an id's row, and that make updated rows findable.

A table is described to them by one int64 vector, its descriptor. Updated rows are reached through
a hash index of (id, newest entry), where an entry is (version, row address, previous entry). One
thread links entries while others read: an entry is complete before a slot points to it, and a
reader skips those that are newer than its version.
"""

from typing import Annotated, Any

import numpy as np
from llvmlite import ir
from numba import types

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import kernel, routine
from embank_kernels.cpu.memory import (
    emit_scratch,
    instruction,
    load_acquire,
    load_int64,
    prefetch,
    store_release,
)
from embank_server.store.tables.key_index import EMPTY, SLOT_BYTES, home_slot
from embank_server.store.tables.partitions import partition_of

# The fields of a descriptor. Those that are not counts are addresses.
(
    BASE,
    BASE_ROWS,
    STRIDE,
    KEY_SLOTS,  # The base's key index; 0 in a dense table.
    KEY_CAPACITY,
    UPDATE_SLOTS,  # 0 until the first update.
    UPDATE_CAPACITY,
    UPDATED_BITS,  # One for each row of the base, so that most ids skip the update index.
    MIRROR_SLOTS,  # A GPU's copy of UPDATE_SLOTS.
    COUNTERS,
    PARTITIONS,  # The directory of a base in several files, in place of BASE and KEY_SLOTS.
    PARTITION_COUNT,
) = range(12)
DESCRIPTOR_FIELDS = 12

# The fields of each partition in a directory. The rows of all are numbered through from FIRST_ROW,
# and ORIGIN is where row 0 would be if they lay in one piece.
ORIGIN, FIRST_ROW, OWN_ROWS, OWN_SLOTS, OWN_CAPACITY = range(5)
PARTITION_FIELDS = 5

VERSION, ADDRESS, PREVIOUS = range(3)
ENTRY_FIELDS = 3

MISSING = -1  # The address of an id that is not in the table, or has been deleted.
_AHEAD = 16
_WINDOW_BYTES = 4 * SLOT_BYTES
_STACK_ELEMENTS = 64

# Arguments of entry points that keep their shapes, so that NUMBA_BOUNDSCHECK covers them.
Vector = Annotated[Any, types.int64[::1]]
Matrix = Annotated[Any, types.int64[:, ::1]]


@instruction(types.CPointer(types.int64))
def _stack_array(builder: Any) -> Any:
    return builder.bitcast(emit_scratch(builder, 8 * _STACK_ELEMENTS), ir.IntType(64).as_pointer())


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


@kernel(inline="always")
def _prefetch_window(at: int) -> None:
    prefetch(at)
    prefetch(at + _WINDOW_BYTES - SLOT_BYTES)


@kernel(inline="always")
def _partition(table: Any, id: int) -> Any:
    """The address of its fields in the directory."""
    keyed = load_int64(table[PARTITIONS] + OWN_SLOTS * 8) != 0
    return (
        table[PARTITIONS] + partition_of(id, table[PARTITION_COUNT], keyed) * PARTITION_FIELDS * 8
    )


@kernel(inline="always")
def _probe(at: int, first: int, end: int, id: int) -> Any:
    """The row of `id` in the key index from `first` to `end`, or EMPTY. `at` is its home slot."""
    # Nine ids in ten lie in the window, where no branch depends on their slot.
    row = _row_in_window(at, id) if at + _WINDOW_BYTES <= end else EMPTY
    if row != EMPTY:
        return row
    while (load_int64(at + 8) != EMPTY) & (load_int64(at) != id):
        at = at + SLOT_BYTES if at + SLOT_BYTES < end else first
    return load_int64(at + 8)


@routine
def _find_partitioned_rows(table: Any, ids: Any, rows: Any) -> None:
    count = len(ids)
    if load_int64(table[PARTITIONS] + OWN_SLOTS * 8) == 0:
        for i in range(count):
            own = _partition(table, ids[i])
            row = np.int64(np.uint64(ids[i]) // np.uint64(table[PARTITION_COUNT]))
            is_held = (ids[i] >= 0) & (row < load_int64(own + OWN_ROWS * 8))
            rows[i] = load_int64(own + FIRST_ROW * 8) + row if is_held else EMPTY
        return
    for i in range(count):
        own = _partition(table, ids[i])
        slot = home_slot(ids[i], load_int64(own + OWN_CAPACITY * 8))
        rows[i] = load_int64(own + OWN_SLOTS * 8) + slot * SLOT_BYTES
    for i in range(min(count, 2 * _AHEAD)):
        _prefetch_window(rows[i])
    for i in range(count):
        _prefetch_window(rows[min(i + 2 * _AHEAD, count - 1)])
        own = _partition(table, ids[i])
        first = load_int64(own + OWN_SLOTS * 8)
        end = first + load_int64(own + OWN_CAPACITY * 8) * SLOT_BYTES
        row = _probe(rows[i], first, end, ids[i])
        rows[i] = EMPTY if row == EMPTY else load_int64(own + FIRST_ROW * 8) + row


@routine
def _find_base_rows(table: Any, ids: Any, rows: Any) -> None:
    """The row of each id in the base, or EMPTY."""
    if table[PARTITIONS]:
        _find_partitioned_rows(table, ids, rows)
        return
    count, first, capacity = len(ids), table[KEY_SLOTS], table[KEY_CAPACITY]
    if first == 0:
        limit = table[BASE_ROWS]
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


@kernel(inline="always")
def _update_slot(slots: Any, capacity: int, id: int) -> Any:
    """The address of the slot that has `id` and its newest entry, or of a free one and 0."""
    slot = home_slot(id, capacity)
    while True:
        at = slots + slot * SLOT_BYTES
        entry = load_acquire(at + 8)
        if entry == 0 or load_int64(at) == id:
            return at, entry
        slot = slot + 1 if slot + 1 < capacity else 0


@routine
def find_addresses(table: Any, version: int, ids: Any, addresses: Any) -> int:
    """Writes the address of each id's row at `version`, and returns how many are MISSING."""
    _find_base_rows(table, ids, addresses)
    count, base, stride, bits = len(ids), table[BASE], table[STRIDE], table[UPDATED_BITS]
    missing, is_partitioned = 0, table[PARTITIONS] != 0
    if table[UPDATE_SLOTS] == 0:
        for i in range(count):
            if is_partitioned:
                base = load_int64(_partition(table, ids[i]) + ORIGIN * 8)
            missing += addresses[i] == EMPTY
            addresses[i] = MISSING if addresses[i] == EMPTY else base + addresses[i] * stride
        return missing

    for i in range(min(count, 4 * _AHEAD)):
        prefetch(bits + (addresses[i] >> 3))
    suspects, suspect_count = _stack_array(), 0  # The positions of ids that may have been updated.
    for i in range(count):
        prefetch(bits + (addresses[min(i + 4 * _AHEAD, count - 1)] >> 3))
        row = addresses[i]
        if is_partitioned:
            base = load_int64(_partition(table, ids[i]) + ORIGIN * 8)
        addresses[i] = MISSING if row == EMPTY else base + row * stride
        missing += row == EMPTY
        # There is no branch on the bit, which would be mispredicted whenever it is set.
        marked = load_int64(bits + (max(row, 0) >> 6) * 8) >> (row & 63) & 1
        suspects[suspect_count] = i
        suspect_count += marked | (row == EMPTY)
        if suspect_count == _STACK_ELEMENTS or i == count - 1:
            missing += _use_updates(table, version, ids, addresses, suspects, suspect_count)
            suspect_count = 0
    return missing


@routine
def _use_updates(
    table: Any, version: int, ids: Any, addresses: Any, suspects: Any, count: int
) -> int:
    """Returns by how many the MISSING addresses have grown.

    A pass for each level of pointers lets the cache misses of one level overlap.
    """
    slots, capacity = table[UPDATE_SLOTS], table[UPDATE_CAPACITY]
    entries = _stack_array()
    for k in range(count):
        prefetch(slots + home_slot(ids[suspects[k]], capacity) * SLOT_BYTES)
    for k in range(count):
        entries[k] = _update_slot(slots, capacity, ids[suspects[k]])[1]
        prefetch(entries[k])
    missing = 0
    for k in range(count):
        entry, i = entries[k], suspects[k]
        while entry and load_int64(entry + VERSION * 8) > version:
            entry = load_int64(entry + PREVIOUS * 8)
        if entry:
            missing -= addresses[i] == MISSING
            addresses[i] = load_int64(entry + ADDRESS * 8)
            missing += addresses[i] == MISSING
    return missing


@EntryPoint
def find_ids(table: Vector, version: int, ids: Vector, addresses: Vector) -> int:
    """`find_addresses`, for Python."""
    return find_addresses(table, version, ids, addresses)


@EntryPoint
def link_entries(table: Vector, ids: Vector, entries: Matrix, rows: Vector) -> tuple[int, int]:
    """Makes entries[i] the newest of ids[i]. Returns the slots taken and the rows gained.

    `rows` is room to work in, as long as `ids`.
    """
    _find_base_rows(table, ids, rows)
    taken = gained = 0
    for i in range(len(ids)):
        at, previous = _update_slot(table[UPDATE_SLOTS], table[UPDATE_CAPACITY], ids[i])
        row = rows[i]
        existed = load_int64(previous + ADDRESS * 8) != MISSING if previous else row != EMPTY
        gained += int(entries[i, ADDRESS] != MISSING) - int(existed)
        taken += previous == 0
        if row != EMPTY:
            word = table[UPDATED_BITS] + (row >> 6) * 8
            store_release(word, load_int64(word) | 1 << (row & 63))
        entries[i, PREVIOUS] = previous
        store_release(at, ids[i])
        store_release(at + 8, np.int64(entries.ctypes.data) + i * ENTRY_FIELDS * 8)
    return taken, gained


@EntryPoint
def copy_slots(old: Matrix, new: Matrix) -> None:
    """Fills a larger update index that no reader has seen yet."""
    for i in range(len(old)):
        if old[i, 1]:
            at = _update_slot(np.int64(new.ctypes.data), len(new), old[i, 0])[0]
            store_release(at, old[i, 0])
            store_release(at + 8, old[i, 1])
