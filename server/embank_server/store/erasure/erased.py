"""The ids that have been erased from a store, and the lists that hold them.

An erased id has a version. Any row for it that was written before that version is hidden for ever,
whichever version is read. Until the id is lifted, no new row for it is written either.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from embank_server.store.files import parsing
from embank_server.store.log.changes import Change
from embank_server.store.log.commits import ErasureList, StoredFile
from embank_server.store.tables.files import Tensor, read_tensors, write_tensors
from embank_server.store.tables.mappings import MappedFile
from embank_server.store.tables.sources import Chunk, RowSource

Int64s = NDArray[np.int64]

_NO_IDS = np.empty(0, np.int64)


class IdList(NamedTuple):
    """What an `ErasureList` holds: four columns of the same length."""

    ids: Int64s  # Ascending.
    versions: Int64s  # That erased them.
    times_ms: Int64s  # Unix time of those versions.
    lifted: Int64s  # 1 if the id may be written again.

    def pick(self, rows: NDArray[np.bool_] | NDArray[np.intp]) -> "IdList":
        return IdList._make(column[rows] for column in self)


def locate(ascending: Int64s, ids: Int64s) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
    """Which of `ids` are in `ascending`, and where those are."""
    if not len(ascending):
        return np.zeros(len(ids), bool), np.empty(0, np.intp)
    places = np.minimum(np.searchsorted(ascending, ids), len(ascending) - 1)
    found = ascending[places] == ids
    return found, places[found]


def newest_wins(lists: Sequence[IdList]) -> IdList:
    """One list in place of several of the same glob, which come oldest first."""
    joined = IdList._make(np.concatenate(column) for column in zip(*lists[::-1], strict=True))
    return joined.pick(np.unique(joined.ids, return_index=True)[1])


def digest_of(ids: Int64s) -> int:
    """The sum of their hashes, so that the digests of separate lists add up, modulo 2**64."""
    mixed = (ids.view(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
    return int((mixed ^ mixed >> np.uint64(32)).sum())


def write_list(folder: Path, listed: IdList) -> StoredFile:
    columns = [Tensor(name, "I64", (), [column]) for name, column in listed._asdict().items()]
    return write_tensors(folder, columns, {})


def read_list(file: MappedFile, entry: ErasureList) -> IdList:
    """A copy, since no lease guards the file."""
    tensors = read_tensors(file)
    with parsing(file.path):
        listed = IdList._make(tensors[name].copy() for name in IdList._fields)
        if any(
            (column.dtype, column.shape) != (np.dtype(np.int64), (entry.ids,)) for column in listed
        ):
            raise ValueError(f"each column must be int64 [{entry.ids}]")
        if (listed.ids[1:] <= listed.ids[:-1]).any():
            raise ValueError("the ids must ascend")
    return listed


class Erased:
    """The erasures that apply to one table, or that were made with one glob. False if none do.

    It reads a list only once an answer depends on it. An answer about old rows that depends on a
    lost list is an error.
    """

    def __init__(self, lists: Sequence[ErasureList], read: Callable[[ErasureList], IdList]) -> None:
        """Each glob's oldest come first."""
        self.lists, self._read = lists, cache(read)
        self._known = [each for each in lists if not each.is_lost]

    def __bool__(self) -> bool:
        return bool(self.lists)

    def after(self, version: int) -> Int64s:
        """The ids whose rows are hidden if they were written by `version`, ascending."""
        parts = [each.ids[each.versions > version] for each in self._newer_than(version)]
        return np.unique(np.concatenate([_NO_IDS, *parts]))

    def listed(self) -> IdList:
        """The last word on every id that is known."""
        return newest_wins([IdList._make([_NO_IDS] * 4), *map(self._read, self._known)])

    def first_time_after(self, version: int) -> float | None:
        """When the first erasure after `version` was made, if any was."""
        newer = [each for each in self.lists if each.version > version]
        times = [each.time for each in newer if each.is_lost]
        for listed in (self._read(each) for each in newer if not each.is_lost):
            if len(later := listed.times_ms[listed.versions > version]):
                times.append(int(later.min()) / 1000)
        return min(times, default=None)

    def first_after(self, version: int) -> int | None:
        """The version of the first erasure after `version`, if there is one."""
        newer = [each for each in self.lists if each.version > version]
        firsts = [each.version for each in newer if each.is_lost]
        for listed in (self._read(each) for each in newer if not each.is_lost):
            if len(later := listed.versions[listed.versions > version]):
                firsts.append(int(later.min()))
        return min(firsts, default=None)

    def newest_shared_with(self, other: "Erased") -> int:
        """The version of the last erasure that a copy of the store has too, or 0."""
        return max((version for version, _ in self._commits() & other._commits()), default=0)

    def _commits(self) -> set[tuple[int, int]]:
        """Each erasure's version, and its time, which tells it from that of a diverged copy."""
        commits: set[tuple[int, int]] = set()
        for each in map(self._read, self._known):
            versions, first = np.unique(each.versions, return_index=True)
            commits.update(zip(versions.tolist(), each.times_ms[first].tolist(), strict=True))
        return commits

    def hides(self, ids: Int64s, written_by: int | Int64s) -> NDArray[np.bool_]:
        """`written_by` is the version of all their rows, or of each."""
        hidden, versions = np.zeros(len(ids), bool), np.broadcast_to(written_by, len(ids))
        for each in self._newer_than(int(np.min(written_by))):
            found, places = locate(each.ids, ids)
            hidden[found] |= each.versions[places] > versions[found]
        return hidden

    def has(self, ids: Int64s) -> NDArray[np.bool_]:
        """Which of the ids were ever erased, even if they have been lifted."""
        found = (locate(self._read(each).ids, ids)[0] for each in self._known)
        return reduce(np.logical_or, found, np.zeros(len(ids), bool))

    def bans(self, ids: Int64s) -> NDArray[np.bool_]:
        """Which of the ids may not be written."""
        by_glob: dict[str, NDArray[np.bool_]] = {}
        for entry in self._known:
            found, places = locate((each := self._read(entry)).ids, ids)
            banned = by_glob.setdefault(entry.glob, np.zeros(len(ids), bool))
            banned[found] = each.lifted[places] == 0
        return reduce(np.logical_or, by_glob.values(), np.zeros(len(ids), bool))

    def hide_in(self, change: Change, written_by: int) -> Change:
        """What is left of an upsert or a patch."""
        return change.deleting(self.hides(change.ids, written_by)) if self else change

    def _newer_than(self, version: int) -> list[IdList]:
        return [self._read(each) for each in self.lists if each.version > version]


class ErasureFilter:
    """Takes the banned ids' rows out of a table on its way into the store."""

    def __init__(self, erased: Erased | None, written_by: int | None = None) -> None:
        """Rows that the store itself held at `written_by` also lose the ids lifted since."""
        self._erased, self._written_by = erased, written_by
        self._removed: list[NDArray[np.intp]] = [np.empty(0, np.intp)]
        self._zeroed = [_NO_IDS]
        self.dropped = 0
        if erased:
            erased.bans(_NO_IDS)  # Reads the lists now. In hours, they may have been pruned.

    def apply(self, source: RowSource) -> RowSource:
        if not self._erased:
            return source
        return replace(source, chunks=self._chunks(self._erased, source), rows=None)

    def zeroed(self, source: RowSource) -> Int64s:
        """Once a dense table has been read: the ids whose rows are zeros as they are erased."""
        return np.unique(np.concatenate([source.erased, *self._zeroed]))

    def row_in_source(self, row: int) -> int:
        """The number that a row which got through had before."""
        removed = np.concatenate(self._removed)
        return row + int(np.searchsorted(removed - np.arange(len(removed)), row, side="right"))

    def _chunks(self, erased: Erased, source: RowSource) -> Iterator[Chunk]:
        start = 0
        for rows, keys in source.chunks:
            ids = np.arange(start, start + len(rows)) if keys is None else keys
            gone = erased.bans(ids)
            if self._written_by is not None:
                gone |= erased.hides(ids, self._written_by)
            self.dropped += int(gone.sum())
            if not gone.any():
                yield Chunk(rows, keys)
            elif keys is None:
                self._zeroed.append(ids[gone])
                yield Chunk(rows * ~gone[:, None])
            else:
                self._removed.append(start + np.flatnonzero(gone))
                yield Chunk(rows[~gone], keys[~gone])
            start += len(rows)
