"""Exact search beside Faiss's exhaustive indexes, and what it does to lookups.

The table is uint8, of Gaussian rows, and a search asks for the top 100 by dot product. Faiss is a
library, so ours is timed through `embank_server.open`, from the call to its result. Both get every
core that the process may use, though Faiss gives a lone query only one: under `taskset -c 0` both
have one. "Reading" finds the largest byte of an array of the table's size, on as many threads.

The last table is from a server. One caller sends it `single`, and another searches without a pause.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.synchronize import Event
from pathlib import Path

import faiss
import numpy as np

import embank_server
from benchmarks.measure import Figure, print_table, take_turns
from benchmarks.overload.traffic import Traffic
from benchmarks.serving.stores import publish_tables
from benchmarks.workloads import SINGLE
from embank import Client
from embank.bench.generator import Load
from embank_kernels.formats import UINT8
from embank_server import Table, publish, upsert
from embank_server.engine.devices.host_limits import usable_cores
from harness.servers import serve, wait_until

TOP_K, TOGETHER, EXCLUDED = 100, 32, 200
CHUNK_ROWS = 1 << 17


def gaussian(rng: np.random.Generator, rows: int, dim: int) -> np.ndarray:
    return rng.standard_normal((rows, dim), np.float32)


def ratio(times: dict[str, Figure], name: str, to: str) -> str:
    rounds = [own / other for own, other in zip(times[name].rounds, times[to].rounds, strict=True)]
    return f"{Figure(rounds).median:.2f}x"


def beside_faiss(store: Path, rows: int, dim: int, rounds: int) -> list[str]:
    rng, threads = np.random.default_rng(0), usable_cores()
    flat, queries = faiss.IndexFlatIP(dim), gaussian(rng, 1024, dim)
    flat.codes.resize(4 * rows * dim)  # The rows are made in place, since they take gigabytes.
    flat.ntotal, values = rows, faiss.rev_swig_ptr(flat.get_xb(), rows * dim).reshape(rows, dim)
    rng.standard_normal(dtype=np.float32, out=values)
    chunks = np.split(values, range(CHUNK_ROWS, rows, CHUNK_ROWS))
    publish(store, {name: Table(iter(chunks), format="uint8") for name in ("items", "changed")})
    changed = rng.choice(rows, rows // 20, replace=False)
    for ids in np.array_split(changed, 50):
        upsert(store, {"changed": (ids, gaussian(rng, len(ids), dim))})
    faiss.omp_set_num_threads(threads)
    sq8 = faiss.IndexScalarQuantizer(dim, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT)
    sq8.train(chunks[0])
    sq8.add(values)
    parts = np.array_split(np.ones(rows * UINT8.stride(dim), np.uint8), threads)

    with embank_server.open(store) as local, ThreadPoolExecutor(threads) as pool:
        assert local.tables()["changed"].size_bytes > 1.05 * local.tables()["items"].size_bytes
        ours = local.search("items", query=queries[:8], top_k=TOP_K).ids
        for index in flat, sq8:  # Each has its own rounding.
            theirs = index.search(queries[:8], TOP_K)[1]
            assert np.mean([np.isin(*pair) for pair in zip(ours, theirs, strict=True)]) > 0.9
        seen = local.search("items", query=queries[:64], top_k=EXCLUDED).ids

        def one(table: str, excludes: bool = False) -> Callable[[int], object]:
            return lambda n: local.search(
                table, query=queries[n % 64], top_k=TOP_K, exclude=seen[n % 64] if excludes else []
            )

        def batch(number: int) -> np.ndarray:
            return queries[number % 32 * TOGETHER :][:TOGETHER]

        alone = {
            "sq8": lambda n: sq8.search(queries[n % 64][None], TOP_K),
            "reading": lambda _: list(pool.map(np.max, parts)),
            "ours": one("items"),
            "excluded": one("items", excludes=True),
            "upserted": one("changed"),
        }
        times = take_turns(alone, max(20_000_000 // rows, 5), rounds)
        together = {
            "sq8 batch": lambda n: sq8.search(batch(n), TOP_K),
            "flat batch": lambda n: flat.search(batch(n), TOP_K),
            "batch": lambda n: local.search("items", query=batch(n), top_k=TOP_K),
        }
        times |= take_turns(together, max(3_000_000 // rows, 1), rounds)

    def in_ms(*names: str) -> list[str]:
        return [f"{times[name].median / 1000:.1f}" for name in names]

    return [
        f"{rows:,} x {dim}",
        *in_ms("ours", "sq8", "reading", "batch", "sq8 batch", "flat batch"),
        *(ratio(times, name, "ours") for name in ("excluded", "upserted")),
    ]


def keep_searching(address: str, dim: int, is_on: Event, is_over: Event) -> None:
    queries = gaussian(np.random.default_rng(1), 64, dim)
    with Client(address) as client:
        while is_on.wait() and not is_over.is_set():
            client.search("items", query=queries[time.monotonic_ns() % 64], top_k=TOP_K)


def beside_lookups(store: Path, dim: int, rounds: int) -> None:
    publish_tables(store, workload := replace(SINGLE, rows=20_000))
    traffic, load = Traffic(workload, 256), Load(rate=2000, duration_s=1, warmup_s=0.2)
    spawning = multiprocessing.get_context("spawn")
    is_on, is_over = spawning.Event(), spawning.Event()
    found: dict[str, list[tuple[float, ...]]] = {"quiet": [], "beside searches": []}
    with serve(store) as server:
        caller = spawning.Process(target=keep_searching, args=(server.address, dim, is_on, is_over))
        caller.start()
        try:
            is_on.set()
            wait_until(lambda: server.metric("embank_scan_queries_sum"))
            for name in [*found] * rounds:
                is_on.clear() if name == "quiet" else is_on.set()
                before, started = server.metric("embank_scan_queries_sum"), time.monotonic()
                tally = traffic.run(server, load, 1)
                searches = server.metric("embank_scan_queries_sum") - before
                assert not tally.errors, tally.errors
                latencies = (1e6 * tally.latency.percentile(each) for each in (50, 99))
                found[name].append((*latencies, searches / (time.monotonic() - started)))
        finally:
            is_over.set()
            is_on.set()
            caller.join()
    rows = [[name, *map(Figure, zip(*each, strict=True))] for name, each in found.items()]
    print_table(["`single`, 2,000 a second", "p50, us", "p99, us", "searches a second"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--dims", type=int, nargs="+", default=[64, 128])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-lookups", action="store_true", help="leave out the last table")
    asked = parser.parse_args()
    header = ["table", "one query, ms", "SQ8", "reading", "32 queries, ms", "SQ8", "flat fp32"]
    with tempfile.TemporaryDirectory() as folder:
        stores = {dim: Path(folder, str(dim)) for dim in asked.dims}
        rows = [beside_faiss(store, asked.rows, dim, asked.rounds) for dim, store in stores.items()]
        print_table([*header, "200 excluded", "5% upserted"], rows)
        if not asked.no_lookups:
            beside_lookups(stores[asked.dims[0]], asked.dims[0], asked.rounds)


if __name__ == "__main__":
    main()
