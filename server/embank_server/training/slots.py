"""Managed collisions: which id owns each row of a shard, now and in the store."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from embank_server.training.dirty_rows import DirtyRows, Int64s

NO_IDS: Int64s = np.empty(0, np.int64)


class Slots(ABC):
    """The id that owns each row of a shard.

    `free` stands in place of an id in a row that has none.
    """

    free: int

    def __init__(self, module: Any) -> None:
        self._module = module
        self._served = NO_IDS  # By row.
        self._in_doubt = NO_IDS  # Sent by flushes that failed, and so may have been committed.

    @abstractmethod
    def _owners(self) -> torch.Tensor:
        """The id in each row."""

    def owned(self, rows: Int64s) -> tuple[Int64s, Int64s]:
        """Those of the rows that have an id, and their ids."""
        ids = self._ids(rows)
        return rows[ids != self.free], ids[ids != self.free]

    def evicted(self, rows: Int64s, ids: Int64s) -> Int64s:
        """The ids to delete, when the marked `rows` are sent and now hold `ids`."""
        former = np.concatenate([self._served[rows], self._in_doubt])
        evicted = np.setdiff1d(former[former != self.free], ids)
        self._in_doubt = np.concatenate([evicted, ids])
        return evicted

    def mark_served(self, rows: Int64s | None) -> None:
        """The store now has these rows, or all, as they are."""
        if rows is None:
            self._served = self._owners().to("cpu", torch.int64, copy=True).numpy()
        else:
            self._served[rows] = self._ids(rows)
        self._in_doubt = NO_IDS

    def _ids(self, rows: Int64s) -> Int64s:
        owners = self._owners()
        return owners[torch.from_numpy(rows).to(owners.device)].to("cpu", torch.int64).numpy()


class HashedSlots(Slots):
    """The slots of a HashZchManagedCollisionModule. An id takes a row only in a lookup of it."""

    free = -1

    def _owners(self) -> torch.Tensor:
        identities: torch.Tensor = self._module._hash_zch_identities
        return identities.detach().view(-1)

    def is_admitting(self) -> bool:
        return bool(self._module.training)


class SortedSlots(Slots):
    """The slots of an MCHManagedCollisionModule. That maps ids to rows; this keeps the inverse.

    `fallback_id` is given the last row, where the module sends the ids that it does not know.
    """

    free = 2**63 - 1

    def __init__(self, module: Any, marks: DirtyRows, fallback_id: int | None) -> None:
        super().__init__(module)
        self._marks, self._fallback_id = marks, fallback_id
        self._by_row = torch.full_like(module._mch_sorted_raw_ids, self.free)
        self._seen: tuple[int, int] | None = None

    def _owners(self) -> torch.Tensor:
        return self._by_row

    def watch(self, undo: ExitStack) -> None:
        """Marks rows as they change owner, which may be long after the lookup of the new one."""
        if "_update_and_evict" not in vars(self._module):
            self._module._update_and_evict = _EvictionHook(self._module)
        hook = self._module._update_and_evict
        hook.listeners.append(self)
        undo.callback(hook.remove, self)

    def refresh(self) -> None:
        """Catches up with changes that no eviction made, such as loading a checkpoint."""
        if self._seen != self._edition():
            self._by_row = self._by_row.to(self._module._mch_sorted_raw_ids.device)
            self._copy(slice(None))
            if self._fallback_id is not None:
                self._by_row[-1] = self._fallback_id

    def admit(self, candidates: torch.Tensor) -> None:
        """Notes the rows that an eviction has given to any of these ids."""
        self._copy(torch.searchsorted(self._module._mch_sorted_raw_ids[:-1], candidates))

    def _copy(self, places: torch.Tensor | slice) -> None:
        ids = self._module._mch_sorted_raw_ids[places]
        rows = self._module._mch_remapped_ids_mapping[places] - self._module._output_global_offset
        changed = (self._by_row[rows] != ids) & (rows != len(self._by_row) - 1)
        self._by_row[rows[changed]] = ids[changed]
        self._marks.add(rows[changed])
        self._seen = self._edition()

    def _edition(self) -> tuple[int, int]:
        ids = self._module._mch_sorted_raw_ids
        return ids.data_ptr(), ids._version


class _EvictionHook:
    """Stands in for the module's eviction pass, which torch's hooks do not reach."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.listeners: list[SortedSlots] = []

    def __call__(self, candidates: torch.Tensor, *arguments: Any) -> None:
        for listener in self.listeners:
            listener.refresh()
        evict: Callable[..., None] = type(self._module)._update_and_evict
        evict(self._module, candidates, *arguments)
        for listener in self.listeners:
            listener.admit(candidates)

    def remove(self, listener: SortedSlots) -> None:
        self.listeners.remove(listener)
        if not self.listeners:
            del self._module._update_and_evict
