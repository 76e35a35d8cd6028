"""What the step leaves to Python: finding plans, wording refusals, and the lookups set aside.

A lookup is set aside if protobuf must parse it, if its version is yet to come, if its plan is yet
to be compiled, or if it is heavy. Once it is ready, it goes back into the transport's queue.
"""

import asyncio
import contextlib
import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError

from embank.v1.lookup_pb2 import LookupRequest
from embank_server.engine.engine import Engine
from embank_server.engine.tables.catalog import Catalog
from embank_server.errors import Refusal, no_room
from embank_server.lookup.plan import Plan
from embank_server.lookup.records import Request, State
from embank_server.lookup.step import Step, stages_for
from embank_server.lookup.workspace import scratch_bytes
from embank_server.monitoring.metrics import ServerMetrics
from embank_server.rpc import decoding
from embank_server.rpc.caller_step import CallerStep, Traffic
from embank_server.rpc.calls import Call, Calls, outcome, stream_tag
from embank_server.rpc.decoding import parse_lookup
from embank_server.rpc.field_count import parsed_bytes
from embank_server.rpc.schema_cache import SchemaCache
from embank_server.rpc.searches import Searches
from embank_server.rpc.status import as_refusal
from embank_server.transport import interface
from embank_server.transport.interface import Batch

_INLINE_BYTES = 256 << 10  # Parsing more could hold up the event loop for a millisecond.
_REFUSAL_BYTES = 4096  # What a refusal counts for in the cache of plans.
_UINT64 = 2**64 - 1


class Lookups:
    """The `step.Owner` of every step of a process. Those methods run on the steps' threads."""

    def __init__(self, engine: Engine, calls: Calls, metrics: ServerMetrics, threads: int) -> None:
        self._engine = engine
        self._calls = calls
        self._limits = calls.limits
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._plans: SchemaCache[Plan | Refusal] = SchemaCache(
            self._limits.plan_bytes,
            lambda found: found.size_bytes if isinstance(found, Plan) else _REFUSAL_BYTES,
        )
        self._parser = ThreadPoolExecutor(1, "embank-parse")
        self._searches = Searches(engine, calls, metrics, threads, self._plan_now)
        self.steps: list[Step] = []
        device, is_cpu = engine.device, engine.device.name == "cpu"
        self._traffic = Traffic() if is_cpu else None
        usual = interface.Lane(
            self._new_step,
            threads,
            permits=threads if is_cpu else min(threads, device.concurrency),
            blocks=not is_cpu,
            batch_bytes=stages_for(device).turn.message_bytes,
        )
        new_heavy_step = partial(self._new_step, takes_heavy=True)
        heavy = interface.Lane(new_heavy_step, device.concurrency, device.concurrency, blocks=True)
        self.for_transport = interface.Engine(usual, heavy)

    def _new_step(self, takes_heavy: bool = False) -> interface.Step:
        engine = self._engine
        step = Step(self, engine.versions, engine.device, self._limits, self._metrics, takes_heavy)
        self.steps.append(step)
        if self._calls.callers.path is None:
            return step
        return CallerStep(step, self._calls.callers, self._calls.usage, self._traffic)

    def plan(self, schema: bytes, dtype: int, catalog: Catalog) -> Plan | None:
        if isinstance(found := self._plans.get((schema, dtype, catalog)), Refusal):
            raise found.copy()
        return found

    def check_schema_size(self, size_bytes: int) -> None:
        decoding.check_schema_size(size_bytes, self._limits)

    def refuse(self, batch: Batch, request: Request, error: Exception | None) -> None:
        self._calls.refuse(batch.message(request.reply.message), stream_tag(request), error)

    def set_aside(self, batch: Batch, request: Request) -> None:
        message, is_unplanned = (
            batch.message(request.reply.message),
            request.state == State.UNPLANNED,
        )
        if request.message.kind == interface.Kind.BUNDLE and not is_unplanned:
            # Charging the reply now stops the stream before it has set aside all that it asks for.
            reply_bytes = request.tensor_bytes if request.state == State.HEAVY else 0
            reply_bytes *= reply_bytes <= self._limits.max_reply_bytes
            call = self._calls.split(message, request, int(reply_bytes))
        else:
            request.message.next = interface.KEPT
            call = Call(self._calls, message)
        if call is None:
            return
        # The addresses in the copy do not last.
        work: Callable[[], Any] = partial(self._prepare, call, request.copy())
        if request.state == State.SEARCH:
            work = partial(self._searches.answer, call)
        elif is_unplanned:
            schema = ctypes.string_at(request.key.schema.address, request.key.schema.count)
            work = partial(self._await_plan, call, request.copy(), schema)
        self._loop.call_soon_threadsafe(lambda: call.run(work()))

    async def _prepare(self, call: Call, request: Request) -> None:
        state, key, body = request.state, request.key, None
        if state == State.HEAVY:
            call.charge(scratch_bytes(request))
        elif state == State.EARLY:
            await self._wait(call, key.version & _UINT64, key.min_version & _UINT64)
        else:
            body = await self._rewrite(call)
        if not call.message.requeue(body, is_heavy=state == State.HEAVY):
            raise no_room("backlog")

    async def _await_plan(self, call: Call, request: Request, schema: bytes) -> None:
        """On a stream, the rest of the request's message waits too: it mostly has the same schema,
        and one by one its requests would not keep to the stream's limits."""
        message, key = call.message, request.key
        with contextlib.suppress(Refusal):  # The step then meets it too, and refuses the request.
            versions = key.version & _UINT64, key.min_version & _UINT64
            if snapshot := self._engine.versions.find(*versions):
                catalog = self._calls.callers.rights(message.caller).visible(snapshot.catalog)
                del snapshot  # Its tables must not wait for the compiler.
                await self._compile(call, schema, key.reply_dtype, catalog)
        if request.is_tagged and message.tag is None:
            message.resume(request.start)
        else:
            message.requeue()

    async def _compile(self, call: Call, schema: bytes, dtype: int, catalog: Catalog) -> None:
        """Raises if the schema is not valid. That is kept too, for the step to find."""
        make = partial(self._new_plan, schema, dtype, catalog)
        found = await self._plans.compiled((schema, dtype, catalog), make, call.message)
        if isinstance(found, Refusal):
            raise found.copy()

    def _plan_now(self, schema: bytes, dtype: int, catalog: Catalog) -> Plan:
        """Compiles it on the calling thread, if it is not known."""
        key = schema, dtype, catalog
        if isinstance(found := self._plans.add(key, partial(self._new_plan, *key)), Refusal):
            raise found.copy()
        return found

    def _new_plan(self, schema: bytes, dtype: int, catalog: Catalog) -> Plan | Refusal:
        try:
            features = decoding.decode_schema(schema, self._limits)
            plan = Plan(features, catalog, decoding.reply_dtype(dtype))
        except (Refusal, DecodeError) as error:
            return as_refusal(error).copy()
        if (device := self._engine.device).name != "cpu" and not plan.is_search:
            from embank_server.lookup.gpu.stages import GpuStages

            GpuStages.prepare(device, plan)
        return plan

    async def _wait(self, call: Call, version: int, min_version: int) -> Catalog:
        """Returns the tables that the caller may read."""
        if not (snapshot := self._engine.versions.find(version, min_version)):
            async with call.waiting("waiters"):
                snapshot = await self._engine.snapshot(version, min_version, call.remaining_s())
        return call.rights().visible(snapshot.catalog)

    async def _rewrite(self, call: Call) -> bytes:
        """Checks the request in the step's order, and writes it as programs send it."""
        call.charge(parsed_bytes(call.body, LookupRequest, self._limits))
        is_small = len(call.body) <= _INLINE_BYTES
        parse = partial(parse_lookup, call.body)
        request = parse() if is_small else await outcome(self._parser.submit(parse))
        catalog = await self._wait(call, request.version, request.min_version)
        schema = decoding.schema_bytes(request, self._limits)
        await self._compile(call, schema, request.dtype, catalog)
        write = partial(decoding.usual_form, request, self._limits)
        return write() if is_small else await outcome(self._parser.submit(write))
