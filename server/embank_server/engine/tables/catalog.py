"""The names and shapes of the tables. A router has a catalog too, so this imports no kernel."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Self

from embank_kernels.formats import RowFormat
from embank_server.errors import Reason, Refusal, quoted, table_not_found

if TYPE_CHECKING:
    from embank_server.store.log.commits import TableEntry


class Shape(NamedTuple):
    format: RowFormat
    dim: int
    dense_rows: int = 0  # With the erased ones. 0 in a keyed table.
    takes_strings: bool = True  # A router leaves that to the shards, which know it at each version.


class TableShape(NamedTuple):
    """A `Shape`, and where the table is."""

    position: int  # In `Snapshot.descriptors`.
    format: RowFormat
    dim: int
    dense_rows: int = 0
    takes_strings: bool = True


class Share(NamedTuple):
    """The partitions of a table that a server holds, from `first` up to `end`."""

    partitions: int
    keyed: bool
    first: int
    end: int


WHOLE = Share(1, False, 0, 1)


class Unloadable(NamedTuple):
    """Why a table that the version has cannot be read here."""

    entry: "TableEntry"
    reason: Reason
    cause: str


class Catalog:
    """What a plan needs to know of the tables. Snapshots share one while it stays true."""

    def __init__(
        self,
        tables: Mapping[str, Shape],
        unloadable: Mapping[str, Unloadable] | None = None,
        shares: Mapping[str, Share] | None = None,
    ) -> None:
        """`tables` has each that can be read, and `shares` those of them
        that are not all here."""
        self.shares = shares or {}
        self.unloadable = unloadable or {}
        self.shapes = {
            name: TableShape(position, *shape)
            for position, (name, shape) in enumerate(tables.items())
        }

    def only(self, is_kept: Callable[[str], bool]) -> Self:
        """A copy that has heard of no other tables. Those kept have the same positions."""
        kept = copy.copy(self)
        kept.shapes = {name: each for name, each in self.shapes.items() if is_kept(name)}
        kept.unloadable = {name: each for name, each in self.unloadable.items() if is_kept(name)}
        return kept

    def shape(self, table: str, feature: str) -> TableShape:
        """Raises the Refusal that a feature gets for a table that cannot be read."""
        if table in self.shapes:
            return self.shapes[table]
        if table not in self.unloadable:
            raise table_not_found(table, feature)
        _, reason, cause = self.unloadable[table]
        message = f"feature {quoted(feature)}: table {quoted(table)} is not loaded: {cause}"
        raise Refusal(reason, message, table=table)
