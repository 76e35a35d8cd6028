"""Goodput and memory at three times a server's capacity, also beside clients that misbehave.

Capacity is the throughput of a closed loop just before each phase. A phase is an open loop without
retries, and goodput counts the answers that arrive within their deadline. Memory is the server's
heap, which is flat if its peak in the second half of a phase is about that of the first. The server
runs at its default limits on one core, and the sender has the others.
"""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.measure import print_table
from benchmarks.overload.traffic import Traffic, on_cores
from benchmarks.serving.bad_clients import Behaviour, die, freeze, misbehaving, never_read
from benchmarks.serving.stores import publish_tables
from benchmarks.workloads import LONG, RANK, SINGLE, Workload
from embank.bench.generator import Load
from harness.meters import heap_mib
from harness.servers import Server, serve, wait_until

# Its rows are so wide that a request costs the server far more than it costs a Python caller.
WIDE = Workload("wide", 2, 12_000, 4096, 1, 3000, 3000, "sum", "fp16")
LARGE_REPLY = replace(WIDE, shortest_bag=64, longest_bag=64, output="padded")  # 1 MiB.
SMALL_SINGLE, SMALL_RANK, SMALL_LONG = (replace(each, rows=20_000) for each in (SINGLE, RANK, LONG))


class Phase(NamedTuple):
    name: str
    workload: Workload = WIDE
    callers: int = 16  # Of the closed loop.
    stream: bool = False
    bad_clients: Sequence[tuple[float, Behaviour]] = ()  # Each acts at this share of the phase.


BAD_CLIENTS = [(0, freeze), (0, never_read), (0, never_read), (0.3, die), (0.6, die)]
PHASES = [
    Phase("`single`", SMALL_SINGLE, 256),
    Phase("`rank`", SMALL_RANK),
    Phase("`long`", SMALL_LONG),
    Phase("`wide`"),
    Phase("`wide`, on a stream", stream=True),
    Phase("`wide`; 5 clients freeze, die or never read", bad_clients=BAD_CLIENTS),
]


def measure(server: Server, phase: Phase, phase_s: float) -> tuple[str, ...]:
    traffic, heap = Traffic(phase.workload), list[float]()
    closed = Load(concurrency=phase.callers, duration_s=phase_s / 2, warmup_s=0.3)
    capacity = traffic.run(server, closed).throughput
    schedule = [(share * phase_s, behaviour) for share, behaviour in phase.bad_clients]
    with misbehaving(server.address, LARGE_REPLY, schedule):
        tally = traffic.run(
            server,
            Load(rate=3 * capacity, duration_s=phase_s, warmup_s=1),
            stream=phase.stream,
            sample=lambda _: heap.append(heap_mib(server.process.pid)),
        )
    wait_until(lambda: server.metric("embank_queue_bytes") == 0)  # Nothing is kept.
    offered = len(tally.latency) + tally.errors.total()
    return (
        phase.name,
        f"{capacity:,.0f}",
        f"{tally.throughput / capacity:.0%}",
        f"{tally.latency.percentile(99) * 1e3:,.0f}",
        ", ".join(f"{half.max():,.0f}" for half in np.array_split(heap, 2)),
        "; ".join(f"{count / offered:.0%} {what}" for what, count in sorted(tally.errors.items())),
    )


def run(transport: str, quick: bool) -> None:
    server_core, *others = sorted(os.sched_getaffinity(0))
    rows = []
    for workload in SMALL_SINGLE, SMALL_LONG, WIDE:  # `rank` has the tables of `single`.
        with tempfile.TemporaryDirectory() as folder:
            publish_tables(store := Path(folder, "store"), workload)
            own = [phase for phase in PHASES if phase.workload.tables == workload.tables]
            with (
                on_cores([server_core]),
                serve(store, "--transport", transport) as server,
                on_cores(others),
            ):
                rows += [measure(server, phase, 1 if quick else 3) for phase in own]
    memory = "heap in each half, MiB"
    print_table(("at 3x capacity", "capacity/s", "goodput", "p99, ms", memory, "the rest"), rows)
