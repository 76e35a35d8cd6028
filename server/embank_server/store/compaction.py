"""Folding upserts into table files, so that the commits that hold them can be pruned."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from embank_server.store.bases import apply_change, write_base, write_patch
from embank_server.store.changes import merge
from embank_server.store.commits import Header, Manifest, TableEntry, UpsertHeader
from embank_server.store.drafts import draft_folder
from embank_server.store.files import locked
from embank_server.store.reader import State, Store
from embank_server.store.transaction import transaction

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


def compact_locked(store: Store, largest_patch: float) -> int | None:
    """For the holder of the maintenance lock. Other writers go on until the last moment.

    A table whose changes come to under `largest_patch` of its base gets a patch, not a new base.
    """
    state = store.state(store.head())
    upserts = find_upserts(state)
    rewritten = set(upserts)
    if not largest_patch:
        rewritten |= {name for name, entry in state.tables.items() if entry.patch}
    if not rewritten and state.manifest.covers == state.version:
        return None
    folded_bytes = store.header(state.version).backlog_bytes

    with draft_folder(store.layout) as draft:
        folded = {
            name: fold(state, name, upserts.get(name, []), draft, largest_patch)
            if name in rewritten
            else replace(entry, covers=state.version)
            for name, entry in state.tables.items()
        }
        with transaction(store) as commit:
            # What was imported, rolled back or dropped meanwhile stays as its writer left it.
            tables = dict(commit.state.tables)
            unraced = {
                name: entry
                for name, entry in folded.items()
                if name in tables and tables[name].generation == entry.generation
            }
            for name, entry in unraced.items():
                tables[name] = replace(entry, covers=max(entry.covers, tables[name].covers))
            return commit.commit_manifest(
                "compact",
                rewritten & unraced.keys(),
                tables,
                backlog_bytes=max(0, commit.head.backlog_bytes - folded_bytes),
                metadata={},
                draft=draft,
            )


def find_upserts(state: State) -> dict[str, list[UpsertHeader]]:
    """For each table that has any, the upserts that its files do not cover."""
    found = defaultdict(list)
    with state.store.needed_by(state.version):
        for version in range(state.manifest.covers + 1, state.version + 1):
            header = state.store.header(version)
            if isinstance(header, UpsertHeader):
                for name in header.sizes.keys() & state.tables.keys():
                    if state.tables[name].covers < version:
                        found[name].append(header)
    return dict(found)


def fold(
    state: State, name: str, upserts: list[UpsertHeader], draft: Path, largest_patch: float
) -> TableEntry:
    """The table as it is in `state`, in files alone. New files go to `draft`."""
    entry = state.tables[name]
    changes = state.upserts([name], only=[header.version for header in upserts])
    change = merge((upsert.changes[name] for upsert in changes), entry.stride)
    updated_at = upserts[-1].time if upserts else entry.updated_at
    entry = replace(entry, covers=state.version, updated_at=updated_at)
    # A deleted id is small in a patch, but stands for a whole row that the base could lose.
    size_bytes = change.size_bytes + len(change.deleted) * entry.stride
    if size_bytes < max(entry.rows, 1) * entry.stride * largest_patch:
        return replace(entry, patch=write_patch(draft, change))
    source = apply_change(entry, state.store.open_base(entry), change)
    base, rows = write_base(draft, name, source)
    return replace(entry, base=base, rows=rows, patch=None)
