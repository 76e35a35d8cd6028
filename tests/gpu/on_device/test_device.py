"""`CudaDevice` by itself."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from embank import Feature
from embank.results.replies import Reply
from embank_kernels.gpu.launching import driver
from embank_server import Table, publish
from embank_server.engine.devices.cuda import device as cuda
from embank_server.engine.devices.cuda import streams as cuda_streams
from embank_server.engine.devices.device import DeviceError
from embank_server.engine.tables.descriptors import Counter
from harness.gpu.driver import watching
from harness.gpu.stepping import Served, request_of
from harness.gpu.target import ON_GPU

MIB = 1 << 20
ROW_BYTES = 16


@pytest.fixture
def device():
    return cuda.CudaDevice(0, ["cold/*", "odd[name"])


def rows_of(size_bytes):
    return np.broadcast_to(np.uint8(1), (size_bytes // ROW_BYTES, ROW_BYTES))


def numbered(size_bytes, first=0):
    """fp32 rows, each filled with its own number."""
    numbers = first + np.arange(size_bytes // ROW_BYTES, dtype=np.float32)
    return Table(np.repeat(numbers[:, None], 4, axis=1))


def read(served, table, ids):
    schema, body = request_of([Feature(table, output="jagged")], {table: [ids]})
    values = Reply(schema, memoryview(served.answers([body])[0]))[table]
    assert (values == values[:, :1]).all()
    return values[:, 0].tolist()


@pytest.mark.parametrize(
    ("name", "size_bytes", "placement", "warned"),
    [
        ("hot", 0, "gpu", False),
        ("hot", 29 * MIB, "gpu", False),
        ("hot", 31 * MIB, "pinned_host", True),  # It would leave batches too little.
        ("cold/items", 1024, "pinned_host", False),
        ("odd[name", 1024, "pinned_host", False),
    ],
)
def test_a_table_stays_on_the_host_if_named_or_too_large(
    device, caplog, name, size_bytes, placement, warned
):
    base = device.place(name, rows_of(size_bytes), None)
    device.tend_tables()
    assert base.placement == placement
    assert ("does not fit" in caplog.text) == warned


def test_a_table_of_over_half_the_gpu_comes_back_once_its_old_base_is_gone(device, tmp_path):
    publish(tmp_path, {"t": numbered(17 * MIB)})
    served = Served(device, tmp_path)
    chunk_rows = cuda_streams.UPLOAD_CHUNK_BYTES // ROW_BYTES
    ids = [0, chunk_rows - 1, chunk_rows, 17 * MIB // ROW_BYTES - 1]
    old = served.snapshot
    publish(tmp_path, {"t": numbered(17 * MIB, first=1)}, replace=True)
    served.load()
    for placement in "pinned_host", "gpu":
        for _ in range(2):  # The second time, a table on the host has a cache.
            device.tend_tables()
            assert served.snapshot.tables["t"].base.placement == placement
            assert read(served, "t", ids) == [id + 1 for id in ids]
        old = None  # noqa: F841
    assert device.gauges()["memory_used_bytes"] < 18 * MIB
    assert device.gauges()["cache_bytes"] == 0


def test_workers_on_one_gpu_each_keep_to_their_part():
    device = cuda.CudaDevice(0, workers_on_gpu=4)
    bases = [device.place(name, rows_of(5 * MIB), None) for name in "ab"]
    assert [base.placement for base in bases] == ["gpu", "pinned_host"]


def test_tables_pin_only_their_part_of_the_host(monkeypatch):
    monkeypatch.setattr(cuda, "memory_bytes", lambda: 8 * MIB)
    device = cuda.CudaDevice(0, ["*"], workers_on_host=2)
    assert device.table_room_bytes == (30 + 3) * MIB
    first = device.place("a", rows_of(2 * MIB), None)
    with pytest.raises(MemoryError, match="tables take 2,097,152 of the 3,145,728 that a worker"):
        device.place("b", rows_of(2 * MIB), None)
    del first
    assert device.place("b", rows_of(2 * MIB), None).placement == "pinned_host"


def test_the_cache_keeps_to_its_size_follows_the_hot_ids_and_gives_way_to_a_table(tmp_path):
    room_bytes = 100 * (ROW_BYTES + 24)
    device = cuda.CudaDevice(0, ["t"], room_bytes)
    publish(tmp_path, {"t": numbered(1000 * ROW_BYTES)})
    served, rng = Served(device, tmp_path), np.random.default_rng(0)
    odds = np.arange(1, 1001) ** -1.05
    counters = served.snapshot.tables["t"].counters
    for shift in 0, 500:
        for _ in range(40):  # As if batches had sampled them, which is slow under the interpreter.
            ids = (rng.choice(1000, 500, p=odds / odds.sum()) + shift) % 1000
            device.hot_rows.add_sample(np.stack([np.ones_like(ids), ids], axis=1))
            device.tend_tables()
        counters[:] = 0
        assert read(served, "t", ids) == ids.tolist()
        assert counters[Counter.CACHE_HITS] + counters[Counter.CACHE_MISSES] == 500
        assert (
            counters[Counter.CACHE_HITS] > 300
        )  # The best possible is 70%, and a stale cache gets 10%.
        assert device.gauges()["cache_bytes"] == room_bytes
    room = device._memory.room_bytes()
    assert device.place("u", rows_of(room + room_bytes // 2), None).placement == "gpu"
    assert read(served, "t", ids[:9]) == ids[:9].tolist()


def test_calls_overlap_on_streams_that_were_made_before_traffic(device):
    device.streams.warm_up(has_transport=True)
    used_bytes, all_are_in = (
        device.gauges()["memory_used_bytes"],
        threading.Barrier(device.concurrency),
    )

    def call(_):
        with device.streams.use() as stream:
            all_are_in.wait(60)
            return stream.buffers(1, 1)[0].address, len(device.busy())

    with ThreadPoolExecutor(device.concurrency) as threads:
        addresses, watched = zip(*threads.map(call, range(device.concurrency)), strict=True)
    assert (len(set(addresses)), max(watched), device.busy()) == (
        device.concurrency,
        device.concurrency,
        {},
    )
    assert device.gauges()["memory_used_bytes"] == used_bytes > 0


def test_memory_that_is_taken_in_inference_mode_can_be_written_by_the_follower(device):
    with torch.inference_mode():  # As a model's thread may be, when it opens a store.
        region = device.reserve(8)
    region.write(0, np.arange(8, dtype=np.uint8))
    assert region.memory.tolist() == list(range(8))


def test_running_out_of_memory_fails_one_call(device, tmp_path):
    publish(tmp_path, {"t": numbered(1024)})
    served = Served(device, tmp_path)
    padded = [Feature("t", output="padded", max_length=MIB)]
    with pytest.raises(MemoryError, match="cuda:0 is out of memory"):
        served.answers([request_of(padded, {"t": [[0]]})[1]])
    assert read(served, "t", [5]) == [5]


@pytest.mark.parametrize(
    ("raised", "seen"),
    [
        (RuntimeError("Triton Error [CUDA]: out of memory"), MemoryError),
        (RuntimeError("a bug"), RuntimeError),
        (ValueError("bad lengths"), ValueError),
    ],
)
def test_a_failed_call_is_not_taken_for_a_dead_device(device, raised, seen):
    with pytest.raises(seen), device.streams.use():
        raise raised
    assert device.gauges()["memory_total_bytes"] == 32 * MIB


@pytest.mark.skipif(ON_GPU, reason="the driver cannot be made to fail")
@pytest.mark.parametrize(("words", "seen"), [("out of memory", MemoryError), ("bad", RuntimeError)])
def test_a_launch_that_fails_fails_one_batch(device, tmp_path, monkeypatch, words, seen):
    def refuse(*arguments):
        raise ValueError(words)

    publish(tmp_path, {"t": numbered(1024)})
    served = Served(device, tmp_path)
    with monkeypatch.context() as patch, watching() as calls, pytest.raises(seen, match=words):
        patch.setattr(driver.current(), "cuLaunchKernel", refuse)
        read(served, "t", [5])
    assert calls == ["cuMemcpyAsync", "cuLaunchKernel"]
    assert read(served, "t", [5]) == [5]


@pytest.mark.skipif(ON_GPU, reason="it would take the other tests' context with it")
def test_a_dead_context_fails_every_call_on_every_thread(device, tmp_path):
    publish(tmp_path, {"t": numbered(1024)})
    served = Served(device, tmp_path)
    assert read(served, "t", [0]) == [0]
    device._runtime.break_context()
    message = "^cuda:0 has failed: CUDA error: device-side assert triggered$"
    with ThreadPoolExecutor(1) as thread:
        for call in device.gauges, lambda: read(served, "t", [0]):
            with pytest.raises(DeviceError, match=message):
                call()
            with pytest.raises(DeviceError, match=message):
                thread.submit(call).result()
