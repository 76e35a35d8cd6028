"""Carries the tick number of each row through a compaction. See `expiry/timeline.py`.

In memory the number rides behind the row's bytes, so whatever merges or splits changes keeps it.
"""

import numpy as np
from numpy.typing import NDArray

from embank_server.store.log.changes import Change

TickNumbers = NDArray[np.uint32]
_TICK_BYTES = 4


def with_ticks(change: Change, ticks: TickNumbers | int) -> Change:
    column = np.empty((len(change.ids), 1), np.uint32)
    column[:, 0] = ticks
    return change._replace(rows=np.hstack([change.rows, column.view(np.uint8)]))


def without_ticks(change: Change) -> tuple[Change, TickNumbers]:
    ticks = change.rows[:, -_TICK_BYTES:].flatten().view(np.uint32)
    return change._replace(rows=change.rows[:, :-_TICK_BYTES]), ticks
