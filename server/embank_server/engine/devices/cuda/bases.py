"""Where each table's base rows are: on the GPU, or in host memory behind a cache on the GPU.

A base never changes, but it may move to the GPU, and its cache is replaced. So a snapshot knows it
only by a number, and a batch looks that up in a `Directory`, which it holds until it is done.
"""

import itertools
import logging
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from embank_kernels.records import Record, Span
from embank_server.engine.devices.cuda.memory import Block, TableMemory
from embank_server.engine.devices.device import Int64s, Placement
from embank_server.engine.tables.descriptors import Index
from embank_server.store.names import matches

log = logging.getLogger(__name__)


class Whereabouts(Record):
    """A `Location` as kernels read it. An address is 0 for what the base does not have."""

    number: int
    is_on_host: bool
    rows: int
    key_slots: int
    cached_rows: int
    cache: Index


class Cache(NamedTuple):
    """Copies of some rows of one base, as a small keyed table: its rows, then its key index."""

    ids: Int64s
    block: Block
    index_at: int
    capacity: int


@dataclass(frozen=True)
class Location:
    """The memory of one base."""

    table: str
    shape: tuple[int, ...]  # Of its rows, in bytes.
    rows: Block
    key_index: Int64s | None  # The host's own.
    key_slots: Block | None
    cache: Cache | None = None

    def host_rows(self) -> NDArray[np.uint8]:
        count, stride = self.shape
        return self.rows.memory.numpy()[: count * stride].reshape(count, stride)

    def whereabouts(self, number: int) -> Whereabouts:
        found = Whereabouts(number=number, is_on_host=self.rows.placement != "gpu")
        found.rows, found.key_slots = (
            self.rows.address,
            self.key_slots.address if self.key_slots else 0,
        )
        if cache := self.cache:
            found.cached_rows = cache.block.address
            found.cache = Index(slots=cache.block.address + cache.index_at, capacity=cache.capacity)
        return found


class Directory:
    """The location of every base at one moment.

    Never changes, and keeps alive all the memory that `whereabouts` points to.
    """

    def __init__(self, locations: Mapping[int, Location]) -> None:
        self.locations = locations
        self.on_host = {
            n: location for n, location in locations.items() if location.rows.placement != "gpu"
        }
        in_order = [locations[number].whereabouts(number) for number in sorted(locations)]
        self.whereabouts = Span.of(Whereabouts, in_order)

    @property
    def cached_bytes(self) -> int:
        return sum(
            location.cache.block.size_bytes for location in self.on_host.values() if location.cache
        )


class _Base:
    """The `Region` of a base. Its `address` is its number."""

    def __init__(self, number: int, bases: "Bases") -> None:
        self.address, self._bases = number, bases

    @property
    def placement(self) -> Placement:
        return self._bases.directory.locations[self.address].rows.placement

    def write(self, offset: int, rows: NDArray[np.uint8]) -> None:
        raise AssertionError("a base is never written to")


class Bases:
    """Places bases on the GPU or on the host, and moves them between the two.

    Any thread may read `directory`, which has every base that is still referenced.
    """

    def __init__(self, name: str, memory: TableMemory, host_tables: Sequence[str]) -> None:
        self.directory = Directory({})
        self.changing = threading.RLock()
        self._name, self._memory, self._host_tables = name, memory, host_tables
        self._numbers = itertools.count(1)
        self._living: weakref.WeakValueDictionary[int, _Base] = weakref.WeakValueDictionary()

    def place(self, table: str, rows: NDArray[np.uint8], key_index: Int64s | None) -> _Base:
        with self.changing:
            self.update({})
            self._memory.release(thoroughly=True)
            location = None if self._is_named(table) else self._on_gpu(table, rows, key_index, None)
            location = location or self._on_host(table, rows, key_index)
            base = _Base(next(self._numbers), self)
            self._living[base.address] = base
            self.update({base.address: location})
        return base

    def bring_back(self) -> None:
        """Moves the tables that were too large to the GPU, if there is room for them by now. That
        is so soon after a swap or a compaction, when the table's old base has been let go."""
        with self.changing:
            self.update({})
            for number in sorted(self.directory.on_host, reverse=True):
                old = self.without_cache(number)
                if old is None or self._is_named(old.table):
                    continue
                if location := self._on_gpu(
                    old.table, old.host_rows(), old.key_index, old.key_slots
                ):
                    self.update({number: location})
                    log.info("table %r has moved to %s", old.table, self._name)

    def without_cache(self, number: int) -> Location | None:
        """None if the base is gone."""
        location = self.directory.locations.get(number)
        return location and replace(location, cache=None)

    def update(self, changed: Mapping[int, Location]) -> None:
        """Also forgets the bases that are gone. The caller holds `changing`."""
        locations = {**self.directory.locations, **changed}
        living = {
            number: location for number, location in locations.items() if number in self._living
        }
        if changed or len(living) < len(locations):
            self.directory = Directory(living)

    def drop_caches(self) -> None:
        """Returns when the batches that read them have ended, or after a second."""
        is_unread = threading.Event()
        weakref.finalize(self.directory, is_unread.set)
        self.update(
            {n: replace(location, cache=None) for n, location in self.directory.on_host.items()}
        )
        is_unread.wait(1)

    def _is_named(self, table: str) -> bool:
        return any(matches(table, glob) for glob in self._host_tables)

    def _on_gpu(
        self, table: str, rows: NDArray[np.uint8], key_index: Int64s | None, slots: Block | None
    ) -> Location | None:
        """None if it does not fit. Whole tables come before caches."""
        memory, slots = self._memory, slots if slots and slots.placement == "gpu" else None
        needed = rows.size + (0 if key_index is None or slots else key_index.nbytes)
        memory.release()
        if (room := memory.room_bytes()) < needed <= room + self.directory.cached_bytes:
            self.drop_caches()
        elif needed > room:
            return None
        if (block := memory.on_gpu(rows.size)) is None:
            return None
        block.write(0, rows)
        if key_index is not None and slots is None:
            slots = memory.anywhere(key_index.nbytes)
            slots.write(0, key_index)
        return Location(table, rows.shape, block, key_index, slots)

    def _on_host(self, table: str, rows: NDArray[np.uint8], key_index: Int64s | None) -> Location:
        memory, slots = self._memory, None
        block = memory.on_host(rows.size)
        if not self._is_named(table):
            what = f"{table!r} ({rows.size / 1e6:,.1f} MB)"
            log.warning("table %s does not fit on %s and waits in host memory", what, self._name)
        block.write(0, rows)
        if key_index is not None:  # It must leave room for a cache, whose hits do not need it.
            fits = 2 * key_index.nbytes <= memory.room_bytes()
            slots = (memory.anywhere if fits else memory.on_host)(key_index.nbytes)
            slots.write(0, key_index)
        return Location(table, rows.shape, block, key_index, slots)
