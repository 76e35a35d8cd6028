"""The Search RPC. The step sets its requests aside, and they are answered from the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from embank_server.engine.engine import Engine
from embank_server.engine.tables.catalog import Catalog
from embank_server.errors import Refusal
from embank_server.lookup.plan import Plan
from embank_server.lookup.solo import Question
from embank_server.monitoring.metrics import ServerMetrics
from embank_server.rpc.calls import Call, Calls, outcome
from embank_server.search.jobs import Job
from embank_server.search.searcher import Searcher

_INLINE_BYTES = 1 << 20  # Reading more could hold up the event loop for a millisecond.
_COPIES = 5  # Of a request's bytes, at most, while it is read and its ids are sorted.


class Searches:
    def __init__(
        self,
        engine: Engine,
        calls: Calls,
        metrics: ServerMetrics,
        threads: int,
        plan: Callable[[bytes, int, Catalog], Plan],
    ) -> None:
        """`plan` compiles a schema if it must, on the calling thread."""
        self._versions, self._calls, self._plan = engine.versions, calls, plan
        self._reader = ThreadPoolExecutor(1, "embank-search-read")
        self._searcher = Searcher(
            engine.device, threads, calls.limits, metrics, calls.callers.shares
        )

    async def answer(self, call: Call) -> list[bytes]:
        caller, calls = call.message.caller, self._calls

        def plan(schema: bytes, dtype: int, catalog: Catalog) -> Plan:
            return self._plan(schema, dtype, calls.callers.rights(caller).visible(catalog))

        call.charge(_COPIES * len(call.body))

        def read() -> Job:
            return Job(Question(bytes(call.body), self._versions, plan), calls.limits, caller)

        is_small = len(call.body) <= _INLINE_BYTES
        job = read() if is_small else await outcome(self._reader.submit(read))
        call.reserve_reply(job.reply_bytes)
        call.charge(job.reply_bytes + 4 * job.queries_left * job.target.table.entry.dim)
        self._searcher.submit(job)
        try:
            async with asyncio.timeout(call.remaining_s()):
                reply = await asyncio.wrap_future(job.reply)
        except TimeoutError:
            raise Refusal(
                "DEADLINE_PASSED", "the deadline passed before the search ended"
            ) from None
        finally:
            self._searcher.call_off(job)
        calls.usage.ids[caller] += job.request.ids.count
        return [reply]
