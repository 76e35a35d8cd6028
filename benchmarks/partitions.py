"""How a partitioned table's costs grow with its rows and its partitions, and a shard's memory.

Keyed rows of dim 32 go from .npy files to uint8, as the whole `import` command. Its memory is the
most that no file backs, sampled every 5 ms. Loading is timed in this process, with the checksums.
A shard's memory is its proportional set size less that of a server of one row.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measure import print_table
from benchmarks.serving.lookups import scattered
from embank_server import Table, publish
from embank_server.engine.devices.cpu import CpuDevice
from embank_server.engine.following.loader import Loader
from embank_server.store.reader import Store
from harness.meters import MIB, memory_mib
from harness.servers import serve

DIM = 32
SHARDS = 4


def write_inputs(folder: Path, rows: int) -> list[Path | str]:
    """The arguments that name them."""
    values, keys = folder / f"{rows}.npy", folder / f"{rows}-keys.npy"
    block = np.random.default_rng(0).standard_normal((1000, DIM)).astype(np.float16)
    np.save(values, np.tile(block, (rows // len(block), 1)))
    np.save(keys, scattered(np.arange(rows)))
    return [values, "--keys", keys, "--table", "t", "--format", "uint8"]


def timed_import(store: Path, arguments: list[Path | str], partitions: int) -> tuple[float, float]:
    """Seconds, and MiB."""
    command = [sys.executable, "-m", "embank_server", "import", store, *arguments]
    started, most = time.perf_counter(), 0
    with psutil.Popen([*command, f"--partitions={partitions}"], stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            with suppress(psutil.Error):
                most = max(most, (sizes := job.memory_info()).rss - sizes.shared)
            time.sleep(0.005)
    if job.returncode:
        raise RuntimeError("the import failed")
    return time.perf_counter() - started, most / MIB


def load_seconds(store: Path) -> float:
    state, started = Store(store).state(1), time.perf_counter()
    Loader(CpuDevice(), (), None).load(state, ["t"], {})
    return time.perf_counter() - started


def served_mib(store: Path, *flags: str) -> float:
    with serve(store, *flags) as server:
        return memory_mib(server.process.pid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000, help="of the largest table")
    most = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        folder, lines = Path(name), []
        publish(folder / "empty", {"t": Table(np.zeros((1, DIM)), keys=[0], partitions=2)})
        inputs = {rows: write_inputs(folder, rows) for rows in (most // 10, most)}
        for rows, partitions in (most // 10, 16), (most, 16), (most, 160), (most, 1600), (most, 1):
            store = folder / f"store-{rows}-{partitions}"
            seconds, mib = timed_import(store, inputs[rows], partitions)
            figures = f"{seconds:.1f}", f"{mib:,.0f}", f"{load_seconds(store):.2f}"
            lines.append((f"{rows:,}", f"{partitions:,}", *figures))
        print_table(("rows", "partitions", "import, s", "import, MiB", "load, s"), lines)

        quarter = Store(folder / f"store-{most}-1").state(1).manifest.base_bytes / SHARDS / MIB
        empty, store = served_mib(folder / "empty"), folder / f"store-{most}-16"
        mib = served_mib(store, f"--partition=1/{SHARDS}") - empty
        headings = "a quarter of the table, MiB", "a shard of four, MiB", "times"
        print_table(headings, [(f"{quarter:,.0f}", f"{mib:,.0f}", f"{mib / quarter:.2f}")])


if __name__ == "__main__":
    main()
