"""The path of a lookup through a router: route, check, fan out, and join or pool.

If each feature has a shard that holds its whole table, the shards pool, and the router joins their
replies. Otherwise it fetches the rows from them, and pools them itself.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import monotonic_ns
from typing import Any, TypeVar

from embank.inputs.arrays import PAST_FP16
from embank.v1.lookup_pb2 import LookupRequest, LookupResponse, LookupStreamResponse
from embank_kernels.records import Span
from embank_server.access.rights import UNLIMITED, ListedRights, Rights
from embank_server.engine.devices.cpu import CpuDevice
from embank_server.errors import Refusal, check_versions, invalid, no_room, quoted, too_large
from embank_server.lookup.errors import explain, reply_too_large
from embank_server.lookup.plan import Plan
from embank_server.lookup.protobuf.decode import split_messages
from embank_server.lookup.records import Request, State, Work
from embank_server.lookup.request import LoneRequest
from embank_server.lookup.solo import SoloSteps
from embank_server.monitoring.metrics import RouterMetrics, ServerMetrics
from embank_server.router.alias_moves import AliasMoves
from embank_server.router.early_calls import EarlyCalls
from embank_server.router.fan_out import Answer, FanOut, Question
from embank_server.router.fetching import SCRATCH_BYTES_PER_ID, Fetch, Sources
from embank_server.router.joining import Joiner
from embank_server.router.local_step import LocalPlan
from embank_server.router.route import Route
from embank_server.router.searching import Shares
from embank_server.router.shards.channels import Headers, forwarded
from embank_server.router.shards.directory import Directory
from embank_server.router.shards.table_map import TableMap
from embank_server.router.splitting import split
from embank_server.router.turns import MOST_OPEN
from embank_server.rpc.calls import Call, Calls, Reply, outcome, stream_tag
from embank_server.rpc.decoding import (
    check_schema_size,
    decode_schema,
    parse_lookup,
    reply_dtype,
    schema_bytes,
    usual_form,
)
from embank_server.rpc.field_count import parsed_bytes
from embank_server.rpc.hosting.methods import METHODS
from embank_server.rpc.schema_cache import SchemaCache
from embank_server.search.messages import SearchRequest
from embank_server.transport.inbox import address_of
from embank_server.transport.interface import DONE, Arrival, Kind, Message

Result = TypeVar("Result")
Way = Joiner | Sources | Shares

_INLINE_BYTES = 8 << 20  # Work on more could hold up the event loop for a millisecond or two.
_SORTING_COST = 100  # Beside that of copying a byte.
# A header gives a request a call of its own, which unlike a stream's request can be cancelled.
_OFF_STREAM = "embank-alone", "1"
_THREADS = 4
_MAX_ATTEMPTS = 3  # Besides one for each shard, since shards may stop one after another.
# What a fresher map of the tables may mend, or which must not be said to a stranger.
_DOUBTFUL = {"TABLE_NOT_FOUND", "NOT_SERVING", "INVALID_REQUEST", "TOO_LARGE", "WRONG_SHARD"}


class RoutedLookups:
    def __init__(
        self, directory: Directory, early: EarlyCalls, calls: Calls, metrics: RouterMetrics
    ) -> None:
        self._directory, self._early = directory, early
        self._calls = calls
        self._limits = calls.limits
        self._fan_out = FanOut(metrics)
        self._ways: SchemaCache[Way] = SchemaCache(self._limits.plan_bytes // 2, _size)
        self._local_plans: SchemaCache[LocalPlan] = SchemaCache(self._limits.plan_bytes // 2, _size)
        self._steps = SoloSteps(CpuDevice(), calls.limits, ServerMetrics())
        self._threads = ThreadPoolExecutor(_THREADS, "embank-route")
        self._work = Work(messages=Span.zeros(Arrival, 1), requests=Span.zeros(Request, MOST_OPEN))
        self._arrival, self._requests = self._work.messages[0], list(self._work.requests)
        self._work.message_count, self._arrival.kind = 1, Kind.BUNDLE

    def start(self, message: Message, most: int) -> list["asyncio.Task[Any]"]:
        """Starts up to `most` of a message's lookups. The others go back into the queue."""
        waited_ns = monotonic_ns() - message.queued_ns
        is_late = waited_ns > self._limits.max_queue_wait_ms * 10**6
        if METHODS[message.path].reads_stream:
            calls = self._split(message, MOST_OPEN if is_late else most, is_late)
            return [call.run(self._answer(call)) for call in calls]
        if is_late:
            self._calls.refuse(message, None, no_room("backlog"))
            message.close()
            return []
        call = Call(self._calls, message)
        return [call.run(self._answer(call))]

    def _split(self, message: Message, most: int, is_late: bool) -> list[Call]:
        calls, work, arrival, body = [], self._work, self._arrival, message.body
        arrival.address, arrival.size_bytes = address_of(body), len(body)
        arrival.next, arrival.is_gone = message.offset, message.is_gone
        arrival.read_ns, work.most_requests = message.read_ns, most
        split_messages(work)
        for request in self._requests[: work.request_count]:
            if request.state != State.OK:
                self._calls.refuse(
                    message, stream_tag(request), explain(request, None, self._limits)
                )
            elif is_late:
                self._calls.refuse(message, request.tag, no_room("backlog"))
            elif call := self._calls.split(message, request):
                calls.append(call)
        if (offset := arrival.next) == DONE:
            message.close()
        else:
            asyncio.get_running_loop().call_soon(message.resume, offset)
        return calls

    async def _answer(self, call: Call) -> Reply:
        headers, request, parsed = forwarded(call.message.headers()), LoneRequest(call.body), None
        versions = request.version, request.min_version
        if not request.is_usual:
            call.charge(parsed_bytes(call.body, LookupRequest, self._limits))
            parsed = parse_lookup(call.body)
            versions = parsed.version, parsed.min_version
        check_versions(*versions)
        version = versions[0] or versions[1]
        if not self._early.is_early(wanted := max(versions)):
            return await self._try_maps(call, request, parsed, version, headers)
        async with self._early.admit(call, wanted):
            return await self._try_maps(call, request, parsed, version, (*headers, _OFF_STREAM))

    async def _try_maps(
        self,
        call: Call,
        request: LoneRequest,
        parsed: LookupRequest | None,
        version: int,
        headers: Headers,
    ) -> Reply:
        """Tries again for as long as a refusal may be due to an outdated map of the tables."""
        tables = last_listed = self._directory.tables
        attempts = _MAX_ATTEMPTS + len(self._directory.shards)
        told: set[str] = set()  # The tables whose partitions a shard has had to tell.
        moves = AliasMoves()
        listed = UNLIMITED  # What the shards let this caller see, once they have been asked.
        while True:
            rights = call.rights()
            visible = tables.seen_with(listed if rights.reads_all else rights)
            try:
                if parsed is not None:  # As on a server, the schema is checked first.
                    await self._way(call, schema_bytes(parsed, self._limits), parsed.dtype, visible)
                    request, parsed = LoneRequest(usual_form(parsed, self._limits)), None
                reply = await self._look_up(request, call, visible, headers)
                if (now := call.rights()) is not rights:  # They may have been narrowed meanwhile.
                    await self._way(
                        call, request.schema(), request.key.reply_dtype, tables.seen_with(now)
                    )
                self._calls.usage.ids[call.message.caller] += request.ids.count
                return reply
            except Refusal as error:
                if error.reason == "ALIAS_MOVED":
                    tables = moves.follow(error, tables, request)
                    told.clear()
                    continue
                if error.reason not in _DOUBTFUL:
                    raise
                refusal = error
            if (other := _as_told(refusal, tables, told)) is None:
                attempts -= 1
                other, listed = await self._fresher_map(
                    refusal, last_listed, version, headers, call
                )
                last_listed = other
                told.clear()
                # If an alias's new target is still unknown, a shard that lags may be loading it.
                version = max(version, moves.version)
            # A refusal is only passed on if it rests on no table that the caller may not see.
            if other.seen_with(listed if rights.reads_all else rights) is visible or not attempts:
                raise refusal
            tables = other

    async def _fresher_map(
        self, refusal: Refusal, tables: TableMap, version: int, headers: Headers, call: Call
    ) -> tuple[TableMap, Rights]:
        self._directory.update()
        if refusal.reason == "NOT_SERVING" and self._directory.tables is not tables:
            return self._directory.tables, UNLIMITED
        # With the caller's own credentials, so that a stranger learns nothing of the tables.
        listings = await self._directory.survey(version, headers, call.deadline)
        if unanswered := _unanswered(listings, refusal):
            raise unanswered
        answers = [each for each in listings if not isinstance(each, Refusal)]
        if not any(each.is_filtered for each in answers):
            return self._directory.tables, UNLIMITED
        names = frozenset(table.name for each in answers for table in each.tables)
        return self._directory.tables, ListedRights(names)

    async def _look_up(
        self, request: LoneRequest, call: Call, tables: TableMap, headers: Headers
    ) -> Reply:
        check_schema_size(request.key.schema.count, self._limits)  # Before it is copied.
        way = await self._way(call, request.schema(), request.key.reply_dtype, tables)
        if isinstance(way, Shares):
            return await self._search(way, request, call, tables, headers)
        if isinstance(way, Sources):
            return await self._fetch_and_pool(way, request, call, headers)
        route, max_bytes = way.route, self._limits.max_reply_bytes
        reply_bytes = request.check(route.plan, self._limits)
        if reply_bytes > max_bytes and not route.may_shrink:
            raise reply_too_large(reply_bytes, self._limits)
        call.charge(request.body.count)  # For its parts.
        call.reserve_reply(min(reply_bytes, max_bytes))
        answers = await self._ask(split(request, route), route.plan, request, call, headers)
        if reply_bytes > max_bytes and (size := sum(len(e.reply) for e in answers)) > max_bytes:
            raise reply_too_large(size, self._limits)
        if len(answers) == 1:
            return [answers[0].reply]
        join = partial(way.join, answers, request, call.stream_tag)
        if (reply := await self._run(join, reply_bytes)) is None:
            # The tables are not as they were listed. Fetched rows say for themselves what they are.
            return await self._fetch_and_pool(Sources(route.plan, tables), request, call, headers)
        return reply

    async def _search(
        self, shares: Shares, asked: LoneRequest, call: Call, tables: TableMap, headers: Headers
    ) -> Reply:
        async def pool(lookup: LoneRequest) -> LookupResponse:
            reply = await self._look_up(lookup, call, tables, headers)
            if isinstance(reply, bytes) and call.stream_tag is not None:
                return LookupStreamResponse.FromString(reply).responses[0].response
            return LookupResponse.FromString(reply if isinstance(reply, bytes) else b"".join(reply))

        async def ask(questions: list[Question], version: int, min_version: int) -> list[Answer]:
            own = *headers, _OFF_STREAM
            results = await self._fan_out.ask(questions, version, min_version, own, call.deadline)
            return _answers(results, shares.plan)

        request, count = SearchRequest(asked.source), len(shares.schemas)
        request.min_version = asked.min_version
        call.reserve_reply(reply_bytes := request.read(shares.plan, self._limits))
        query_bytes = 4 * request.batch_size * shares.plan.features[0].dim
        call.charge(count * (2 * request.body.count + query_bytes + 4 * reply_bytes))
        answers, pooled = await shares.search(request, pool, ask, self._fan_out.lag, call.deadline)
        merge = partial(shares.merge, request, answers, pooled)
        return [await self._run(merge, _SORTING_COST * count * reply_bytes)]

    async def _fetch_and_pool(
        self, sources: Sources, request: LoneRequest, call: Call, headers: Headers
    ) -> bytes:
        max_bytes = self._limits.max_reply_bytes
        reply_bytes = min(request.check(sources.plan, self._limits), max_bytes)
        call.charge(scratch_bytes := SCRATCH_BYTES_PER_ID * request.ids.count)
        fetch = await self._run(partial(Fetch, sources, request), scratch_bytes)
        if fetch.size_bytes > max_bytes:
            what = "the rows to fetch from the shards would have {} bytes"
            raise too_large(what, fetch.size_bytes, "max_reply_bytes", max_bytes)
        call.charge(2 * fetch.size_bytes)
        call.reserve_reply(reply_bytes)
        answers = await self._ask(fetch.questions(), sources.plan, request, call, headers)
        key = request.schema(), sources, fetch.read(answers)
        plan = await self._local_plans.compiled(
            key, partial(LocalPlan, sources, fetch), call.message
        )
        pool = partial(plan.answer, self._steps, request, call.stream_tag, fetch, answers[0])
        read_bytes = request.ids.count * plan.widest_stride
        return await self._run(pool, read_bytes + reply_bytes)

    async def _ask(
        self,
        questions: list[Question],
        plan: Plan,
        request: LoneRequest,
        call: Call,
        headers: Headers,
    ) -> list[Answer]:
        results = await self._fan_out.ask(
            questions, request.version, request.min_version, headers, call.deadline
        )
        return _answers(results, plan)

    async def _run(self, work: Callable[[], Result], size_bytes: int) -> Result:
        return work() if size_bytes <= _INLINE_BYTES else await outcome(self._threads.submit(work))

    async def _way(self, call: Call, schema: bytes, dtype: int, tables: TableMap) -> Way:
        """How the requests of a schema are answered."""
        key = schema, dtype, tables
        return await self._ways.compiled(key, partial(self._new_way, *key), call.message)

    def _new_way(self, schema: bytes, dtype: int, tables: TableMap) -> Way:
        features = decode_schema(schema, self._limits)
        for option in "real_table", "real_within", "partitions":
            if any(getattr(feature, option) for feature in features):
                raise invalid(f"{option} does not apply to a router, which sets it for its shards")
        plan = Plan(features, tables.catalog, reply_dtype(dtype))
        if plan.is_search:
            return Shares(schema, plan, tables)
        if all(tables.whole_holders(name) for name in {each.table for each in plan.schema}):
            route = Route(schema, plan, tables)
            if len(route.parts) == 1 or not plan.has_scores:
                return Joiner(route)
        return Sources(plan, tables)


def _size(compiled: Way | LocalPlan) -> int:
    """A router adds the plans of the shards' parts, and less than that again."""
    plan = compiled.route.plan if isinstance(compiled, Joiner) else compiled.plan
    return 3 * plan.size_bytes


def _as_told(refusal: Refusal, tables: TableMap, told: set[str]) -> TableMap | None:
    """The map with a table's partitions as a shard says they are at the version that was read."""
    name = str(refusal.metadata.get("table"))
    if refusal.reason != "WRONG_SHARD" or name in told or not (listed := tables.listed(name)):
        return None
    told.add(name)
    count, keyed = (int(str(refusal.metadata[key])) for key in ("partitions", "keyed"))
    is_news = (count, keyed) != (listed.partitions, listed.keyed)
    return tables.repartitioned(name, count, bool(keyed)) if is_news else None


def _answers(results: Sequence[Answer | Refusal], plan: Plan) -> list[Answer]:
    answers = [each for each in results if isinstance(each, Answer)]
    if len(answers) < len(results):
        raise _first_refusal([each for each in results if isinstance(each, Refusal)], plan)
    return answers


def _first_refusal(refusals: Sequence[Refusal], plan: Plan) -> Refusal:
    """The one that a single server would have come to first. It goes through the features in the
    schema's order, to plan them and then to look up their ids, sizes the reply, and fills it."""

    def rank(refusal: Refusal) -> tuple[int, int]:
        if refusal.reason == "TABLE_NOT_FOUND":
            return 1, [*(each.table for each in plan.schema), plan.schema[0].within].index(
                str(refusal.metadata["table"])
            )
        if refusal.reason == "ID_NOT_FOUND":
            names, name = [each.name for each in plan.schema], str(refusal.metadata["feature"])
            if name not in names:  # A very long one arrives cut short.
                name = next(each for each in names if each.startswith(name))
            return 2, names.index(name)
        return (3 if refusal.reason == "TOO_LARGE" else 4 if str(refusal) == PAST_FP16 else 0), 0

    return min(refusals, key=rank)


def _unanswered(listings: Sequence[object], refusal: Refusal) -> Refusal | None:
    """Why `refusal` cannot be vouched for, if shards did not say what they hold."""
    failures = [each for each in listings if isinstance(each, Refusal)]
    for failure in failures:
        if failure.reason not in ("NOT_SERVING", "DEADLINE_PASSED"):
            return failure
    if failures and refusal.reason == "TABLE_NOT_FOUND":
        table = quoted(str(refusal.metadata["table"]))
        return Refusal("NOT_SERVING", f"no live shard holds table {table}, and {failures[0]}")
    nobody_answered = len(failures) == len(listings)
    return failures[0] if nobody_answered and refusal.reason != "NOT_SERVING" else None
