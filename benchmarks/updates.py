"""Changing tables under load, against a real server: `python -m benchmarks.updates [--quick]`.

All tables are uint8 with dim 64, and all load comes from this machine over loopback.

- Rows a second: closed loops of 1,000-row upserts with random ids into a keyed table of a million
  rows, through the SDK. Compactions start by themselves meanwhile.
- Updated rows: closed loops of `rank` lookups on a stream. Tables of which 5% of the rows were
  upserted take turns with untouched ones, in one server.
- Erased ids: the same loops on keyed tables with a million ids erased, before and after compaction,
  taking turns with a table that never had those ids. No lookup asks for an erased id.
- Swaps: an open loop of `rank` lookups at half the closed loop's rate, one feature of which reads
  a 1 GB table. Each window lasts from the start of the change until the server has loaded it.
  Imports and rollbacks run in a process of idle priority, which stands in for another machine.
  The compaction is the server's own, set off by upserts that reach its threshold.
- Small upserts: 10 rows each, 100 a second for five minutes. CPU time includes compaction.
- Small erasures: one id at a time beside upserts of one row, in a store with few or many tables.
- Many tables: 10-row upserts, one after the other, each to a random table of a store with few or
  many. Then a compaction of 20 upserts to every one of 200 tables, counting the bytes it reads.
"""

import argparse
import asyncio
import functools
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measure import Figure, print_table, verdict
from benchmarks.workloads import RANK
from embank import AsyncClient, Client, Feature
from embank.bench.generator import Generator, Load, run_on_time
from embank.bench.processes import Generators
from embank.bench.sender import Target
from embank.bench.tally import Tally
from embank.inputs.batches import Buffers
from embank.inputs.features import schema_of
from embank.methods.table_calls import encode_lookup
from embank_kernels.formats import UINT8
from embank_server import Table, erase, publish, upsert
from embank_server.store.log.history import Retention
from embank_server.store.log.rollback import rollback
from embank_server.store.reader import Store
from embank_server.store.upkeep import compaction
from embank_server.store.upkeep.pruning import prune
from harness.servers import serve

DIM = 64
UPSERTED_ROW_BYTES = 8 + UINT8.stride(DIM)
VECTORS = np.random.default_rng(0).standard_normal((50_000, DIM), np.float32)
UINT8_ERROR = 0.03
FULL_LOAD = Load(concurrency=16, duration_s=1.5, warmup_s=0.3)
rng = np.random.default_rng(1)


def table(rows, keyed=False):
    """Row i is VECTORS[i % len(VECTORS)]."""
    chunks = (VECTORS[: rows - start] for start in range(0, rows, len(VECTORS)))
    return Table(chunks, np.arange(rows) if keyed else None, "uint8")


def check(client, name, ids, expected, version=None):
    found = client.rows(name, ids, min_version=version)
    np.testing.assert_allclose(found, expected, atol=UINT8_ERROR)


def rank_requests(rows_by_table, count):
    schema = schema_of([Feature(name) for name in rows_by_table])
    requests = []
    for _ in range(count):
        drawn = [replace(RANK, tables=1, rows=rows).draw(rng) for rows in rows_by_table.values()]
        ids, lengths = map(np.concatenate, zip(*drawn, strict=True))
        requests.append(encode_lookup(schema, Buffers(ids, lengths, None), RANK.dtype))
    return requests


def cpu_seconds(server):
    return sum(psutil.Process(server.process.pid).cpu_times()[:4])  # Its own and its children's.


async def run_upserts(address, load, rows, rows_a_call):
    async def send(_):
        await client.upsert({"t": (rng.integers(0, rows, rows_a_call), VECTORS[:rows_a_call])})

    async with AsyncClient(address, max_retries=0) as client:
        tally = await Generator(send, load).run()
    assert not tally.errors, tally.errors
    return tally


def rows_a_second(path, size):
    rows = size.keyed_rows
    publish(path, {"t": table(rows, keyed=True)})
    rates = defaultdict(list)
    with serve(path, "--allow-writes") as server, Client(server.address) as client:
        ids = np.arange(1000) * 7
        check(client, "t", ids, -VECTORS[:1000], client.upsert({"t": (ids, -VECTORS[:1000])}))
        for _ in range(size.rounds):
            for callers in (1, 4):
                load = Load(concurrency=callers, duration_s=1.5, warmup_s=0.2)
                tally = asyncio.run(run_upserts(server.address, load, rows, 1000))
                rates[callers].append(tally.throughput * 1000)
    print_table(
        ["callers", "upserted rows a second", "target 100,000"],
        [[n, Figure(each), verdict(Figure(each).median >= 1e5)] for n, each in rates.items()],
    )


def updated_rows(path, size):
    rows = size.rank_rows
    lines = []
    for kind in ("dense", "keyed"):
        sets = {state: [f"{state}/{n}" for n in range(RANK.tables)] for state in ("plain", "new")}
        store = path / kind
        publish(store, {name: table(rows, kind == "keyed") for s in sets.values() for name in s})
        ids = rng.permutation(rows)[: rows // 20]
        version = upsert(store, dict.fromkeys(sets["new"], (ids, -VECTORS[: len(ids)])))
        rates, costs = defaultdict(list), defaultdict(list)
        with serve(store) as server, Client(server.address) as client:
            check(client, "new/0", ids, -VECTORS[: len(ids)])
            check(client, "plain/0", ids, VECTORS[ids % len(VECTORS)])
            target = Target(server.address, stream=True)
            plain, new = (
                rank_requests(dict.fromkeys(s, rows), size.requests) for s in sets.values()
            )
            with Generators(target, plain) as first, Generators(target, new) as second:
                for generators in (first, second) * (size.rounds + 1):
                    before = cpu_seconds(server)
                    tally = generators.run(replace(FULL_LOAD, warmup_s=0))
                    assert not tally.errors, tally.errors
                    rates[generators].append(tally.throughput)
                    costs[generators].append((cpu_seconds(server) - before) / tally.answered * 1e6)
            assert client.version == version == Store(store).head(), "a compaction interfered"
        figures = [Figure(each[g][1:]) for each in (rates, costs) for g in (first, second)]
        slower = figures[0].median / figures[1].median - 1
        lines.append([kind, *figures, f"{slower:+.0%}", verdict(slower <= 0.2)])
    header = ["tables", "requests a second", "with 5% updated", "server us", "with 5% updated"]
    print_table([*header, "time a request", "target +20%"], lines)


def erased_ids(path, size):
    rows, gone = 4 * size.keyed_rows, size.keyed_rows
    shuffled = rng.permutation(rows + gone)  # The erased rows lie all over the base.
    tables = {"never had them": table(rows, keyed=True)}
    tables |= {name: replace(table(rows + gone), keys=shuffled) for name in ("hidden", "compacted")}
    publish(path, tables)
    store, ids = Store(path), np.arange(rows, rows + gone)
    erase(path, "compacted", ids)
    compaction.compact(store)
    with serve(path) as server, Client(server.address) as client, ExitStack() as stack:
        started = time.perf_counter()
        version = erase(path, "hidden", ids)
        durable_s = time.perf_counter() - started
        served = client.tables(min_version=version)
        visible_s = time.perf_counter() - started
        assert {each.rows for each in served.values()} == {rows}
        target, costs, loads = Target(server.address, stream=True), defaultdict(list), {}
        for name in tables:
            schema = schema_of([Feature(f"f{n}", table=name) for n in range(RANK.tables)])
            drawn = (replace(RANK, rows=rows).draw(rng) for _ in range(size.requests))
            requests = [encode_lookup(schema, Buffers(*each, None), RANK.dtype) for each in drawn]
            loads[name] = stack.enter_context(Generators(target, requests))
        for name in [*tables] * (size.rounds + 1):
            before = cpu_seconds(server)
            tally = loads[name].run(replace(FULL_LOAD, warmup_s=0))
            assert not tally.errors, tally.errors
            costs[name].append(
                ((cpu_seconds(server) - before) / tally.answered * 1e6, tally.throughput)
            )
        assert store.head() == version, "a compaction interfered"
    print_table(
        [f"{gone:,} erased ids", "server us", "requests a second"],
        [[name, *map(Figure, zip(*each[1:], strict=True))] for name, each in costs.items()],
    )
    print_table(
        ["erasing them", "durable", "served"], [["seconds", f"{durable_s:.2f}", f"{visible_s:.2f}"]]
    )


def import_big(path, rows):
    return publish(path, {"big": table(rows)}, replace=True)


def roll_big_back(path, version):
    return rollback(Store(path), version, ["big"])


def run_when_idle():
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def load_during(generators, rate, change):
    total = Tally(1.0)
    with ThreadPoolExecutor(1) as pool:
        changing = pool.submit(change)
        while not changing.done():
            total.merge(generators.run(Load(rate=rate, duration_s=0.5)))
        changing.result()
    return total


def fill_backlog(store, client, rows):
    """Upserts until 500 rows are left to the threshold of compaction."""
    head = store.header(store.head())
    base_bytes = sum(entry.base.size_bytes for entry in store.state_at(head).tables.values())
    threshold = max(compaction.BACKLOG_BYTES, base_bytes * compaction.SHARE_OF_BASE)
    count = int(threshold - head.backlog_bytes) // UPSERTED_ROW_BYTES - 500
    ids = rng.choice(rows, count, replace=count > rows)
    for part in np.array_split(ids, count // len(VECTORS) + 1):
        version = upsert(store.path, {"big": (part, VECTORS[: len(part)])})
    client.tables(min_version=version)


def swaps(path, size):
    rows = {"big": size.big_rows} | {f"t{n}": size.rank_rows for n in range(RANK.tables - 1)}
    publish(path, {name: table(count) for name, count in rows.items()})
    store = Store(path)
    spawn = multiprocessing.get_context("spawn")
    with (
        serve(path, "--allow-writes") as server,
        Client(server.address, timeout_s=120) as client,
        Generators(Target(server.address, stream=True), rank_requests(rows, size.requests)) as load,
        ProcessPoolExecutor(1, spawn, run_when_idle) as elsewhere,
    ):

        def commit_elsewhere(function, *arguments):
            client.tables(min_version=elsewhere.submit(function, path, *arguments).result())

        def compact():
            base = store.state(store.head()).table("big").base
            version = client.upsert({"big": (np.arange(1000), -VECTORS[:1000])})
            client.tables(min_version=version + 1)
            # Not polled any sooner or faster, since parsing a scrape takes a core from the load.
            while server.metric("embank_table_update_bytes", table="big"):
                time.sleep(0.5)
            assert store.state(store.head()).table("big").base != base

        check(client, "big", [size.big_rows - 1], VECTORS[[(size.big_rows - 1) % len(VECTORS)]])
        commit_elsewhere(roll_big_back, 1)  # Starts that process.
        rate = statistics.median(load.run(FULL_LOAD).throughput for _ in range(3)) / 2
        during = functools.partial(load_during, load, rate)
        tallies = defaultdict(list)
        for _ in range(size.rounds):
            before = store.head()
            tallies["nothing"].append(during(lambda: time.sleep(3)))
            tallies["import"].append(during(lambda: commit_elsewhere(import_big, size.big_rows)))
            tallies["rollback"].append(during(lambda v=before: commit_elsewhere(roll_big_back, v)))
            fill_backlog(store, client, size.big_rows)
            tallies["compaction"].append(during(compact))
            check(client, "big", np.arange(1000), -VECTORS[:1000])
            prune(store, Retention(days=0))

    p99 = {
        change: Figure([tally.latency.percentile(99) * 1e3 for tally in each])
        for change, each in tallies.items()
    }
    lines = []
    for change, each in tallies.items():
        ratio = p99[change].median / p99["nothing"].median
        failed = sum(tally.errors.total() for tally in each)
        seconds = Figure([len(tally.latency) / rate for tally in each])
        met = "" if change == "nothing" else verdict(ratio <= 2 and not failed)
        lines.append([change, f"{seconds:.1f}", f"{p99[change]:.1f}", f"{ratio:.2f}", failed, met])
    size_gb = size.big_rows * UINT8.stride(DIM) / 1e9
    header = [f"change to {size_gb:.2f} GB at {rate:,.0f} requests a second", "seconds", "p99 ms"]
    print_table([*header, "times quiet", "failed", "target 2x, none failed"], lines)


def small_upserts(path, size):
    publish(path, {"t": table(size.keyed_rows, keyed=True)})
    lines, costs = [], []
    with serve(path, "--allow-writes") as server, Client(server.address) as client:
        for period in range(1, 6):
            before = cpu_seconds(server)
            load = Load(rate=100, duration_s=size.period_s)
            tally = run_on_time(run_upserts(server.address, load, size.keyed_rows, 10))
            cpu_ms = (cpu_seconds(server) - before) / tally.answered * 1e3
            p50_ms, p99_ms = (tally.latency.percentile(each) * 1e3 for each in (50, 99))
            costs.append((p50_ms, cpu_ms))
            files = sum(len(names) for _, _, names in os.walk(path))
            memory_mb = psutil.Process(server.process.pid).memory_info().rss / 1e6
            figures = [f"{each:.2f}" for each in (p50_ms, p99_ms, cpu_ms)]
            counts = [f"{each:,.0f}" for each in (tally.throughput, files, memory_mb)]
            lines.append([f"{period * size.period_s} s", *figures, *counts])
        check(client, "t", [5], -VECTORS[:1], client.upsert({"t": ([5], -VECTORS[:1])}))
    header = ["small upserts until", "p50 ms", "p99 ms", "server CPU ms", "a second", "files"]
    print_table([*header, "server MB"], lines)
    latency, cpu = np.divide(costs[-1], costs[0])
    print_table(
        ["last period over first", "p50", "server CPU", "target flat (1.25x)"],
        [["cost of an upsert", f"{latency:.2f}", f"{cpu:.2f}", verdict(max(latency, cpu) <= 1.25)]],
    )


def small_erasures(path, size):
    lines = []
    for count in 3, size.many_tables:
        store = path / str(count)
        publish(store, {f"t{n}": table(1000, keyed=not n) for n in range(count)})
        with serve(store, "--allow-writes") as server, Client(server.address) as client:
            writes = {
                "Upsert": lambda id: client.upsert({"t0": ([id], VECTORS[:1])}),
                "Erase": lambda id: client.erase("t0", [id]),
                "upsert()": lambda id, store=store: upsert(store, {"t0": ([id], VECTORS[:1])}),
                "erase()": lambda id, store=store: erase(store, "t0", [id]),
            }
            ids = iter(range(1000))
            for name, write in writes.items():
                before, times = folder_bytes(store), []
                for id in itertools.islice(ids, 100):
                    started = time.perf_counter()
                    write(id)
                    times.append(time.perf_counter() - started)
                median_ms, kb = statistics.median(times) * 1e3, (folder_bytes(store) - before) / 1e5
                lines.append([f"{count:,}", name, f"{median_ms:.1f}", f"{kb:.1f}"])
    print_table(["tables", "one id by", "p50 ms", "kB of disk, mean"], lines)


def folder_bytes(folder):
    return sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())


def many_tables(path, size):
    lines = []
    for count in 3, size.many_tables:
        names, store = [f"t{n}" for n in range(count)], path / str(count)
        publish(store, {name: table(100) for name in names})
        with serve(store, "--allow-writes") as server, Client(server.address) as client:

            def median_ms(write, names=names):
                times = []
                for name in rng.choice(names, size.requests).tolist():
                    started = time.perf_counter()
                    version = write({name: (np.arange(10), -VECTORS[:10])})
                    times.append(time.perf_counter() - started)
                    check(client, name, [9], -VECTORS[9:10], version)
                return f"{statistics.median(times) * 1e3:.2f}"

            check(client, "t0", [0], VECTORS[:1], client.upsert({"t0": ([0], VECTORS[:1])}))
            process = psutil.Process(server.process.pid)
            before = process.memory_info().rss
            times = median_ms(client.upsert), median_ms(functools.partial(upsert, store))
            grown_mb = (process.memory_info().rss - before) / 1e6
            lines.append([f"{count:,}", *times, f"{grown_mb:.0f}", process.num_fds()])
    header = ["tables", "Upsert p50 ms", "upsert() p50 ms", "server grew, MB", "its open files"]
    print_table(header, lines)

    names, store = [f"t{n}" for n in range(200)], path / "compacted"
    publish(store, {name: table(2000) for name in names})
    for start in range(0, 2000, 100):
        upsert(store, dict.fromkeys(names, (np.arange(start, start + 100), -VECTORS[:100])))
    before, started = psutil.Process().io_counters(), time.perf_counter()
    compaction.compact(Store(store))
    after, seconds = psutil.Process().io_counters(), time.perf_counter() - started
    moved = after.read_chars - before.read_chars, after.write_chars - before.write_chars
    print_table(
        ["compaction of", "MB of commits read", "MB written", "seconds"],
        [["200 tables", *(f"{each / 1e6:.0f}" for each in moved), f"{seconds:.1f}"]],
    )


PARTS = {
    part.__name__: part
    for part in (
        rows_a_second,
        updated_rows,
        erased_ids,
        swaps,
        small_upserts,
        small_erasures,
        many_tables,
    )
}
FULL = argparse.Namespace(
    rounds=5,
    keyed_rows=1_000_000,
    rank_rows=RANK.rows,
    big_rows=14_000_000,
    requests=400,
    period_s=60,
    many_tables=3000,
)
QUICK = argparse.Namespace(
    rounds=1,
    keyed_rows=100_000,
    rank_rows=20_000,
    big_rows=1_000_000,
    requests=50,
    period_s=1,
    many_tables=300,
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Upserts, swaps and compaction under load.")
    parser.add_argument("--quick", action="store_true", help="a rehearsal on small tables")
    parser.add_argument("--only", choices=PARTS, action="append", help="run this part; repeatable")
    arguments = parser.parse_args()
    for name in arguments.only or PARTS:
        with tempfile.TemporaryDirectory(prefix="embank-updates-") as folder:
            PARTS[name](Path(folder), QUICK if arguments.quick else FULL)
