"""Finds the changed rows of a table too large to scan, by watching its fused TorchRec kernel.

Such a kernel updates rows in the backward pass of their lookup. TorchRec's own tracker is not used:
it keeps the ids of each batch, where flags have a fixed size, and counts evaluation too.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank_server.training.changes.dirty_rows import NO_IDS, DirtyRows, Int64s

# FBGEMM's optimizers that apply momentum and weight decay only to the rows that were looked up.
_LEAVE_OTHER_ROWS = {
    "sgd",
    "exact_sgd",
    "lars_sgd",
    "exact_adagrad",
    "exact_row_wise_adagrad",
    "adam",
    "partial_row_wise_adam",
    "lamb",
    "partial_row_wise_lamb",
}
_SAMPLE_ROWS = 128


def can_watch(kernel: Any) -> bool:
    optimizer = getattr(kernel.emb_module, "optimizer", None)  # A dense kernel has none.
    return str(optimizer) in _LEAVE_OTHER_ROWS


class Lookups:
    """The rows of one shard that have had a gradient or an eviction, or all after another write.

    Torch counts the other writes, such as that of `load_state_dict`, unless they go through
    `.data`. For those a sample of rows is compared, and `missed_a_write` says that it differed.

    `index` is the shard's place in the kernel. `collisions` is the sharded collection with managed
    collisions that holds the kernel, if there is one.
    """

    def __init__(self, kernel: Any, index: int, weights: Tensor, collisions: Any) -> None:
        tables = kernel.config.embedding_tables
        self.table: str = tables[index].name
        self.missed_a_write = False
        # A kernel takes the features of its tables one after another.
        self._first_feature = sum(table.num_features() for table in tables[:index])
        self._end_feature = self._first_feature + tables[index].num_features()
        self._weights, self._writes = weights, weights._version
        self._marks = DirtyRows(len(weights), weights.device)
        self._has_all_changed = False
        self._random = np.random.default_rng(0)
        self._sample, self._sampled = NO_IDS, self._bytes_of(NO_IDS)
        self._hooks = ExitStack()
        self._hooks.enter_context(kernel.register_forward_hook(self._after_lookup))
        if collisions is not None:
            self._hooks.callback(_Evictions.add(collisions, self).remove, self)

    def refresh(self, weights: Tensor) -> None:
        self._has_all_changed |= weights.data_ptr() != self._weights.data_ptr()
        self._weights = weights
        self.note_writes()
        if not self._has_all_changed:
            moved = self._sample[(self._bytes_of(self._sample) != self._sampled).any(axis=1)]
            self.missed_a_write = self._has_all_changed = not self._marks.has_all(moved)

    def note_writes(self) -> None:
        self._has_all_changed |= self._weights._version != self._writes
        self.ignore_writes()

    def ignore_writes(self) -> None:
        self._writes = self._weights._version

    def add(self, rows: Tensor) -> None:
        self._marks.add(rows)

    def rows(self) -> Int64s:
        return np.arange(len(self._weights)) if self._has_all_changed else self._marks.rows()

    def mark_served(self) -> None:
        marked = self._marks.rows()
        self._marks.clear()
        self.missed_a_write = self._has_all_changed = False
        recent, anywhere = (
            self._random.choice(count, min(count, _SAMPLE_ROWS), replace=False)
            for count in (len(marked), len(self._weights))
        )
        self._sample = np.concatenate([marked[recent], anywhere])
        self._sampled = self._bytes_of(self._sample)

    def close(self) -> None:
        self._hooks.close()

    def _after_lookup(self, kernel: Any, arguments: Any, output: Tensor) -> None:
        """The backward pass marks the rows, so a flush between the two passes misses none."""
        if output.requires_grad:
            ids, offsets = arguments[0].values(), arguments[0].offset_per_key()
            rows = ids[offsets[self._first_feature] : offsets[self._end_feature]]
            output.register_hook(lambda _: self.add(rows))

    def _bytes_of(self, rows: Int64s) -> Any:
        picked = self._weights.index_select(0, torch.from_numpy(rows).to(self._weights.device))
        return picked.cpu().view(torch.uint8).numpy()


class _Evictions:
    """Stands in for the method that resets evicted rows, which torch's hooks do not reach."""

    def __init__(self, collection: Any) -> None:
        self._collection = collection
        self._listeners: list[Lookups] = []

    @classmethod
    def add(cls, collection: Any, listener: Lookups) -> "_Evictions":
        self: _Evictions = vars(collection).setdefault("_evict", cls(collection))
        self._listeners.append(listener)
        return self

    def remove(self, listener: Lookups) -> None:
        self._listeners.remove(listener)
        if not self._listeners:
            del self._collection._evict

    def __call__(self, evictions: Mapping[str, Tensor | None]) -> None:
        for listener in self._listeners:
            listener.note_writes()
        type(self._collection)._evict(self._collection, evictions)
        for listener in self._listeners:
            listener.ignore_writes()
            if (rows := evictions.get(listener.table)) is not None:
                listener.add(rows)
