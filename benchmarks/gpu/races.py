"""Readers race with upserts, deletes, erasures, compactions and swaps. A part of `make gpu-check`.

Three tables always get the same writes: one on the GPU, one on the host behind the cache, and one
in partitions. A row holds its id and the number of the write that made it. So a reader sees at once
if a reply mixes two versions, and afterwards its rows are held to the version that it names.
"""

import multiprocessing
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.gpu.part import PATIENT, SERVER_MODULE, report, run_sections, sized
from benchmarks.measure import Figure
from embank import Client, Feature
from embank_server import Table, publish
from harness.servers import serve, wait_until

ROWS, READERS, WRITES = sized((100_000, 6, 1200), (60, 2, 12))
WRITTEN_IDS, READ_IDS = sized((400, [1, 50, 3000]), (20, [1, 9]))
PARTITIONS = {"gpu": 1, "host": 1, "parts": 4}
FEATURES = [Feature(name, output="jagged", missing="zero") for name in PARTITIONS]
FEATURES.append(Feature("sum", table="host", missing="skip"))
GONE = 0  # The write number of a row of zeros.


class Rows(NamedTuple):
    version: int
    ids: np.ndarray
    writes: np.ndarray | int


def rows_of(ids: np.ndarray, write: int) -> np.ndarray:
    return np.tile(np.stack([ids, np.full_like(ids, write)], axis=1), 8).astype(np.float32)


def popular_ids(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.zipf(1.2, count) % ROWS


def read(address: str, folder: Path, seed: int) -> list[Rows]:
    rng, seen = np.random.default_rng(seed), []
    with Client(address, stream=seed % 2 == 1, timeout_s=60) as client:
        while not (folder / "stop").exists():
            ids = popular_ids(rng, rng.choice(READ_IDS))
            reply = client.lookup(FEATURES, {each.name: [ids] for each in FEATURES})
            writes = reply["gpu"][:, 1].astype(np.int32)
            expected = np.tile(np.stack([ids * (writes != GONE), writes], axis=1), 8)
            for name in PARTITIONS:
                np.testing.assert_array_equal(reply[name], expected, f"{name}, {reply.version}")
            np.testing.assert_allclose(reply["sum"][0], expected.sum(0), rtol=1e-3)
            seen.append(Rows(reply.version, ids[:100], writes[:100]))
            (folder / f"reading {seed}").touch()
    return seen


def swap(store: Path, write: int) -> Rows:
    ids = np.arange(ROWS)
    tables = {n: Table(rows_of(ids, write), ids, partitions=p) for n, p in PARTITIONS.items()}
    return Rows(publish(store, tables, replace=True), ids, write)


def write_all(store: Path, client: Client, history: list[Rows], erased: dict[int, int]) -> None:
    rng, compactions, period = np.random.default_rng(READERS), [], WRITES // 3
    for write in range(2, 2 + WRITES):
        ids = np.append(popular_ids(rng, WRITTEN_IDS // 4), rng.integers(ROWS, size=WRITTEN_IDS))
        deleted, kept = np.split(rng.permutation(np.unique(ids)), [WRITTEN_IDS // 20])
        rows = dict.fromkeys(PARTITIONS, (kept, rows_of(kept, write)))
        version = client.upsert(rows, delete=dict.fromkeys(PARTITIONS, deleted))
        history += Rows(version, kept, write), Rows(version, deleted, GONE)
        if write % period == 1:
            history.append(swap(store, write))
        elif write % period == period // 2:
            command = [sys.executable, "-m", "embank_server", "compact", store]
            compactions.append(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        elif write % period == period - 1:
            id = 5 + len(erased)  # A popular one.
            erased[id] = client.erase("*", [id])
    assert [each.wait() for each in compactions].count(0), "no compaction has succeeded"


def check(seen: list[Rows], history: list[Rows], erased: dict[int, int]) -> None:
    """An erasure hides its id in earlier versions too, from the moment that the server has it."""
    newest, erased_at = np.zeros(ROWS, np.int32), np.full(ROWS, np.inf)
    erased_at[list(erased)] = list(erased.values())
    history = sorted(history, key=lambda each: each.version, reverse=True)
    for version, ids, writes in sorted(seen, key=lambda each: each.version):
        while history and history[-1].version <= version:
            _, written, write = history.pop()
            newest[written] = write
        is_hidden = (erased_at[ids] <= version) | ((erased_at[ids] < np.inf) & (writes == GONE))
        expected = np.where(is_hidden, GONE, newest[ids])
        np.testing.assert_array_equal(writes, expected, f"ids {ids} at version {version}")


def race() -> None:
    flags = "--device", "cuda:0", "--allow-writes", "--host-tables", "host", *PATIENT
    with tempfile.TemporaryDirectory() as name:
        folder, store = Path(name), Path(name) / "store"
        history, erased = [swap(store, 1)], {}
        with (
            serve(store, *flags, module=SERVER_MODULE) as server,
            Client(server.address, timeout_s=60) as client,
            ProcessPoolExecutor(READERS, multiprocessing.get_context("spawn")) as processes,
        ):
            readers = [processes.submit(read, server.address, folder, n) for n in range(READERS)]

            def are_reading() -> bool:
                has_failed = any(each.done() for each in readers)
                return has_failed or len(list(folder.glob("reading *"))) == READERS

            try:
                wait_until(are_reading, 120)
                write_all(store, client, history, erased)
            finally:
                (folder / "stop").touch()
            seen = [rows for each in readers for rows in each.result()]
            hits = server.metric("embank_gpu_cache_hits_total")
    check(seen, history, erased)
    assert len({each.version for each in seen}) > 1, "the readers have not met the writes"
    assert hits or sized(False, True), "the cache was never hit"
    report("checked replies beside all kinds of writes", Figure([len(seen)]), "replies")


if __name__ == "__main__":
    run_sections(race)
