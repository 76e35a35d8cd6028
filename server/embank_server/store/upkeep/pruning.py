"""Forgetting old versions, and deleting the files that only they need."""

import logging
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from embank_server.store.erasure.pending import first_waiting, waiting_since
from embank_server.store.errors import Damaged, StoreError
from embank_server.store.expiry.expiring import expire_locked
from embank_server.store.files import naming_full_disk, never
from embank_server.store.layout import TABLE_FILE_NAME
from embank_server.store.log.clocks import Clock
from embank_server.store.log.commits import Manifest
from embank_server.store.log.history import (
    History,
    Retention,
    is_backup,
    read_history,
    read_retention,
    write_history,
    write_retention,
)
from embank_server.store.log.transaction import Transaction, transact
from embank_server.store.reader import State, Store
from embank_server.store.upkeep.needs import Needs
from embank_server.store.upkeep.retention import Version, choose
from embank_server.store.upkeep.runners import Runner, at_once

logger = logging.getLogger(__name__)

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
    """First deletes expired ids. If that fails it goes on, since it is the way to free a disk."""
    with store.backend.maintenance_lock():
        try:
            if not (dry_run or is_backup(store.backend, store.head())):
                expire_locked(store)
        except (StoreError, OSError) as error:
            logger.warning("could not look for expired ids and delete them: %s", error)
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
    clock = Clock(backend)
    history, needs = run(lambda: _choose(store, before, chosen_at, keep, clock))

    with naming_full_disk(store.path), backend.commit_lock():
        store.lineage.check()
        if read_history(backend) != before:
            raise StoreError(f"{store.path} was pruned by another process meanwhile; try again")
        table_files = backend.names(layout.tables, TABLE_FILE_NAME)
        if not dry_run:
            backend.mark(chosen_at)
            write_history(backend, history)
            clock.leave_mark()
            backend.move_up(backend.read_identity())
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


def _choose(
    store: Store, before: History, head: int, keep: Retention, clock: Clock
) -> tuple[History, Needs]:
    """A damaged version is forgotten, unless the newest rests on its commit. Then it raises
    Damaged, since nothing tells which files that version needs."""
    needs = Needs()
    if not head:
        return before, needs
    headers, states = {}, {}
    numbers = before.versions(head) if keep.days else [head]
    for number in reversed(numbers):
        with suppress(Damaged):
            headers[number] = store.header(number)
            states[number] = store.state_at(headers[number])
    newest = states.get(head) or store.state_at(store.header(head))
    ages_s = clock.ages_s(headers.values())
    erasure_age_s = _erasure_ages(newest, ages_s, clock.now.wall)

    versions: list[Version] = []
    by_manifest: dict[int, tuple[dict[str, int], float]] = {}
    for number in reversed(numbers):
        if not (state := states.get(number)):
            if number > newest.manifest.covers:  # It stays or goes as its successor would.
                versions.append(versions[-1]._replace(number=number, action="damaged"))
            continue
        if (key := state.manifest.version) not in by_manifest:
            generations = {name: entry.generation for name, entry in state.tables.items()}
            by_manifest[key] = generations, erasure_age_s(state)
        header = headers[number]
        action = header.action if isinstance(header, Manifest) else "upsert"
        versions.append(Version(number, action, header.time, ages_s[number], *by_manifest[key]))

    chosen = choose(versions[::-1], keep).following(before)
    history = History(chosen.oldest, tuple(each for each in chosen.landmarks if each in states))
    if lost := [each for each in numbers if each not in states and not history.keeps(each)]:
        logger.warning("damaged versions are not kept: %d, from version %d on", len(lost), lost[0])
    for number in history.versions(head):
        needs.add(states.get(number) or store.state_at(store.header(number)))
    return history, needs


def _erasure_ages(
    newest: State, ages_s: Mapping[int, float], now: float
) -> Callable[[State], float]:
    """Gives a version's `erasure_age_s`. `ages_s` ascends by version."""
    numbers = list(ages_s)
    # Forgetting a version gains nothing for an erasure whose rows the newest has too.
    unavoidable = first_waiting(newest) or math.inf

    def erasure_age_s(state: State) -> float:
        held = replace(newest, manifest=state.manifest, later=newest.erasures)
        if (erasure := first_waiting(held)) is None or erasure >= unavoidable:
            return -math.inf
        # Its commit may be pruned. Its own time then counts, between the ages of its neighbours.
        before = numbers[max(0, bisect_right(numbers, erasure) - 1)]
        after = numbers[bisect_left(numbers, erasure)]
        return max(ages_s[after], min(ages_s[before], now - (waiting_since(held) or now)))

    return erasure_age_s
