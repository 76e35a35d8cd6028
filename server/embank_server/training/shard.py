"""The part of one table that one rank holds, and which of its rows the store lacks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from embank.arrays import as_values
from embank_server.training.dirty_rows import DirtyRows, Int64s
from embank_server.training.slots import NO_IDS, Slots

_SAMPLE_ROWS = 128
_UNSTEPPED_IDS = 1 << 20


@dataclass(frozen=True)
class Extent:
    """Where a shard lies in its table."""

    table: str
    shape: tuple[int, int]  # Of the whole table.
    rows: range
    columns: range
    replicated: bool  # Every rank that has it has the same values.


class Changes(NamedTuple):
    """What has changed in a shard. Rows count from the start of the table, and ascend."""

    rows: Int64s
    ids: Int64s  # Of `rows`, with managed collisions.
    evicted: Int64s = NO_IDS
    moved: Int64s = NO_IDS  # Sampled rows that have changed, whether marked or not.


class Shard:
    """One rank's part of one table.

    `weights()` gives its current values. `parameter` is what a torch optimizer would hold, or
    None if the backward pass itself updates the rows.
    """

    def __init__(
        self, extent: Extent, weights: Callable[[], torch.Tensor], parameter: torch.Tensor | None
    ) -> None:
        self.extent, self.parameter, self._weights = extent, parameter, weights
        self.marks = DirtyRows(len(extent.rows), weights().device)
        self.slots: Slots | None = None
        self._unstepped: list[torch.Tensor] = []
        self._unstepped_ids = 0
        self._sent_before_step = self._saw_lookup = False
        self._random = np.random.default_rng(0)
        self._sample = NO_IDS
        self._sampled = self._bytes_of(NO_IDS)

    def on_gradient(self, rows: torch.Tensor) -> None:
        """The backward pass has reached a lookup of these rows."""
        self.marks.add(rows)
        self._saw_lookup = True
        if self.parameter is None:
            return
        self._unstepped.append(rows.clone())
        self._unstepped_ids += len(rows)
        if self._unstepped_ids > 2 * len(self.extent.rows) + _UNSTEPPED_IDS:  # No optimizer steps.
            self._unstepped = [torch.cat(self._unstepped).unique()]
            self._unstepped_ids = len(self._unstepped[0])

    def on_parameter_gradient(self, gradient: torch.Tensor) -> None:
        """Searches the gradient for its rows if no hook saw the lookup, as in compiled code."""
        if not self._saw_lookup:
            is_sparse = gradient.is_sparse
            self.on_gradient(
                gradient._indices()[0] if is_sparse else gradient.any(1).nonzero()[:, 0]
            )
        self._saw_lookup = False

    def on_step(self) -> None:
        """Marks again the rows that were sent between their gradient and this optimizer step."""
        if self._sent_before_step:
            self.marks.add(torch.cat(self._unstepped))
        self._unstepped, self._unstepped_ids, self._sent_before_step = [], 0, False

    def read(self, rows: Int64s) -> NDArray[Any]:
        return self._values(rows - self.extent.rows.start)

    def keys(self) -> Changes:
        """Every row that has an id, in a shard with managed collisions."""
        assert self.slots
        rows, ids = self.slots.owned(np.arange(len(self.extent.rows)))
        return Changes(rows + self.extent.rows.start, ids)

    def changes(self) -> Changes:
        start, marked = self.extent.rows.start, self.marks.rows()
        moved = self._sample[(self._bytes_of(self._sample) != self._sampled).any(axis=1)]
        if not self.slots:
            return Changes(marked + start, NO_IDS, moved=moved + start)
        rows, ids = self.slots.owned(marked)
        moved, _ = self.slots.owned(moved)
        return Changes(rows + start, ids, self.slots.evicted(marked, ids), moved + start)

    def mark_served(self, whole: bool) -> None:
        """The store now has the marked rows, or the `whole` shard."""
        marked = self.marks.rows()
        if self.slots:
            self.slots.mark_served(None if whole else marked)
        self.marks.clear()
        self._sent_before_step = bool(self._unstepped)
        # Momentum moves the rows that were trained last, and weight decay moves any.
        recent, anywhere = (
            self._random.choice(count, min(count, _SAMPLE_ROWS), replace=False)
            for count in (len(marked), len(self.extent.rows))
        )
        self._sample = np.concatenate([marked[recent], anywhere])
        self._sampled = self._bytes_of(self._sample)

    def _values(self, rows: Int64s) -> NDArray[Any]:
        weights = self._weights().detach()
        picked = weights.index_select(0, torch.from_numpy(rows).to(weights.device))
        return as_values(picked.cpu(), f"the rows of table {self.extent.table!r}")

    def _bytes_of(self, rows: Int64s) -> NDArray[np.uint8]:
        return self._values(rows).view(np.uint8)
