"""Goodput and memory at three times a server's capacity, also beside clients that misbehave.

Capacity is the throughput of a closed loop just before each phase. A phase is an open loop without
retries, and goodput counts right answers that arrive within their deadline. Memory is the server's
heap, which is flat if its peak in the second half of a phase is about that of the first. The server
runs at its default limits.
"""

import asyncio
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.measure import print_table
from benchmarks.overload.flood import DEADLINE_S, Flooded, flood
from benchmarks.serving.bad_clients import Behaviour, die, freeze, misbehaving, never_read
from benchmarks.serving.load import CALLERS, keep_freed_memory
from benchmarks.serving.lookups import dialect_of, publish_tables
from benchmarks.serving.meters import heap_mib
from benchmarks.serving.tables import expected
from benchmarks.workloads import RANK, SINGLE, Workload
from embank.bench.generator import MAX_IN_FLIGHT, Generator, Load, run_on_time
from embank.bench.sender import Sender, Target
from tests.support.servers import Server, serve, wait_until

# Its rows are so wide that a request costs the server far more than it costs a Python caller.
WIDE = Workload("wide", 2, 12_000, 4096, 1, 3000, 3000, "sum", "fp16")
LARGE_REPLY = replace(WIDE, shortest_bag=64, longest_bag=64, output="padded")  # 1 MiB.
SMALL_RANK, SMALL_SINGLE = (replace(each, rows=20_000) for each in (RANK, SINGLE))
UNLIMITED = 1 << 30


class Phase(NamedTuple):
    name: str
    workload: Workload = WIDE
    most_open: int = UNLIMITED
    stream: bool = False
    bad_clients: Sequence[tuple[float, Behaviour]] = ()  # Each acts at this share of the phase.


BAD_CLIENTS = [(0, freeze), (0, never_read), (0, never_read), (0.3, die), (0.6, die)]
PHASES = [
    Phase("`single`", SMALL_SINGLE),
    Phase(f"`single`, at most {MAX_IN_FLIGHT:,} open", SMALL_SINGLE, MAX_IN_FLIGHT),
    Phase("`rank`", SMALL_RANK),
    Phase("`wide`"),
    Phase("`wide`, on a stream", stream=True),
    Phase("`wide`; 5 clients freeze, die or never read", bad_clients=BAD_CLIENTS),
]


class Traffic:
    """One request, over and over."""

    def __init__(self, server: Server, workload: Workload) -> None:
        bags = workload.draw(np.random.default_rng(0))
        self._server = server
        self._dialect = dialect_of(workload)
        self._request, self._answer = self._dialect.encode(bags), expected(workload, bags).tobytes()
        self.heap_mib: list[float] = []

    def capacity(self, seconds: float) -> float:
        most_open = 256 if len(self._request) < 4096 else CALLERS
        return len(self.unary((0.2, seconds), None, most_open).latencies_s) / seconds

    def unary(self, seconds: tuple[float, float], rate: float | None, most_open: int) -> Flooded:
        self.heap_mib.clear()
        wait_until(lambda: self._server.metric("embank_queue_bytes") == 0)
        call = self._server.address, self._request, self._check
        return flood(*call, seconds, rate, most_open, self._sample)

    async def streamed(self, load: Load) -> tuple[int, float, dict[str, int]]:
        """The answers, their p99 and the failures."""
        self.heap_mib.clear()
        target = Target(self._server.address, timeout_s=DEADLINE_S, stream=True)
        async with Sender(target, [self._request]) as sender:

            async def send(_: int) -> None:
                self._check(bytes(await sender.ask(self._request)))

            running = asyncio.create_task(Generator(send, load).run())
            while not (await asyncio.wait([running], timeout=0.25))[0]:
                self._sample()
        tally = running.result()
        return len(tally.latency), tally.latency.percentile(99), tally.errors

    def _check(self, reply: bytes) -> None:
        if self._dialect.values(self._dialect.parse(reply)) != self._answer:
            raise RuntimeError("wrong answer")

    def _sample(self) -> None:
        self.heap_mib.append(heap_mib(self._server.process.pid))


def measure(server: Server, phase: Phase, phase_s: float) -> tuple[str, ...]:
    traffic = Traffic(server, phase.workload)
    capacity = traffic.capacity(phase_s / 4)
    schedule = [(share * phase_s, behaviour) for share, behaviour in phase.bad_clients]
    with misbehaving(server.address, LARGE_REPLY, schedule):
        if phase.stream:
            load = Load(rate=3 * capacity, duration_s=phase_s, warmup_s=1)
            answers, p99_s, failures = run_on_time(traffic.streamed(load))
        else:
            latencies_s, failures = traffic.unary((1, phase_s), 3 * capacity, phase.most_open)
            answers, p99_s = len(latencies_s), np.percentile(latencies_s or [np.nan], 99)
    wait_until(lambda: server.metric("embank_queue_bytes") == 0)  # Nothing is kept.
    halves = np.array_split(traffic.heap_mib, 2)
    offered = answers + sum(failures.values())
    return (
        phase.name,
        f"{capacity:,.0f}",
        f"{answers / phase_s / capacity:.0%}",
        f"{p99_s * 1e3:,.0f}",
        ", ".join(f"{half.max():,.0f}" for half in halves),
        "; ".join(f"{count / offered:.0%} {what}" for what, count in sorted(failures.items())),
    )


def run(transport: str, quick: bool) -> None:
    keep_freed_memory()
    rows = []
    for workload in SMALL_SINGLE, WIDE:  # `rank` has the tables of `single`.
        with tempfile.TemporaryDirectory() as folder:
            publish_tables(store := Path(folder, "store"), workload)
            with serve(store, "--transport", transport) as server:
                own = [phase for phase in PHASES if phase.workload.dim == workload.dim]
                rows += [measure(server, phase, 1 if quick else 4) for phase in own]
    memory = "heap in each half, MiB"
    print_table(("at 3x capacity", "capacity/s", "goodput", "p99, ms", memory, "the rest"), rows)
