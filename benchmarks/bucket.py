"""A store in a bucket on loopback: a server's start, how soon upserts show, and what requests cost.

python -m benchmarks.bucket [--megabytes N] [--seconds S]

MinIO, the servers and the writers all share this machine's cores and its disk.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from embank import Client
from embank_server import Table, publish, upsert
from embank_server.store.backends.bucket.s3 import S3
from embank_server.store.reader import Store
from embank_server.store.upkeep.copying import copy
from harness.s3 import BUCKET, Proxy, environment, s3_server
from harness.servers import serve

DIM = 64
VECTORS = np.random.default_rng(0).standard_normal((50_000, DIM), np.float32)
ROWS_A_COMMIT, COMMITS_A_SECOND = 2_500, 20
LIVE_ROWS = 1_000_000


def start_s(store, *flags):
    started = time.monotonic()
    with serve(store, *flags) as server, Client(server.address) as client:
        assert (client.rows("t0", [7])[0] == VECTORS[7]).all()
        return time.monotonic() - started


def starts(folder, megabytes):
    chunks = max(1, round(megabytes * 1e6 / 4 / VECTORS.nbytes))
    publish(folder / "local", {f"t{number}": Table([VECTORS] * chunks) for number in range(4)})
    size_bytes = copy(Store(folder / "local"), f"s3://{BUCKET}/start").size_bytes
    store, s3 = Store(f"s3://{BUCKET}/start"), S3(BUCKET)

    def download_s():
        with tempfile.TemporaryDirectory(dir=folder) as into:
            started = time.monotonic()
            for file in store.state(1).manifest.files:
                s3.download(store.layout.tables / file.name, Path(into, file.name))
            return time.monotonic() - started

    def one_round():
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            cold, warm = (start_s(store.path, "--cache-dir", cache) for _ in range(2))
        return download_s(), start_s(folder / "local"), cold, warm

    start_s(folder / "local")  # Compiles the kernels.
    rounds = [one_round() for _ in range(3)]
    download, local, cold, warm = map(statistics.median, zip(*rounds, strict=True))
    yield f"downloading {size_bytes / 1e6:,.0f} MB of tables", f"{download:.2f} s"
    yield "start from a folder", f"{local:.2f} s"
    yield "start from the bucket", f"{cold:.2f} s, {cold / (download + local):.2f}x their sum"
    yield "restart, with the cache", f"{warm:.2f} s"


def write(url, step):
    ids = (np.arange(ROWS_A_COMMIT) + step * ROWS_A_COMMIT) % LIVE_ROWS
    rows = np.full((len(ids), DIM), step, np.float32)
    rows[:, 1:] += VECTORS[: len(ids), 1:]
    return ids[0], upsert(url, {"live": (ids, rows)})


def freshness(url, client, seconds):
    with ThreadPoolExecutor(1) as reader:
        started, waits = time.monotonic(), []
        for step in range(int(seconds * COMMITS_A_SECOND)):
            due = started + step / COMMITS_A_SECOND
            time.sleep(max(0, due - time.monotonic()))
            waits.append(reader.submit(unprompted, client, due, step, write(url, step)[0]))
    p50, p99 = np.percentile([each.result() for each in waits], [50, 99]) * 1000
    rate = ROWS_A_COMMIT * COMMITS_A_SECOND
    yield f"upsert to visible, at {rate:,} rows a second", f"p50 {p50:.0f} ms, p99 {p99:.0f} ms"

    started = time.monotonic()
    for step in range(100):
        version = write(url, step)[1]
    client.rows("live", [0], min_version=version)
    rate = 100 * ROWS_A_COMMIT / (time.monotonic() - started)
    yield "one writer that never pauses, until served", f"{rate:,.0f} rows a second"


def unprompted(client, due, step, id):
    """Without `min_version`, which would make the server look at the bucket at once."""
    while abs(client.rows("live", [id])[0, 0] - step) > 0.1:
        time.sleep(0.005)
    return time.monotonic() - due


def requests(url, port, folder, seconds):
    def kinds(proxy, per):
        counts = Counter(each.method == "PUT" or each.is_listing for each in proxy.requests)
        return f"{counts[False] / per:.1f} reads, {counts[True] / per:.1f} writes or listings"

    with Proxy(port) as reading, Proxy(port) as writing:
        flags, env = ("--cache-dir", folder / "cache"), environment(reading.port)
        with serve(url, *flags, env=env):
            reading.requests.clear()
            time.sleep(seconds)
            yield "requests a second of an idle worker", kinds(reading, seconds)
            os.environ.update(environment(writing.port))
            write(url, 0)
            reading.requests.clear()
            writing.requests.clear()
            for step in range(int(seconds)):
                write(url, step)
                time.sleep(1)
            yield "the same, at an upsert a second", kinds(reading, int(seconds))
            yield "requests of an `upsert`", kinds(writing, int(seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=500)
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, s3_server(folder := Path(name)) as s3:
        os.environ.update(environment(s3.port), EMBANK_STORE_CACHE_DIR=str(folder / "cache"))
        os.environ.pop("AWS_ENDPOINT_URL_S3", None)
        lines = list(starts(folder, options.megabytes))
        live = {"live": Table([VECTORS - 100] * (LIVE_ROWS // len(VECTORS)), format="uint8")}
        publish(url := f"s3://{BUCKET}/live", live)
        with serve(url) as server, Client(server.address) as client:
            lines += freshness(url, client, options.seconds)
        publish(url := f"s3://{BUCKET}/counted", live)
        lines += requests(url, s3.port, folder, options.seconds / 2)
    print("| measure | result |\n|---|---|")
    print("\n".join(f"| {measure} | {result} |" for measure, result in lines))


if __name__ == "__main__":
    main()
