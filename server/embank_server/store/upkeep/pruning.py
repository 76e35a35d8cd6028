"""Forgetting old versions, and deleting the files that only they need."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from embank_server.store.erasure.pending import forget_due_at, waiting_since
from embank_server.store.errors import Damaged, StoreError
from embank_server.store.files import naming_full_disk, never
from embank_server.store.layout import TABLE_FILE_NAME
from embank_server.store.log.commits import Manifest
from embank_server.store.log.history import (
    DAY_S,
    History,
    Retention,
    read_history,
    read_retention,
    write_history,
    write_retention,
)
from embank_server.store.log.transaction import Transaction, transact
from embank_server.store.reader import State, Store
from embank_server.store.upkeep.needs import Needs
from embank_server.store.upkeep.runners import Runner, at_once

logger = logging.getLogger(__name__)

_ROLLOUTS = "import", "drop", "rollback", "restore"
_FENCE = {"why": "pruning took this version from a writer that had gone silent"}


class Pruned(NamedTuple):
    versions_kept: int
    files: int
    size_bytes: int


def save_retention(store: Store, retention: Retention) -> None:
    """Sets what pruning keeps when it starts by itself, or is given no retention."""
    with naming_full_disk(store.path), store.backend.commit_lock():
        write_retention(store.backend, retention)


def prune(store: Store, retention: Retention | None = None, dry_run: bool = False) -> Pruned:
    with store.backend.maintenance_lock():
        return prune_locked(store, retention, dry_run)


def prune_after_rollout(store: Store) -> None:
    """Applies a saved limit on imports. The rollout stands, so a failure is only logged."""
    try:
        if read_retention(store.backend).imports is not None:
            with store.backend.maintenance_lock(never):
                prune_locked(store)
    except BlockingIOError:
        logger.info("%s is being compacted or pruned, so old imports stay for now", store.path)
    except (StoreError, OSError) as error:
        logger.warning("could not prune %s: %s", store.path, error)


def prune_locked(
    store: Store, retention: Retention | None = None, dry_run: bool = False, run: Runner = at_once
) -> Pruned:
    """For the holder of the maintenance lock. `run` does the slow parts."""
    layout, backend = store.layout, store.backend
    if not dry_run:
        backend.remove_dead_drafts(lambda: transact(store, _commit_nothing))
    before, chosen_at = read_history(backend), store.head()
    store.lineage.witness(chosen_at)
    keep = retention or read_retention(backend)
    history, needs = run(lambda: _choose(store, before, chosen_at, keep))

    with naming_full_disk(store.path), backend.commit_lock():
        store.lineage.check()
        if read_history(backend) != before:
            raise StoreError(f"{store.path} was pruned by another process meanwhile; try again")
        table_files = backend.names(layout.tables, TABLE_FILE_NAME)
        if not dry_run:
            backend.mark(chosen_at)
            write_history(backend, history)
        held = backend.fence_writers(dry_run)
        # Each file that was listed is now held, in a version up to `head`, or left over. Later
        # versions can use old files only by way of kept versions.
        head = store.head()

    def delete() -> Pruned:
        for version in range(chosen_at + 1, head + 1):
            needs.add(store.state_at(store.header(version)))
        used = held | {file.name for file in needs.files}
        garbage = [layout.tables / name for name in table_files if name not in used]
        garbage += [
            layout.commit(version)
            for version in backend.listed_versions()
            if version < history.oldest and version not in needs.commits
        ]
        store.lineage.check()
        size_bytes = backend.delete(garbage, dry_run)
        if not dry_run:
            store.refresh_spares(head)
        return Pruned(len(history.versions(head)), len(garbage), size_bytes)

    return run(delete)


def _commit_nothing(commit: Transaction) -> None:
    if commit.version > 1:
        commit.commit_upsert({}, [_FENCE])
    else:  # An upsert needs a manifest before it.
        commit.commit_manifest("drop", [], {}, backlog_bytes=0, metadata=_FENCE)


class _Limits:
    """What makes a version go before its time. It is asked about versions from the newest down."""

    def __init__(self, newest: State, keep: Retention) -> None:
        self._newest, self._keep = newest, keep
        self._generations: dict[str, set[int]] = defaultdict(set)
        self._allowed: dict[int, bool] = {}  # By manifest.
        # Forgetting a version gains nothing for an erasure whose rows the newest has too.
        self._unavoidable = waiting_since(newest) or math.inf

    def allow(self, state: State) -> bool:
        key = state.manifest.version
        if key not in self._allowed:
            self._allowed[key] = not self._holds_overdue_rows(state) and self._admit_imports(state)
        return self._allowed[key]

    def _holds_overdue_rows(self, state: State) -> bool:
        since = waiting_since(
            replace(self._newest, manifest=state.manifest, later=self._newest.erasures)
        )
        if since is None or since >= self._unavoidable:
            return False
        return forget_due_at(since, self._keep) <= time.time()

    def _admit_imports(self, state: State) -> bool:
        if (most := self._keep.imports) is None:
            return True
        seen, entries = self._generations, state.tables.values()
        if any(len(seen[each.name] | {each.generation}) > most for each in entries):
            return False
        for each in entries:
            seen[each.name].add(each.generation)
        return True


def _choose(store: Store, before: History, head: int, keep: Retention) -> tuple[History, Needs]:
    """Raises Damaged if a recent version is, since nothing then tells which files it needs."""
    cutoff = time.time() - keep.days * DAY_S if keep.days else math.inf
    needs, limits = Needs(), _Limits(store.state_at(store.header(head)), keep)
    oldest, compactions = before.oldest, 0
    for version in range(head, before.oldest - 1, -1):
        header = store.header(version)
        if not limits.allow(state := store.state_at(header)):
            break
        oldest = version
        needs.add(state)
        compactions += isinstance(header, Manifest) and header.action == "compact"
        if header.time <= cutoff or compactions >= keep.compactions:
            break

    landmarks = []
    candidates = _next_to_rollouts(store, before.versions(min(oldest, head)), cutoff)
    for version in sorted(candidates, reverse=True):
        if version < oldest and before.keeps(version):
            with suppress(Damaged):
                if limits.allow(state := store.state_at(store.header(version))):
                    needs.add(state)
                    landmarks.append(version)
    return History(oldest, tuple(sorted(landmarks))), needs


def _next_to_rollouts(store: Store, versions: Iterable[int], cutoff: float) -> set[int]:
    """The versions just before and at each import, drop or rollback that came after `cutoff`."""
    found = set()
    for version in versions:
        with suppress(Damaged):
            header = store.header(version)
            if isinstance(header, Manifest) and header.action in _ROLLOUTS and header.time > cutoff:
                found |= {version - 1, version}
    return found
