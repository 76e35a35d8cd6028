"""What a training job calls to write to a store. No server is needed."""

import functools
from collections.abc import Mapping
from typing import Any

from embank import Erasure
from embank_server.store.backends.opening import locate, open_backend
from embank_server.store.erasure import erasing
from embank_server.store.errors import InvalidInput, Replaced
from embank_server.store.layout import Place, StorePath
from embank_server.store.log.aliasing import set_alias
from embank_server.store.log.edits import Edit
from embank_server.store.log.publishing import publish_tables
from embank_server.store.log.writer import Job, commit_jobs, offsets_of
from embank_server.store.reader import Store
from embank_server.store.tables.table import Table
from embank_server.store.upkeep.maintenance import Maintenance

__all__ = ["Table", "alias", "aliases", "erase", "publish", "sources", "upsert"]


def publish(
    store: StorePath,
    tables: Mapping[str, Table],
    *,
    metadata: Mapping[str, str] | None = None,
    replace: bool = False,
    strict: bool = True,
) -> int:
    """Adds whole tables as one durable commit, and makes the store if there is none.

    Returns the new version, which is also the generation of these tables. A name that is taken is
    refused without `replace`. A replacement keeps the old table's format and partitions unless it
    names its own. With `strict`, it is refused if it has another dim, another kind of ids, under
    half the rows, only zeros or no id in common. After a StoreError, no table has changed.

    A name is any text of 1 to 255 UTF-8 bytes, and `metadata` may have 64 KiB. Rows are streamed,
    and upserts go on meanwhile. A keyed table takes 32 bytes of memory a row.
    """
    _check_by_table("tables", tables)
    return publish_tables(store, tables, metadata, replace, strict)


def upsert(
    store: StorePath,
    tables: Mapping[str, tuple[Any, Any]] | None = None,
    *,
    delete: Mapping[str, Any] | None = None,
    if_generation: Mapping[str, int] | None = None,
    source: tuple[str, int] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> int:
    """Writes `(ids, vectors)` and deletes ids, in any tables, as one durable commit.

    Returns the new version. Vectors are quantized to each table's format, and of duplicate ids the
    last wins. Nothing is written unless each table in `if_generation` has that generation. Only
    keyed tables can gain or lose ids. Deleting an absent id is no error.

    `source` names a stream of events, and the offset in it that the rows reach. It is committed
    with them, and nothing is written unless it is higher than the source's last.

    Once upserts have piled up, this starts a compaction in the background. A writer that is far
    ahead of it waits, and so does the interpreter before it exits.
    """
    written = _check_by_table("tables", tables)
    deleted = _check_by_table("delete", delete)
    generations = _check_by_table("if_generation", if_generation)
    edits = {}
    for name in {**written, **deleted, **generations}:
        pair = written.get(name, (None, None))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InvalidInput(f"table {name!r} takes a pair of (ids, vectors)")
        edits[name] = Edit(pair[0], pair[1], deleted.get(name), generations.get(name))
    path, job = locate(store), Job(edits, metadata, source)
    commit_jobs(_current_store(path), [job], _maintenance_of(path))
    return job.result()


def sources(store: StorePath) -> dict[str, int]:
    """The last offset that was upserted from each source, by writers without a caller's name."""
    return dict(offsets_of(_current_store(locate(store)), "")[1])


def erase(
    store: StorePath,
    tables: str,
    ids: Any,
    *,
    lift: bool = False,
    ahead: bool = False,
    metadata: Mapping[str, str] | None = None,
) -> Erasure:
    """Erases ids from every table whose name matches the glob `tables`.

    Returns the version, with the number of `rows` that it hit. From then on the ids read as
    missing: in old versions, after a rollback and in tables imported later. Writes of them are
    dropped. Compaction and pruning remove their rows from the disk. The glob must match a table,
    unless `ahead`. With `lift`, ids that the same glob erased may be written again, and no old row
    comes back.
    """
    path, asked = locate(store), erasing.Asked(tables, ids, lift, ahead, metadata)
    version = erasing.erase(opened := _current_store(path), asked)
    _maintenance_of(path).start_after(opened, version)
    return version


def alias(
    store: StorePath,
    name: str,
    target: str | None,
    *,
    force: bool = False,
    metadata: Mapping[str, str] | None = None,
) -> int:
    """Makes reads of `name` go to the table `target`, in one durable commit. Returns the version.

    If both end in "/" they are prefixes, and all their tables switch together. A target of None
    removes the alias. Unless `force`, an alias moves only if each of its tables has a successor
    that passes the checks of `publish(replace=True)`. Writes through an alias are refused.
    """
    return set_alias(_current_store(locate(store)), name, target, force, metadata)


def aliases(store: StorePath) -> dict[str, str]:
    """Each alias of the newest version, with its target."""
    opened = _current_store(locate(store))
    return dict(opened.state(opened.head()).aliases)


def _current_store(path: Place) -> Store:
    try:
        _store_at(path).lineage.check()
    except Replaced:  # Each call is meant for the store that is there now.
        _store_at.cache_clear()
    return _store_at(path)


@functools.lru_cache(16)
def _store_at(path: Place) -> Store:
    """A cached Store, or each call would read the list of all tables and of all commits."""
    return Store(path)


@functools.cache
def _maintenance_of(path: Place) -> Maintenance:
    return Maintenance(open_backend(path), give_way=False)  # A trainer may leave no idle time.


def _check_by_table(argument: str, value: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise InvalidInput(f"{argument} must be a dict by table name, not {type(value).__name__}")
    return value or {}
