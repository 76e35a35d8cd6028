"""Adding whole tables to a store, and dropping them."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from embank.names.aliases import named_by
from embank_server.store.backends.opening import open_backend
from embank_server.store.erasure.erased import ErasureFilter
from embank_server.store.errors import DuplicateKey, InvalidInput, VersionPruned
from embank_server.store.files import naming_full_disk
from embank_server.store.id_kinds import check_erasures_reach
from embank_server.store.layout import StorePath
from embank_server.store.log.aliasing import check_erased_stay_hidden, check_none_lost
from embank_server.store.log.changes import no_change
from embank_server.store.log.commits import MAX_PARTITIONS, Metadata, Partition, TableEntry
from embank_server.store.log.edits import check_generation
from embank_server.store.log.replacing import content_surprises, readable, shape_surprises
from embank_server.store.log.transaction import Transaction, transact
from embank_server.store.names import check_metadata, check_table_name, select_tables
from embank_server.store.reader import State, Store
from embank_server.store.tables.bases import read_base
from embank_server.store.tables.contents import Contents
from embank_server.store.tables.mappings import MappedFile
from embank_server.store.tables.partitioning import with_erased, write_partitions
from embank_server.store.tables.sources import RowSource
from embank_server.store.tables.table import Table, to_source
from embank_server.store.upkeep.pruning import prune_after_rollout

logger = logging.getLogger(__name__)


def tables_in(path: StorePath) -> Mapping[str, TableEntry]:
    """The newest version's, or none if there is no store yet."""
    backend = open_backend(path)
    if not backend.exists():
        return {}
    store = Store(backend)
    return store.state(store.head()).tables


def publish_tables(
    path: StorePath,
    tables: Mapping[str, Table],
    metadata: Metadata | None = None,
    replace: bool = False,
    strict: bool = True,
    if_generation: Mapping[str, int] | None = None,
) -> int:
    """`publish_rows` for tables held in Python."""
    replaced = tables_in(path) if replace else {}
    sources = {name: to_source(name, each, replaced.get(name)) for name, each in tables.items()}
    return publish_rows(path, sources, metadata, replace, strict, if_generation)


def publish_rows(
    path: StorePath,
    sources: Mapping[str, RowSource],
    metadata: Metadata | None = None,
    replace: bool = False,
    strict: bool = True,
    if_generation: Mapping[str, int] | None = None,
) -> int:
    """Writes the tables as one commit, making the store if need be, and returns the version.

    Nothing is written unless each table in `if_generation` still has that generation or, with
    `strict`, if a replacement would surprise the old table's readers.
    """
    notes = check_metadata(metadata)
    if not sources:
        raise InvalidInput("there are no tables to publish")
    for name, source in sources.items():
        check_table_name(name)
        if source.dim < 1:
            raise InvalidInput(f"table {name!r} has dim {source.dim}; a row needs at least 1 value")
        if type(source.partitions) is not int or not 1 <= source.partitions <= MAX_PARTITIONS:
            raise InvalidInput(
                f"table {name!r}: partitions must be an integer from 1 to {MAX_PARTITIONS:,}, not "
                f"{source.partitions!r}"
            )
    backend = open_backend(path)
    store = Store(backend) if backend.exists() else None
    before = store.state(store.head()) if store else None
    filters = {name: ErasureFilter(before.erased(name) if before else None) for name in sources}
    compared: dict[str, int] = {}  # The generation that each table was found fit to replace.

    def check(state: State) -> None:
        for name, generation in (if_generation or {}).items():
            check_generation(state, name, generation)
        if not replace:
            _refuse_existing(state, sources)
        for name, source in sources.items():
            state.check_no_alias(name)
            check_erasures_reach(state, name, source.string_ids if source.keyed else False)
        check_erased_stay_hidden(state, state.aliases, sources)
        for name in sorted(sources.keys() & state.tables.keys()) if strict else ():
            old = state.tables[name]
            _refuse_surprises(name, shape_surprises(old, sources[name]))
            if name in drafted and compared.get(name) != old.generation:
                _refuse_surprises(name, content_surprises(readable(state, name), drafted[name]))
                compared[name] = old.generation

    def build(commit: Transaction) -> int:
        check(commit.state)  # Reads rows only if another import has overtaken this one.
        now = commit.version
        tables = dict(commit.state.tables) | {
            name: dataclasses.replace(entry, generation=now, covers=now, updated_at=commit.time)
            for name, entry in entries.items()
        }
        for name, old in commit.state.tables.items():
            if name in entries and entries[name].keyed:
                tables[name] = dataclasses.replace(tables[name], expire_after_s=old.expire_after_s)
        backlog = commit.head.backlog_bytes
        return commit.commit_manifest(
            "import",
            sources,
            tables,
            backlog_bytes=backlog,
            metadata=notes,
            draft=draft,
            dropped=sum(row_filter.dropped for row_filter in filters.values()),
        )

    drafted: dict[str, Contents] = {}
    if before:  # Before hours of work, not only after.
        check(before)
    with naming_full_disk(backend.layout.root), backend.founding(), backend.draft_folder() as draft:
        swept = before.version if before else 0
        entries = {
            name: _entry(name, source, write_filtered(draft, name, source, filters[name]), swept)
            for name, source in sources.items()
        }
        if store is None:  # Only now, so that an import that is killed leaves no store either.
            backend.create()
        store = store or Store(backend)
        if replace and strict:
            drafted = {name: _map_draft(draft, entry) for name, entry in entries.items()}
            with suppress(VersionPruned):  # The commit checks again.
                check(store.state(store.head()))
        version = transact(store, build)
    for name, row_filter in filters.items():
        if row_filter.dropped:
            logger.warning(
                "table %r: rows dropped as their ids are erased: %d", name, row_filter.dropped
            )
    prune_after_rollout(store)
    return version


def _entry(name: str, source: RowSource, partitions: Iterable[Partition], swept: int) -> TableEntry:
    """Its generation, version and time are set by the commit."""
    return TableEntry(
        name=name,
        format=source.format,
        dim=source.dim,
        keyed=source.keyed,
        generation=0,
        partitions=tuple(
            dataclasses.replace(each, base_swept=swept, patch_swept=swept) for each in partitions
        ),
        covers=0,
        updated_at=0.0,
        string_ids=source.string_ids,
    )


def _map_draft(draft: Path, entry: TableEntry) -> Contents:
    files = (MappedFile(draft, each.base) for each in entry.partitions)
    bases = (read_base(file, entry, number) for number, file in enumerate(files))
    return Contents(entry, [(base, no_change(entry.stride)) for base in bases])


def _refuse_surprises(name: str, surprises: Sequence[str]) -> None:
    if surprises:
        raise InvalidInput(
            f"the new table {name!r} has {', and '.join(surprises)}, so nothing was written; if "
            "that is meant, pass --no-strict (strict=False in Python)"
        )


def write_filtered(
    folder: Path, table: str, source: RowSource, row_filter: ErasureFilter
) -> tuple[Partition, ...]:
    """`write_partitions`, without the rows of erased ids."""
    try:
        partitions = write_partitions(folder, table, row_filter.apply(source))
    except DuplicateKey as error:
        first, second = map(row_filter.row_in_source, (error.first_row, error.second_row))
        raise DuplicateKey(table, error.id, first, second) from None
    rows = sum(each.rows for each in partitions)
    if source.rows not in (None, given := row_filter.row_in_source(rows)):
        raise InvalidInput(f"table {table!r} should have {source.rows} rows and has {given}")
    return with_erased(
        folder, partitions, row_filter.zeroed(source), source.format.stride(source.dim)
    )


def _refuse_existing(state: State, names: Iterable[str]) -> None:
    for name in names:
        if name in state.tables:
            raise InvalidInput(
                f"table {name!r} exists already; overwrite it with --replace (replace=True in "
                "Python), or choose another name"
            )


def drop(
    store: Store, patterns: Sequence[str], metadata: Metadata | None = None, force: bool = False
) -> int:
    """Removes the tables that the names or globs select. Their files stay until pruned.

    One that an alias names needs `force`, and an alias goes with the last of its tables.
    """
    notes = check_metadata(metadata)

    def build(commit: Transaction) -> int:
        state = commit.state
        for pattern in patterns:
            state.check_no_alias(pattern)
        dropped = select_tables(state.tables, patterns)
        tables = {name: entry for name, entry in state.tables.items() if name not in dropped}
        if not force:
            way_out = "move or remove the alias first, or pass --force"
            check_none_lost(state.aliases, state.tables, tables, way_out)
        aliases = {alias: real for alias, real in state.aliases.items() if named_by(real, tables)}
        return commit.commit_manifest(
            "drop",
            dropped | (state.aliases.keys() - aliases.keys()),
            tables,
            backlog_bytes=commit.head.backlog_bytes,
            metadata=notes,
            aliases=aliases,
        )

    return transact(store, build)
