"""Adding whole tables to a store, and dropping them."""

from collections.abc import Iterable, Mapping, Sequence

from embank_server.store.bases import write_base
from embank_server.store.commits import Metadata, TableEntry
from embank_server.store.drafts import draft_folder
from embank_server.store.errors import InvalidInput
from embank_server.store.files import naming_full_disk
from embank_server.store.layout import Layout, StorePath
from embank_server.store.names import check_metadata, check_table_name, select_tables
from embank_server.store.reader import State, Store
from embank_server.store.sources import RowSource
from embank_server.store.transaction import Transaction, transact


def publish_rows(
    path: StorePath,
    sources: Mapping[str, RowSource],
    metadata: Metadata | None = None,
    replace: bool = False,
) -> int:
    """Writes the tables as one commit, making the store if need be, and returns the version."""
    notes = check_metadata(metadata)
    if not sources:
        raise InvalidInput("there are no tables to publish")
    for name, source in sources.items():
        check_table_name(name)
        if source.dim < 1:
            raise InvalidInput(f"table {name!r} has dim {source.dim}; a row needs at least 1 value")
    layout = Layout(path)
    store = Store(path) if layout.exists() else None
    if store and not replace:  # Before hours of work, not only after.
        _refuse_existing(store.state(store.head()), sources)

    def build(commit: Transaction) -> int:
        if not replace:
            _refuse_existing(commit.state, sources)
        tables = dict(commit.state.tables)
        for name, (base, rows) in bases.items():
            tables[name] = TableEntry(
                name=name,
                format=sources[name].format,
                dim=sources[name].dim,
                rows=rows,
                keyed=sources[name].keyed,
                generation=commit.version,
                base=base,
                patch=None,
                covers=commit.version,
                updated_at=commit.time,
            )
        backlog = commit.head.backlog_bytes
        return commit.commit_manifest(
            "import", sources, tables, backlog_bytes=backlog, metadata=notes, draft=draft
        )

    with naming_full_disk(layout.root), layout.founding(), draft_folder(layout) as draft:
        bases = {name: write_base(draft, name, source) for name, source in sources.items()}
        if store is None:  # Only now, so that an import that is killed leaves no store either.
            layout.create()
        return transact(store or Store(path), build)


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
