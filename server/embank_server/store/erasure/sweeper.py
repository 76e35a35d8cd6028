"""A server's timer that has erased rows removed and expired ids deleted, even if nobody writes."""

import logging
import math
import threading
import time

from embank_server.store.erasure.pending import sweep_due_at, waiting_since
from embank_server.store.errors import StoreError
from embank_server.store.expiry.expiring import may_be_due
from embank_server.store.expiry.timeline import step_s
from embank_server.store.log.commits import EMPTY
from embank_server.store.log.history import DAY_S, is_backup, read_retention
from embank_server.store.reader import State, Store
from embank_server.store.upkeep.maintenance import Maintenance

logger = logging.getLogger(__name__)

_POLLS_PER_LOOK = 20
_STOP_S = 1.0  # A look at a bucket that does not answer is not waited for.
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 5.0, 3600.0
_PRUNINGS_PER_RETENTION = 14  # Twice in the time that `forget_due_at` leaves.


class Sweeper(threading.Thread):
    """The thread that starts maintenance when erased rows or expired ids are due.

    Does nothing in a store with neither, and only watches a backup or one that it cannot write to.
    """

    def __init__(self, store: Store, maintenance: Maintenance) -> None:
        super().__init__(name="embank-sweeper", daemon=True)
        self._store, self._maintenance = store, maintenance
        self._stopping = threading.Event()
        self._state = State(store, 0, EMPTY)
        self._looked_at: object = None  # What `_waiting_since` follows from.
        self._waiting_since: float | None = None
        self._sweep_at, self._started_at = math.inf, -math.inf

    @property
    def overdue_s(self) -> float:
        """For how long erased rows should have been out of the newest version's files."""
        return max(0.0, time.time() - self._sweep_at)

    def stop(self) -> None:
        self._stopping.set()
        if self.is_alive():
            self.join(_STOP_S)
        self._maintenance.stop()

    def run(self) -> None:
        while not self._stopping.wait(_POLLS_PER_LOOK * self._store.backend.poll_s):
            try:
                self._look()
            except (StoreError, OSError) as error:  # The follower reports what is wrong.
                logger.debug("cannot look for erased rows and expired ids: %s", error)

    def _look(self) -> None:
        store = self._store
        if (head := store.lineage.checked_head(store.backend.recheck_s)) != self._state.version:
            self._state = store.state_at(store.header(head))
        due = self._is_sweep_due(self._state) or self._is_expiry_due(self._state)
        may_start = due and store.backend.is_writable() and not is_backup(store.backend, head)
        if may_start and not self._stopping.is_set() and self._maintenance.start(idle=False):
            self._started_at = time.time()

    def _is_expiry_due(self, state: State) -> bool:
        pauses_s = [_LONGEST_PAUSE_S, *(step_s(entry) for entry, _ in state.manifest.expiring)]
        has_paused = abs(time.time() - self._started_at) >= max(_SHORTEST_PAUSE_S, min(pauses_s))
        return has_paused and may_be_due(state.manifest)

    def _is_sweep_due(self, state: State) -> bool:
        if not state.erasures:
            return False
        if (seen := (state.manifest.version, state.erasures)) != self._looked_at:
            self._waiting_since, self._looked_at = waiting_since(state), seen
        keep, since = read_retention(self._store.backend), self._waiting_since
        self._sweep_at = math.inf if since is None else sweep_due_at(since, keep, time.time())
        pause_s = min(keep.days * DAY_S / _PRUNINGS_PER_RETENTION or math.inf, _LONGEST_PAUSE_S)
        # With no days to keep, a pruning is due after every erasure, swept or not.
        changed_at = max(state.manifest.time, *(each.time for each in state.erasures))
        fresh = not keep.days and changed_at > self._started_at
        return bool(self.overdue_s) or fresh or abs(time.time() - self._started_at) >= pause_s
