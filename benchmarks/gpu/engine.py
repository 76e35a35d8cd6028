"""The step on a GPU, without a transport around it. A part of `make gpu-check`.

`rank` is timed from the bytes of its requests to replies in pinned memory, on as many threads as a
server runs, with 32 requests a batch. An answer of each contender is first compared with the CPU's.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

import embank_server
from benchmarks.gpu import rank as gpu_rank
from benchmarks.gpu.part import DEVICE, report, run_sections, sized, time_us
from benchmarks.measure import Figure
from benchmarks.workloads import RANK
from embank import Batch, Feature
from embank.protobuf.wire import decode_tensor
from embank.results.replies import Reply
from embank_kernels.formats import UINT8
from embank_server import Table, publish
from embank_server.engine.devices.cpu import CpuDevice
from embank_server.engine.devices.cuda import device as cuda
from embank_server.engine.tables.descriptors import Counter
from harness.gpu.runtimes import SmallRuntime
from harness.gpu.stepping import Served, request_of

WORK = sized(RANK, replace(RANK, tables=1, rows=50, samples=1))
BATCH = gpu_rank.BATCH


class Contender:
    def __init__(self, store: Path, bodies: list[bytes], **options) -> None:
        self.device = cuda.CudaDevice(0, **options)
        self.device.warm_up()
        self.snapshot = gpu_rank.load_tables(store, self.device, "*")
        threads = range(sized(self.device.concurrency, 1))
        self._turns = [gpu_rank.Turns(self.device, self.snapshot, bodies) for _ in threads]
        self._threads = ThreadPoolExecutor(len(threads))
        self._batches = sized(20, 1)
        self.requests_a_call = len(threads) * self._batches * BATCH
        self._cpu = gpu_rank.Turns(
            CpuDevice(), gpu_rank.load_tables(store, CpuDevice(), "*"), bodies
        )

    def check(self) -> None:
        for turns in self._turns[0], self._cpu:
            turns(0)
        replies = self._turns[0].last_reply(), self._cpu.last_reply()
        np.testing.assert_allclose(
            *(decode_tensor(r.pooled.values, "values") for r in replies), rtol=2e-3
        )

    def __call__(self, number: int) -> None:
        def run(thread: int) -> None:
            for batch in range(self._batches):
                self._turns[thread]((number * len(self._turns) + thread) * self._batches + batch)

        list(self._threads.map(run, range(len(self._turns))))


def rates(contenders: dict[str, Contender]) -> dict[str, Figure]:
    for each in contenders.values():
        each.check()
    return {
        name: Figure([contenders[name].requests_a_call / us * 1e6 for us in times.rounds])
        for name, times in time_us(contenders, calls=1).items()
    }


def rank() -> None:
    with tempfile.TemporaryDirectory() as folder:
        gpu_rank.publish_tables(store := Path(folder), WORK, ("keyed",))
        uniform = gpu_rank.requests(WORK, "keyed", sized(8, 1) * BATCH)
        rate = rates({"rank": Contender(store, uniform)})["rank"]
        report("keyed rank, bytes in to pinned bytes out", rate, "a second", at_least=25_000)
        cache_tables_on_the_host(store)


def cache_tables_on_the_host(store: Path) -> None:
    """With room for a tenth of the rows. It learns from requests that are not timed."""
    room = WORK.tables * WORK.rows // 10 * (UINT8.stride(WORK.dim) + 24)
    zipf = gpu_rank.requests(WORK, "keyed", sized(8, 1) * BATCH, zipf=True)
    contenders = {
        name: Contender(store, zipf, host_tables=["*"], cache_bytes=size_bytes)
        for name, size_bytes in (("cached", room), ("uncached", 0))
    }
    cached = contenders["cached"]
    for seed in range(1, sized(12, 2)):
        earlier = gpu_rank.requests(WORK, "keyed", sized(2, 1) * BATCH, zipf=True, seed=seed)
        turns = gpu_rank.Turns(cached.device, cached.snapshot, earlier)
        for number in range(len(earlier) // BATCH):
            turns(number)
        turns.release()
        cached.device.tend_tables()
    for table in cached.snapshot.tables.values():
        table.counters[:] = 0
    found = rates(contenders)
    counters = sum(table.counters for table in cached.snapshot.tables.values())
    hits, misses = counters[[Counter.CACHE_HITS, Counter.CACHE_MISSES]].tolist()
    assert hits, "the cache was never hit"
    report("hit rate of the cache, Zipf", Figure([100 * hits / (hits + misses)]), "%")
    gains = [a / b for a, b in zip(found["cached"].rounds, found["uncached"].rounds, strict=True)]
    report("rank on the host, Zipf, cached against not", Figure(gains), "x", at_least=3)


def in_process() -> None:
    """`embank_server.open`, from the SDK's call to CUDA tensors."""
    features = [Feature(f"dense/{n}") for n in range(WORK.tables)]
    batches = [Batch(*WORK.draw(np.random.default_rng(seed))) for seed in range(8)]
    with tempfile.TemporaryDirectory() as folder:
        gpu_rank.publish_tables(Path(folder), WORK, ("dense",))
        with embank_server.open(folder, device="cuda:0") as gpu, embank_server.open(folder) as cpu:
            found, expected = (each.lookup(features, batches[0]).pooled for each in (gpu, cpu))
            assert found.device == DEVICE
            np.testing.assert_allclose(found.cpu().numpy(), expected, rtol=1e-5)
            calls = {
                name: lambda n, own=own: own.lookup(features, batches[n % 8], dtype=WORK.dtype)
                for name, own in (("GPU", gpu), ("CPU", cpu))
            }
            for name, times in time_us(calls, calls=50).items():
                report(f"rank in the caller's process, {name}", times, "us")


def lookup_past_32_bits() -> None:
    """Rows from both sides of byte 2**31 and byte 2**32 of a table, and from its end."""
    edges = np.array(sized([2**31, 2**32, 2**32 + 2**20], [2**10, 2**11, 2**12])) // 256
    ids = (edges[:, None] + np.arange(-2, 3)).ravel()
    rows = np.zeros((ids[-1] + 1, 64), np.float32)
    rows[ids] = np.random.default_rng(0).random((len(ids), 64))
    schema, body = request_of([Feature("t", output="jagged")], {"t": [ids]})
    with tempfile.TemporaryDirectory() as folder:
        publish(folder, {"t": Table(rows)})
        for host_tables, placement in ([], "gpu"), (["t"], "pinned_host"):
            start = time.perf_counter()
            served = Served(cuda.CudaDevice(0, host_tables), Path(folder))
            rate = rows.nbytes / (time.perf_counter() - start) / 1e9
            assert served.snapshot.tables["t"].base.placement == placement
            reply = Reply(schema, memoryview(served.answers([body])[0]))
            np.testing.assert_array_equal(reply["t"], rows[ids])
            report(f"loading a table past 2^32 bytes, {placement}", Figure([rate]), "GB/s")


if __name__ == "__main__":
    if DEVICE.type == "cpu":
        cuda.CudaRuntime = SmallRuntime
    run_sections(rank, in_process, lookup_past_32_bits)
