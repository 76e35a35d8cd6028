"""Which shard holds which table, learned from ListTables and kept fresh."""

import asyncio
import copy
import logging
from collections.abc import Iterable, Mapping, Sequence
from time import perf_counter
from typing import Self
from weakref import WeakKeyDictionary

from embank.v1.table_pb2 import ListTablesRequest, ListTablesResponse, TableInfo
from embank.wire import FORMAT_NAMES
from embank_kernels.formats import FORMATS, RowFormat
from embank_server.access.rights import Rights
from embank_server.engine.catalog import Catalog
from embank_server.errors import Refusal
from embank_server.router.channels import Headers
from embank_server.router.shard import Shard

log = logging.getLogger(__name__)

_REMEMBER_DROPPED_S = 10.0  # A version that had the table stays readable for some seconds.

Shapes = dict[str, tuple[RowFormat, int]]


class TableMap:
    """Never changes. A directory keeps one for as long as it stays true, so it can key routes."""

    def __init__(self, shapes: Shapes, holders: Mapping[str, Sequence[Shard]]) -> None:
        self.catalog = Catalog(shapes)
        self.holders = holders
        self._views: WeakKeyDictionary[Rights, Self] = WeakKeyDictionary()

    def seen_with(self, rights: Rights) -> Self:
        """Its catalog has only the tables that these rights may read."""
        if rights.reads_all:
            return self
        if (view := self._views.get(rights)) is None:
            view = self._views[rights] = copy.copy(self)
            view.catalog, view._views = rights.visible(self.catalog), WeakKeyDictionary()
        return view


class Directory:
    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self.tables = TableMap({}, {})
        self.listed: dict[Shard, Shapes] = {shard: {} for shard in shards}
        self._listed_version = dict.fromkeys(shards, 0)
        self._dropped: dict[str, tuple[Shard, tuple[RowFormat, int], float]] = {}
        self._down: list[Shard] = []

    async def ask(
        self, shard: Shard, request: ListTablesRequest, headers: Headers, deadline: float
    ) -> ListTablesResponse | Refusal:
        """Calls ListTables, and learns from the answer."""
        answer = await shard.read("ListTables", request.SerializeToString(), headers, deadline)
        if isinstance(answer, Refusal):
            self._update(changed=False)
            return answer
        listing = ListTablesResponse.FromString(bytes(answer))
        shard.saw(listing.version)
        # A replica that lags does not undo what another has said.
        newer = listing.version >= min(self._listed_version[shard], shard.version)
        self._update(changed=newer and self._note(shard, listing))
        return listing

    async def survey(
        self, min_version: int, headers: Headers, deadline: float, sample_ids: int = 0
    ) -> list[ListTablesResponse | Refusal]:
        """Asks every shard now."""
        requests = [
            ListTablesRequest(min_version=max(min_version, shard.version), sample_ids=sample_ids)
            for shard in self.shards
        ]
        asks = zip(self.shards, requests, strict=True)
        return await asyncio.gather(*(self.ask(*each, headers, deadline) for each in asks))

    def _note(self, shard: Shard, listing: ListTablesResponse) -> bool:
        before, shapes = self.listed[shard], _shapes(listing.tables)
        if listing.is_filtered:  # It says nothing of other callers' tables.
            shapes = before | shapes
        self.listed[shard], self._listed_version[shard] = shapes, listing.version
        if shapes == before:
            return False
        for name in before.keys() - shapes.keys():
            self._dropped[name] = shard, before[name], perf_counter() + _REMEMBER_DROPPED_S
        log.info("shard %s holds %d tables", shard.address, len(shapes))
        return True

    def _update(self, changed: bool) -> None:
        now = perf_counter()
        dropped = {name: each for name, each in self._dropped.items() if each[2] > now}
        down = [shard for shard in self.shards if shard.down_because]
        if not changed and down == self._down and len(dropped) == len(self._dropped):
            return
        self._dropped, self._down = dropped, down
        shapes: Shapes = {}
        holders: dict[str, list[Shard]] = {}
        for shard in sorted(self.shards, key=down.__contains__):
            for name, shape in self.listed[shard].items():
                shapes.setdefault(name, shape)
                if name not in holders or shard not in down:
                    holders.setdefault(name, []).append(shard)
        for name, (shard, shape, _) in dropped.items():
            shapes.setdefault(name, shape)
            holders.setdefault(name, [shard])
        self.tables = TableMap(shapes, holders)


def _shapes(tables: Iterable[TableInfo]) -> Shapes:
    """Leaves out a format of a later release, whose requests cannot be checked here."""
    known = (table for table in tables if table.format in FORMAT_NAMES)
    return {table.name: (FORMATS[FORMAT_NAMES[table.format]], table.dim) for table in known}
