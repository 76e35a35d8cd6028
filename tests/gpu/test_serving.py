"""The GPU engine behind real gRPC calls, beside a CPU server on the same store."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from embank import Bag, Client, EmbankError, Feature, NotFound, Quantized
from embank_kernels.formats import FORMATS
from embank_server import Table, publish
from harness import raw
from harness.servers import serve, wait_until

ROWS = 40
DIMS = dict(zip(FORMATS, [3, 8, 5, 16, 9, 64, 33, 37], strict=True))
KEYS = np.array([-5, 2**62, 17])
GPU_BYTES = 32 << 20  # Of `SmallRuntime`.


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def serve_on_gpu(store, *flags, env=None):
    patient = "--max-queue-wait-ms", "60000"  # The interpreter is slow enough to shed load.
    return serve(
        store, "--device", "cuda:0", *patient, *flags, env=env, module="harness.gpu.server"
    )


def connect(server, **options):
    return Client(server.address, timeout_s=120, max_retries=0, **options)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    store = tmp_path_factory.mktemp("gpu") / "store"
    tables = {name: Table(normal(ROWS, dim), format=name) for name, dim in DIMS.items()}
    tables["keyed"] = Table(normal(len(KEYS), 4), keys=KEYS)
    tables["cold/named"] = Table(normal(ROWS, 7), format="uint8")
    tables["large"] = Table(np.arange(GPU_BYTES // 4, dtype=np.float32).reshape(-1, 4))
    publish(store, tables)
    with (
        serve_on_gpu(store, "--allow-writes", "--host-tables", "cold/*") as server,
        serve(store) as cpu_server,
        connect(server) as gpu,
        connect(cpu_server) as cpu,
    ):
        yield SimpleNamespace(store=store, server=server, cpu_server=cpu_server, gpu=gpu, cpu=cpu)


def assert_same(found, expected):
    if isinstance(expected, Quantized):
        for part in "codes", "scales", "biases":
            assert_same(getattr(found, part), getattr(expected, part))
    elif expected is None:
        assert found is None
    else:
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()


def bags(count, seed):
    rng = np.random.default_rng(seed)
    return [rng.integers(ROWS + 3, size=rng.integers(7)).tolist() for _ in range(count)]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("fp32", 1e-5), ("fp16", 2**-10), ("bf16", 2**-7)]
)
def test_pooled_features_of_every_format_share_a_request(both, dtype, tolerance):
    features = [Feature(name, missing="zero") for name in DIMS]
    features += [
        Feature("mean", table="uint8", output="mean", weighted=True, missing="skip"),
        Feature("shared", table="cold/named", shared=True, missing="fallback", fallback_id=1),
    ]
    ids = {each.name: bags(1 if each.shared else 5, seed) for seed, each in enumerate(features)}
    weights = {"mean": [normal(len(bag)) for bag in ids["mean"]]}
    found, expected = (
        client.lookup(features, ids, weights=weights, dtype=dtype)
        for client in (both.gpu, both.cpu)
    )
    for name in ids:
        ours, theirs = (each[name].astype(np.float32) for each in (found, expected))
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=1e-5)


@pytest.mark.parametrize("samples", [0, 4])
def test_sequences_have_the_bytes_that_the_cpu_gives(both, samples):
    padded = {"output": "padded", "max_length": 4, "missing": "zero"}
    features = [Feature(name, keep="last", side="left", **padded) for name in DIMS]
    features += [
        Feature("jagged", table="uint4", output="jagged", missing="skip"),
        Feature("uint4 codes", table="uint4", quantized=True, **padded),
        Feature("fp8 codes", table="fp8_e4m3", output="jagged", quantized=True, missing="skip"),
        Feature("one", table="uint8", max_length=1, missing="zero"),
    ]
    ids = {each.name: bags(samples, seed) for seed, each in enumerate(features)}
    found, expected = (each.lookup(features, ids, dtype="bf16") for each in (both.gpu, both.cpu))
    for name in ids:
        assert_same(found[name], expected[name])


def test_requests_on_a_stream_are_batched_and_each_gets_its_own_answer(both):
    features = [Feature("fp32"), Feature("fp16", output="padded", max_length=2)]

    def ask(client, id):
        return client.lookup(features, {"fp32": [[id]] * (id % 3), "fp16": [[id]] * (id % 3)})

    names = "embank_batch_requests_sum", "embank_batch_requests_count"

    def some_were_batched(client, threads):
        requests, batches = map(both.server.metric, names)
        for id, reply in enumerate(threads.map(lambda id: ask(client, id), range(24))):
            for feature in features:
                assert_same(reply[feature.name], ask(both.cpu, id)[feature.name])
        return both.server.metric(names[0]) - requests > both.server.metric(names[1]) - batches

    with connect(both.server, stream=True) as client, ThreadPoolExecutor(12) as threads:
        wait_until(lambda: some_were_batched(client, threads))


def test_a_bad_id_fails_only_its_own_request(both):
    with pytest.raises(NotFound, match="id 40 is not in table 'uint8'"):
        both.gpu.rows("uint8", [ROWS])
    assert_same(both.gpu.rows("uint8", [ROWS - 1]), both.cpu.rows("uint8", [ROWS - 1]))


def test_replies_that_wait_in_pinned_memory_are_not_overwritten(both):
    """There are more of them than spare buffers, and each is large enough to be lent."""
    rows = [{"name": "f", "table": "uint8", "output": "OUTPUT_PADDED", "max_length": 40}]
    replies = []
    for server in both.server, both.cpu_server:
        with raw.connect(server.address) as stub:
            calls = [stub.Lookup.future(raw.lookup_request(rows, [id], [1])) for id in range(16)]
            replies.append([call.result(120).sequences for call in calls])
    assert replies[0] == replies[1]


@pytest.mark.parametrize("table", ["uint8", "cold/named"])
def test_a_search_finds_what_the_cpus_does(both, table):
    options = {"query": Bag(table, [3, 4], "mean"), "top_k": 5, "exclude": [3], "metric": "l2"}
    found, expected = (each.search(table, **options) for each in (both.gpu, both.cpu))
    assert found.ids.tolist() == expected.ids.tolist()
    np.testing.assert_allclose(found.values, expected.values, rtol=1e-5)


def test_scores_come_from_the_gpu_too(both):
    options = {"query": Bag("uint8", [3, 4], "max"), "top_k": 3, "missing": "skip"}
    found, expected = (c.score("uint8", [9, 99, 1, 2, 7], **options) for c in (both.gpu, both.cpu))
    assert found.ids.tolist() == expected.ids.tolist()
    np.testing.assert_allclose(found.values, expected.values, rtol=1e-5)


def test_a_table_on_the_host_gets_a_cache_whose_hits_are_counted(both):
    def has_hits():
        assert_same(both.gpu.rows("cold/named", [7, 8]), both.cpu.rows("cold/named", [7, 8]))
        return both.server.metric("embank_gpu_cache_hits_total", table="cold/named")

    wait_until(has_hits, 120)
    assert both.server.metric("embank_gpu_cache_misses_total", table="cold/named") >= 2
    wait_until(lambda: both.server.metric("embank_gpu_cache_bytes", device="cuda:0"))


def test_named_tables_and_those_that_do_not_fit_are_served_from_the_host(both):
    placements = {name: table.placement for name, table in both.gpu.tables().items()}
    assert placements["cold/named"] == placements["large"] == "pinned_host"
    assert placements["uint8"] == placements["keyed"] == "gpu"
    assert "table 'large' (33.6 MB) does not fit on cuda:0" in both.server.log()
    last = GPU_BYTES // 16 - 1
    assert both.gpu.rows("large", [last]).tolist() == [[4 * last + each for each in range(4)]]


def test_a_gpu_server_converts_too(both):
    values = normal(2, 3, 13)
    assert_same(*(each.convert(values, "uint4") for each in (both.gpu, both.cpu)))


@pytest.mark.parametrize("table", ["keyed", "large"])
def test_upserts_are_read_back_and_the_version_before_stays(both, table):
    ids = KEYS[-1:]
    before = both.gpu.rows(table, ids)
    first, second = normal(2, 1, 4, seed=1)
    version = both.gpu.upsert({table: (ids, first)})
    both.gpu.upsert({table: (ids, second)})
    assert_same(both.gpu.rows(table, ids), second)
    assert_same(both.gpu.rows(table, ids, version=version), first)
    assert_same(both.gpu.rows(table, ids, version=version - 1), before)


def test_a_table_is_swapped_while_it_is_served(both):
    for seed in 1, 2:
        values = normal(ROWS, 4 + seed, seed=seed)
        version = publish(both.store, {"swapped": Table(values)}, replace=True, strict=False)
        assert_same(both.gpu.rows("swapped", np.arange(ROWS), min_version=version), values)
    assert both.gpu.tables()["swapped"].placement == "gpu"


def test_out_of_memory_is_resource_exhausted_and_the_server_lives(both):
    too_long = Feature("uint8", output="padded", max_length=GPU_BYTES // 256)
    with pytest.raises(EmbankError, match="cuda:0 is out of memory") as raised:
        both.gpu.lookup([too_long], {"uint8": [[0]]})
    assert raised.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert raised.value.reason == "OUT_OF_SPACE"
    assert_same(both.gpu.rows("uint8", [1]), both.cpu.rows("uint8", [1]))


def test_gpu_memory_and_utilization_are_exported(both):
    def gauge(name):
        return both.server.metric(f"embank_gpu_{name}", device="cuda:0")

    wait_until(lambda: gauge("memory_used_bytes"))
    assert gauge("memory_used_bytes") < gauge("memory_total_bytes") == GPU_BYTES
    assert "embank_gpu_utilization_ratio{" in both.server.get("/metrics")


def test_a_dead_context_fails_health_and_ends_the_process(tmp_path):
    publish(tmp_path / "store", {"t": Table(normal(2, 2))})
    switch = tmp_path / "break"
    with (
        serve_on_gpu(tmp_path / "store", env={"BREAK_GPU": str(switch)}) as server,
        connect(server) as client,
        grpc.insecure_channel(server.address) as channel,
    ):
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(health).status == health_pb2.HealthCheckResponse.SERVING
        switch.touch()
        with pytest.raises(EmbankError):
            client.rows("t", [0])
        with contextlib.suppress(grpc.RpcError):  # The exit can overtake the news, and ends it too.
            assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert server.process.wait(60) != 0
        wait_until(lambda: "cuda:0 has failed" in server.log())


@pytest.mark.slow
def test_a_stream_that_hangs_fails_health_without_any_request(tmp_path):
    publish(tmp_path / "store", {"t": Table(normal(2, 2))})
    switch = tmp_path / "hang"
    with serve_on_gpu(tmp_path / "store", env={"HANG_GPU": str(switch)}) as server:
        switch.touch()
        wait_until(lambda: server.metric("embank_serving") == 0, 120)
        switch.unlink()
        wait_until(lambda: server.metric("embank_serving") == 1)


def test_asking_for_a_gpu_that_is_not_there_is_an_error(tmp_path):
    publish(tmp_path, {"t": Table(normal(2, 2))})
    flags = "--device", "cuda:0", "--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"
    done = subprocess.run(
        [sys.executable, "-m", "embank_server", "serve", tmp_path, *flags],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 1
    assert "cannot serve on cuda:0: no NVIDIA GPU is visible" in done.stderr
    assert "Traceback" not in done.stderr
