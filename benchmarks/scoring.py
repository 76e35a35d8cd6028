"""What scoring on the server saves: `python -m benchmarks.scoring`.

1,000 candidates from a uint8 table of dim 64, with fresh uniform ids in every call.

The first table is the CPU time of one ranking, client and server together, from the scheduler's
clocks. Callers have the server score, or fetch the rows and score them with NumPy on one thread.
They are one `Client` making unary calls, or 32 tasks that share the stream of an `AsyncClient`.
The second table is the kernel alone, beside the one that sums the same rows as one bag.
"""

import argparse
import asyncio
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Or its idle threads spin, and count against `rows`.

import numpy as np

from benchmarks.measure import Figure, keep_freed_memory, print_table, take_turns
from benchmarks.serving.meters import cpu_seconds
from embank import AsyncClient, Bag, Client
from embank_kernels import cpu
from embank_kernels.backend import METRICS
from embank_kernels.cpu.ops.pooling import NO_CODER, pool_bags
from embank_kernels.cpu.ops.scoring import score_bags
from embank_kernels.formats import FP32, UINT8
from embank_kernels.pooling import PooledFeature, PoolLayout
from embank_server import Table, publish
from tests.support.servers import serve

CANDIDATES, DIM, HISTORY, TOP_K = 1000, 64, 50, 100
ROUNDS, TASKS = 7, 32


class Way(NamedTuple):
    ask: Callable[[Any, np.ndarray], Any]  # Of a client and the candidates.
    finish: Callable[[Any], np.ndarray]  # From the answer to the scores.


def jobs(query: np.ndarray, history: np.ndarray) -> dict[str, list[Way]]:
    """For each job, the way with `rows` and NumPy, then the way with `score`."""

    def best(scores: np.ndarray) -> np.ndarray:
        top = np.argpartition(-scores, TOP_K)[:TOP_K]
        return scores[top[np.argsort(-scores[top])]]

    def fetch(client, ids: np.ndarray):
        return client.rows("items", ids)

    def score(**options) -> Way:
        return Way(
            lambda client, ids: client.score("items", ids, **options), lambda top: top.values
        )

    return {
        "every score": [Way(fetch, lambda rows: rows @ query), score(query=query)],
        f"best {TOP_K}": [
            Way(fetch, lambda rows: best(rows @ query)),
            score(query=query, top_k=TOP_K),
        ],
        f"best {TOP_K}, query pooled from {HISTORY} rows": [
            Way(
                lambda client, ids: fetch(client, np.concatenate([history, ids])),
                lambda rows: best(rows[HISTORY:] @ rows[:HISTORY].mean(axis=0)),
            ),
            score(query=Bag("items", history, "mean"), top_k=TOP_K),
        ],
    }


def one_by_one(client: Client, way: Way, requests: np.ndarray) -> list[np.ndarray]:
    return [way.finish(way.ask(client, ids)) for ids in requests]


def together(loop: asyncio.AbstractEventLoop, client: AsyncClient, way: Way, requests: np.ndarray):
    async def task(own: np.ndarray) -> list[np.ndarray]:
        return [way.finish(await way.ask(client, ids)) for ids in own]

    async def run() -> list[np.ndarray]:
        return (await asyncio.gather(*map(task, np.array_split(requests, TASKS))))[0]

    return loop.run_until_complete(run())


def compare_calls(call, ways: list[Way], draw: Callable[[], np.ndarray], pid: int) -> list[object]:
    requests = draw()[:1]
    np.testing.assert_allclose(call(ways[0], requests), call(ways[1], requests), atol=1e-4)
    spent = np.empty((1 + ROUNDS, len(ways), 2))
    for rounds in spent:
        for own, way in zip(rounds, ways, strict=True):
            requests, before = draw(), (time.process_time(), cpu_seconds(pid))
            call(way, requests)
            after = time.process_time(), cpu_seconds(pid)
            own[:] = np.subtract(after, before) / len(requests) * 1e6
    fetched, scored = (Figure(each.tolist()) for each in spent[1:].sum(axis=2).T)
    client_us, server_us = np.median(spent[1:, 1], axis=0)
    ratio = f"{scored.median / fetched.median:.2f}"
    return [fetched, scored, f"{client_us:.0f} + {server_us:.0f}", ratio]


def compare_kernels(rows: np.ndarray, query: np.ndarray, calls: int) -> list[object]:
    ids = np.random.default_rng(1).integers(len(rows), size=(4 * (1 + ROUNDS) * calls, CANDIDATES))
    addresses = list(rows.ctypes.data + ids * rows.shape[1])
    layout, bounds = (
        PoolLayout([PooledFeature(UINT8, DIM, False, False)]),
        np.array([0, CANDIDATES]),
    )
    sums, scores = np.empty(DIM, np.float32), np.empty(CANDIDATES, np.float32)
    targets, queries = np.array([sums.ctypes.data]), np.array([query.ctypes.data])

    def pool(call: int) -> None:
        pool_bags(
            addresses[call], bounds, None, layout.columns, 1, FP32.number, targets, None, NO_CODER
        )

    def score(metric, call: int) -> None:
        kind = UINT8.number, rows.shape[1], DIM, METRICS.index(metric)
        score_bags(addresses[call], bounds, queries, 1, *kind, scores)

    pool(0), score("dot", 0)
    np.testing.assert_allclose(scores.sum(), sums @ query, atol=0.01)
    contenders = {"pool": pool} | {metric: partial(score, metric) for metric in METRICS}
    pooled, *scored = take_turns(contenders, calls, ROUNDS).values()
    cells = [f"{each:.1f}: {each.median / pooled.median:.2f}x" for each in scored]
    return [f"{len(rows):,}", f"{pooled:.1f}", *cells]


def main() -> None:
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--calls", type=int, default=320, help="in a round")
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    values = rng.random((arguments.rows, DIM), np.float32) - 0.5
    query, history = values[0].copy(), rng.integers(len(values), size=HISTORY)
    draw = partial(rng.integers, len(values), size=(arguments.calls, CANDIDATES))

    lines = []
    with tempfile.TemporaryDirectory() as folder:
        publish(Path(folder) / "store", {"items": Table(values, format="uint8")})
        with serve(Path(folder) / "store") as server, Client(server.address) as client:
            loop = asyncio.new_event_loop()
            streaming = AsyncClient(server.address, stream=True, connections=1)
            callers = {
                "1, unary": partial(one_by_one, client),
                f"{TASKS}, stream": partial(together, loop, streaming),
            }
            for name, call in callers.items():
                for job, ways in jobs(query, history).items():
                    lines.append([name, job, *compare_calls(call, ways, draw, server.process.pid)])
            loop.run_until_complete(streaming.close())
    costs = "`rows` and NumPy, us", "`score`, us", "its client + server"
    print_table(["callers", "job", *costs, "ratio"], lines)

    rows = cpu.quantize_rows(values, UINT8)
    lines = [compare_kernels(each, query, arguments.calls) for each in (rows, rows[:5000])]
    print_table(["rows in the table", "sum, us", *(f"{each}, us" for each in METRICS)], lines)


if __name__ == "__main__":
    main()
