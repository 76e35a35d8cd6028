"""A GPU's copy of a table's update index, in the layout of `addressing.py`.

Entries are uploaded before any slot points to them, and a slot gets its id before its entry, so
batches go on reading meanwhile.
"""

from dataclasses import dataclass

import numpy as np

from embank_kernels.cpu.entry import EntryPoint
from embank_server.engine.devices.cuda.memory import Block, TableMemory
from embank_server.engine.devices.device import Int64s, TakeRoom
from embank_server.engine.tables.addressing import (
    ENTRY_FIELDS,
    PREVIOUS,
    Matrix,
    Vector,
    copy_slots,
)
from embank_server.store.tables.key_index import home_slot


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
    entries: Int64s,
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
            copy_slots(before.slots, slots)
    chunk, offset = take_room(entries.nbytes)
    entries, places = entries.copy(), np.empty_like(ids)
    _link(mirror.slots, ids, entries, chunk.address + offset, places)
    chunk.write(offset, entries.view(np.uint8))
    if mirror is before:
        for column in 0, 1:
            mirror.block.store(2 * places + column, mirror.slots[places, column])
    else:
        mirror.block.write(0, mirror.slots)
    return mirror


@EntryPoint
def _link(slots: Matrix, ids: Vector, entries: Matrix, first_entry: int, places: Vector) -> None:
    """`places` gets the slot of each id."""
    for i in range(len(ids)):
        slot = home_slot(ids[i], len(slots))
        while slots[slot, 1] and slots[slot, 0] != ids[i]:
            slot = slot + 1 if slot + 1 < len(slots) else 0
        entries[i, PREVIOUS], places[i] = slots[slot, 1], slot
        slots[slot, 0], slots[slot, 1] = ids[i], first_entry + i * ENTRY_FIELDS * 8
