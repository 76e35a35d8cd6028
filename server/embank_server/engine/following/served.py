"""Turns commits into the snapshots that requests read."""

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

from embank.names.aliases import Aliases
from embank_server.engine.devices.device import DeviceError
from embank_server.engine.following.loader import LOAD_ERRORS, Loader, NewErasures, Outgrown, Tables
from embank_server.engine.following.rebuild import Rebuild
from embank_server.engine.tables.catalog import Unloadable
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.engine.tables.versions import Versions
from embank_server.store.errors import StoreError, Unreachable
from embank_server.store.log.commits import EMPTY, ErasureList, Manifest, TableEntry, Upsert
from embank_server.store.reader import State, Store
from embank_server.store.upkeep.compaction import due_bytes
from embank_server.store.upkeep.pacing import FULL

log = logging.getLogger(__name__)

SHORTEST_RETRY_S = 0.5
_MOST_BACKLOGS = 4  # Of updated rows, in a table whose compacted files cannot be loaded.
_NO_ROOM = errno.ENOMEM, errno.ENOSPC

Failures = dict[str, Exception]


class Served:
    """The newest version that is served, and the ways to the next. It belongs to the follower.

    A compaction changes no answer. Its version is served at once from the tables in memory, and
    upserts keep flowing while the new files are loaded. A table that is unloadable is tried again
    in the same way. It becomes so when its file changes, or with `skip_unloadable`, when it fails
    to load; without that, such a table holds its version back. Erasures apply even then, and while
    tables load. The commits that they have overtaken are served without their rows.
    """

    def __init__(
        self, store: Store, loader: Loader, versions: Versions, skip_unloadable: bool
    ) -> None:
        self._store, self._loader, self._versions = store, loader, versions
        self._skip_unloadable = skip_unloadable
        self._manifest = EMPTY
        self._erasures: Sequence[ErasureList] = ()  # The newest that have been applied,
        self._erased_at = 0  # and the version of the last.
        self._rebuild: Rebuild | None = None
        self._compacted = False
        self._rebuild_at = 0.0
        self.in_the_way: str | None = None  # The table whose error was last raised.
        self.failures = 0
        self.expired_ids: Counter[str] = Counter()  # By table, in the commits that it has served.

    def load(self, state: State) -> None:
        """Goes to any version, by loading all of it."""
        self._serve_state(state, {}, {})
        self._rebuild = None

    def advance(self, commit: Manifest | Upsert) -> None:
        """Goes to the next version."""
        version = commit.version
        ahead = self._erasures if version < self._erased_at else ()
        if commit.erasure:
            state = self._store.state_at(self._store.header(version))
            self._serve_erasures(replace(state, later=ahead or state.later), version)
            self._manifest = self._manifest if isinstance(commit, Upsert) else commit
        elif isinstance(commit, Upsert):
            shown = _shown(commit, State(self._store, version, EMPTY, ahead))
            self._serve_change(shown, version)
            for name, change in commit.changes.items() if commit.expired else ():
                self.expired_ids[name] += len(change.deleted)
        else:
            self._serve_manifest(State(self._store, version, commit, ahead))

    def _serve_change(self, commit: Upsert | NewErasures, version: int) -> None:
        """A table that cannot take an erasure is left out, as it would go on showing the rows."""
        newest, failures = self._versions.newest, Failures()
        is_upsert = isinstance(commit, Upsert)
        changed = self._loader.apply(commit, newest.tables, self._noting(failures, is_upsert))
        if isinstance(commit, NewErasures):
            self._erasures, self._erased_at = commit.state.erasures, _last_erasure(commit.state)
        if failures or (not is_upsert and self._aliases(version) != newest.catalog.aliases):
            self._publish(version, {**newest.tables, **changed}, failures)
        else:
            self._versions.publish_upsert(version, changed, self._erased_at)
        if self._rebuild is not None:
            self._rebuild.miss(commit)

    def _serve_erasures(self, state: State, version: int) -> None:
        versions, erased_at = self._versions, _last_erasure(state)
        if (new := NewErasures.of(state, self._erased_at)).lists:
            versions.erase_in_held_runs(erased_at, partial(self._erase_in_earlier, new))
            versions.forget_runs_without(erased_at)
        self._serve_change(new, version)
        if new.lists:
            versions.forget_runs_without(erased_at)  # A table that failed has ended this run too.

    def _erase_in_earlier(self, new: NewErasures, earlier: Snapshot) -> Tables | None:
        aliases = earlier.catalog.aliases
        with suppress(*LOAD_ERRORS):
            if new.state.safe_aliases(aliases, earlier.tables, earlier.version) == aliases:
                return self._loader.apply(new, earlier.tables)
        return None

    def _aliases(self, version: int) -> Aliases:
        """An erasure that was taken ahead need not cover the tables that they still name."""
        state = State(self._store, version, self._manifest, self._erasures)
        if self._erased_at <= version:
            return state.aliases
        return state.safe_aliases(state.aliases, state.tables, version)

    @contextmanager
    def _erasing_meanwhile(self) -> Iterator[None]:
        """Has another thread take erasures while this one loads tables, which can take long."""

        def watch() -> None:
            while not done.wait(self._store.backend.poll_s):
                with suppress(StoreError, OSError, DeviceError):  # The follower meets the same.
                    self.erase_ahead(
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

    def erase_ahead(self, head: int) -> None:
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
                self.in_the_way = name
                raise error
            failures[name] = copy.copy(error)  # Its traceback would keep tables mapped.

        return note

    def withdraw(self, changed: Mapping[str, Exception]) -> None:
        """Stops serving these files, and unmaps them."""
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

    def tend_rebuild(self) -> None:
        if self._rebuild is None:
            self._start_rebuild()
        # If loading is slower than the writers, this server lags and does not grow.
        elif not self._rebuild.is_alive() or self._rebuild.missed_bytes > self._full_bytes():
            with self._erasing_meanwhile() if self._rebuild.is_alive() else nullcontext():
                self._rebuild.join()
            rebuild, self._rebuild = self._rebuild, None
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
        self._rebuild_at = retry_at(rebuild.took_s)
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
        aliases = self._aliases(version)
        same = tables.keys() == newest.tables.keys() and still == before
        same &= aliases == newest.catalog.aliases
        if version != newest.version or not same or _any_replaced(tables, newest.tables):
            snapshot = Snapshot(version, tables, newest, still, aliases)
            snapshot.erased_at = self._erased_at
            self._versions.publish(snapshot)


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


def retry_at(took_s: float) -> float:
    """Retries take at most a fifth of a core, however large the table that fails."""
    return time.monotonic() + max(SHORTEST_RETRY_S, 4 * took_s)


def _unloadable(entry: TableEntry, error: Exception) -> Unloadable:
    no_room = isinstance(error, MemoryError) or getattr(error, "errno", 0) in _NO_ROOM
    return Unloadable(entry, "OUT_OF_SPACE" if no_room else "STORE_DAMAGED", cause_of(error))


def cause_of(error: Exception) -> str:
    return str(error) or type(error).__name__
