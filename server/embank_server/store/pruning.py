"""Forgetting old versions, and deleting the files that only they need."""

import math
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from embank_server.store.background import Runner, at_once
from embank_server.store.commits import Manifest, StoredFile
from embank_server.store.drafts import remove_commit_drafts, remove_dead_drafts
from embank_server.store.errors import Damaged, StoreError
from embank_server.store.files import locked, naming_full_disk, sync_folder
from embank_server.store.history import (
    History,
    Retention,
    read_history,
    read_retention,
    write_history,
    write_retention,
)
from embank_server.store.layout import TABLE_FILE_NAME, names_in
from embank_server.store.reader import State, Store

_DAY_S = 86_400


class Pruned(NamedTuple):
    versions_kept: int
    files: int
    size_bytes: int


class Needs:
    """The commits and table files that it takes to read some versions."""

    def __init__(self) -> None:
        self.commits: set[int] = set()
        self.files: set[StoredFile] = set()
        self._added: dict[int, int] = {}  # By manifest, the last version that is in `commits`.

    def add(self, state: State) -> None:
        manifest = state.manifest
        if manifest.version not in self._added:
            self._added[manifest.version] = manifest.covers
            self.commits.add(manifest.version)
            self.files.update(file for entry in manifest.tables.values() for file in entry.files)
        added = self._added[manifest.version]
        self.commits.update(range(added + 1, state.version + 1))
        self._added[manifest.version] = max(added, state.version)


def save_retention(store: Store, retention: Retention) -> None:
    """Sets what pruning keeps when it starts by itself, or is given no retention."""
    with naming_full_disk(store.path), locked(store.layout.commit_lock):
        write_retention(store.layout, retention)


def prune(store: Store, retention: Retention | None = None, dry_run: bool = False) -> Pruned:
    with locked(store.layout.maintenance_lock):
        return prune_locked(store, retention, dry_run)


def prune_locked(
    store: Store, retention: Retention | None = None, dry_run: bool = False, run: Runner = at_once
) -> Pruned:
    """For the holder of the maintenance lock. `run` does the slow parts."""
    layout = store.layout
    if not dry_run:
        remove_dead_drafts(layout)
    before, chosen_at = read_history(layout), store.head()
    store.lineage.witness(chosen_at)
    keep = retention or read_retention(layout)
    history, needs = run(lambda: _choose(store, before, chosen_at, keep))

    with naming_full_disk(store.path), locked(layout.commit_lock):
        store.lineage.check()
        if read_history(layout) != before:
            raise StoreError(f"{store.path} was pruned by another process meanwhile; try again")
        table_files = names_in(layout.tables, TABLE_FILE_NAME)
        if not dry_run:
            layout.mark(chosen_at)
            sync_folder(layout.head)
            write_history(layout, history)
            remove_commit_drafts(layout)
        # Each file that was listed is now either in a version up to `head` or left over. Later
        # versions can use old files only by way of kept versions.
        head = store.head()

    def delete() -> Pruned:
        for version in range(chosen_at + 1, head + 1):
            needs.add(store.state_at(store.header(version)))
        used = {file.name for file in needs.files}
        garbage = [layout.tables / name for name in table_files if name not in used]
        garbage += [
            layout.commit(version)
            for version in layout.listed_versions()
            if version < history.oldest and version not in needs.commits
        ]
        store.lineage.check()
        size_bytes = 0
        for path in garbage:
            with suppress(FileNotFoundError):
                size_bytes += path.stat().st_size
                if not dry_run:
                    path.unlink()
        return Pruned(len(history.versions(head)), len(garbage), size_bytes)

    return run(delete)


def _choose(store: Store, before: History, head: int, keep: Retention) -> tuple[History, Needs]:
    """Raises Damaged if a recent version is, since nothing then tells which files it needs."""
    cutoff = time.time() - keep.days * _DAY_S if keep.days else math.inf
    needs = Needs()
    oldest, compactions = before.oldest, 0
    for oldest in range(head, before.oldest - 1, -1):
        header = store.header(oldest)
        needs.add(store.state_at(header))
        compactions += isinstance(header, Manifest) and header.action == "compact"
        if header.time <= cutoff or compactions >= keep.compactions:
            break

    landmarks = []
    for version in sorted(_next_to_rollouts(store, before.versions(min(oldest, head)), cutoff)):
        if version < oldest and before.keeps(version):
            with suppress(Damaged):
                needs.add(store.state_at(store.header(version)))
                landmarks.append(version)
    return History(oldest, tuple(landmarks)), needs


def _next_to_rollouts(store: Store, versions: Iterable[int], cutoff: float) -> set[int]:
    """The versions just before and at each import, drop or rollback that came after `cutoff`."""
    found = set()
    for version in versions:
        with suppress(Damaged):
            header = store.header(version)
            if isinstance(header, Manifest) and header.action != "compact" and header.time > cutoff:
                found |= {version - 1, version}
    return found
