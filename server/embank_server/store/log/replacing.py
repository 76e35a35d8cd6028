"""Whether one table can take another's place without surprising those who read it.

Surprises are phrases, such as "dim 8 instead of 4".
"""

from contextlib import suppress

from embank_kernels import cpu
from embank_kernels.formats import FP32
from embank_server.store.errors import Damaged
from embank_server.store.log.commits import TableEntry
from embank_server.store.reader import State
from embank_server.store.tables.contents import Contents
from embank_server.store.tables.sources import RowSource

_MIN_SHARE_OF_ROWS = 0.5  # A table that shrinks by more is probably a mistake.


def shape_surprises(old: TableEntry, new: TableEntry | RowSource) -> list[str]:
    """Those that show before any row is read."""
    found = []
    if new.dim != old.dim:
        found.append(f"dim {new.dim} instead of {old.dim}")
    kinds = {old.string_ids, new.string_ids}
    if new.keyed != old.keyed or (new.keyed and kinds == {True, False}):
        found.append(f"{id_kind(new)} ids instead of {id_kind(old)} ones")
    partitions = new.partitions if isinstance(new, RowSource) else len(new.partitions)
    if partitions == 1 < len(old.partitions):  # Every shard would load all of it.
        found.append(f"no partitions instead of {len(old.partitions):,}")
    return found


def content_surprises(old: Contents | None, new: Contents) -> list[str]:
    """Stops reading as soon as the tables prove alike. `old` is None if it is damaged."""
    found = []
    old_rows, new_rows = (old and old.source().rows) or 0, new.source().rows or 0
    if new_rows < old_rows * _MIN_SHARE_OF_ROWS:
        found.append(f"{new_rows:,} rows instead of {old_rows:,}")
    if new_rows and _is_all_zeros(new) and not (old and _is_all_zeros(old)):
        found.append("nothing but zeros")
    if old and old_rows and new_rows and old.entry.keyed and not _share_an_id(old, new):
        found.append("no id in common with the old one")
    return found


def readable(state: State, name: str) -> Contents | None:
    """None if the table is damaged. Putting another in its place is one way to mend it."""
    with suppress(Damaged):
        return state.contents(name)
    return None


def _is_all_zeros(table: Contents) -> bool:
    format, dim = table.entry.format, table.entry.dim
    chunks = table.source().chunks
    return not any(cpu.dequantize_rows(each.rows, format, dim, FP32).any() for each in chunks)


def _share_an_id(old: Contents, new: Contents) -> bool:
    return any(keys is not None and new.has_any(keys) for _, keys in old.source().chunks)


def id_kind(table: TableEntry | RowSource) -> str:
    if not table.keyed:
        return "dense"
    return {None: "keyed", False: "integer", True: "string"}[table.string_ids]
