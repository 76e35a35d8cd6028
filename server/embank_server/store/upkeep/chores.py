"""One round of the upkeep that starts by itself: what is due, and doing it."""

import math
import time

from embank_server.store.erasure.pending import sweep_due_at, waiting_since
from embank_server.store.expiry.expiring import expire_locked
from embank_server.store.log.history import read_retention
from embank_server.store.reader import State, Store
from embank_server.store.upkeep.compaction import SHARE_OF_BASE, compact_locked, pressure
from embank_server.store.upkeep.pruning import prune_locked
from embank_server.store.upkeep.runners import Runner, at_once


def next_sweep_at(state: State) -> float:
    """The Unix time at which the version's erased rows are due to leave its files, or infinity."""
    if (since := waiting_since(state)) is None:
        return math.inf
    return sweep_due_at(since, read_retention(state.store.backend), time.time())


def maintain(store: Store, run: Runner = at_once) -> None:
    """`run` does the slow parts, none of which holds the commit lock."""
    with store.backend.maintenance_lock():
        head = store.header(store.head())
        state = store.state_at(head)
        sweep = next_sweep_at(state) <= time.time()
        compact = sweep or pressure(state.manifest, head) >= 1
        try:
            if compact:
                compact_locked(store, SHARE_OF_BASE, run, sweep)
            expire_locked(store, run)
        finally:
            if compact or state.erasures or state.manifest.expiring:
                prune_locked(store, run=run)  # Above all if the disk was too full to compact.
