"""A GPU's copy of a table's update index, in the layout of `addressing.py`.

Entries are uploaded before any slot points to them, and a slot gets its id before its entry, so
batches go on reading meanwhile.
"""

from dataclasses import dataclass

import numpy as np

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.memory import store_release
from embank_kernels.records import Span
from embank_server.engine.devices.cuda.memory import Block, TableMemory
from embank_server.engine.devices.device import Int64s, TakeRoom
from embank_server.engine.tables.addressing import copy_slots, index_of, update_slot
from embank_server.engine.tables.descriptors import Entry, Index
from embank_server.store.tables.key_index import SLOT_BYTES


@dataclass(frozen=True)
class Mirror:
    slots: Int64s  # What `block` holds. The entries that they point to are the GPU's.
    block: Block

    @property
    def address(self) -> int:
        return self.block.address


def mirror_updates(
    memory: TableMemory,
    before: Mirror | None,
    ids: Int64s,
    entries: Span[Entry],
    capacity: int,
    take_room: TakeRoom,
) -> Mirror:
    """See `Device.mirror_updates`."""
    if before is not None and len(before.slots) == capacity:
        mirror = before
    else:
        slots = np.zeros((capacity, 2), np.int64)
        mirror = Mirror(slots, memory.anywhere(slots.nbytes))
        if before is not None:
            copy_slots(index_of(before.slots), index_of(slots))
    chunk, offset = take_room(entries.array.nbytes)
    entries, places = entries.copy(), np.empty_like(ids)
    _link(index_of(mirror.slots), Span(ids), entries, chunk.address + offset, Span(places))
    chunk.write(offset, entries.array.view(np.uint8))
    if mirror is before:
        for column in 0, 1:
            mirror.block.store(2 * places + column, mirror.slots[places, column])
    else:
        mirror.block.write(0, mirror.slots)
    return mirror


@EntryPoint
def _link(
    index: Index, ids: Span[int], entries: Span[Entry], first_entry: int, places: Span[int]
) -> None:
    """`first_entry` is the entries' address on the GPU. `places` gets each id's slot."""
    for i, entry in enumerate(entries):
        at, entry.previous = update_slot(index, ids[i])
        places[i] = (at - index.slots) // SLOT_BYTES
        store_release(at, ids[i])
        store_release(at + 8, first_entry + entries[i:].address - entries.address)
