"""What a Publisher costs a plain model: a scan for changed rows, and flushes that rewrite a table.

    python -m benchmarks.models.publisher_scan [--only scan|rewrite]

A scan is compared with the fastest of three ways to read the table once, on one thread. A rewrite
changes every row, as AdamW does, and flushes it several times beside a real server. The store
stops growing after about ten such flushes; `--flushes 25` shows that.
"""

import argparse
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.measure import Figure, print_table, take_turns
from embank import Client
from embank_server.training import Publisher
from embank_server.training.changes.fingerprints import Fingerprints
from harness.servers import serve

MB = 1e6
SCANNED_BYTES = 512 << 20
SHAPES = [(torch.float32, dim) for dim in (8, 16, 50, 64, 768)] + [(torch.bfloat16, 64)]


def time_scan(table: torch.Tensor) -> list:
    fingerprints, words = Fingerprints(), table.view(-1).view(torch.int64)
    fingerprints.refresh(table)
    fingerprints.mark_served()

    def scan(number: int) -> None:
        table[number, 0] += 1
        fingerprints.refresh(table)
        assert fingerprints.rows().tolist() == [number]
        fingerprints.mark_served()

    reads = {
        "torch's sum": lambda _: words.view(torch.float32).sum(),
        "torch's max": lambda _: words.max(),
        "NumPy's max": lambda _: words.numpy().max(),
    }
    times = take_turns({"scan": scan, **reads}, calls=1, rounds=5)
    scanned, read = times.pop("scan"), min(times.values(), key=lambda each: each.median)
    in_ms = (f"{each.median / 1e3:.1f}" for each in (read, scanned))
    return [*in_ms, f"{Figure(np.divide(scanned.rounds, read.rounds)):.2f}"]


def report_scans() -> None:
    lines = []
    for dtype, dim in SHAPES:
        table = torch.ones(SCANNED_BYTES // (dim * dtype.itemsize), dim, dtype=dtype)
        lines.append([f"{str(dtype).removeprefix('torch.')}, dim {dim}", *time_scan(table)])
    print(f"Finding the changed rows of a table of {SCANNED_BYTES >> 20} MiB\n")
    print_table(["rows", "read once, ms", "scan, ms", "scan over read"], lines)


@contextmanager
def peaks(store: Path):
    """Yields the most bytes that this process has grown by, and that the store has held."""
    process, is_done, most = psutil.Process(), threading.Event(), {"memory": 0, "disk": 0}
    before = process.memory_info().rss

    def watch() -> None:
        while not is_done.wait(0.01):
            most["memory"] = max(most["memory"], process.memory_info().rss - before)
            try:
                most["disk"] = max(most["disk"], sum(f.stat().st_size for f in store.rglob("*")))
            except FileNotFoundError:  # It was pruned meanwhile.
                continue

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield most
    finally:
        is_done.set()
        watcher.join()


def time_rewrites(store: Path, rows: int, through_client: bool, flushes: int) -> list:
    model, times = torch.nn.Embedding(rows, 64), []
    Publisher(model, store, format="uint8").publish()
    with serve(store, "--allow-writes") as server, Client(server.address) as client:
        publisher = Publisher(model, client if through_client else store)
        publisher.resume()
        with peaks(store) as most:
            for _ in range(flushes):
                model.weight.data *= 0.9
                start = time.perf_counter()
                last = client.rows("weight", [rows - 1], min_version=publisher.flush())
                times.append(time.perf_counter() - start)
                np.testing.assert_allclose(last[0], model.weight.data[-1], atol=0.02)
    for thread in threading.enumerate():  # The store must outlast its last compaction.
        if thread.name == "embank-maintenance":
            thread.join()
    return [f"{Figure(times):.1f}", f"{most['memory'] / MB:.0f}", f"{most['disk'] / MB:.0f}"]


def report_rewrites(rows: int, flushes: int) -> None:
    lines = []
    for route in "store", "client":
        with tempfile.TemporaryDirectory() as folder:
            cells = time_rewrites(Path(folder, "store"), rows, route == "client", flushes)
        lines.append([route, *cells])
    print(f"{flushes} flushes of all {rows:,} rows of dim 64, stored as uint8\n")
    print_table(["through", "a flush, s", "trainer's extra memory, MB", "store, MB"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["scan", "rewrite"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--flushes", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.only != "rewrite":
        report_scans()
    if options.only != "scan":
        report_rewrites(options.rows, options.flushes)


if __name__ == "__main__":
    main()
