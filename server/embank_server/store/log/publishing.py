"""Adding whole tables to a store, and dropping them."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from embank_server.store.backends.opening import open_backend
from embank_server.store.erasure.erased import Erased, ErasureFilter
from embank_server.store.errors import DuplicateKey, InvalidInput
from embank_server.store.files import naming_full_disk
from embank_server.store.layout import StorePath
from embank_server.store.log.commits import MAX_PARTITIONS, Metadata, Partition, TableEntry
from embank_server.store.log.edits import check_generation
from embank_server.store.log.transaction import Transaction, transact
from embank_server.store.names import check_metadata, check_table_name, select_tables
from embank_server.store.reader import State, Store
from embank_server.store.tables.partitioning import write_partitions
from embank_server.store.tables.sources import RowSource
from embank_server.store.upkeep.pruning import prune_after_rollout

logger = logging.getLogger(__name__)

_MIN_SHARE_OF_ROWS = 0.5  # A table that shrinks by more is probably a mistake.


def publish_rows(
    path: StorePath,
    sources: Mapping[str, RowSource],
    metadata: Metadata | None = None,
    replace: bool = False,
    strict: bool = False,
    if_generation: Mapping[str, int] | None = None,
) -> int:
    """Writes the tables as one commit, making the store if need be, and returns the version.

    Nothing is written unless each table in `if_generation` still has that generation.
    """
    notes = check_metadata(metadata)
    if not sources:
        raise InvalidInput("there are no tables to publish")
    if strict and not replace:
        raise InvalidInput("--strict applies only with --replace (strict and replace in Python)")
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
    filters = {
        name: ErasureFilter(before.erased(name) if before else Erased([])) for name in sources
    }
    warnings: list[str] = []

    def check(state: State, rows: Mapping[str, int | None]) -> None:
        for name, generation in (if_generation or {}).items():
            check_generation(state, name, generation)
        if not replace:
            _refuse_existing(state, sources)
        replaced = (name for name in sources if name in state.tables)
        found = (_differences(state.tables[name], sources[name], rows[name]) for name in replaced)
        warnings[:] = filter(None, found)
        if warnings and strict:
            raise InvalidInput(f"{'; '.join(warnings)}; nothing was written, as --strict asks")

    if before:  # Before hours of work, not only after.
        check(before, {name: source.rows for name, source in sources.items()})

    def build(commit: Transaction) -> int:
        check(commit.state, {name: sum(p.rows for p in each) for name, each in bases.items()})
        tables, swept = dict(commit.state.tables), before.version if before else 0
        for name, partitions in bases.items():
            tables[name] = TableEntry(
                name=name,
                format=sources[name].format,
                dim=sources[name].dim,
                keyed=sources[name].keyed,
                generation=commit.version,
                partitions=tuple(dataclasses.replace(p, base_swept=swept) for p in partitions),
                covers=commit.version,
                updated_at=commit.time,
                string_ids=sources[name].string_ids,
            )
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

    with naming_full_disk(backend.layout.root), backend.founding(), backend.draft_folder() as draft:
        bases = {
            name: write_filtered(draft, name, sources[name], filters[name]) for name in sources
        }
        if store is None:  # Only now, so that an import that is killed leaves no store either.
            backend.create()
        store = store or Store(backend)
        version = transact(store, build)
    for warning in warnings:
        logger.warning("%s; --strict (strict=True in Python) would have refused it", warning)
    for name, row_filter in filters.items():
        if row_filter.dropped:
            logger.warning(
                "table %r: rows dropped as their ids are erased: %d", name, row_filter.dropped
            )
    prune_after_rollout(store)
    return version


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
    return partitions


def _refuse_existing(state: State, names: Iterable[str]) -> None:
    for name in names:
        if name in state.tables:
            raise InvalidInput(
                f"table {name!r} exists already; overwrite it with --replace (replace=True in "
                "Python), or choose another name"
            )


def drop(store: Store, patterns: Sequence[str], metadata: Metadata | None = None) -> int:
    """Removes the tables that the names or globs select. Their files stay until pruned."""
    notes = check_metadata(metadata)

    def build(commit: Transaction) -> int:
        dropped = select_tables(commit.state.tables, patterns)
        tables = {name: entry for name, entry in commit.state.tables.items() if name not in dropped}
        return commit.commit_manifest(
            "drop", dropped, tables, backlog_bytes=commit.head.backlog_bytes, metadata=notes
        )

    return transact(store, build)


def _differences(old: TableEntry, new: RowSource, rows: int | None) -> str | None:
    """A sentence on how the new table would surprise the old one's readers, or None.

    `rows` may not be known yet.
    """
    found = []
    if new.dim != old.dim:
        found.append(f"dim {new.dim} instead of {old.dim}")
    kinds = {old.string_ids, new.string_ids}
    if new.keyed != old.keyed or (new.keyed and kinds == {True, False}):
        found.append(f"{_kind(new)} ids instead of {_kind(old)} ones")
    if rows is not None and rows < old.rows * _MIN_SHARE_OF_ROWS:
        found.append(f"{rows:,} rows instead of {old.rows:,}")
    if new.partitions == 1 < len(old.partitions):  # Every shard would load all of it.
        found.append(f"no partitions instead of {len(old.partitions):,}")
    return f"the new table {old.name!r} has {', and '.join(found)}" if found else None


def _kind(table: TableEntry | RowSource) -> str:
    if not table.keyed:
        return "dense"
    return {None: "keyed", False: "integer", True: "string"}[table.string_ids]
