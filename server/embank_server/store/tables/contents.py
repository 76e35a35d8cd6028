"""All that a table holds at one version: its mapped bases, and what has changed on top of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from embank_server.store.log.changes import Change
from embank_server.store.log.commits import TableEntry
from embank_server.store.tables.bases import CHUNK_BYTES, Base, apply_change
from embank_server.store.tables.key_index import EMPTY
from embank_server.store.tables.partitioning import BUFFER_BYTES, join_partitions
from embank_server.store.tables.partitions import split_ids
from embank_server.store.tables.sources import RowSource


class Contents(NamedTuple):
    entry: TableEntry
    partitions: Sequence[tuple[Base, Change]]

    def source(self) -> RowSource:
        """Every row. Each call starts from the first."""
        entry, count = self.entry, len(self.partitions)
        # The partitions of a dense table are read side by side.
        chunk_bytes = CHUNK_BYTES if entry.keyed else min(CHUNK_BYTES, BUFFER_BYTES // count)
        return join_partitions(
            [apply_change(entry, base, change, chunk_bytes) for base, change in self.partitions]
        )

    def has_any(self, ids: NDArray[np.int64]) -> bool:
        for number, own in split_ids(ids, len(self.partitions), self.entry.keyed).items():
            base, change = self.partitions[number]
            in_base = own[base.find(own) != EMPTY]
            if not np.isin(in_base, change.deleted).all() or np.isin(own, change.ids).any():
                return True
        return False
