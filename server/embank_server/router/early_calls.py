"""Calls for a version that no shard has reported yet.

A shard cannot tell a router's clients apart, so a crowd of such calls would leave it no room for
anyone's wait. A few go on at once, since the version has mostly just been written. The others wait
here, where clients share the room as on a server, until a shard has it.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from time import perf_counter

from embank_server.engine.tables.snapshot import Snapshot
from embank_server.engine.tables.versions import Versions
from embank_server.router.shards.shard import Shard
from embank_server.rpc.calls import Call

_SENT_SHARE = 1 / 128  # Of the limits, for those that go on at once.
_SHORTEST_PAUSE_S = 0.05


class EarlyCalls:
    def __init__(self, shards: Sequence[Shard], poll: Callable[[Shard], Awaitable[None]]) -> None:
        self._shards, self._poll = shards, poll
        self._reported = Versions(asyncio.get_running_loop())  # They have no tables.
        self._sent_bytes = 0
        self._waiting = 0
        self._polling: asyncio.Task[None] | None = None

    def is_early(self, version: int) -> bool:
        return version > 0 and version > self._newest()

    @contextlib.asynccontextmanager
    async def admit(self, call: Call, version: int) -> AsyncIterator[None]:
        """The call may go to the shards within this, by calls that can be cancelled."""
        limits = call.calls.limits
        size_bytes = max(len(call.body), limits.max_queued_bytes // limits.max_queued_requests)
        async with call.waiting("waiters"):
            if self._sent_bytes + size_bytes <= limits.max_queued_bytes * _SENT_SHARE:
                self._sent_bytes += size_bytes
                try:
                    yield
                finally:
                    self._sent_bytes -= size_bytes
                return
            await self._wait_for(version, call.remaining_s())
        yield

    def _newest(self) -> int:
        return max(shard.version for shard in self._shards)

    async def _wait_for(self, version: int, timeout_s: float | None) -> None:
        self._publish()
        self._waiting += 1
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll_while_needed())
        try:
            await self._reported.wait_for(0, version, timeout_s)
        finally:
            self._waiting -= 1

    async def _poll_while_needed(self) -> None:
        """The first shard to answer tells enough. Listing takes a tenth of its time at most."""
        polls: dict[Shard, asyncio.Future[None]] = {}
        while self._waiting:
            started = perf_counter()
            for shard in self._shards:
                if shard not in polls or polls[shard].done():
                    polls[shard] = asyncio.ensure_future(self._poll(shard))
            await asyncio.wait(polls.values(), return_when=asyncio.FIRST_COMPLETED)
            self._publish()
            await asyncio.sleep(max(_SHORTEST_PAUSE_S, 9 * (perf_counter() - started)))

    def _publish(self) -> None:
        if (newest := self._newest()) != self._reported.newest.version:
            self._reported.publish(Snapshot(newest, {}))
            self._reported.expire()
