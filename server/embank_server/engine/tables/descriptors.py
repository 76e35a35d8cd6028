"""How a table in memory is described to kernels.

A keyed table of 1,000 uint8 rows of dim 64, without updates, has `base_rows` 1,000, `stride` 72, a
`keys` index, and zeros for the rest.
"""

from enum import IntEnum, auto
from typing import Any

from numba import types

from embank_kernels.cpu.entry import subroutine
from embank_kernels.cpu.memory import instruction
from embank_kernels.records import Record, Span

MISSING = -1  # The address of an id that is not in the table, or has been deleted.


class Counter(IntEnum):
    """The positions of a table's counters."""

    IDS = 0
    MISSING_IDS = auto()
    TRUNCATED_IDS = auto()
    PADDED_SLOTS = auto()
    EMPTY_SLOTS = auto()
    CACHE_HITS = auto()
    CACHE_MISSES = auto()


class Index(Record):
    """A hash index whose slots are (id, value), as in `store/tables/key_index.py`."""

    slots: int  # Their address, or 0 if there is no index.
    capacity: int


class Partition(Record):
    """One file of a base. The rows of all its files are numbered through."""

    origin: int  # Where row 0 would be if they lay in one piece.
    first_row: int
    rows: int
    keys: Index


class Entry(Record):
    """One update of one id."""

    version: int
    address: int  # Of the row, or MISSING.
    previous: int  # The address of the id's entry before this one, or 0.


class Descriptor(Record):
    """One table. Its `LoadedTable` keeps alive all that it points to."""

    base: int  # The address of row 0.
    base_rows: int
    stride: int
    keys: Index  # From id to row. A dense table has none.
    partitions: Span[Partition]  # If there are any, they stand in for `base` and `keys`.
    updates: Index  # From id to the address of its newest Entry.
    updated_bits: int  # The address of a bit for each base row, so that most ids skip `updates`.
    mirror_slots: int  # A GPU's copy of `updates.slots`.
    counters: int  # The address of an int64 for each Counter.


@instruction(types.void, types.int64, types.int64)
def _add_atomically(builder: Any, address: Any, amount: Any) -> None:
    pointer = builder.inttoptr(address, amount.type.as_pointer())
    builder.atomic_rmw("add", pointer, amount, "monotonic")


@subroutine
def add_to_counter(table: Descriptor, counter: Counter, amount: int) -> None:
    """Several threads may run steps."""
    if amount:
        _add_atomically(table.counters + 8 * counter.value, amount)
