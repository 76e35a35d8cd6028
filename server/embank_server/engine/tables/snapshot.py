"""All tables at one version."""

import copy
from collections.abc import Mapping
from typing import Self

from embank.names.aliases import Aliases
from embank_kernels.records import Span
from embank_server.engine.tables.catalog import Catalog, Shape, Share, Unloadable
from embank_server.engine.tables.descriptors import Descriptor
from embank_server.engine.tables.table import Int64s, LoadedTable
from embank_server.store.log.commits import TableEntry


class Snapshot:
    """The loaded tables at one version.

    Never changes. Row addresses found through it are valid for as long as it is referenced.
    """

    def __init__(
        self,
        version: int,
        tables: Mapping[str, LoadedTable],
        previous: "Snapshot | None" = None,
        unloadable: Mapping[str, Unloadable] | None = None,
        aliases: Aliases | None = None,
    ) -> None:
        self.version = version
        self.erased_at = 0  # The version of the last erasure that the tables have taken.
        self.tables = dict(sorted(tables.items()))
        shapes = {name: _shape(each.entry) for name, each in self.tables.items()}
        shares = {
            name: Share(len(t.entry.partitions), t.entry.keyed, t.share.start, t.share.stop)
            for name, t in self.tables.items()
            if t.is_partial
        }
        self.catalog: Catalog = Catalog(shapes, unloadable, shares, aliases, version)
        if previous is not None and previous.catalog.is_like(self.catalog):
            self.catalog = previous.catalog
        self.descriptors = Span.of(Descriptor, [each.descriptor() for each in self.tables.values()])
        self._earlier: dict[int, Self] = {}

    @property
    def later_erasure(self) -> int:
        """The version of the last erasure that it has taken, if that came after its own, or 0."""
        return self.erased_at if self.erased_at > self.version else 0

    def upserted(self, version: int, changed: Mapping[str, LoadedTable]) -> Self:
        """The next version, in which these tables have taken an upsert."""
        later = self._copy(version)
        later.tables = self.tables.copy()
        later.tables.update(changed)
        for name, table in changed.items():
            if table.update_slots is not self.tables[name].update_slots:
                if later.descriptors is self.descriptors:
                    later.descriptors = self.descriptors.copy()
                later.descriptors[self.catalog.shapes[name].position] = table.descriptor()
        return later

    def as_of(self, version: int) -> Self:
        """For lookups at an earlier version, from which only upserts have led to this one.

        Updated rows carry their versions, so the same tables will do. Their counts of rows and
        bytes are those of the later version.
        """
        if version == self.version:
            return self
        return self._earlier.get(version) or self._earlier.setdefault(version, self._copy(version))

    def held_ids(self, entry: TableEntry, ids: Int64s) -> tuple[int, Int64s] | None:
        """This version, and the ids that the table has in it. None unless all of it is here."""
        table = self.tables.get(entry.name)
        if table is None or table.is_partial or table.entry.generation != entry.generation:
            return None
        return self.version, ids[table.holds(ids, self.version)]

    def _copy(self, version: int) -> Self:
        other = copy.copy(self)
        other.version, other._earlier = version, {}
        return other


def _shape(entry: TableEntry) -> Shape:
    dense_rows = 0 if entry.keyed else entry.rows
    return Shape(entry.format, entry.dim, dense_rows, entry.has_string_ids is not False)
