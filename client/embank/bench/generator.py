"""Open-loop and closed-loop load, around any coroutine that sends one request."""

import asyncio
import math
import random
import selectors
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

import grpc

from embank.bench.tally import Tally
from embank.errors import EmbankError, call_error

T = TypeVar("T")

# Gets a number that counts up. It may return the seconds that each stage of the server took.
Send = Callable[[int], Awaitable[Mapping[str, float] | None]]

# Bounds the memory of an open loop whose server has stopped answering.
MAX_IN_FLIGHT = 4096
# How long past its end an open loop that has fallen behind goes on sending.
CATCH_UP_S = 1.0
PROBE_EVERY_S = 0.01
PROGRESS_EVERY_S = 0.25
NOT_SENT = "NOT_SENT"


@dataclass(frozen=True, kw_only=True)
class Load:
    """An open loop at `rate` requests a second if that is set, or else `concurrency` callers."""

    rate: float | None = None
    concurrency: int = 0
    duration_s: float
    warmup_s: float = 0.0

    def __str__(self) -> str:
        if self.rate is not None:
            return f"{self.rate:,.0f}/s" if self.rate >= 10 else f"{self.rate:.2g}/s"
        return f"{self.concurrency} caller{'s' * (self.concurrency != 1)}"


class Generator:
    """One run of a load. `tally` may be read while it runs."""

    def __init__(self, send: Send, load: Load, seed: int = 0) -> None:
        self.tally = Tally(load.duration_s)
        self._send = send
        self._load = load
        self._seed = seed
        self._numbers = count()
        self._in_flight = 0
        self._start = self._end = 0.0

    async def run(self) -> Tally:
        """Returns once every request has been answered or has failed."""
        self._start = time.monotonic() + self._load.warmup_s
        self._end = self._start + self._load.duration_s
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch_cpu())
            if self._load.rate is not None:
                await self._open_loop(self._load.rate, tasks)
            else:
                for _ in range(self._load.concurrency):
                    tasks.create_task(self._caller())
        return self.tally

    async def _open_loop(self, rate: float, tasks: asyncio.TaskGroup) -> None:
        """Requests fall due at random, like those of many users, whatever the server does."""
        gaps = random.Random(self._seed)
        due = self._start - self._load.warmup_s
        while (due := due + gaps.expovariate(rate)) < self._end:
            now = time.monotonic()
            if now > self._end + CATCH_UP_S:
                backlog_s = self._end - max(due, self._start)
                self.tally.errors[NOT_SENT] += math.ceil(backlog_s * rate)
                return
            if due > now or self._in_flight >= MAX_IN_FLIGHT:
                await asyncio.sleep(due - now)
            if self._in_flight < MAX_IN_FLIGHT:
                self._in_flight += 1
                tasks.create_task(self._scheduled(due))
            elif due >= self._start:
                self.tally.errors[NOT_SENT] += 1

    async def _scheduled(self, due: float) -> None:
        if due >= self._start:
            self.tally.lateness.add(time.monotonic() - due)
        await self._request(due)
        self._in_flight -= 1

    async def _caller(self) -> None:
        while (now := time.monotonic()) < self._end:
            if not await self._request(now):
                await asyncio.sleep(0)  # A failure may not have given the others a turn.

    async def _request(self, due: float) -> bool:
        try:
            stages = await self._send(next(self._numbers))
        except (EmbankError, grpc.RpcError) as failure:
            error = failure if isinstance(failure, EmbankError) else call_error(failure)
            if due >= self._start:
                self.tally.add_failures(error)
            return False
        now = time.monotonic()
        self.tally.answered += self._start <= now < self._end
        if due >= self._start:
            self.tally.latency.add(now - due)
            for stage, seconds in (stages or {}).items():
                self.tally.stages[stage].add(seconds)
        return True

    async def _watch_cpu(self) -> None:
        await asyncio.sleep(self._start - time.monotonic())
        began, used_s = time.monotonic(), time.thread_time()
        while (due := time.monotonic() + PROBE_EVERY_S) < self._end and self._load.rate is None:
            # A closed loop has no schedule that would show a generator starved of CPU.
            await asyncio.sleep(PROBE_EVERY_S)
            self.tally.lateness.add(time.monotonic() - due)
        await asyncio.sleep(self._end - time.monotonic())
        self.tally.busy = (time.thread_time() - used_s) / (time.monotonic() - began)


def run_on_time(main: Coroutine[Any, Any, T]) -> T:
    """asyncio.run on a loop whose timers are exact to microseconds. Those of epoll and uvloop are
    whole milliseconds, which an open loop would count as latency."""
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(main)
