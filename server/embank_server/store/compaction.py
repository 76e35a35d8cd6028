"""Folding upserts into table files, so that the commits that hold them can be pruned."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from embank_server.store.background import Runner, at_once
from embank_server.store.bases import apply_change, write_base, write_patch
from embank_server.store.changes import Change, last_wins, merge, no_change
from embank_server.store.commits import Header, Manifest, TableEntry
from embank_server.store.drafts import draft_folder
from embank_server.store.files import locked
from embank_server.store.reader import State, Store
from embank_server.store.transaction import Transaction, transact

BACKLOG_COMMITS = 5_000
BACKLOG_BYTES = 64 << 20
# Rewriting a base for less than this share of it would cost far more than the upserts did.
SHARE_OF_BASE = 0.1


def pressure(manifest: Manifest, head: Header) -> float:
    """How far upserts have piled up at `head`. Compaction is due from 1 on."""
    return max(
        (head.version - manifest.covers) / BACKLOG_COMMITS,
        head.backlog_bytes / max(BACKLOG_BYTES, manifest.base_bytes * SHARE_OF_BASE),
    )


def compact(store: Store) -> int | None:
    """Rewrites every base that has upserts. Returns the version, or None if there were none."""
    with locked(store.layout.maintenance_lock):
        return compact_locked(store, largest_patch=0)


def compact_locked(store: Store, largest_patch: float, run: Runner = at_once) -> int | None:
    """For the holder of the maintenance lock. Other writers go on until the last moment.

    A table whose changes come to under `largest_patch` of its base gets a patch, not a new base.
    `run` does the slow part.
    """
    head = store.header(store.head())
    state = store.state_at(head)
    store.lineage.witness(head.version)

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
            tables[name] = replace(folded.get(name, tables[name]), covers=covers)
        return commit.commit_manifest(
            "compact",
            unraced & folded.keys(),
            tables,
            backlog_bytes=max(0, commit.head.backlog_bytes - head.backlog_bytes),
            metadata={},
            draft=draft,
        )

    with draft_folder(store.layout) as draft:
        folded = run(lambda: fold(state, state.tables, draft, largest_patch))
        if not folded and state.manifest.covers == state.version:
            return None
        return transact(store, build)


def fold(
    state: State, names: Collection[str], draft: Path, largest_patch: float
) -> dict[str, TableEntry]:
    """Those of the tables that need new files to be as they are in `state`. These go to `draft`.

    The commits are read once for all tables, whose changed rows are thus in memory together.
    """
    updated_at = {name: state.tables[name].updated_at for name in names}

    def commits() -> Iterator[Mapping[str, Change]]:
        for upsert in state.upserts(names):
            updated_at.update(dict.fromkeys(upsert.changes, upsert.time))
            yield upsert.changes

    upserted, folded = merge(commits()), {}
    for name in names:
        entry = replace(state.tables[name], covers=state.version, updated_at=updated_at[name])
        if name in upserted or (entry.patch and not largest_patch):
            change = last_wins([state.patch(name), upserted.pop(name, no_change(entry.stride))])
            folded[name] = _rewrite(state.store, entry, change, draft, largest_patch)
    return folded


def _rewrite(
    store: Store, entry: TableEntry, change: Change, draft: Path, largest_patch: float
) -> TableEntry:
    # A deleted id is small in a patch, but stands for a whole row that the base could lose.
    size_bytes = change.size_bytes + len(change.deleted) * entry.stride
    if size_bytes < max(entry.rows, 1) * entry.stride * largest_patch:
        return replace(entry, patch=write_patch(draft, change))
    base, rows = write_base(draft, entry.name, apply_change(entry, store.open_base(entry), change))
    return replace(entry, base=base, rows=rows, patch=None)
