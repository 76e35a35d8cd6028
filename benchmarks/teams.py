"""What one team's flood does to the others, how shares split a server, and what --access costs.

`ads` sends five times the capacity, which is what a closed loop of its requests gets from a server
without --access. h2load sends them, in bursts every 10 ms, and the server's metrics count them.
Meanwhile `search` sends requests of the same size and `feed` single rows, as unary calls with
Poisson arrivals. Their answers are checked, and their latency counts from when each was due. Nobody
retries. The rows are very wide, so that a request costs the server far more than its sender.

The server has one core. The senders share the others, on which h2load gives way.
"""

import argparse
import asyncio
import hashlib
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import print_table
from benchmarks.serving.lookups import dialect_of, publish_tables
from benchmarks.serving.meters import cpu_seconds
from benchmarks.serving.tables import expected
from benchmarks.workloads import Workload
from embank.bench.generator import Generator, Load, run_on_time
from embank.bench.sender import Sender, Target
from embank.bench.tally import Tally
from tests.support.servers import Server, launch, serve, wait_until

LARGE = Workload("large", 2, 8000, 4096, 1, 950, 950, "sum", "fp16")
SMALL = replace(LARGE, name="small", tables=1, shortest_bag=1, longest_bag=1)
SHARES = {"ads": 1, "search": 1, "feed": 1, "double": 2}
MODEST_RATE = 100
CONNECTIONS = 8
ROUTER_QUEUE = 64
MESSAGES, BUNDLE = 2, 16  # One of h2load's streams has this many messages of this many requests.
SERVER_CORE, *OTHER_CORES = sorted(os.sched_getaffinity(0))


@contextmanager
def pinned_server(folder: Path, has_access: bool, routed: bool) -> Iterator[Server]:
    access = ["--access", folder / "access.toml"] * has_access
    with ExitStack() as stack:
        os.sched_setaffinity(0, [SERVER_CORE])
        server = stack.enter_context(serve(folder / "store", *access))
        if routed:
            own = "--shard-token-file", folder / "token", "--max-queued-requests", ROUTER_QUEUE
            server = stack.enter_context(launch("route", "--shard", server.address, *own, *access))
        os.sched_setaffinity(0, OTHER_CORES)
        yield server


@contextmanager
def flood(
    server: Server, caller: str, workload: Workload, stream: bool, rate: float | None = None
) -> Iterator[None]:
    """Requests at this rate, or else a closed loop."""
    dialect, bags = dialect_of(workload), workload.draw(np.random.default_rng(0))
    messages, method = [dialect.encode(bags)], dialect.unary_method
    if stream:
        messages = [dialect.encode_tagged([bags] * BUNDLE, range(BUNDLE)).data] * MESSAGES
        method = dialect.stream_method
    pace = ["-m1" if stream else "-m4"]
    if rate:
        pace = ["-m1000", f"--rps={rate / CONNECTIONS / (MESSAGES * BUNDLE if stream else 1)}"]
    headers = "content-type: application/grpc", "te: trailers", f"authorization: Bearer {caller}"
    with tempfile.NamedTemporaryFile() as body:
        Path(body.name).write_bytes(b"".join(len(each).to_bytes(5) + each for each in messages))
        command = [
            *("nice", "-n19", "h2load", f"-c{CONNECTIONS}", "--duration=60", *pace),
            *(*(f"-H{each}" for each in headers), f"--data={body.name}"),
            f"http://{server.address}{method}",
        ]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as h2load:
            try:
                time.sleep(0.7 if rate else 0.2)  # Until the queue has its lasting length.
                yield
            finally:
                h2load.kill()


def rates(server: Server, work: Callable[[], object], *series: tuple[str, dict]) -> list[float]:
    """By how much each of the server's counters grows in a second, during `work`."""

    def read() -> np.ndarray:
        samples = server.samples()
        return np.array(
            [
                sum(s.value for s in samples if s.name == name and s.labels.items() >= by.items())
                for name, by in series
            ]
        )

    before, started = read(), time.monotonic()
    work()
    return ((read() - before) / (time.monotonic() - started)).tolist()


ALL = "embank_requests_total", {}
ANSWERED = "embank_requests_total", {"code": "OK"}


async def modest(server: Server, caller: str, workload: Workload, phase_s: float) -> Tally:
    dialect, bags = dialect_of(workload), workload.draw(np.random.default_rng(1))
    request, right = dialect.encode(bags), expected(workload, bags).tobytes()
    target = Target(server.address, token=caller, timeout_s=1, connections=1)
    async with Sender(target, [request]) as sender:

        async def send(_: int) -> None:
            if dialect.values(dialect.parse(bytes(await sender.ask(request)))) != right:
                raise RuntimeError("wrong answer")

        load = Load(rate=MODEST_RATE, duration_s=phase_s, warmup_s=0.3)
        return await Generator(send, load, seed=list(SHARES).index(caller)).run()


def beside_flood(server: Server, rate: float, stream: bool, phase_s: float) -> list[str]:
    """A row of the table. With a rate of 0 there is no flood."""
    tallies: list[Tally] = []

    async def others() -> None:
        loads = modest(server, "search", LARGE, phase_s), modest(server, "feed", SMALL, phase_s)
        tallies.extend(await asyncio.gather(*loads))

    with ExitStack() as stack:
        if rate:
            stack.enter_context(flood(server, "ads", LARGE, stream, rate))
        row = [
            f"{each:,.0f}" for each in rates(server, lambda: run_on_time(others()), ALL, ANSWERED)
        ]
    wait_until(lambda: server.metric("embank_queue_requests") == 0)
    for tally in tallies:
        row.append(", ".join(f"{tally.latency.percentile(p) * 1e3:,.1f}" for p in (50, 99)))
    sent = sum(len(each.latency) + each.errors.total() for each in tallies)
    return [*row, f"{sum(each.errors.total() for each in tallies):,} of {sent:,}"]


def cost_us(server: Server, callers: list[str], stream: bool, phase_s: float) -> str:
    """The CPU time of a small request, while closed loops keep the server busy."""
    with ExitStack() as stack:
        for caller in callers:
            stack.enter_context(flood(server, caller, SMALL, stream))
        before_s, started = cpu_seconds(server.process.pid), time.monotonic()
        [answered] = rates(server, partial(time.sleep, phase_s), ANSWERED)
        busy = (cpu_seconds(server.process.pid) - before_s) / (time.monotonic() - started)
    return f"{busy / answered * 1e6:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routed", action="store_true", help="through a router on the same core")
    parser.add_argument("--phase-s", type=float, default=6)
    options = parser.parse_args()
    phase_s, short_s = options.phase_s, options.phase_s / 6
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
        with pinned_server(folder, False, options.routed) as server:
            with flood(server, "ads", LARGE, stream=False):
                [capacity] = rates(server, partial(time.sleep, 2 * short_s), ANSWERED)
            cost_rows = [["without --access", *costs("ads", "ads")]]
            plain = beside_flood(server, 5 * capacity, False, phase_s / 3)
        with pinned_server(folder, True, options.routed) as server:
            cost_rows += [["one caller", *costs("ads", "ads")], ["two", *costs("ads", "feed")]]
            rows = [
                ["none", *beside_flood(server, 0, False, phase_s)],
                ["unary", *beside_flood(server, 5 * capacity, False, phase_s)],
                ["streams", *beside_flood(server, 5 * capacity, True, phase_s)],
                ["unary, without --access", *plain],
            ]
            with flood(server, "double", LARGE, False), flood(server, "ads", LARGE, False):
                own = [("embank_caller_requests_total", {"caller": c}) for c in ("double", "ads")]
                split = rates(server, partial(time.sleep, short_s), *own)
    latencies = "`search` p50, p99, ms", "`feed` p50, p99, ms", "their failures"
    print_table(("flood", "all requests/s", "answered/s", *latencies), rows)
    if options.routed:  # The closed loops overflow its short queue, so they would measure refusals.
        return
    header = "capacity/s", "two closed loops: share 2", "share 1"
    print_table(header, [[f"{each:,.0f}" for each in (capacity, *split)]])
    print_table(("CPU for a single row, us", "unary", "on streams"), cost_rows)


if __name__ == "__main__":
    main()
