"""The part of one table that one rank holds, and which of its rows the store lacks."""

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from embank.inputs.arrays import as_values
from embank_server.training.changes.dirty_rows import NO_IDS, Int64s
from embank_server.training.changes.fingerprints import Fingerprints
from embank_server.training.changes.lookups import Lookups
from embank_server.training.owners import Owners, RowIds

_numbers = count()


class Shape(NamedTuple):
    """Of a whole table."""

    rows: int
    dim: int
    keyed: bool = False
    string_ids: bool | None = None  # Whether its ids are hashes of strings, if that is known.


class Extent(NamedTuple):
    """Where a shard lies in its table."""

    table: str
    shape: Shape
    rows: range
    columns: range
    replicated: bool  # Every rank that has it has the same values.
    has_fallback_row: bool = False


class Holding(NamedTuple):
    """What the model holds of a table at present."""

    extent: Extent
    weights: torch.Tensor
    read_ids: Callable[[], RowIds] | None  # If the table is keyed.


class Changes(NamedTuple):
    """What has changed in a shard. Rows count from the start of the table, and ascend."""

    rows: Int64s
    ids: Int64s  # Of `rows`. In a dense table they are the same.
    former: Int64s = NO_IDS  # Ids that have lost their row.


class Shard:
    """One rank's part of one table. It outlives a change of the layer, whose `holding` it gets."""

    def __init__(self, holding: Holding, changed: Fingerprints | Lookups) -> None:
        self.number = next(_numbers)
        self.holding = holding
        self._changed, self._owners = changed, Owners()

    def refresh(self) -> bool:
        """Looks for changes. True if it finds signs of a write whose rows it cannot tell."""
        self._changed.refresh(self.holding.weights)
        if self.holding.read_ids:
            self._changed.add(self._owners.refresh(self.holding.read_ids()))
        return self._changed.missed_a_write

    def changes(self) -> Changes:
        return self._with_ids(self._changed.rows())

    def everything(self) -> Changes:
        return self._with_ids(np.arange(len(self.holding.weights)))

    def read(self, rows: Int64s) -> NDArray[Any]:
        picked = self.holding.weights.detach().index_select(0, self._own(rows))
        return as_values(picked.cpu(), f"the rows of table {self.holding.extent.table!r}")

    def mark_served(self, but_for: Int64s) -> None:
        """The store now has the shard as it was at the last `refresh`, but for these rows."""
        self._changed.mark_served()
        self._owners.mark_served()
        self._changed.add(self._own(but_for))

    def close(self) -> None:
        self._changed.close()

    def _own(self, rows: Int64s) -> torch.Tensor:
        extent, weights, _ = self.holding
        return torch.from_numpy(rows - extent.rows.start).to(weights.device)

    def _with_ids(self, own: Int64s) -> Changes:
        start = self.holding.extent.rows.start
        if not self.holding.read_ids:
            own += start
            return Changes(own, own)
        own, ids = self._owners.of(own)
        return Changes(own + start, ids, self._owners.former)
