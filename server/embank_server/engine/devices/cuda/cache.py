"""Caches on the GPU the most requested rows of the tables that stay in host memory.

A cache copies rows of one base, which never changes, and is consulted only for ids that have not
been updated. So it cannot be stale: it can only be replaced by a better one.
"""

from collections import deque
from dataclasses import replace

import numpy as np

from embank_server.engine.devices.cuda import hot_rows
from embank_server.engine.devices.cuda.bases import Bases, Cache, Location
from embank_server.engine.devices.cuda.memory import TableMemory
from embank_server.engine.devices.cuda.streams import UPLOAD_CHUNK_BYTES
from embank_server.engine.devices.device import Int64s
from embank_server.store.tables.key_index import EMPTY, SLOT_BYTES, build_index, find_rows

_SAMPLES_A_ROUND = 1 << 20
_INDEX_BYTES = SLOT_BYTES * 3 // 2  # For each row.
_WORTH_A_REBUILD = 0.005  # Of the hit rate.


class HotRows:
    """Samples the requested ids, and rebuilds the caches from their counts.

    Batches give it samples while `wanted` is above 0. One other thread calls `rebuild`.
    """

    def __init__(self, bases: Bases, memory: TableMemory, size_bytes: int | None) -> None:
        self._bases, self._memory, self._size_bytes = bases, memory, size_bytes
        self._counts: dict[str, hot_rows.Counts] = {}  # By name, so that they outlast a swap.
        self._samples: deque[Int64s] = deque()
        self.wanted = 0 if size_bytes == 0 else _SAMPLES_A_ROUND

    def add_sample(self, sample: Int64s) -> None:
        """Rows of (a base's number, an id)."""
        self.wanted -= len(sample)
        self._samples.append(sample)

    def rebuild(self) -> None:
        if self._size_bytes == 0:
            return
        with self._bases.changing:
            self._bases.update({})
            if not self._bases.directory.on_host:
                self._counts, self.wanted = {}, _SAMPLES_A_ROUND
                self._samples.clear()
                return
            room = self._memory.room_bytes() + self._bases.directory.cached_bytes
            # The default leaves room for the next cache beside the last, and for updated rows.
            room = room // 3 if self._size_bytes is None else min(self._size_bytes, room)
            for number, ids in self._choose(max(room, 1)).items():
                self._replace(number, ids)

    def _choose(self, room_bytes: int) -> dict[int, Int64s]:
        """The ids to cache of each base, or nothing if the caches are good as they are."""
        locations = self._bases.directory.on_host
        newest = {locations[number].table: number for number in sorted(locations)}
        before = {name: each for name, each in self._counts.items() if name in newest}
        for name, each in before.items():  # A swap may have changed the table's ids and its rows.
            location = locations[newest[name]]
            if location.cache is None or each.row_bytes != _row_bytes(location):
                known = _base_rows(location, each.ids) != EMPTY
                before[name] = hot_rows.Counts(
                    each.ids[known], each.counts[known], _row_bytes(location)
                )
        self._counts = counts = hot_rows.recounted(before, self._take_samples(newest), room_bytes)

        best = {name: each.ids for name, each in hot_rows.hottest(counts, room_bytes).items()}
        now = {name: cache.ids for name, n in newest.items() if (cache := locations[n].cache)}
        gain = hot_rows.hit_rate(counts, best) - hot_rows.hit_rate(counts, now)
        if gain < _WORTH_A_REBUILD:
            return {}
        chosen = {number: np.empty(0, np.int64) for number in locations}
        chosen |= {newest[name]: ids for name, ids in best.items()}

        def growth(number: int) -> int:
            cache = locations[number].cache
            return len(chosen[number]) - (len(cache.ids) if cache else 0)

        return {number: chosen[number] for number in sorted(chosen, key=growth)}

    def _take_samples(self, newest: dict[str, int]) -> dict[str, hot_rows.Counts]:
        parts = [self._samples.popleft() for _ in range(len(self._samples))]
        self.wanted = _SAMPLES_A_ROUND
        numbers, ids = np.concatenate([np.empty((0, 2), np.int64), *parts]).T
        order = np.argsort(numbers, kind="stable")
        numbers, ids, samples = numbers[order], ids[order], {}
        for name, number in newest.items():
            location = self._bases.directory.locations[number]
            own = ids[slice(*np.searchsorted(numbers, [number, number + 1]))]
            if len(own):
                own = own[_base_rows(location, own) != EMPTY]
                samples[name] = hot_rows.sample_of(own, _row_bytes(location))
        return samples

    def _replace(self, number: int, ids: Int64s) -> None:
        if (location := self._bases.without_cache(number)) is None:
            return
        rows = _base_rows(location, ids)
        ids, rows = ids[rows != EMPTY], rows[rows != EMPTY]
        cache = self._copy(location, ids, rows) if len(ids) else None
        self._bases.update({number: replace(location, cache=cache)})
        if cache is None and len(ids):  # It did not fit beside the old one.
            self._bases.update({number: replace(location, cache=self._copy(location, ids, rows))})

    def _copy(self, location: Location, ids: Int64s, rows: Int64s) -> Cache | None:
        index, stride = build_index(location.table, [ids]), location.shape[1]
        if (block := self._memory.on_gpu(len(ids) * stride + index.nbytes)) is None:
            return None
        source, step = location.host_rows(), max(UPLOAD_CHUNK_BYTES // stride, 1)
        for start in range(0, len(rows), step):
            block.write(start * stride, source[rows[start : start + step]])
        block.write(len(ids) * stride, index)
        return Cache(ids, block, len(ids) * stride, len(index))


def _row_bytes(location: Location) -> int:
    return location.shape[1] + _INDEX_BYTES


def _base_rows(location: Location, ids: Int64s) -> Int64s:
    """The row of each id, or EMPTY."""
    if location.key_index is not None:
        return find_rows(location.key_index, ids)
    return np.where((ids >= 0) & (ids < location.shape[0]), ids, EMPTY)
