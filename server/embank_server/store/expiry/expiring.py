"""Sets after how long a table's ids expire, and deletes those that have."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from embank_server.store.erasure.erased import Int64s
from embank_server.store.errors import InvalidInput
from embank_server.store.expiry.timeline import extended, least_ages_s, step_s, tick_now
from embank_server.store.log.changes import removal
from embank_server.store.log.commits import Manifest, Metadata, TableEntry, Tick, Upsert
from embank_server.store.log.transaction import Transaction, transact
from embank_server.store.names import check_metadata, select_tables
from embank_server.store.reader import State, Store
from embank_server.store.tables.key_index import EMPTY, keys_by_row
from embank_server.store.tables.ticks import without_ticks
from embank_server.store.upkeep.compaction import SHARE_OF_BASE, compact_locked
from embank_server.store.upkeep.runners import Runner, at_once

IDS_PER_COMMIT = 1 << 18
# A table that nobody writes gets a tick at most this often, so that a restart loses little time.
_QUIET_TICK_S = 3600.0

Batch = dict[str, Int64s]


def set_expiry(
    store: Store, pattern: str, after_s: float | None, metadata: Metadata | None = None
) -> int:
    """For the keyed tables that the name or glob selects. None is never. Returns the version."""
    notes = check_metadata(metadata)

    def build(commit: Transaction) -> int:
        tables = dict(commit.state.tables)
        commit.state.check_no_alias(pattern)
        selected = select_tables(tables, [pattern])
        if not (keyed := [name for name in selected if tables[name].keyed]):
            raise InvalidInput(
                f"table {min(selected)!r} is dense, so its ids cannot expire; only a table that "
                "was imported with keys can lose ids"
            )
        tables |= {name: replace(tables[name], expire_after_s=after_s) for name in keyed}
        return commit.commit_manifest(
            "expire", keyed, tables, backlog_bytes=commit.head.backlog_bytes, metadata=notes
        )

    return transact(store, build)


def may_be_due(manifest: Manifest) -> bool:
    """A quick look, by this host's wall clock alone."""
    now = time.time()
    return any(
        _wants_tick(entry, now) or now - entry.ticks[0].wall >= after_s
        for entry, after_s in manifest.expiring
    )


def _wants_tick(entry: TableEntry, now: float) -> bool:
    return abs(now - entry.ticks[-1].wall) >= max(step_s(entry), _QUIET_TICK_S)


def expire_locked(store: Store, run: Runner = at_once) -> None:
    """For the holder of the maintenance lock. Does nothing unless it is due.

    A compaction first gives every upserted row its tick. A second one, after the deletes, drops
    the ticks that they have emptied. If this is cut short, the next call thus finds the rest.
    """
    manifest = _newest(store).manifest
    if not may_be_due(manifest):
        return
    now = tick_now(store.backend)
    if not (
        _last_expired_ticks(manifest, now)
        or any(_wants_tick(entry, now.wall) for entry, _ in manifest.expiring)
    ):
        return
    compact_locked(store, SHARE_OF_BASE, run)
    state = _newest(store)
    expired = _last_expired_ticks(state.manifest, now)
    batches, deleter = _batches(state, expired), _Deleter(state, expired)
    while batch := run(lambda: deleter.unraced(next(batches, {}))):
        deleter.delete(batch)

    def with_new_ticks(entry: TableEntry, now: Tick) -> tuple[Tick, ...]:
        done = expired.get(entry.name, -1) if deleter.applies_to(entry) else -1
        *earlier, last = extended(entry, entry.ticks, now)
        return (*(each for each in earlier if each.number > done), last)

    compact_locked(store, SHARE_OF_BASE, run, renew_ticks=with_new_ticks)


def _newest(store: Store) -> State:
    return store.state_at(store.header(store.lineage.checked_head()))


def _last_expired_ticks(manifest: Manifest, now: Tick) -> dict[str, int]:
    """By table, the highest tick number whose rows have expired, if any have."""
    return {
        entry.name: tick.number
        for entry, after_s in manifest.expiring
        for tick, age_s in zip(entry.ticks, least_ages_s(entry.ticks, now), strict=True)
        if age_s >= after_s
    }


def _batches(state: State, expired: Mapping[str, int]) -> Iterator[Batch]:
    """The expired ids in the tables' files, a commit's worth at a time."""
    parts: dict[str, list[Int64s]] = defaultdict(list)
    room = IDS_PER_COMMIT
    for name, last_tick in expired.items():
        for number, erased in enumerate(state.erased_in_bases(name)):
            ids = _ids_up_to(last_tick, state, name, number, erased)
            while len(ids):
                parts[name].append(ids[:room])
                ids, room = ids[room:], max(0, room - len(ids))
                if not room:
                    yield {each: np.concatenate(parts.pop(each)) for each in list(parts)}
                    room = IDS_PER_COMMIT
    yield {each: np.concatenate(own) for each, own in parts.items()}


def _ids_up_to(last_tick: int, state: State, name: str, partition: int, erased: Int64s) -> Int64s:
    base = state.store.open_base(state.tables[name], partition)
    patch, patch_ticks = without_ticks(state.patch(name, partition, ticked=True))
    assert base.index is not None
    is_old = base.row_ticks() <= last_tick
    overridden = base.find(np.concatenate([erased, patch.ids, patch.deleted]))
    is_old[overridden[overridden != EMPTY]] = False
    in_base = keys_by_row(base.index, len(base.rows))[is_old]
    if base.file:
        base.file.check_unchanged()
    return np.concatenate([in_base, patch.ids[patch_ticks <= last_tick]])


class _Deleter:
    """Commits the deletes of ids from a state's files, but for those written since."""

    def __init__(self, state: State, expired: Mapping[str, int]) -> None:
        self._store = state.store
        self._tables = {name: state.tables[name] for name in expired}
        self._seen = min((each.covers for each in self._tables.values()), default=state.version)
        self._written: dict[str, list[Int64s]] = defaultdict(list)  # Or deleted, up to `_seen`.

    def applies_to(self, entry: TableEntry) -> bool:
        """False once the table has been replaced or rolled back, or has another expiry."""
        own = self._tables.get(entry.name)
        setting = entry.generation, entry.expire_after_s
        return own is not None and (own.generation, own.expire_after_s) == setting

    def unraced(self, batch: Batch) -> Batch:
        """Does most of the work of `delete` before that takes the commit lock."""
        for name, parts in self._read_on(self._store.head()).items():
            self._written[name] = [np.unique(np.concatenate([*self._written[name], *parts]))]
        return _without(batch, self._written)

    def delete(self, batch: Batch) -> None:
        def build(commit: Transaction) -> None:
            late = self._read_on(commit.version - 1)
            for name, parts in late.items():
                self._written[name] += parts
            batch.update(_without(batch, late))
            changes = {
                name: removal(ids, entry.stride)
                for name, ids in batch.items()
                if len(ids) and (entry := commit.state.tables.get(name)) and self.applies_to(entry)
            }
            if changes:
                commit.commit_upsert(changes, [], expired=True)

        transact(self._store, build)

    def _read_on(self, head: int) -> dict[str, list[Int64s]]:
        """The ids that others have written or deleted since the last call."""
        found: dict[str, list[Int64s]] = defaultdict(list)
        for version in range(self._seen + 1, head + 1):
            if isinstance(commit := self._store.commit(version), Upsert) and not commit.expired:
                for name in commit.changes.keys() & self._tables.keys():
                    ids, _, deleted = commit.changes[name]
                    found[name].append(np.concatenate([ids, deleted]))
        self._seen = max(self._seen, head)
        return found


def _without(batch: Batch, others: Mapping[str, list[Int64s]]) -> Batch:
    return {
        name: ids[~np.isin(ids, np.concatenate([ids[:0], *others.get(name, ())]))]
        for name, ids in batch.items()
    }
