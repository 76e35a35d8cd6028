"""A table in memory at one version: its base, and an append-only area of updated rows."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from embank_kernels.records import Span
from embank_server.engine.devices.device import Device, Region, UpdateMirror
from embank_server.engine.tables import addressing, slabs
from embank_server.engine.tables.addressing import index_of
from embank_server.engine.tables.descriptors import MISSING, Descriptor, Entry
from embank_server.engine.tables.partitions import MappedPartitions
from embank_server.store.erasure.erased import locate
from embank_server.store.log.changes import Change, removal
from embank_server.store.log.commits import TableEntry
from embank_server.store.tables.key_index import EMPTY

_SMALLEST_CHUNK_BYTES, _LARGEST_CHUNK_BYTES = 1 << 12, 1 << 26

Int64s = NDArray[np.int64]


def _nothing_written() -> Int64s:
    return np.empty((2, 0), np.int64)


@dataclass
class _UpdateArea:
    """The memory of a table's updated rows.

    Shared by the versions of a table. It only grows, and nothing in it moves.
    """

    updated_bits: Int64s
    chunks: list[Region] = field(default_factory=list)
    entries: list[Span[Entry]] = field(default_factory=list)
    written: Int64s = field(default_factory=_nothing_written)  # With room to grow.
    chunk_bytes: int = 0
    chunk_used_bytes: int = 0
    slots_taken: int = 0
    size_bytes: int = 0

    def take(self, device: Device, wanted_bytes: int) -> tuple[Region, int]:
        """Room that has not been used yet: a chunk, and an offset into it."""
        if not self.chunks or self.chunk_used_bytes + wanted_bytes > self.chunk_bytes:
            doubled = min(max(2 * self.chunk_bytes, _SMALLEST_CHUNK_BYTES), _LARGEST_CHUNK_BYTES)
            size_bytes = max(doubled, wanted_bytes)
            self.chunks.append(device.reserve(size_bytes))
            self.chunk_bytes, self.chunk_used_bytes = size_bytes, 0
            self.size_bytes += size_bytes
        self.chunk_used_bytes += wanted_bytes
        return self.chunks[-1], self.chunk_used_bytes - wanted_bytes

    def note(self, count: int, ids: Int64s, addresses: Int64s) -> Int64s:
        """Lists these rows after the first `count`, and returns the list up to them."""
        end, old = count + len(ids), self.written
        if end > old.shape[1]:
            self.written = np.empty((2, max(end, count * 3 // 2)), np.int64)
            self.written[:, :count] = old[:, :count]
            self.size_bytes += self.written.nbytes - old.nbytes
        self.written[0, count:end], self.written[1, count:end] = ids, addresses
        return self.written[:, :end]


@dataclass(frozen=True)
class LoadedTable:
    """One table on a device, at one version.

    Keeps alive all the memory that its `descriptor` points to.
    """

    entry: TableEntry
    share: range  # The partitions that it holds.
    base: Region
    base_rows: int
    key_index: Int64s | None
    mapped: MappedPartitions | None  # With these, `base` is empty and there is no `key_index`.
    counters: Int64s  # One for each Counter.
    rows: int
    updated_at: float
    updates: _UpdateArea | None = None
    update_slots: Int64s | None = None  # Replaced as it grows; older versions keep their own.
    mirror: UpdateMirror | None = None
    # [2, n]: the id and the address of each row that has been upserted, for a search to scan.
    written: Int64s = field(default_factory=_nothing_written)

    @property
    def is_partial(self) -> bool:
        return len(self.share) < len(self.entry.partitions)

    @property
    def base_bytes(self) -> int:
        return self.base_rows * self.entry.stride + sum(each.nbytes for each in self._key_indexes())

    @property
    def update_bytes(self) -> int:
        if self.updates is None or self.update_slots is None:
            return 0
        return self.updates.size_bytes + self.updates.updated_bits.nbytes + self.update_slots.nbytes

    def descriptor(self) -> Descriptor:
        table = Descriptor(
            base=self.base.address,
            base_rows=self.base_rows,
            stride=self.entry.stride,
            keys=index_of(self.key_index),
            updates=index_of(self.update_slots),
            updated_bits=self.updates.updated_bits.ctypes.data if self.updates else 0,
            mirror_slots=self.mirror.address if self.mirror else 0,
            counters=self.counters.ctypes.data,
        )
        if self.mapped is not None:
            table.partitions = self.mapped.directory
        return table

    def changed(self, change: Change, version: int, time: float, device: Device) -> "LoadedTable":
        """The table at a later version. This one reads as before, and takes no more changes."""
        ids = np.concatenate([change.ids, change.deleted])
        updates = self.updates or _UpdateArea(slabs.zeros((self.base_rows // 64 + 1,), np.int64))
        slots = self._slots_for(updates.slots_taken + len(ids))
        entries = Span(slabs.zeros((len(ids),), Entry.dtype), Entry)
        addresses = entries.array["address"]
        entries.array["version"], addresses[:] = version, MISSING
        if written := len(change.ids):
            chunk, offset = updates.take(device, change.rows.size)
            chunk.write(offset, change.rows)
            first = chunk.address + offset
            addresses[:written] = first + np.arange(written) * self.entry.stride
        updates.entries.append(entries)
        updates.size_bytes += entries.array.nbytes

        take_room = partial(updates.take, device)
        mirror = device.mirror_updates(self.mirror, ids, entries, len(slots), take_room)
        table = replace(self, updates=updates, update_slots=slots, mirror=mirror, updated_at=time)
        taken, gained = addressing.link_entries(
            table.descriptor(), Span(ids), entries, Span.empty(int, len(ids))
        )
        updates.slots_taken += taken
        listed = updates.note(self.written.shape[1], change.ids, addresses[:written])
        return replace(table, rows=self.rows + gained * self.entry.keyed, written=listed)

    def without(self, ids: Int64s, device: Device) -> "LoadedTable":
        """The table with these ascending ids erased, at all versions so far. This one reads as
        before, and need not be the newest. Ids that it never had cost nothing."""
        held, slots = self.holds(ids, 0), self.update_slots
        if slots is not None:
            held[locate(ids, slots[slots[:, 1] != 0, 0])[1]] = True
        if not held.any():
            return self
        table = self
        if self.updates is not None and slots is not None:
            # A batch that is reading this table must not find the erasure halfway through, so it
            # goes into a copy of the index. Another size tells a GPU to make its own copy anew.
            size = _index_size(self.updates.slots_taken + int(held.sum()))
            table = replace(self, update_slots=self._copy_slots(size + (size == len(slots))))
        change = removal(ids[held], self.entry.stride)
        return table.changed(change, 0, self.updated_at, device)  # No reader skips version 0.

    def holds(self, ids: Int64s, version: int) -> NDArray[np.bool_]:
        return np.not_equal(addressing.find_ids(self.descriptor(), version, ids), MISSING)

    def sample_ids(self, count: int, version: int) -> Int64s:
        """Up to `count` ids of a keyed table, in hash order, which is as good as random."""
        found = np.empty(0, np.int64)
        updates = [] if self.update_slots is None else [self.update_slots]
        for indexes, free in (self._key_indexes(), EMPTY), (updates, 0):
            step = (2 * count + 1024) // max(len(indexes), 1) + 1
            for start in range(0, max(map(len, indexes), default=0), step):
                if len(found) >= count:
                    break
                some = np.concatenate([slots[start : start + step] for slots in indexes])
                ids = np.setdiff1d(some[some[:, 1] != free, 0], found)
                found = np.concatenate([found, ids[self.holds(ids, version)]])
        return found[:count]

    def _key_indexes(self) -> list[Int64s]:
        bases = self.mapped.bases.values() if self.mapped else ()
        indexes = [self.key_index, *(base.index for base in bases)]
        return [each for each in indexes if each is not None]

    def _slots_for(self, ids: int) -> Int64s:
        """An update index that this many ids fill to less than half."""
        if self.update_slots is not None and 2 * ids < len(self.update_slots):
            return self.update_slots
        return self._copy_slots(_index_size(ids))

    def _copy_slots(self, size: int) -> Int64s:
        slots = slabs.zeros((size, 2), np.int64)
        if self.update_slots is not None:
            addressing.copy_slots(index_of(self.update_slots), index_of(slots))
        return slots


def _index_size(ids: int) -> int:
    return 4 * ids + 64
