"""Noticing that a table is about to be replaced by one that its readers do not expect."""

from embank_server.store.log.commits import TableEntry
from embank_server.store.tables.sources import RowSource

_LEAST_SHARE_OF_ROWS = 0.5


def surprises(old: TableEntry, new: RowSource, rows: int | None) -> str | None:
    """A sentence that names each difference, or None. `rows` may not be known yet."""
    found = []
    if new.dim != old.dim:
        found.append(f"dim {new.dim} instead of {old.dim}")
    kinds = {old.string_ids, new.string_ids}
    if new.keyed != old.keyed or (new.keyed and kinds == {True, False}):
        found.append(f"{_kind(new)} ids instead of {_kind(old)} ones")
    if rows is not None and rows < old.rows * _LEAST_SHARE_OF_ROWS:
        found.append(f"{rows:,} rows instead of {old.rows:,}")
    if new.partitions == 1 < len(old.partitions):  # Every shard would load all of it.
        found.append(f"no partitions instead of {len(old.partitions):,}")
    return f"the new table {old.name!r} has {', and '.join(found)}" if found else None


def _kind(table: TableEntry | RowSource) -> str:
    if not table.keyed:
        return "dense"
    return {None: "keyed", False: "integer", True: "string"}[table.string_ids]
