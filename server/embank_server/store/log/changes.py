"""What upserts do to one table, and the sum of several of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_FOLD_BYTES = 32 << 20
_CHANGE_OVERHEAD_BYTES = 512  # Of its Python objects.


class Change(NamedTuple):
    """The rows written to one table, and the ids deleted from it.

    No id occurs twice, within or across `ids` and `deleted`. The arrays may be read-only.
    Only an erasure deletes from a dense table.
    """

    ids: NDArray[np.int64]
    rows: NDArray[np.uint8]  # [ids, stride], in the table's format.
    deleted: NDArray[np.int64]

    @property
    def size_bytes(self) -> int:
        return self.ids.nbytes + self.rows.nbytes + self.deleted.nbytes

    def deleting(self, written: NDArray[np.bool_]) -> "Change":
        """The change that deletes these of its `ids` instead."""
        if not written.any():
            return self
        deleted = np.concatenate([self.deleted, self.ids[written]])
        return Change(self.ids[~written], self.rows[~written], deleted)


def merge(commits: Iterable[Mapping[str, Change]]) -> dict[str, Change]:
    """For each table, the one change that has the effect of all its changes, in their order.

    Memory follows the number of distinct ids, however often each is written.
    """
    waiting: dict[str, list[Change]] = defaultdict(list)
    waiting_bytes = merged_bytes = 0
    for changes in commits:
        if waiting_bytes > max(_FOLD_BYTES, merged_bytes):
            for each in waiting.values():
                each[:] = [last_wins(each)]
            waiting_bytes, merged_bytes = 0, sum(each[0].size_bytes for each in waiting.values())
        for name, change in changes.items():
            # A view would keep the whole commit in memory.
            waiting[name].append(Change._make(part.copy() for part in change))
            waiting_bytes += change.size_bytes + _CHANGE_OVERHEAD_BYTES
    return {name: last_wins(waiting.pop(name)) for name in list(waiting)}


def no_change(stride: int) -> Change:
    return Change(np.empty(0, np.int64), np.empty((0, stride), np.uint8), np.empty(0, np.int64))


def removal(ids: NDArray[np.int64], stride: int) -> Change:
    return no_change(stride)._replace(deleted=ids)


def last_wins(changes: Sequence[Change]) -> Change:
    """The sum of a few changes to one table, which may also repeat an id within themselves."""
    parts = [part for change in changes for part in (change.ids, change.deleted)]
    ids = np.concatenate(parts)
    written = np.repeat([True, False] * len(changes), [len(part) for part in parts])
    is_last = np.zeros(len(ids), bool)
    is_last[len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]] = True
    rows = np.concatenate([change.rows for change in changes])
    return Change(
        ids[is_last & written], rows.compress(is_last[written], axis=0), ids[is_last & ~written]
    )
