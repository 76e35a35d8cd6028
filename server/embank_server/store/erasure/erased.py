"""The ids that have been erased from a store, and the files that list them.

An erased id has a version. Any row for it that was written before that version is hidden for ever,
whichever version is read. Until the id is lifted, no new row for it is written either.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from embank_server.store.files import parsing
from embank_server.store.log.changes import Change
from embank_server.store.log.commits import ErasureFile, StoredFile
from embank_server.store.tables.files import Tensor, read_tensors, write_tensors
from embank_server.store.tables.mappings import MappedFile
from embank_server.store.tables.sources import Chunk, RowSource

Int64s = NDArray[np.int64]


class IdList(NamedTuple):
    """What one erasure file holds: four columns of the same length."""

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


def write_list(folder: Path, listed: IdList) -> StoredFile:
    columns = [Tensor(name, "I64", (), [column]) for name, column in listed._asdict().items()]
    return write_tensors(folder, columns, {})


def read_list(file: MappedFile, entry: ErasureFile) -> IdList:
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
    """The erasures that apply to one table, or that were made with one glob. False if none do."""

    def __init__(self, lists: Sequence[tuple[ErasureFile, IdList]]) -> None:
        """Oldest first."""
        self._lists = lists

    def __bool__(self) -> bool:
        return bool(self._lists)

    def after(self, version: int) -> Int64s:
        """The ids whose rows are hidden if they were written by `version`, ascending."""
        parts = [each.ids[each.versions > version] for each in self._newer_than(version)]
        return np.unique(np.concatenate([np.empty(0, np.int64), *parts]))

    def first_time_after(self, version: int) -> float | None:
        """When the first erasure after `version` was made, if any was."""
        times = (each.times_ms[each.versions > version] for each in self._newer_than(version))
        return min((int(each.min()) / 1000 for each in times if len(each)), default=None)

    def newest_shared_with(self, other: "Erased") -> int:
        """The version of the last erasure that a copy of the store has too, or 0."""
        return max((version for version, _ in self._commits() & other._commits()), default=0)

    def _commits(self) -> set[tuple[int, int]]:
        """Each erasure's version, and its time, which tells it from that of a diverged copy."""
        commits: set[tuple[int, int]] = set()
        for _, each in self._lists:
            versions, first = np.unique(each.versions, return_index=True)
            commits.update(zip(versions.tolist(), each.times_ms[first].tolist(), strict=True))
        return commits

    def hides(self, ids: Int64s, written_by: int) -> NDArray[np.bool_]:
        hidden = np.zeros(len(ids), bool)
        for each in self._newer_than(written_by):
            found, places = locate(each.ids, ids)
            hidden[found] |= each.versions[places] > written_by
        return hidden

    def bans(self, ids: Int64s) -> NDArray[np.bool_]:
        """Which of the ids may not be written."""
        by_glob: dict[str, NDArray[np.bool_]] = {}
        for entry, each in self._lists:
            found, places = locate(each.ids, ids)
            banned = by_glob.setdefault(entry.glob, np.zeros(len(ids), bool))
            banned[found] = each.lifted[places] == 0
        return reduce(np.logical_or, by_glob.values(), np.zeros(len(ids), bool))

    def hide_in(self, change: Change, written_by: int, keyed: bool) -> Change:
        """What is left of an upsert or a patch. In a dense table the row becomes zeros."""
        if not self or not (hidden := self.hides(change.ids, written_by)).any():
            return change
        if not keyed:
            return change._replace(rows=change.rows * ~hidden[:, None])
        deleted = np.concatenate([change.deleted, change.ids[hidden]])
        return Change(change.ids[~hidden], change.rows[~hidden], deleted)

    def _newer_than(self, version: int) -> list[IdList]:
        return [each for entry, each in self._lists if entry.version > version]


class ErasureFilter:
    """Takes the banned ids' rows out of a table on its way into the store."""

    def __init__(self, erased: Erased, written_by: int | None = None) -> None:
        """Rows that the store itself held at `written_by` also lose the ids lifted since."""
        self._erased, self._written_by = erased, written_by
        self._removed: list[NDArray[np.intp]] = [np.empty(0, np.intp)]
        self.dropped = 0

    def apply(self, source: RowSource) -> RowSource:
        if not self._erased:
            return source
        return replace(source, chunks=self._chunks(source), rows=None)

    def row_in_source(self, row: int) -> int:
        """The number that a row which got through had before."""
        removed = np.concatenate(self._removed)
        return row + int(np.searchsorted(removed - np.arange(len(removed)), row, side="right"))

    def _chunks(self, source: RowSource) -> Iterator[Chunk]:
        start = 0
        for rows, keys in source.chunks:
            ids = np.arange(start, start + len(rows)) if keys is None else keys
            gone = self._erased.bans(ids)
            if self._written_by is not None:
                gone |= self._erased.hides(ids, self._written_by)
            self.dropped += int(gone.sum())
            if not gone.any():
                yield Chunk(rows, keys)
            elif keys is None:
                yield Chunk(rows * ~gone[:, None])
            else:
                self._removed.append(start + np.flatnonzero(gone))
                yield Chunk(rows[~gone], keys[~gone])
            start += len(rows)
