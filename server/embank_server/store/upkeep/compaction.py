"""Folding upserts into table files, so that the commits that hold them can be pruned."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from embank_server.store.erasure.erased import Int64s
from embank_server.store.expiry.timeline import Timelines, tick_now
from embank_server.store.log.changes import Change, last_wins, merge, removal
from embank_server.store.log.commits import Header, Manifest, Partition, TableEntry, Tick
from embank_server.store.log.transaction import Transaction, transact
from embank_server.store.reader import State, Store
from embank_server.store.tables.bases import apply_change, ticks_after, write_base, write_patch
from embank_server.store.tables.partitions import split_change
from embank_server.store.tables.ticks import with_ticks, without_ticks
from embank_server.store.upkeep.runners import Runner, at_once

BACKLOG_COMMITS = 5_000
BACKLOG_BYTES = 64 << 20
# Rewriting a base for less than this share of it would cost far more than the upserts did.
SHARE_OF_BASE = 0.1


def pressure(manifest: Manifest, head: Header) -> float:
    """How far upserts have piled up at `head`. From 1 on, a compaction is due."""
    return max(
        (head.version - manifest.covers) / BACKLOG_COMMITS,
        head.backlog_bytes / due_bytes(manifest),
    )


def due_bytes(manifest: Manifest) -> float:
    """How many upserted bytes make a compaction due."""
    return max(BACKLOG_BYTES, manifest.base_bytes * SHARE_OF_BASE)


def compact(store: Store) -> int | None:
    """Rewrites every base with upserts or erased rows. Returns the version, if there was work."""
    with store.backend.maintenance_lock():
        return compact_locked(store, largest_patch=0, sweep=True)


def compact_locked(
    store: Store,
    largest_patch: float,
    run: Runner = at_once,
    sweep: bool = False,
    renew_ticks: Callable[[TableEntry, Tick], tuple[Tick, ...]] | None = None,
) -> int | None:
    """For the holder of the maintenance lock. Other writers go on until the last moment.

    A partition whose changes come to under `largest_patch` of its base only gets a patch.
    With `sweep`, no erased row stays in a base, whatever that takes. `run` does the slow part.
    `renew_ticks` gives the ticks of each table with expiry, from the table and the present.
    """
    head = store.header(store.head())
    state = store.state_at(head)
    store.lineage.witness(head.version)
    now = renew_ticks and tick_now(store.backend)

    def build(commit: Transaction) -> int:
        # What another writer imported, rolled back, dropped or compacted meanwhile stays as it is.
        tables = dict(commit.state.tables)
        unraced = {
            name
            for name, entry in state.tables.items()
            if name in tables and replace(tables[name], covers=entry.covers) == entry
        }
        for name in unraced:
            covers = max(state.version, tables[name].covers)
            entry = replace(folded.get(name, tables[name]), covers=covers)
            if renew_ticks and now and entry.expire_after_s:
                entry = replace(entry, ticks=renew_ticks(entry, now))
            has_grown = entry.rows > tables[name].rows
            tables[name] = replace(entry, grown_at=commit.version) if has_grown else entry
        return commit.commit_manifest(
            "compact",
            unraced & folded.keys(),
            tables,
            backlog_bytes=max(0, commit.head.backlog_bytes - head.backlog_bytes),
            metadata={},
            draft=draft,
        )

    with store.backend.draft_folder() as draft:
        folded = run(lambda: fold(state, state.tables, draft, largest_patch, sweep))
        # The backlog still counts upserts to tables that have been replaced or dropped since.
        is_due = now is not None or pressure(state.manifest, head) >= 1
        if not folded and state.manifest.covers == state.version and not is_due:
            return None
        return transact(store, build)


def fold(
    state: State, names: Collection[str], draft: Path, largest_patch: float, sweep: bool = False
) -> dict[str, TableEntry]:
    """Those of the tables that need new files to be as they are in `state`. These go to `draft`.

    The commits are read once for all tables, whose changed rows are thus in memory together.
    """
    updated_at = {name: state.tables[name].updated_at for name in names}
    changed_at = {name: state.tables[name].rows_changed_at or updated_at[name] for name in names}
    timelines = Timelines(state.store.backend, state.tables)

    def commits() -> Iterator[Mapping[str, Change]]:
        for upsert in state.upserts(names):
            updated_at.update(dict.fromkeys(upsert.changes, upsert.time))
            changed_at.update({n: upsert.time for n, c in upsert.changes.items() if c.size_bytes})
            yield {
                name: with_ticks(change, timelines.add(name, upsert))
                if state.tables[name].keyed
                else change
                for name, change in upsert.changes.items()
            }

    upserted, folded = merge(commits()), {}
    # A later erasure than the version's own is in these files too, if the state knows of it.
    swept = max([state.version, *(each.version for each in state.erasures)])

    def fold_partition(
        entry: TableEntry, number: int, upsert: list[Change], hidden: Int64s
    ) -> Partition:
        own = entry.partitions[number]
        change = last_wins([state.patch(entry.name, number, ticked=entry.keyed), *upsert])
        change, ticks = without_ticks(change) if entry.keyed else (change, None)
        # A deleted id is small in a patch, but stands for a whole row that the base could lose.
        size_bytes = change.size_bytes + len(change.deleted) * entry.stride
        if not entry.keyed:  # Its deleted ids stay in the patch for good.
            size_bytes = change.ids.nbytes + change.rows.nbytes
        is_small = size_bytes + len(hidden) * entry.stride < (
            max(own.rows, 1) * entry.stride * largest_patch
        )
        if (size_bytes or len(hidden)) and (not is_small or (sweep and len(hidden))):
            base = state.store.open_base(entry, number)
            erased, hidden = base.removal(hidden), hidden[:0]
            if erased.size_bytes or (size_bytes and not is_small):
                change = last_wins([erased, change])  # Its written ids keep their order.
                source = apply_change(entry, base, change)
                ticks = None if ticks is None else ticks_after(base, change, ticks)
                own = Partition(*write_base(draft, entry.name, source, ticks))
                change, ticks = removal(source.erased, entry.stride), None
        patch = write_patch(draft, change, ticks) if change.size_bytes else None
        base_swept = own.base_swept if len(hidden) else swept
        return Partition(own.base, own.rows, patch, base_swept, patch_swept=swept)

    def has_patch_to_fold(entry: TableEntry, number: int) -> bool:
        if largest_patch or not entry.partitions[number].patch:
            return False
        return entry.keyed or len(state.patch(entry.name, number).ids) > 0

    for name in names:
        entry, first_erasure = state.tables[name], cache(state.erased(name).first_time_after)
        partitions, changes = list(entry.partitions), {}
        if is_due := name in upserted:
            changes = split_change(upserted.pop(name), len(partitions), entry.keyed)
        for number, hidden in enumerate(state.erased_in_bases(name)):
            own = partitions[number]
            is_unswept = first_erasure(own.swept) is not None
            if number in changes or is_unswept or has_patch_to_fold(entry, number):
                upsert, is_due = [changes.pop(number)] if number in changes else [], True
                partitions[number] = fold_partition(entry, number, upsert, hidden)
        if is_due:
            folded[name] = replace(
                entry,
                partitions=tuple(partitions),
                covers=state.version,
                updated_at=updated_at[name],
                rows_changed_at=changed_at[name],
                ticks=timelines.ticks(name),
            )
    return folded
