"""Which shard holds which table, or which partitions of it, at one moment."""

import copy
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cache
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from embank.names.aliases import Aliases, covering, resolve
from embank_kernels.formats import RowFormat
from embank_server.access.rights import Rights
from embank_server.engine.tables.catalog import Catalog, Shape
from embank_server.router.shards.shard import Shard
from embank_server.store.tables.partitions import share_of

NOBODY = -1


class Listed(NamedTuple):
    """What a router needs to know of a table."""

    format: RowFormat
    dim: int
    keyed: bool
    partitions: int


class Holder(NamedTuple):
    """A shard that holds a table, or some of its partitions."""

    shard: Shard
    place: tuple[int, int]  # The I and the N of its --partition.
    is_down: bool


class TableMap:
    """Which shards hold each table.

    Never changes. A directory keeps one for as long as it stays true, so it can key routes.

    It may be out of date, but never makes an answer wrong: shards refuse what they do not hold, and
    what is not the `real_table` that they were told. Its methods take aliases too.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        tables: Mapping[str, Listed],
        holders: Mapping[str, tuple[Holder, ...]],
        aliases: Aliases,
    ) -> None:
        self.shards, self.tables, self._holders, self.aliases = shards, tables, holders, aliases
        shapes = {name: Shape(each.format, each.dim) for name, each in tables.items()}
        self.catalog = Catalog(shapes, aliases=aliases)
        self._is_filtered = False
        self._owners = cache(self._choose_owners)  # Most tables are spread alike.
        self._variants: dict[Hashable, TableMap] = {}
        self._views: WeakKeyDictionary[Rights, Self] = WeakKeyDictionary()

    def seen_with(self, rights: Rights) -> Self:
        """Its catalog has only the tables that these rights may read."""
        if rights.reads_all:
            return self
        if (view := self._views.get(rights)) is None:
            view = self._views[rights] = copy.copy(self)
            view.catalog, view._views = rights.visible(self.catalog), WeakKeyDictionary()
            view._is_filtered = True
        return view

    def listed(self, name: str) -> Listed | None:
        return self.tables.get(resolve(self.aliases, name))

    def real_table(self, name: str) -> str:
        """For a shard's Feature. Empty if neither the route nor a right rests on an alias."""
        real = resolve(self.aliases, name)
        return real if real != name or self._is_filtered else ""

    def holders(self, name: str) -> list[Shard]:
        return [each.shard for each in self._holders[resolve(self.aliases, name)]]

    def whole_holders(self, name: str) -> list[Shard]:
        """The live shards that hold all of a table. If only a shard that is down can answer, it
        stands in, so that the error names it."""
        name = resolve(self.aliases, name)
        count, holders = self.tables[name].partitions, self._holders[name]
        whole = [each for each in holders if len(share_of(count, each.place)) == count]
        if all(each.is_down for each in holders):
            return [each.shard for each in whole[:1]]
        return [each.shard for each in whole if not each.is_down]

    def owners(self, name: str) -> NDArray[np.int64]:
        """For each partition, the position in `shards` of the one to ask, or NOBODY."""
        name = resolve(self.aliases, name)
        return self._owners(self.tables[name].partitions, self._holders[name])

    def spare_shards(self) -> Collection[Shard]:
        """Those that hold nothing which another live shard does not hold too."""
        spare = set(self.shards)
        for count, holders in {(t.partitions, self._holders[n]) for n, t in self.tables.items()}:
            copies = np.zeros(count, np.int64)
            shares = [(each, share_of(count, each.place)) for each in holders]
            for holder, share in shares:
                copies[share.start : share.stop] += not holder.is_down
            for holder, share in shares:
                if (copies[share.start : share.stop] < 2 - holder.is_down).any():
                    spare.discard(holder.shard)
        return spare

    def repartitioned(self, name: str, partitions: int, keyed: bool) -> "TableMap":
        """The map for a version at which a table is split otherwise than at the newest."""
        name = resolve(self.aliases, name)
        table = self.tables[name]._replace(partitions=partitions, keyed=keyed)
        if (name, table) not in self._variants:
            tables = {**self.tables, name: table}
            self._variants[name, table] = TableMap(self.shards, tables, self._holders, self.aliases)
        return self._variants[name, table]

    def realiased(self, name: str, told: Aliases) -> "TableMap":
        """The map for a version at which the alias in `told` applies to a name, or none does."""
        outdated = tuple(covering(self.aliases, name))
        if (key := (outdated, *told.items())) not in self._variants:
            kept = {alias: to for alias, to in self.aliases.items() if alias not in outdated}
            self._variants[key] = TableMap(
                self.shards, self.tables, self._holders, {**kept, **told}
            )
        return self._variants[key]

    def _choose_owners(self, count: int, holders: tuple[Holder, ...]) -> NDArray[np.int64]:
        """Of live shards, the larger shares are taken, so that a lookup asks fewer."""
        owners = np.full(count, NOBODY, np.int64)
        for holder in sorted(holders, key=lambda each: (each.is_down, each.place[1]))[::-1]:
            share = share_of(count, holder.place)
            owners[share.start : share.stop] = self.shards.index(holder.shard)
        return owners
