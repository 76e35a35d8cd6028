"""Keyed tables: which id owns each row of a shard, and how that differs from the store."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank_server.training.changes.dirty_rows import NO_IDS, Int64s
from embank_server.training.changes.fingerprints import resized

_SORTED_FREE = 2**63 - 1
_HASHED_FREE = -1


class RowIds(NamedTuple):
    """The id of each row. Nothing changes these tensors once they are made."""

    ids: Tensor  # int64 [rows]
    owned: Tensor  # bool [rows]: whether the row has an id at all.


def hashed_ids(module: Any) -> RowIds:
    """Those of a HashZchManagedCollisionModule."""
    ids = module._hash_zch_identities.detach().view(-1).to(torch.int64, copy=True)
    return RowIds(ids, ids != _HASHED_FREE)


def sorted_ids(module: Any, fallback_id: int | None) -> RowIds:
    """Those of an MCHManagedCollisionModule, which maps ids to rows.

    `fallback_id` is given the last row, where the module sends the ids that it does not know.
    """
    ids = torch.full_like(module._mch_sorted_raw_ids, _SORTED_FREE)
    rows = module._mch_remapped_ids_mapping - module._output_global_offset
    ids[rows] = module._mch_sorted_raw_ids
    owned = ids != _SORTED_FREE
    ids[-1], owned[-1] = fallback_id or 0, fallback_id is not None
    return RowIds(ids, owned)


class Owners:
    """The ids at the last `refresh`, and those that have lost their row since the last write.

    A flush that fails may have been committed, so an id that only it has seen counts too.
    """

    def __init__(self) -> None:
        self._now: RowIds | None = None
        self.former = NO_IDS

    def refresh(self, now: RowIds) -> Tensor:
        """Returns the rows that have a new owner."""
        before, self._now = self._now or now, now
        rows, device = len(now.ids), now.ids.device
        length = max(rows, len(before.ids))
        old, new = (
            RowIds(
                resized(each.ids.to(device), length, 0), resized(each.owned.to(device), length, 0)
            )
            for each in (before, now)
        )
        differs = (old.ids != new.ids) | (old.owned != new.owned)
        self.former = np.union1d(self.former, old.ids[differs & old.owned].cpu().numpy())
        return (differs & new.owned).nonzero()[:, 0]

    def of(self, rows: Int64s) -> tuple[Int64s, Int64s]:
        """Those of the rows that have an id, and their ids."""
        assert self._now
        places = torch.from_numpy(rows).to(self._now.ids.device)
        ids, owned = (each[places].cpu().numpy() for each in self._now)
        return rows[owned], ids[owned]

    def mark_served(self) -> None:
        self.former = NO_IDS
