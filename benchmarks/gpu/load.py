"""A GPU server with two workers under load, with every answer checked. A part of `make gpu-check`.

Callers send `rank` requests, over calls and over streams, with some tables in host memory. Each
also reads a table that is upserted and swapped all the while, and must get the rows of the version
that its reply names. The callers share one process and check as they go, so the rate is theirs
and not the server's limit.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.gpu.part import PATIENT, SERVER_MODULE, report, run_sections, sized
from benchmarks.measure import Figure
from benchmarks.workloads import RANK
from embank import Batch, Client, Feature
from embank_kernels import reference
from embank_server import Table, publish
from harness.servers import serve

WORK = sized(replace(RANK, rows=50_000), replace(RANK, tables=2, rows=50, samples=2))
NAMES = [f"table{index}" for index in range(WORK.tables)]
FEATURES = [*map(Feature, NAMES), Feature("live", output="jagged", shared=True)]
LIVE_SHAPE = 16, 8
CALLERS = sized(8, 2)
CHANGES = sized(60, 3)
REQUESTS_A_CHANGE = sized(4, 1)


def publish_tables(store: Path) -> np.ndarray:
    """Returns what their rows decode to: [tables, rows, dim]."""
    values = torch.randn(WORK.tables, WORK.rows, WORK.dim)
    tables = {name: Table(v.numpy(), format="uint8") for name, v in zip(NAMES, values, strict=True)}
    publish(store, tables)
    rows = reference.quantize_rows(values.flatten(0, 1), "uint8")
    return reference.dequantize_rows(rows, "uint8", WORK.dim).view(values.shape).numpy()


def call(client: Client, decoded: np.ndarray, seed: int) -> tuple[int, np.ndarray]:
    """Checks the pooled features, and returns the version and the live table's rows."""
    ids, lengths = WORK.draw(np.random.default_rng(seed))
    count = LIVE_SHAPE[0]
    batch = Batch(np.append(ids, np.arange(count)), np.append(lengths, count))
    reply = client.lookup(FEATURES, batch, dtype=WORK.dtype)
    bags = ids.reshape(WORK.tables, WORK.samples, -1)
    sums = [table[each].sum(1) for table, each in zip(decoded, bags, strict=True)]
    np.testing.assert_allclose(reply.pooled, np.hstack(sums), rtol=1e-3, atol=1e-4)
    return reply.version, reply["live"]


def change(store: Path, client: Client, live: np.ndarray, number: int) -> int:
    """Upserts two rows of `live`, or every third time replaces it. Returns the version."""
    rng = np.random.default_rng(number)
    if number % 3 == 2:
        live[:] = rng.random(LIVE_SHAPE)
        return publish(store, {"live": Table(live)}, replace=True)
    ids = rng.choice(len(live), 2, replace=False)
    live[ids] = rng.random((2, LIVE_SHAPE[1]))
    return client.upsert({"live": (ids, live[ids])})


def serve_under_load() -> None:
    flags = "--device", "cuda:0", "--workers", "2", "--allow-writes", "--host-tables", "table1*"
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "store"
        decoded = publish_tables(store)
        live = np.zeros(LIVE_SHAPE, np.float32)
        history = {publish(store, {"live": Table(live)}): live.copy()}
        with (
            serve(store, *flags, *PATIENT, module=SERVER_MODULE) as server,
            Client(server.address, timeout_s=60, connections=8) as unary,
            Client(server.address, timeout_s=60, connections=8, stream=True) as streaming,
            ThreadPoolExecutor(CALLERS) as callers,
        ):
            assert "2 workers share cuda:0" in server.log()
            start = time.perf_counter()
            count = CALLERS * REQUESTS_A_CHANGE
            for number in range(CHANGES):
                answers = [
                    callers.submit(call, (unary, streaming)[seed % 2], decoded, seed)
                    for seed in range(number * count, (number + 1) * count)
                ]
                newest = change(store, unary, live, number)
                history[newest] = live.copy()
                rows = unary.rows("live", np.arange(len(live)), min_version=newest)
                np.testing.assert_array_equal(rows, live)
                for version, rows in (each.result() for each in answers):
                    # A compaction is a version too, with the rows of the one before it.
                    written = max(each for each in history if each <= version)
                    np.testing.assert_array_equal(rows, history[written].astype(rows.dtype))
            rate = CHANGES * count / (time.perf_counter() - start)
    report("checked answers during upserts and swaps", Figure([rate]), "a second")


if __name__ == "__main__":
    run_sections(serve_under_load)
