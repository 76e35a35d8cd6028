"""What a router costs: its CPU, its shards' CPU, and the latency that it adds.

One server holds every table. Two shards hold the first and the second half of the schema, behind
a router. With --shares, every table is in 16 partitions instead, and 2 or 8 shards each hold a
share of them.

All are real processes on loopback, and answers are checked first. Contenders take turns on fresh
ids. CPU is measured with 16 callers and latency with one. With fewer cores than processes, the
shards of a lookup do not run side by side, and the latency is higher than a cluster's.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import uvloop

from benchmarks.measure import Figure, print_table
from benchmarks.serving import load
from benchmarks.serving.links import Link, connect
from benchmarks.serving.lookups import dialect_of
from benchmarks.serving.stores import publish_tables, table_name
from benchmarks.workloads import RANK, SINGLE, Workload
from harness.meters import cpu_seconds
from harness.servers import launch, serve

PARTITIONS = 16
ONE = "one server"

Contenders = dict[str, list[Any]]  # The process that callers reach, and then its shards.

rng = np.random.default_rng(0)


def start_all(stack: AsyncExitStack, servers: Iterable[AbstractContextManager[Any]]) -> list[Any]:
    with ThreadPoolExecutor() as threads:
        return list(threads.map(stack.enter_context, servers))


def router_of(shards: list[Any]) -> AbstractContextManager[Any]:
    router: AbstractContextManager[Any]
    router = launch("route", *(f"--shard={shard.address}" for shard in shards))
    return router


def start_whole_tables(stack: AsyncExitStack, store: Path) -> Contenders:
    names = [f"--tables={table_name(number)}" for number in range(RANK.tables)]
    half = len(names) // 2
    one, *shards = start_all(stack, (serve(store, *f) for f in ([], names[:half], names[half:])))
    return {ONE: [one], "router, 2 shards": [stack.enter_context(router_of(shards)), *shards]}


def start_shares(stack: AsyncExitStack, store: Path) -> Contenders:
    places = ["0/1", *(f"{index}/{count}" for count in (2, 8) for index in range(count))]
    one, *shards = start_all(stack, (serve(store, "--partition", place) for place in places))
    two, eight = start_all(stack, map(router_of, (shards[:2], shards[2:])))
    return {
        ONE: [one],
        "router, 2 shares": [two, *shards[:2]],
        "router, 8 shares": [eight, *shards[2:]],
    }


async def turn(link: Link, servers: list[Any], workload: Workload, count: int) -> list[float]:
    front, *shards = (server.process.pid for server in servers)
    messages = load.prepare(link, [workload.draw(rng) for _ in range(count + count // 8)])
    shards_s = sum(map(cpu_seconds, shards))
    busy = await load.measure(load.closed_loop(link, messages[:count], load.CALLERS), front)
    shards_us = (sum(map(cpu_seconds, shards)) - shards_s) / count * 1e6
    alone = await load.measure(load.closed_loop(link, messages[count:], 1), front)
    return [busy.server_cpu_us, shards_us, alone.p50_us]


async def compare(
    contenders: Contenders, workload: Workload, mode: str, rounds: int, count: int
) -> list[tuple[object, ...]]:
    turns = defaultdict(list)
    async with AsyncExitStack() as stack:
        links = {}
        for name, servers in contenders.items():
            link = connect(servers[0].address, dialect_of(workload), mode == "stream")
            links[name] = await stack.enter_async_context(link)
            await load.check(links[name], workload, [workload.draw(rng) for _ in range(8)])
            await turn(links[name], servers, workload, 32)
        for _ in range(rounds):
            for name, servers in contenders.items():
                turns[name].append(await turn(links[name], servers, workload, count))
    rows: list[tuple[object, ...]] = []
    for name, each in turns.items():
        cpu, shards, p50 = map(Figure, zip(*each, strict=True))
        rows.append((workload.name, mode, name, cpu, shards if name != ONE else "", p50))
    return rows


async def run(store: Path, rows: int, shares: bool, rounds: int, count: int) -> None:
    rank, single = replace(RANK, rows=rows), replace(SINGLE, rows=rows)
    publish_tables(store, rank, partitions=PARTITIONS if shares else 1)
    cases = [(rank, "unary"), (rank, "stream"), (single, "stream")]
    lines = []
    async with AsyncExitStack() as stack:
        contenders = (start_shares if shares else start_whole_tables)(stack, store)
        for workload, mode in cases[shares:]:
            lines += await compare(contenders, workload, mode, rounds, count)
    costs = "CPU a request, us", "all shards' CPU, us", "p50, us"
    print_table(("workload", "calls", "through", *costs), lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shares", action="store_true", help="partitioned tables")
    parser.add_argument("--quick", action="store_true", help="a rehearsal on small tables")
    options = parser.parse_args()
    rows, rounds, count = (2000, 1, 32) if options.quick else (RANK.rows, 5, 200)
    load.keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(run(Path(folder) / "store", rows, options.shares, rounds, count))


if __name__ == "__main__":
    main()
