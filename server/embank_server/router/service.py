"""The Embeddings service of a router."""

import asyncio
import logging
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import nullcontext
from time import perf_counter

from embank.transport.calls import WRITES
from embank.v1.table_pb2 import EraseRequest, ListTablesRequest, ListTablesResponse, UpsertRequest
from embank_kernels import cpu
from embank_server.access.rights import Rights
from embank_server.errors import CannotServe, Refusal
from embank_server.monitoring.instruments import Labels
from embank_server.monitoring.metrics import RouterMetrics
from embank_server.router.early_calls import EarlyCalls
from embank_server.router.lookups import RoutedLookups
from embank_server.router.shards.channels import Dialer, Headers, forwarded
from embank_server.router.shards.directory import Directory
from embank_server.router.shards.listing import merged_aliases, merged_tables
from embank_server.router.shards.shard import Reply, Shard
from embank_server.router.turns import Turns
from embank_server.rpc.authors import CALLER_HEADER
from embank_server.rpc.calls import Call, Calls
from embank_server.rpc.field_count import parsed_bytes
from embank_server.rpc.hosting.host import Rpc
from embank_server.rpc.hosting.methods import REQUEST_TYPES
from embank_server.settings import RouteSettings
from embank_server.transport.interface import OnLookups

log = logging.getLogger(__name__)

_POLL_S = 1.0
_POLL_TIMEOUT_S = 3.0
_LISTING_ROUNDS = 8
_NOTHING_DONE = {"NOT_SERVING", "OVERLOADED_RETRY", "WRITE_DENIED"}


class RouterService:
    def __init__(self, settings: RouteSettings) -> None:
        self.metrics = RouterMetrics()
        self._allow_writes = settings.allow_writes
        self._dialer = Dialer(settings)
        self._shards = [Shard(each, settings.connections, self.metrics) for each in settings.shards]
        self._directory = Directory(self._shards)
        self._early = EarlyCalls(self._shards, self._poll)
        self._problems: dict[object, str] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._turn = 0
        self._export_gauges()

    def lookups(self, calls: Calls) -> OnLookups:
        lookups = RoutedLookups(self._directory, self._early, calls, self.metrics)
        return Turns(lookups.start).on_lookups

    def busy(self) -> Mapping[Hashable, int]:
        return {}

    async def start(self, on_fatal: Callable[[Exception], object]) -> None:
        """A shard that is down does not hold up the others' tables."""

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled():
                on_fatal(CannotServe(f"cannot follow the shards: {task.exception()!r}"))

        await asyncio.to_thread(cpu.warm_up)
        for shard in self._shards:
            await shard.connect(self._dialer)
        await asyncio.gather(*map(self._poll, self._shards))
        for work in self._follow_credentials(), *map(self._follow, self._shards):
            self._tasks.append(asyncio.create_task(work))
            self._tasks[-1].add_done_callback(ended)

    async def answer(self, rpc: Rpc, call: Call) -> list[bytes]:
        headers = forwarded(call.message.headers())
        # Even for what is not parsed here, this spares the shard and two copies.
        size_bytes = parsed_bytes(call.body, REQUEST_TYPES[rpc], call.calls.limits)
        call.charge(len(call.body))
        request = bytes(call.body)
        holders: Collection[int] = ()
        if rpc in WRITES:
            if not self._allow_writes:
                cause = "this router takes no writes; start it with --allow-writes"
                raise Refusal("WRITE_DENIED", cause)
            rights = call.rights()
            call.charge(size_bytes)
            written = await asyncio.to_thread(_check_write, rpc, request, rights)
            holders = self._holders_of_growing(written)
            if rights.name is not None:
                headers += ((CALLER_HEADER, rights.name),)
        if rpc == "ListTables":
            version = (asked := ListTablesRequest.FromString(request)).min_version
            is_early = self._early.is_early(version)
            async with self._early.admit(call, version) if is_early else nullcontext():
                reply = await self._list_tables(asked, headers, call)
        else:
            reply = await self._ask_any(rpc, request, headers, call.deadline, holders)
        call.reserve_reply(len(reply))
        return [reply]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(shard.close() for shard in self._shards))

    def _holders_of_growing(self, written: Mapping[str, int]) -> Collection[int]:
        """The shards of the keyed table that gets the most: only they know if it has room."""
        known = self._directory.tables
        keyed = [name for name in written if name in known.tables and known.tables[name].keyed]
        return set(known.owners(max(keyed, key=written.__getitem__)).tolist()) if keyed else ()

    async def _ask_any(
        self, rpc: Rpc, request: bytes, headers: Headers, deadline: float, first: Collection[int]
    ) -> bytes:
        """Any shard can transform a tensor, or commit a write to any table of the store.

        Those at the positions `first` are asked before the others.
        """
        self._turn = (self._turn + 1) % len(self._shards)
        refusals = []
        in_turn = [*range(self._turn, len(self._shards)), *range(self._turn)]
        for shard in (self._shards[at] for at in sorted(in_turn, key=lambda at: at not in first)):
            if rpc in WRITES:
                answer: Reply | Refusal = await shard.write(rpc, request, headers, deadline)
            else:
                answer = await shard.read(rpc, request, headers, deadline)
            if not isinstance(answer, Refusal):
                return bytes(answer)
            if answer.reason not in _NOTHING_DONE:
                raise answer
            refusals.append(answer)
        raise min(refusals, key=lambda each: each.reason == "WRITE_DENIED")

    async def _list_tables(self, request: ListTablesRequest, headers: Headers, call: Call) -> bytes:
        """If commits come too fast for the shards to agree, names the lowest of their versions."""
        for _ in range(_LISTING_ROUNDS):
            listings = []
            for answer in await self._directory.survey(
                request.min_version, headers, call.deadline, request.sample_ids
            ):
                if isinstance(answer, Refusal):
                    is_count = answer.reason == "TOO_LARGE" and not call.rights().reads_all
                    raise _too_many_samples() if is_count else answer
                listings.append(answer)
            versions = [listing.version for listing in listings]
            if min(versions) == max(versions):
                break
            request.min_version = max(versions)
        rights = call.rights()
        tables = merged_tables(listings, rights.may_read, request.sample_ids)
        return ListTablesResponse(
            version=min(versions),
            tables=tables,
            aliases=merged_aliases(listings, tables),
            is_filtered=not rights.reads_all or any(each.is_filtered for each in listings),
        ).SerializeToString()

    async def _follow(self, shard: Shard) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            await self._poll(shard)

    async def _poll(self, shard: Shard) -> None:
        deadline = perf_counter() + _POLL_TIMEOUT_S
        headers = self._dialer.own_headers
        answer = await self._directory.ask(shard, ListTablesRequest(), headers, deadline)
        if not isinstance(answer, Refusal):
            self._problems.pop(shard, None)
        elif not shard.down_because:
            hint = "; see --shard-token-file" if answer.reason == "BAD_TOKEN" else ""
            self._warn_once(shard, f"cannot list the tables of {shard.address}: {answer}{hint}")

    async def _follow_credentials(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            try:
                renewed = self._dialer.reread()
            except (CannotServe, OSError) as error:  # Such as a key that is not yet written.
                self._warn_once(self._dialer, f"{error}; keeping the credentials in use")
                continue
            if renewed:
                log.info("connecting to the shards with the renewed TLS files")
                await asyncio.gather(*(shard.connect(self._dialer) for shard in self._shards))

    def _warn_once(self, subject: object, problem: str) -> None:
        if self._problems.get(subject) != problem:
            self._problems[subject] = problem
            log.warning("%s", problem)

    def _export_gauges(self) -> None:
        def by_shard(read: Callable[[Shard], float]) -> Callable[[], dict[Labels, float]]:
            return lambda: {(shard.address,): read(shard) for shard in self._shards}

        self.metrics.shard_up.watch(by_shard(lambda shard: not shard.down_because))
        self.metrics.shard_version.watch(by_shard(lambda shard: shard.version))
        self.metrics.shard_tables.watch(by_shard(lambda shard: len(self._directory.listed[shard])))
        self.metrics.shard_hedges.watch(by_shard(lambda shard: shard.hedging.hedges))


def _check_write(rpc: Rpc, request: bytes, rights: Rights) -> dict[str, int]:
    """Returns the bytes of ids that it writes to each table."""
    if rpc == "Erase":
        rights.check_erasure(EraseRequest.FromString(request).tables)
        return {}
    tables = UpsertRequest.FromString(request).tables if rpc == "Upsert" else ()
    rights.check_upsert(each.table for each in tables)
    return {each.table: each.ids.ByteSize() for each in tables}


def _too_many_samples() -> Refusal:
    """Without the shard's count, which may include the ids of hidden tables."""
    return Refusal("TOO_LARGE", "sample_ids asks for too many ids; lower it", limit="max_ids")
