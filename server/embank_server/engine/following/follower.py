"""Keeps the served snapshot at the head of the store, on a thread of its own."""

import copy
import errno
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial

from embank_server.engine.devices.device import DeviceError
from embank_server.engine.following.loader import LOAD_ERRORS, Loader, NewErasures, Outgrown, Tables
from embank_server.engine.following.rebuild import Rebuild
from embank_server.engine.tables.catalog import Unloadable
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.engine.tables.versions import Obstacle, Versions
from embank_server.store.errors import Replaced, StoreError, Unreachable
from embank_server.store.log.commits import EMPTY, ErasureList, TableEntry, Upsert
from embank_server.store.reader import State, Store
from embank_server.store.tables.mappings import FileWatch
from embank_server.store.upkeep.compaction import due_bytes
from embank_server.store.upkeep.pacing import FULL

log = logging.getLogger(__name__)

_WATCH_S = 0.05
_SLOW_LOOK_S = 1.0  # A look at the store that takes longer counts as lag.
_SHORTEST_RETRY_S = 0.5
_WATCH_ROUND_S = 10.0  # The longest that it takes to look at every mapped file.
_MOST_BACKLOGS = 4  # Of updated rows, in a table whose compacted files cannot be loaded.
_NO_ROOM = errno.ENOMEM, errno.ENOSPC

Failures = dict[str, Exception]


class Follower:
    """The thread that polls the store, loads each new version and publishes it.

    Serves every commit in turn, so that each can be asked for by its version. After a failure
    it goes for the head directly, which works once a later commit has replaced what was bad.

    A compaction changes no answer. Its version is served at once from the tables in memory, and
    upserts keep flowing while the new files are loaded. A table that is unloadable is tried again
    in the same way. It becomes so when its file changes, or with `skip_unloadable`, when it fails
    to load; without that, such a table holds its version back. Erasures apply even then, and while
    an import loads. The commits that they have overtaken are served without their rows.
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
        self._loader = loader
        self._versions = versions
        self._skip_unloadable = skip_unloadable
        self._manifest = EMPTY  # Of the newest version that is served.
        self._erasures: Sequence[ErasureList] = ()  # The newest that have been applied,
        self._erased_at = 0  # and the version of the last.
        self._rebuild: Rebuild | None = None
        self._compacted = False
        self._in_the_way: str | None = None
        self._catch_up_at = self._rebuild_at = self._watch_at = 0.0
        self._woken = threading.Event()
        self._stopping = threading.Event()
        self._head = 0
        self._behind_since: float | None = None
        self._looking_since: float | None = None  # Until the store answers.
        self._unreachable = False
        self.failures = 0
        self.expired_ids: Counter[str] = Counter()  # By table, in the commits that it has served.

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
            self._erase_ahead(self._head)

    def _load_head(self) -> None:
        # With no later erasure applied: the upserts before that would bring its rows back.
        self._head = self._store.head()
        state = self._store.state_at(self._store.header(self._head))
        self._store.lineage.witness(state.version)
        self._serve_state(state, {}, {})
        self._rebuild = None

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
            self._tend_rebuild()
            if started >= self._catch_up_at:
                self._catch_up()
        except DeviceError:
            raise
        except Unreachable as error:  # What is loaded is sound, so we go on from there.
            self.failures += 1
            if not self._unreachable:
                log.error("%s; still serving version %d", error, self._versions.newest.version)
            self._unreachable = True
            self._stopping.wait(_SHORTEST_RETRY_S)
        except Exception as error:
            self._looking_since = None
            if started >= self._catch_up_at:
                self._catch_up_at = _retry_at(time.monotonic() - started)
                self._hold(error)

    def _look(self) -> None:
        since = self._looking_since = self._looking_since or time.monotonic()
        self._head = self._store.lineage.checked_head(self._store.backend.recheck_s)
        if self._head > self._versions.newest.version and self._behind_since is None:
            self._behind_since = since
        self._looking_since = None

    def _catch_up(self) -> None:
        if self._versions.obstacle is not None:
            self._erase_ahead(self._head)
            self._load_head()
            self._versions.obstacle = None
            log.info("recovered; serving version %d", self._head)
        for version in range(self._versions.newest.version + 1, self._head + 1):
            if self._stopping.is_set():
                return
            self._withdraw_changed_files()
            commit = self._store.commit(version)
            self._store.lineage.witness(version, self._store.backend.recheck_s)
            ahead = self._erasures if version < self._erased_at else ()
            if commit.erasure:
                state = self._store.state_at(self._store.header(version))
                self._serve_erasures(replace(state, later=ahead or state.later), version)
                self._manifest = self._manifest if isinstance(commit, Upsert) else commit
            elif isinstance(commit, Upsert):
                shown = _shown(commit, State(self._store, version, EMPTY, ahead))
                self._serve_change(shown, version, self._erased_at)
                for name, change in commit.changes.items() if commit.expired else ():
                    self.expired_ids[name] += len(change.deleted)
            else:
                self._serve_manifest(State(self._store, version, commit, ahead))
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
        self._tend_rebuild()

    def _serve_change(self, commit: Upsert | NewErasures, version: int, erased_at: int) -> None:
        """A table that cannot take an erasure is left out, as it would go on showing the rows."""
        newest, failures = self._versions.newest, Failures()
        on_failure = self._noting(failures, may_hold_back=isinstance(commit, Upsert))
        changed = self._loader.apply(commit, newest.tables, on_failure)
        self._erased_at = erased_at
        if failures:
            self._publish(version, {**newest.tables, **changed}, failures)
        else:
            self._versions.publish_upsert(version, changed, erased_at)
        if self._rebuild is not None:
            self._rebuild.miss(commit)

    def _serve_erasures(self, state: State, version: int) -> None:
        versions, erased_at = self._versions, _last_erasure(state)
        if (new := NewErasures.of(state, self._erased_at)).lists:
            versions.erase_in_held_runs(erased_at, partial(self._loader.apply, new))
            versions.forget_runs_without(erased_at)
        self._serve_change(new, version, erased_at)
        if new.lists:
            versions.forget_runs_without(erased_at)  # A table that failed has ended this run too.
        self._erasures = state.erasures

    @contextmanager
    def _erasing_meanwhile(self) -> Iterator[None]:
        """Has another thread take erasures while this one loads tables, which can take long."""

        def watch() -> None:
            while not done.wait(self._store.backend.poll_s):
                with suppress(StoreError, OSError, DeviceError):  # The follower meets the same.
                    self._erase_ahead(
                        self._store.lineage.checked_head(self._store.backend.recheck_s)
                    )

        done, watcher = threading.Event(), threading.Thread(target=watch, daemon=True)
        if self._versions.newest.version:
            watcher.start()
        try:
            yield
        finally:
            done.set()
            if watcher.is_alive():
                watcher.join()

    def _erase_ahead(self, head: int) -> None:
        """Applies the erasures of later versions, although those versions are not loaded."""
        version = self._versions.newest.version
        with suppress(StoreError):  # Loading the head meets the same, and reports it.
            erasures = self._store.newest_erasures(head)
            if erasures and erasures != self._erasures:
                self._serve_erasures(State(self._store, head, EMPTY, erasures), version)

    def _serve_manifest(self, state: State) -> None:
        def lasts(entry: TableEntry) -> bool:
            now = state.tables.get(entry.name)
            return now is not None and now.generation == entry.generation

        newest = self._versions.newest
        self._serve_state(
            state,
            {name: each for name, each in newest.tables.items() if lasts(each.entry)},
            {name: each for name, each in newest.catalog.unloadable.items() if lasts(each.entry)},
        )
        self._compacted, self._rebuild_at = True, 0.0
        log.info("serving version %d (%s)", state.version, state.manifest.action)

    def _serve_state(
        self, state: State, kept: Tables, unloadable: Mapping[str, Unloadable]
    ) -> None:
        """Loads all that is neither `kept` nor known to be `unloadable`."""
        names, failures = self._loader.selected(state) - kept.keys() - unloadable.keys(), Failures()
        current = self._versions.newest.tables
        with self._erasing_meanwhile() if names else nullcontext():
            loaded = self._loader.load(state, names, current, self._noting(failures))
        self._store.lineage.check()
        if self._erased_at > (since := _last_erasure(state)):
            state, newest = replace(state, later=self._erasures), self._versions.newest
            loaded |= self._loader.apply(
                NewErasures.of(state, since), loaded, self._noting(failures)
            )
            lost = {name: each for name, each in newest.catalog.unloadable.items() if name in kept}
            kept = {name: newest.tables[name] for name in kept.keys() - lost.keys()}
            unloadable = {**unloadable, **lost}
        missed_erasures = _last_erasure(state) != self._erased_at
        self._erased_at = _last_erasure(state)
        self._manifest, self._erasures = state.manifest, state.erasures
        self._store.backend.keep_local_copies(state.manifest.files)
        self._publish(state.version, {**kept, **loaded}, failures, unloadable)
        if missed_erasures:
            self._versions.forget_runs_without(self._erased_at)

    def _noting(
        self, failures: Failures, may_hold_back: bool = True
    ) -> Callable[[str, Exception], None]:
        def note(name: str, error: Exception) -> None:
            if isinstance(error, Unreachable):  # It is no fault of this table.
                raise error
            if may_hold_back and not (self._skip_unloadable or isinstance(error, Outgrown)):
                self._in_the_way = name
                raise error
            failures[name] = copy.copy(
                error
            )  # Without its traceback, which would keep tables mapped.

        return note

    def _withdraw_changed_files(self) -> None:
        """Stops serving files that were written to, and unmaps them, as a writer may wait."""
        if time.monotonic() < self._watch_at:
            return
        share = (time.monotonic() - self._watch_at + _WATCH_S) / _WATCH_ROUND_S
        self._watch_at = time.monotonic() + _WATCH_S
        if changed := self._watch.find_changed(share):
            newest = self._versions.newest
            failures: Failures = {
                name: changed[each.base.name]
                for name, table in newest.tables.items()
                for each in table.entry.partitions
                if each.base.name in changed
            }
            self._publish(newest.version, newest.tables, failures)
            self._versions.forget_superseded()
            self._rebuild, self._compacted, self._rebuild_at = None, True, 0.0

    def _tend_rebuild(self) -> None:
        if self._rebuild is None:
            self._start_rebuild()
        # If loading is slower than the writers, this server lags and does not grow.
        elif not self._rebuild.is_alive() or self._rebuild.missed_bytes > self._full_bytes():
            rebuild, self._rebuild = self._rebuild, None
            rebuild.join()
            self._finish_rebuild(rebuild)

    def _full_bytes(self) -> float:
        """The most that writers upsert between two compactions."""
        return FULL * due_bytes(self._manifest)

    def _start_rebuild(self) -> None:
        newest, entries = self._versions.newest, self._manifest.tables
        names = list(newest.catalog.unloadable) if time.monotonic() >= self._rebuild_at else []
        if self._compacted:
            self._compacted = False
            names += [
                name
                for name, table in newest.tables.items()
                if table.entry.files != entries[name].files
                or table.entry.updated_at != entries[name].updated_at
                or table.entry.string_ids != entries[name].string_ids
            ]
        if names:
            state = State(self._store, newest.version, self._manifest, self._erasures)
            self._rebuild = Rebuild(self._loader, state, names, newest.tables)

    def _finish_rebuild(self, rebuild: Rebuild) -> None:
        newest, then, now = self._versions.newest, rebuild.state.tables, self._manifest.tables

        def is_wanted(name: str) -> bool:
            if name in newest.tables:
                return now[name].generation == then[name].generation
            # A later import may have taken the room that it was given.
            return rebuild.state.manifest is self._manifest

        loaded = {name: table for name, table in rebuild.result().items() if is_wanted(name)}
        failures = {name: error for name, error in rebuild.failures.items() if is_wanted(name)}
        for name in failures.keys() & newest.tables.keys():
            is_too_large = newest.tables[name].update_bytes > _MOST_BACKLOGS * self._full_bytes()
            if is_too_large or isinstance(failures[name], Outgrown):
                continue  # It is left out. Served as it is, it would grow without end.
            self.failures += 1
            self._compacted |= isinstance(failures[name], Unreachable)  # Worth another try.
            log.error("cannot load the compacted table %r: %s", name, failures.pop(name))
        for name in loaded.keys() - newest.tables.keys():
            log.info("table %r has loaded, and is served", name)
        self._publish(newest.version, {**newest.tables, **loaded}, failures)
        self._rebuild_at = _retry_at(rebuild.took_s)
        self._store.backend.keep_local_copies(self._manifest.files)

    def _publish(
        self,
        version: int,
        tables: Tables,
        failures: Failures,
        unloadable: Mapping[str, Unloadable] | None = None,
    ) -> None:
        """The `failures` join `unloadable`, which by default is as before less `tables`."""
        newest = self._versions.newest
        before = newest.catalog.unloadable
        unloadable = before if unloadable is None else unloadable
        still = {name: each for name, each in unloadable.items() if name not in tables}
        for name, error in failures.items():
            self.failures += 1
            still[name] = failed = _unloadable(self._manifest.tables[name], error)
            if name not in before or before[name].cause != failed.cause:
                log.error("table %r is not served: %s", name, failed.cause)
        tables = {name: table for name, table in tables.items() if name not in failures}
        same = tables.keys() == newest.tables.keys() and still == before
        if version != newest.version or not same or _any_replaced(tables, newest.tables):
            snapshot = Snapshot(version, tables, newest, still, self._manifest.aliases)
            snapshot.erased_at = self._erased_at
            self._versions.publish(snapshot)

    def _hold(self, error: Exception) -> None:
        """Stays on the version that is served, and tells why."""
        self.failures += 1
        obstacle = Obstacle(_cause(error), self._in_the_way)
        if obstacle != self._versions.obstacle:
            what = "the store" if isinstance(error, Replaced) else f"version {self._head}"
            log.error(
                "cannot load %s: %s; still serving version %d",
                what,
                obstacle,
                self._versions.newest.version,
                exc_info=not isinstance(error, LOAD_ERRORS),
            )
        self._versions.obstacle, self._in_the_way = obstacle, None


def _last_erasure(state: State) -> int:
    return max((each.version for each in state.erasures), default=0)


def _shown(commit: Upsert, later: State) -> Upsert:
    """Without the rows that the `later` erasures hide."""
    if not later.erasures:
        return commit
    own = commit.changes.items()
    changes = {name: later.erased(name).hide_in(each, commit.version) for name, each in own}
    return replace(commit, changes=changes)


def _any_replaced(tables: Tables, before: Tables) -> bool:
    return any(table is not before[name] for name, table in tables.items())


def _retry_at(took_s: float) -> float:
    """Retries take at most a fifth of a core, however large the table that fails."""
    return time.monotonic() + max(_SHORTEST_RETRY_S, 4 * took_s)


def _unloadable(entry: TableEntry, error: Exception) -> Unloadable:
    no_room = isinstance(error, MemoryError) or getattr(error, "errno", 0) in _NO_ROOM
    return Unloadable(entry, "OUT_OF_SPACE" if no_room else "STORE_DAMAGED", _cause(error))


def _cause(error: Exception) -> str:
    return str(error) or type(error).__name__
