"""The names and shapes of the tables. A router has a catalog too, so this imports no kernel."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Self

from embank.names.aliases import Aliases, covering, resolve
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
        aliases: Aliases | None = None,
        version: int = 0,
    ) -> None:
        """`tables` has each that can be read, and `shares` those of them that are not all here.

        `aliases` are all of the store's, and `version` is the first to have this catalog.
        """
        self.aliases, self.version = aliases or {}, version
        self.shares = shares or {}
        self.unloadable = unloadable or {}
        self.shapes = {
            name: TableShape(position, *shape)
            for position, (name, shape) in enumerate(tables.items())
        }

    def is_like(self, other: "Catalog") -> bool:
        return vars(self) == vars(other) | {"version": self.version}

    def only(self, is_kept: Callable[[str], bool]) -> Self:
        """A copy that has heard of no other tables. Those kept have the same positions."""
        kept = copy.copy(self)
        kept.shapes = {name: each for name, each in self.shapes.items() if is_kept(name)}
        kept.unloadable = {name: each for name, each in self.unloadable.items() if is_kept(name)}
        return kept

    def shape(self, table: str, feature: str, expected: str = "") -> TableShape:
        """Raises the Refusal that a feature gets for a table that cannot be read, or whose real
        name is not the `expected` one."""
        real = resolve(self.aliases, table)
        if expected not in ("", real):
            raise self._moved(table, real, feature)
        if real in self.shapes:
            return self.shapes[real]
        if real not in self.unloadable:
            raise table_not_found(table, feature)
        _, reason, cause = self.unloadable[real]
        message = f"feature {quoted(feature)}: table {quoted(real)} is not loaded: {cause}"
        raise Refusal(reason, message, table=real)

    def share(self, table: str) -> Share:
        return self.shares.get(resolve(self.aliases, table), WHOLE)

    def _moved(self, table: str, real: str, feature: str) -> Refusal:
        alias = next(covering(self.aliases, table), "")
        told = {"alias": alias, "target": self.aliases.get(alias, ""), "version": self.version}
        message = f"feature {quoted(feature)}: {quoted(table)} stands for table {quoted(real)}"
        return Refusal("ALIAS_MOVED", message, feature=feature, table=table, **told)
