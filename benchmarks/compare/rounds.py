"""Lets the contenders take turns on one workload."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import numpy as np

from benchmarks.compare.contenders import Server
from benchmarks.compare.h2load import IN_FLIGHT, saturate
from benchmarks.compare.results import Case
from benchmarks.serving.links import Link
from benchmarks.serving.load import (
    CALLERS,
    Turn,
    check,
    closed_loop,
    measure,
    open_loop,
    prepare,
)
from benchmarks.serving.tables import Bags
from benchmarks.workloads import Workload
from embank.bench.generator import Load

OPEN_TURNS = 4  # An open-loop turn is this much longer, to give its p99 enough samples.


@dataclass
class Rounds:
    workload: Workload
    servers: dict[str, Server]
    count: int
    turn_s: float
    _drawn: dict[str, tuple[np.random.Generator, list[Bags]]] = field(default_factory=dict)

    async def run(
        self, cases: Sequence[Case], rates: Mapping[str, float] | None = None
    ) -> dict[Case, list[Turn]]:
        """Closed loops, or open ones at so many requests a second in each mode."""
        turns: dict[Case, list[Turn]] = {case: [] for case in cases}
        rates = rates or {}
        async with AsyncExitStack() as stack:
            links, sizes = {}, {}
            for case in cases:
                connection = self.servers[case.contender].connect(case.mode != "unary")
                links[case] = await stack.enter_async_context(connection)
                requests = await self._check_and_warm_up(case, links[case]) * self.turn_s
                if case.mode in rates:  # How many arrive is random, so there are some to spare.
                    requests = 1.2 * rates[case.mode] * OPEN_TURNS * self.turn_s + 50
                sizes[case] = max(2, round(requests / _at_once(case))) * _at_once(case)
            for number in range(self.count):
                for case in cases if number % 2 else reversed(cases):
                    turn = self._turn(case, links[case], f"round {number}", sizes[case], rates)
                    turns[case].append(await turn)
        return turns

    async def _check_and_warm_up(self, case: Case, link: Link) -> float:
        """Returns roughly how many requests a second the contender serves."""
        await check(link, self.workload, self._draw(case, "check", CALLERS), _bundle(case))
        size = _at_once(case)
        while True:
            turn = await self._turn(case, link, f"warm-up {size}", size, {})
            if size > turn.requests_per_s * self.turn_s / 4:
                return turn.requests_per_s
            size *= 4

    async def _turn(
        self, case: Case, link: Link, occasion: str, size: int, rates: Mapping[str, float]
    ) -> Turn:
        pid, _, address, dialect = self.servers[case.contender]
        if case.load == "saturated":
            [bags] = self._draw(case, occasion, 1)
            return await saturate(pid, address, dialect, self.workload, bags, size)
        bundle = _bundle(case)
        messages = prepare(link, self._draw(case, occasion, size), bundle)
        if case.mode in rates:
            arrivals = Load(rate=rates[case.mode], duration_s=OPEN_TURNS * self.turn_s)
            load = open_loop(link, messages, arrivals, zlib.crc32(occasion.encode()))
        else:
            load = closed_loop(link, messages, CALLERS // bundle)
        return await measure(load, pid, bundle)

    def _draw(self, case: Case, occasion: str, size: int) -> list[Bags]:
        """The same requests for every contender, which no server is sent twice."""
        key = f"{case.load} {case.mode} {occasion}"
        if key not in self._drawn:
            self._drawn = {key: (np.random.default_rng(zlib.crc32(key.encode())), [])}
        rng, requests = self._drawn[key]
        while len(requests) < size:
            requests.append(self.workload.draw(rng, zipf=case.load == "zipf"))
        return requests[:size]


def _bundle(case: Case) -> int:
    return CALLERS if case.mode == "bundled" else 1


def _at_once(case: Case) -> int:
    return IN_FLIGHT if case.load == "saturated" else CALLERS
