"""What one team's flood does to the others, how shares split a server, and what --access costs.

`ads` sends five times the capacity, which is what a closed loop of its requests gets from a server
without --access; or it sends schemas of 4,000 features that are never in the cache. Meanwhile
`search` sends requests of the flood's size and `feed` single rows, as unary calls with Poisson
arrivals. Their answers are checked, and their latency counts from when each was due. Nobody
retries. The rows are very wide, so that a request costs the server far more than its sender.

The server has one core. The senders share the others, on which that of the flood gives way.
"""

import argparse
import asyncio
import hashlib
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import print_table
from benchmarks.overload.traffic import Traffic, on_cores
from benchmarks.serving.lookups import dialect_of
from benchmarks.serving.stores import publish_tables, table_name
from benchmarks.serving.tables import expected
from benchmarks.workloads import Workload
from embank.bench.generator import Generator, Load, run_on_time
from embank.bench.native import NativeSender
from embank.bench.sender import Sender, Target
from embank.bench.tally import Tally
from embank.v1 import lookup_pb2 as pb
from harness.meters import cpu_seconds
from harness.servers import Server, launch, serve, wait_until

LARGE = Workload("large", 2, 8000, 4096, 1, 950, 950, "sum", "fp16")
SMALL = replace(LARGE, name="small", tables=1, shortest_bag=1, longest_bag=1)
SHARES = {"ads": 1, "search": 1, "feed": 1, "double": 2}
MODEST_RATE = 100
CONNECTIONS = 8
WARMUP_S = 0.3
SETTLING_S = 0.7  # Until a flooded queue has its lasting length.
SERVER_CORE, *OTHER_CORES = sorted(os.sched_getaffinity(0))


@contextmanager
def pinned_server(folder: Path, has_access: bool, routed: bool) -> Iterator[Server]:
    access = ["--access", folder / "access.toml"] * has_access
    with ExitStack() as stack:
        stack.enter_context(on_cores([SERVER_CORE]))
        server = stack.enter_context(serve(folder / "store", *access))
        if routed:
            own = "--shard", server.address, "--shard-token-file", folder / "token"
            server = stack.enter_context(launch("route", *own, *access))
        stack.enter_context(on_cores(OTHER_CORES))
        yield server


def fresh_schemas() -> list[bytes]:
    """Empty requests, far more than the plan cache holds."""

    def request(names: Iterable[str]) -> bytes:
        features = [pb.Feature(name=name, table=table_name(0)) for name in names]
        return pb.LookupRequest(schema=pb.Schema(features=features)).SerializeToString()

    first = request(["0000", *(f"feature {number}" for number in range(3999))])
    return [first.replace(b"0000", b"%04d" % number, 1) for number in range(500)]


def flood(
    server: Server, caller: str, requests: list[bytes], load: Load, stream: bool = False
) -> Future[Tally]:
    target = Target(
        server.address, token=caller, timeout_s=10, connections=CONNECTIONS, stream=stream
    )
    thread = ThreadPoolExecutor(1, initializer=partial(os.nice, 19))
    return thread.submit(NativeSender(target, requests).run, load)


async def modest(server: Server, caller: str, workload: Workload, phase_s: float) -> Tally:
    dialect, bags = dialect_of(workload), workload.draw(np.random.default_rng(1))
    request, right = dialect.encode(bags), expected(workload, bags).tobytes()
    target = Target(server.address, token=caller, timeout_s=1, connections=1)
    async with Sender(target, [request]) as sender:

        async def send(_: int) -> None:
            if dialect.values(dialect.parse(bytes(await sender.ask(request)))) != right:
                raise RuntimeError("wrong answer")

        load = Load(rate=MODEST_RATE, duration_s=phase_s, warmup_s=WARMUP_S)
        return await Generator(send, load, seed=list(SHARES).index(caller)).run()


def beside(
    server: Server, phase_s: float, requests: list[bytes], stream: bool = False, **pace: Any
) -> list[str]:
    """A row of the table. Without requests there is no flood."""

    async def others() -> tuple[Tally, Tally]:
        loads = modest(server, "search", LARGE, phase_s), modest(server, "feed", SMALL, phase_s)
        return await asyncio.gather(*loads)

    if requests:
        load = Load(duration_s=phase_s + WARMUP_S, warmup_s=SETTLING_S, **pace)
        flooding = flood(server, "ads", requests, load, stream)
        time.sleep(SETTLING_S)
    tallies = run_on_time(others())
    row = [f"{flooding.result().throughput if requests else 0:,.0f}"]
    wait_until(lambda: server.metric("embank_queue_requests") == 0)
    for tally in tallies:
        row.append(", ".join(f"{tally.latency.percentile(p) * 1e3:,.1f}" for p in (50, 99)))
    sent = sum(len(each.latency) + each.errors.total() for each in tallies)
    return [*row, f"{sum(each.errors.total() for each in tallies):,} of {sent:,}"]


def closed_loops(
    server: Server, callers: list[str], requests: list[bytes], phase_s: float, stream: bool = False
) -> list[float]:
    """The answers that each gets in a second."""
    load = Load(concurrency=128 if stream else 32, duration_s=phase_s)
    floods = [flood(server, caller, requests, load, stream) for caller in callers]
    return [each.result().throughput for each in floods]


def cost_us(server: Server, callers: list[str], stream: bool, phase_s: float) -> str:
    """The CPU time of a small request, while closed loops keep the server busy."""
    requests, before_s = Traffic(SMALL).requests, cpu_seconds(server.process.pid)
    answered = phase_s * sum(closed_loops(server, callers, requests, phase_s, stream))
    return f"{(cpu_seconds(server.process.pid) - before_s) / answered * 1e6:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routed", action="store_true", help="through a router on the same core")
    parser.add_argument("--phase-s", type=float, default=4)
    options = parser.parse_args()
    phase_s, short_s = options.phase_s, options.phase_s / 4
    if not OTHER_CORES:
        parser.error("this needs two cores")

    def costs(*callers: str) -> list[str]:
        return [cost_us(server, list(callers), stream, short_s) for stream in (False, True)]

    with tempfile.TemporaryDirectory() as name:
        publish_tables((folder := Path(name)) / "store", LARGE)
        (folder / "token").write_text("feed")
        (folder / "access.toml").write_text(
            "".join(
                f'[[caller]]\nname = "{caller}"\nread = ["table*"]\nshare = {share}\n'
                f'token_sha256 = ["{hashlib.sha256(caller.encode()).hexdigest()}"]\n'
                for caller, share in SHARES.items()
            )
        )
        large, fresh = Traffic(LARGE).requests, fresh_schemas()
        with pinned_server(folder, False, options.routed) as server:
            [capacity] = closed_loops(server, ["ads"], large, 2 * short_s)
            cost_rows = [["without --access", *costs("ads", "ads")]]
            plain = beside(server, phase_s, large, rate=5 * capacity)
        with pinned_server(folder, True, options.routed) as server:
            cost_rows += [["one caller", *costs("ads", "ads")], ["two", *costs("ads", "feed")]]
            rows = [
                ["none", *beside(server, phase_s, [])],
                ["unary", *beside(server, phase_s, large, rate=5 * capacity)],
                ["streams", *beside(server, phase_s, large, stream=True, rate=5 * capacity)],
                ["fresh schemas", *beside(server, phase_s, fresh, concurrency=4)],
                ["unary, without --access", *plain],
            ]
            split = closed_loops(server, ["double", "ads"], large, short_s)
    latencies = "`search` p50, p99, ms", "`feed` p50, p99, ms", "their failures"
    print_table(("flood", "its answers/s", *latencies), rows)
    header = "capacity/s", "two closed loops: share 2", "share 1"
    print_table(header, [[f"{each:,.0f}" for each in (capacity, *split)]])
    print_table(("CPU for a single row, us", "unary", "on streams"), cost_rows)


if __name__ == "__main__":
    main()
