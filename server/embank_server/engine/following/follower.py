"""Keeps the served snapshot at the head of the store, on a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable

from embank_server.engine.devices.device import DeviceError
from embank_server.engine.following.loader import LOAD_ERRORS, Loader
from embank_server.engine.following.served import SHORTEST_RETRY_S, Served, cause_of, retry_at
from embank_server.engine.tables.versions import Obstacle, Versions
from embank_server.store.errors import Replaced, Unreachable
from embank_server.store.reader import Store
from embank_server.store.tables.mappings import FileWatch

log = logging.getLogger(__name__)

_WATCH_S = 0.05
_SLOW_LOOK_S = 1.0  # A look at the store that takes longer counts as lag.
_WATCH_ROUND_S = 10.0  # The longest that it takes to look at every mapped file.


class Follower:
    """The thread that polls the store, loads each new version and publishes it.

    Serves every commit in turn, so that each can be asked for by its version. After a failure
    it goes for the head directly, which works once a later commit has replaced what was bad.
    """

    def __init__(
        self,
        store: Store,
        watch: FileWatch,
        loader: Loader,
        versions: Versions,
        skip_unloadable: bool,
    ) -> None:
        self._store, self._watch = store, watch
        self._versions = versions
        self.served = Served(store, loader, versions, skip_unloadable)
        self._catch_up_at = self._watch_at = 0.0
        self._woken = threading.Event()
        self._stopping = threading.Event()
        self._head = 0
        self._behind_since: float | None = None
        self._looking_since: float | None = None  # Until the store answers.
        self._unreachable = False
        self._erased_up_to = 0  # The head whose erasures were last taken, while it is held back.

    @property
    def lag_versions(self) -> int:
        return max(self._head - self._versions.newest.version, 0)

    @property
    def lag_s(self) -> float:
        """For how long a version has been waiting, or may have been, if the store is silent."""
        now, behind, looking = time.monotonic(), self._behind_since, self._looking_since
        if behind is not None:
            return now - behind
        return now - looking if looking is not None and now - looking > _SLOW_LOOK_S else 0.0

    def load_head(self) -> None:
        """At start-up. Loading can take minutes, so it ends with what was erased meanwhile."""
        self._load_head()
        self._follow()
        if self._versions.obstacle is not None:
            self.served.erase_ahead(self._head)

    def _load_head(self) -> None:
        # With no later erasure applied: the upserts before that would bring its rows back.
        self._head = self._store.head()
        state = self._store.state_at(self._store.header(self._head))
        self._store.lineage.witness(state.version)
        self.served.load(state)

    def wake(self) -> None:
        """Looks at the store now instead of at the next poll."""
        self._woken.set()

    def stop(self) -> None:
        self._stopping.set()
        self._woken.set()

    def run(self, on_dead_device: Callable[[DeviceError], object]) -> None:
        while not self._stopping.is_set():
            self._woken.clear()
            try:
                self._follow()
            except DeviceError as error:
                on_dead_device(error)
                return
            self._woken.wait(self._store.backend.poll_s)

    def _follow(self) -> None:
        if not self._unreachable:  # Other shards may be left at one of these versions.
            self._versions.expire()
        started = time.monotonic()
        try:
            self._withdraw_changed_files()
            self._look()
            self.served.tend_rebuild()
            is_due = started >= self._catch_up_at
            if self._versions.obstacle is not None and (is_due or self._head > self._erased_up_to):
                self._erased_up_to = self._head
                self.served.erase_ahead(self._head)
            if is_due:
                self._catch_up()
        except DeviceError:
            raise
        except Unreachable as error:  # What is loaded is sound, so we go on from there.
            self.served.failures += 1
            if not self._unreachable:
                log.error("%s; still serving version %d", error, self._versions.newest.version)
            self._unreachable = True
            self._stopping.wait(SHORTEST_RETRY_S)
        except Exception as error:
            self._looking_since = None
            if started >= self._catch_up_at:
                self._catch_up_at = retry_at(time.monotonic() - started)
                self._hold(error)

    def _look(self) -> None:
        since = self._looking_since = self._looking_since or time.monotonic()
        self._head = self._store.lineage.checked_head(self._store.backend.recheck_s)
        if self._head > self._versions.newest.version and self._behind_since is None:
            self._behind_since = since
        self._looking_since = None

    def _catch_up(self) -> None:
        if self._versions.obstacle is not None:
            self._load_head()
            self._versions.obstacle = None
            log.info("recovered; serving version %d", self._head)
        for version in range(self._versions.newest.version + 1, self._head + 1):
            if self._stopping.is_set():
                return
            self._withdraw_changed_files()
            commit = self._store.commit(version)
            self._store.lineage.witness(version, self._store.backend.recheck_s)
            self.served.advance(commit)
            if version < self._head:
                self._free_memory()
        self._behind_since = None
        if self._unreachable:
            self._unreachable = False
            log.info("the store answers again; serving version %d", self._head)

    def _free_memory(self) -> None:
        """Between the commits of a long catch-up, which would otherwise pile up all their rows."""
        if not self._unreachable:
            self._versions.expire()
        self.served.tend_rebuild()

    def _withdraw_changed_files(self) -> None:
        """Stops serving files that were written to, and unmaps them, as a writer may wait."""
        if time.monotonic() < self._watch_at:
            return
        share = (time.monotonic() - self._watch_at + _WATCH_S) / _WATCH_ROUND_S
        self._watch_at = time.monotonic() + _WATCH_S
        if changed := self._watch.find_changed(share):
            self.served.withdraw(changed)

    def _hold(self, error: Exception) -> None:
        """Stays on the version that is served, and tells why."""
        self.served.failures += 1
        obstacle = Obstacle(cause_of(error), self.served.in_the_way)
        if obstacle != self._versions.obstacle:
            what = "the store" if isinstance(error, Replaced) else f"version {self._head}"
            log.error(
                "cannot load %s: %s; still serving version %d",
                what,
                obstacle,
                self._versions.newest.version,
                exc_info=not isinstance(error, LOAD_ERRORS),
            )
        self._versions.obstacle, self.served.in_the_way = obstacle, None
