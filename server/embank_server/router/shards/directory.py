"""Which shard holds which table, learned from ListTables and kept fresh."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from time import perf_counter

from embank.names.aliases import Aliases
from embank.protobuf.wire import FORMAT_NAMES
from embank.v1.table_pb2 import ListTablesRequest, ListTablesResponse, TableInfo
from embank_kernels.formats import FORMATS
from embank_server.errors import Refusal
from embank_server.router.shards.channels import Headers
from embank_server.router.shards.listing import place_of
from embank_server.router.shards.shard import Shard
from embank_server.router.shards.table_map import Holder, Listed, TableMap

log = logging.getLogger(__name__)

_REMEMBER_DROPPED_S = 10.0  # A version that had the table stays readable for some seconds.


class Directory:
    """Asks the shards for their tables, and keeps the current `TableMap`."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self.tables = TableMap(shards, {}, {}, {})
        self.listed: dict[Shard, dict[str, Listed]] = {shard: {} for shard in shards}
        self._places = dict.fromkeys(shards, (0, 1))
        self._listed_version = dict.fromkeys(shards, 0)
        self._dropped: dict[tuple[str, Shard], tuple[Listed, float]] = {}
        self._listed_aliases: dict[Shard, Aliases] = {shard: {} for shard in shards}
        self._recent_aliases: dict[str, tuple[str, float]] = {}  # The target, and until when.
        self._down: list[Shard] = []

    async def ask(
        self, shard: Shard, request: ListTablesRequest, headers: Headers, deadline: float
    ) -> ListTablesResponse | Refusal:
        """Calls ListTables, and learns from the answer."""
        answer = await shard.read("ListTables", request.SerializeToString(), headers, deadline)
        if isinstance(answer, Refusal):
            self.update()
            return answer
        listing = ListTablesResponse.FromString(bytes(answer))
        shard.saw(listing.version)
        # A replica that lags does not undo what another has said.
        newer = listing.version >= min(self._listed_version[shard], shard.version)
        self.update(changed=newer and self._note(shard, listing))
        return listing

    async def survey(
        self, min_version: int, headers: Headers, deadline: float, sample_ids: int = 0
    ) -> list[ListTablesResponse | Refusal]:
        """Asks every shard for its tables now."""
        requests = [
            ListTablesRequest(min_version=max(min_version, shard.version), sample_ids=sample_ids)
            for shard in self.shards
        ]
        asks = zip(self.shards, requests, strict=True)
        return await asyncio.gather(*(self.ask(*each, headers, deadline) for each in asks))

    def _note(self, shard: Shard, listing: ListTablesResponse) -> bool:
        before, tables, place = self.listed[shard], _listed(listing.tables), place_of(listing)
        if listing.is_filtered:  # It says nothing of other callers' tables.
            tables = before | tables
        self.listed[shard], self._listed_version[shard] = tables, listing.version
        self._listed_aliases[shard] = dict(listing.aliases)
        if tables == before and place == self._places[shard]:
            return False
        self._places[shard] = place
        for name in before.keys() - tables.keys():
            self._dropped[name, shard] = before[name], perf_counter() + _REMEMBER_DROPPED_S
        share = " with --partition {}/{}".format(*place) if place[1] > 1 else ""
        log.info("shard %s holds %d tables%s", shard.address, len(tables), share)
        return True

    def update(self, changed: bool = False) -> None:
        """Makes a new map if the listings have `changed`, or a shard has gone or come."""
        now = perf_counter()
        dropped = {key: each for key, each in self._dropped.items() if each[1] > now}
        down = [shard for shard in self.shards if shard.down_because]
        changed |= (aliases := self._aliases(now)) != self.tables.aliases
        if not changed and down == self._down and len(dropped) == len(self._dropped):
            return
        self._dropped, self._down = dropped, down
        as_holder = {each: Holder(each, self._places[each], each in down) for each in self.shards}
        tables: dict[str, Listed] = {}
        holders: dict[str, list[Holder]] = {}
        for shard in sorted(self.shards, key=down.__contains__):
            for name, table in self.listed[shard].items():
                tables.setdefault(name, table)
                holders.setdefault(name, []).append(as_holder[shard])
        listed = set(tables)
        for (name, shard), (table, _) in dropped.items():
            # Until all shards have dropped a partitioned table, the others still have their shares.
            if name not in listed or (table.partitions > 1 and name not in self.listed[shard]):
                tables.setdefault(name, table)
                holders.setdefault(name, []).append(as_holder[shard])
        by_table = {name: tuple(each) for name, each in holders.items()}
        self.tables = TableMap(self.shards, tables, by_table, aliases)
        spare = self.tables.spare_shards()
        for shard in self.shards:
            shard.is_spare = shard in spare

    def _aliases(self, now: float) -> Aliases:
        """The live shard that lags most prevails, as it may not have listed a new target yet."""
        recent = {alias: each for alias, each in self._recent_aliases.items() if each[1] > now}
        until = now + _REMEMBER_DROPPED_S
        for shard in sorted(
            self.shards, key=lambda s: (not s.down_because, -self._listed_version[s])
        ):
            recent |= {alias: (to, until) for alias, to in self._listed_aliases[shard].items()}
        self._recent_aliases = recent
        return {alias: target for alias, (target, _) in recent.items()}


def _listed(tables: Iterable[TableInfo]) -> dict[str, Listed]:
    """Leaves out a format of a later release, whose requests cannot be checked here."""
    return {
        each.name: Listed(
            FORMATS[FORMAT_NAMES[each.format]], each.dim, each.keyed, each.partitions or 1
        )
        for each in tables
        if each.format in FORMAT_NAMES
    }
