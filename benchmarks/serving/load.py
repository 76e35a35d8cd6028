"""Closed-loop and open-loop load, and what one turn of it cost."""

import asyncio
import ctypes
import gc
import time
from collections.abc import Awaitable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.serving.links import Link, Message
from benchmarks.serving.tables import Bags, expected
from benchmarks.workloads import Workload
from embank.bench.generator import Generator, Load
from embank.bench.tally import Histogram
from harness.meters import cpu_seconds

CALLERS = 16
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class Turn(NamedTuple):
    server_cpu_us: float  # For each request.
    client_cpu_us: float
    requests_per_s: float
    p50_us: float
    p99_us: float


def keep_freed_memory() -> None:
    """Otherwise glibc maps and unmaps every large reply, and the client is the bottleneck."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)


def prepare(link: Link, requests: Sequence[Bags], bundle: int = 1) -> list[Message]:
    return [link.prepare(requests[at : at + bundle]) for at in range(0, len(requests), bundle)]


async def check(link: Link, workload: Workload, requests: Sequence[Bags], bundle: int = 1) -> None:
    """Sends the requests all at once, so that a server that batches has to, and compares."""
    answers = await asyncio.gather(*map(link.call, prepare(link, requests, bundle)))
    data = b"".join(link.values(reply) for replies in answers for reply in replies)
    right = np.concatenate([expected(workload, bags) for bags in requests])
    if not np.array_equal(np.frombuffer(data, np.float16), right):
        raise RuntimeError(f"wrong answer on {workload.name}")


async def closed_loop(link: Link, messages: Iterable[Message], callers: int) -> Histogram:
    """Latencies. Each caller sends its next message once the last is answered."""
    unsent = iter(messages)
    latencies = Histogram()

    async def caller() -> None:
        for message in unsent:
            start = time.perf_counter()
            await link.call(message)
            latencies.add(time.perf_counter() - start)

    await asyncio.gather(*(caller() for _ in range(callers)))
    return latencies


async def open_loop(link: Link, messages: Sequence[Message], load: Load, seed: int) -> Histogram:
    """Latencies of Poisson arrivals, each counted from when it was due. Needs `run_on_time`."""

    async def send(number: int) -> None:
        await link.call(messages[number])

    tally = await Generator(send, load, seed).run()
    if tally.errors:
        raise RuntimeError(f"requests failed: {dict(tally.errors)}")
    return tally.latency


async def measure(load: Awaitable[Histogram], pid: int, bundle: int = 1) -> Turn:
    """Runs a load on the server whose first process is `pid`."""
    gc.collect(1)
    gc.disable()  # The client's pauses are not the server's latency.
    try:
        server_s = cpu_seconds(pid)
        client_s, start = time.process_time(), time.perf_counter()
        latencies = await load
        client_s, wall_s = time.process_time() - client_s, time.perf_counter() - start
        server_s = cpu_seconds(pid) - server_s
    finally:
        gc.enable()
    requests = len(latencies) * bundle
    p50, p99 = (latencies.percentile(percent) * 1e6 for percent in (50, 99))
    return Turn(server_s / requests * 1e6, client_s / requests * 1e6, requests / wall_s, p50, p99)
