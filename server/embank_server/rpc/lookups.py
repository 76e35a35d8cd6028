"""What the step leaves to Python: compiling plans, wording refusals, and the lookups set aside.

A lookup is set aside if protobuf must parse it, if its version is yet to come, or if it is heavy.
Once it is ready, it goes through a step again.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from embank.v1.lookup_pb2 import LookupRequest
from embank_server.engine.engine import Engine
from embank_server.engine.tables.catalog import Catalog
from embank_server.errors import no_room
from embank_server.lookup import workspace as ws
from embank_server.lookup.plan import Plan
from embank_server.lookup.stages import stages_for
from embank_server.lookup.step import Step
from embank_server.lookup.workspace import Workspace
from embank_server.monitoring.metrics import ServerMetrics
from embank_server.rpc import decoding
from embank_server.rpc.caller_step import CallerStep
from embank_server.rpc.calls import Call, Calls, outcome
from embank_server.rpc.decoding import ParsedLookup, parse_lookup
from embank_server.rpc.field_count import parsed_bytes
from embank_server.rpc.schema_cache import SchemaCache
from embank_server.transport import interface
from embank_server.transport.inbox import Inbox
from embank_server.transport.interface import Batch, Bytes, Headers, Message, Status

_INLINE_BYTES = 256 << 10  # Parsing more could hold up the event loop for a millisecond.
_UINT64 = 2**64 - 1


class _Aside(Call):
    """A lookup that has been set aside, in the form in which an `Inbox` takes it back."""

    offset = queued_ns = 0

    def __init__(
        self, calls: Calls, message: Message, body: Bytes, tag: int | None, deadline_ns: int
    ) -> None:
        super().__init__(calls, message, body, tag, deadline_ns)
        self.path, self.call_id, self.read_ns = message.path, message.call_id, message.read_ns
        self.caller = message.caller
        self.connection_id = message.connection_id
        self.kind = interface.Kind.UNARY if tag is None else interface.Kind.TAGGED
        self.tag = tag or 0

    @property
    def is_gone(self) -> bool:
        return self.message.is_gone

    def reserve(self, size_bytes: int) -> bool:
        return self.message.reserve(max(size_bytes - self.reply_bytes, 0))

    def park(self) -> bool:
        return False

    def headers(self) -> Headers:
        return self.message.headers()

    def split(self, size_bytes: int) -> Message | str:
        return self.message.split(size_bytes)

    def send(self, reply: bytes) -> None:
        self.message.send(reply)

    def fail(self, status: Status) -> None:
        self.message.fail(status)

    def resume(self, offset: int) -> None:
        raise AssertionError("only a stream's whole message is resumed")


class Lookups:
    """The `step.Owner` of every step of a process. Those methods run on the steps' threads."""

    def __init__(self, engine: Engine, calls: Calls, metrics: ServerMetrics) -> None:
        self._engine = engine
        self._calls = calls
        self._limits = calls.limits
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._plans: SchemaCache[Plan] = SchemaCache()
        self._parser = ThreadPoolExecutor(1, "embank-parse")
        self.steps: list[Step] = []
        device = engine.device
        blocks = device.name != "cpu"
        threads, batch_bytes = (
            device.concurrency if blocks else 1,
            stages_for(device).turn.message_bytes,
        )
        self.for_transport = interface.Engine(self._new_step, threads, blocks, batch_bytes)
        self._returning = Inbox(self.for_transport, calls.callers.shares, calls.on_fatal)
        heavy = interface.Engine(
            partial(self._new_step, takes_heavy=True), device.concurrency, blocks=True
        )
        self._heavy = Inbox(heavy, calls.callers.shares, calls.on_fatal)

    def _new_step(self, takes_heavy: bool = False) -> interface.Step:
        engine = self._engine
        step = Step(self, engine.versions, engine.device, self._limits, self._metrics, takes_heavy)
        self.steps.append(step)
        if self._calls.callers.path is None:
            return step
        return CallerStep(step, self._calls.callers, self._calls.usage, engine.device.name == "cpu")

    def plan(self, schema: bytes, dtype: int, catalog: Catalog) -> Plan:
        key = schema, dtype, catalog
        if plan := self._plans.get(key):
            return plan
        features = decoding.decode_schema(schema, self._limits)
        return self._plans.put(key, Plan(features, catalog, decoding.value_dtype(dtype)))

    def check_schema_size(self, size_bytes: int) -> None:
        decoding.check_schema_size(size_bytes, self._limits)

    def refuse(self, batch: Batch, work: Workspace, row: int, error: Exception | None) -> None:
        number, state, tag = work.requests[row, [interface.MESSAGE, ws.STATE, ws.TAG]].tolist()
        is_whole = (
            work.messages[number, interface.KIND] == interface.UNARY or state >= ws.BROKEN_BUNDLE
        )
        self._calls.refuse(batch.message(number), None if is_whole else tag, error)

    def set_aside(self, batch: Batch, work: Workspace, row: int) -> None:
        request = work.requests[row].tolist()
        number, deadline_ns = request[interface.MESSAGE], request[ws.DEADLINE_NS]
        message = batch.message(number)
        if (
            request[ws.STATE] == ws.HEAVY
            and self._heavy.waited_s(batch.caller) > self._limits.backlog_s
        ):
            self.refuse(batch, work, row, no_room("backlog"))
            return
        if work.messages[number, interface.KIND] != interface.BUNDLE:
            work.messages[number, interface.NEXT] = interface.KEPT
            if not isinstance(call := message, _Aside):
                call = _Aside(self._calls, message, message.body, None, deadline_ns)
        else:
            # Charging the reply now stops the stream before it has set aside all that it asks for.
            reply_bytes = request[ws.DETAIL] if request[ws.STATE] == ws.HEAVY else 0
            reply_bytes *= reply_bytes <= self._limits.max_reply_bytes
            if (split := self._calls.split(message, request, reply_bytes)) is None:
                return
            call = _Aside(self._calls, *split, request[ws.TAG], deadline_ns)
            call.reply_bytes = reply_bytes
        self._loop.call_soon_threadsafe(lambda: call.run(self._prepare(call, request)))

    async def _prepare(self, call: _Aside, request: list[int]) -> None:
        state = request[ws.STATE]
        if state == ws.HEAVY:
            call.charge(ws.scratch_bytes(request[ws.ID_COUNT], request[ws.LENGTH_COUNT]))
        elif state == ws.EARLY:
            await self._wait(call, request[ws.VERSION] & _UINT64, request[ws.MIN_VERSION] & _UINT64)
        else:
            await self._rewrite(call)
        (self._heavy if state == ws.HEAVY else self._returning).submit(call)

    async def _wait(self, call: Call, version: int, min_version: int) -> Catalog:
        """Returns the tables that the caller may read."""
        if not (snapshot := self._engine.versions.find(version, min_version)):
            with call.waiting("waiters"):
                snapshot = await self._engine.snapshot(version, min_version, call.remaining_s())
        return call.rights().visible(snapshot.catalog)

    async def _rewrite(self, call: _Aside) -> None:
        """Checks the request in the step's order, and writes it as programs send it."""
        call.charge(parsed_bytes(call.body, LookupRequest, self._limits))
        is_small = len(call.body) <= _INLINE_BYTES
        parse = partial(parse_lookup, call.body)
        request = parse() if is_small else await outcome(self._parser.submit(parse))
        catalog = await self._wait(call, request.version, request.min_version)
        write = partial(self._usual_form, request, catalog)
        call.body = write() if is_small else await outcome(self._parser.submit(write))

    def _usual_form(self, request: ParsedLookup, catalog: Catalog) -> bytes:
        self.plan(decoding.schema_bytes(request, self._limits), request.dtype, catalog)
        return decoding.usual_form(request, self._limits)
