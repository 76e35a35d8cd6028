"""Rollback and restore: a new version with the tables of an earlier one, or of a backup."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from embank.names.aliases import Aliases
from embank_server.store.erasure.erased import ErasureFilter
from embank_server.store.erasure.erasing import take_over
from embank_server.store.errors import Damaged, InvalidInput, VersionPruned
from embank_server.store.id_kinds import check_erasures_reach
from embank_server.store.log.aliasing import check_apart, check_erased_stay_hidden, check_none_lost
from embank_server.store.log.commits import EMPTY, Metadata, StoredFile, TableEntry
from embank_server.store.log.history import read_history
from embank_server.store.log.publishing import write_filtered
from embank_server.store.log.transaction import Transaction, transact
from embank_server.store.log.unchanged import unchanged_tables, written_since
from embank_server.store.names import check_metadata, matching, select_tables
from embank_server.store.reader import State, Store
from embank_server.store.tables.files import copy_table_file
from embank_server.store.upkeep.compaction import fold
from embank_server.store.upkeep.pruning import prune_after_rollout

logger = logging.getLogger(__name__)


class _Overtaken(Exception):
    """A table that was to be left as it is has been written to."""


def rollback(
    store: Store,
    version: int,
    patterns: Sequence[str] = (),
    metadata: Metadata | None = None,
    backup: Store | None = None,
) -> int:
    """Restores the tables and aliases that the names or globs select, or all. Returns the version.

    `version` is one of `backup`, whose files are then copied, or else of the store, and no base is
    copied. A selected table that did not exist at `version` is dropped, and one that has not
    changed since keeps its generation.
    """
    notes = check_metadata(metadata)
    while True:
        with suppress(_Overtaken):
            return _roll_back(store, version, patterns, notes, backup)


def _roll_back(
    store: Store, version: int, patterns: Sequence[str], notes: Metadata, backup: Store | None
) -> int:
    past = (backup or store).state(version)
    selected = {*past.tables, *past.aliases}
    # They tell which events the tables hold, and no commit tells which tables a source feeds.
    offsets = None if patterns else past.store.offsets(past.store.header(version))
    if patterns:
        newest = store.state(store.head())
        selected = select_tables({*selected, *newest.tables, *newest.aliases}, patterns)
    names, head = selected & past.tables.keys(), store.head()
    now, unchanged = None, set()
    with suppress(Damaged, VersionPruned):
        now = store.state(head)
    if now:
        unchanged = unchanged_tables(past, now, names)
        names -= unchanged
    with _checking_erasures(store, head, version) as newest:
        for entry in map(past.table, sorted(names)):
            checked = entry.generation if past.store.id == store.id else 0  # By its import.
            check_erasures_reach(newest, entry.name, entry.has_string_ids, checked)

    def build(commit: Transaction) -> int:
        if not backup:
            store.check_kept(version)  # From here on, pruning sees that the files are in use.
        tables, changed, backlog = {}, selected, 0
        if patterns:
            tables = {n: entry for n, entry in commit.state.tables.items() if n not in selected}
            backlog = commit.head.backlog_bytes
        else:
            with suppress(Damaged):  # Getting past a damaged head is one use of a rollback.
                changed = {*selected, *commit.state.tables, *commit.state.aliases}
        if now and unchanged:
            if unchanged & written_since(now, commit.state):
                raise _Overtaken
            tables |= {name: commit.state.tables[name] for name in unchanged}
            backlog = commit.head.backlog_bytes
        for name, entry in restored.items():
            tables[name] = replace(
                entry,
                generation=commit.version,
                covers=commit.version,
                updated_at=commit.time,
                rows_changed_at=None,
                expire_after_s=_expiry_in_force(commit, entry),
            )
        aliases = _aliases(past, commit.state, selected, tables) if patterns else past.aliases
        with suppress(Damaged):
            changed = changed - dict(aliases.items() & commit.state.aliases.items()).keys()
        with _checking_erasures(store, commit.version - 1, version) as newest:
            check_erased_stay_hidden(newest, aliases, tables)
        return commit.commit_manifest(
            "restore" if backup else "rollback",
            changed - unchanged,
            tables,
            backlog_bytes=backlog,
            metadata=notes,
            restored=version,
            offsets=offsets,
            aliases=aliases,
            draft=draft,
            dropped=sum(row_filter.dropped for row_filter in filters.values()),
        )

    filters: dict[str, ErasureFilter] = {}
    if backup:
        # Its versions say nothing about our erasures, so its rows are filtered like an import. Even
        # a copy of this store may have gone its own way, and counted past an erasure that it lacks.
        ours = State(store, head, EMPTY, newest.erasures)
        for name in names:
            erased, theirs = ours.erased(name), past.erased(name)
            if erased or theirs:
                written_by = erased.newest_shared_with(theirs) if backup.id == store.id else None
                filters[name] = ErasureFilter(erased, written_by)
    with store.backend.draft_folder() as draft:
        whole = names - filters.keys()
        folded = fold(past, whole, draft, largest_patch=math.inf)
        restored = {
            name: _with_sound_files(past, folded.get(name, past.tables[name]), draft, bool(backup))
            for name in whole
        }
        for name, row_filter in filters.items():
            partitions = write_filtered(draft, name, past.read_table(name), row_filter)
            restored[name] = replace(past.tables[name], partitions=partitions, ticks=())
        if backup:
            for name, entry in restored.items():
                swept = (replace(p, base_swept=head, patch_swept=head) for p in entry.partitions)
                restored[name] = replace(entry, partitions=tuple(swept))
        else:
            store.backend.hold(draft, (file for name in names for file in past.tables[name].files))
        new_version = transact(store, build)
    if backup:
        _take_over_erasures(store, past, selected if patterns else None, new_version, notes)
    prune_after_rollout(store)
    return new_version


def _take_over_erasures(
    store: Store, theirs: State, names: Collection[str] | None, version: int, notes: Metadata
) -> None:
    """Of the globs that match the restored `names`, or of all. An erasure cannot be undone, so an
    unrelated store's does not apply to a table that this one had before `version`."""
    globs = {each.glob for each in theirs.erasures if names is None or matching(names, each.glob)}
    own: set[str] = set()
    if globs and theirs.store.id != store.id:
        for earlier in read_history(store.backend).versions(version - 1):
            with suppress(Damaged, VersionPruned):
                own.update(store.state_at(store.header(earlier)).tables)
    for glob in sorted(globs):
        problem = "it matches a table of this store's own"
        if not matching(own, glob):
            try:
                take_over(store, theirs, glob, notes)
                continue
            except Damaged as error:  # The restore stands.
                problem = str(error)
        logger.warning(
            "the erasures of %s with the glob %r are not taken over (%s); erase those ids here too",
            *(theirs.store.path, glob, problem),
        )


@contextmanager
def _checking_erasures(store: Store, head: int, version: int) -> Iterator[State]:
    """Gives the state to check against. A refusal's way out is an erasure, which needs a sound
    head, so without one it also says how to get there."""
    sound = store.newest_sound(head)
    try:
        yield sound
    except InvalidInput as error:
        if sound.version == head:
            raise
        first = f"roll back to version {sound.version}"
        if sound.version in (version, 0):
            first = (
                "put them back with `embank-server repair STORE --from BACKUP`, or give their "
                f"erasures up by deleting the files in {store.layout.erasures} with a higher "
                "version in their name, and repeat those after the rollback"
            )
        raise InvalidInput(
            f"{error}; but the commits after version {sound.version} are damaged, so first {first}"
        ) from None


def _aliases(past: State, now: State, selected: set[str], tables: Collection[str]) -> Aliases:
    """Those of a version with `tables`, in which only the `selected` names have gone back."""
    back = {alias: target for alias, target in past.aliases.items() if alias in selected}
    kept = {alias: target for alias, target in now.aliases.items() if alias not in selected}
    check_none_lost(back, past.tables, tables, "select that table too")
    check_none_lost(kept, now.tables, tables, "select the alias too, or move it first")
    check_apart(back | kept, tables)
    return back | kept


def _expiry_in_force(commit: Transaction, restored: TableEntry) -> float | None:
    """Today's setting stays, or a rollback could not undo an expiry that was a mistake."""
    with suppress(Damaged):
        if restored.keyed:
            return commit.state.tables.get(restored.name, restored).expire_after_s
    return restored.expire_after_s


def _with_sound_files(past: State, entry: TableEntry, draft: Path, copy: bool) -> TableEntry:
    """Checks those that it has from `past`: what no server could load is no way back."""
    old_files = set(past.tables[entry.name].files)

    def sound(file: StoredFile) -> StoredFile:
        if file not in old_files:
            return file
        with past.store.needed_by(past.version):
            mapped = past.store.backend.map_original(file)
        return replace(file, name=copy_table_file(mapped, draft).name) if copy else file

    partitions = (
        replace(each, base=sound(each.base), patch=each.patch and sound(each.patch))
        for each in entry.partitions
    )
    return replace(entry, partitions=tuple(partitions))
