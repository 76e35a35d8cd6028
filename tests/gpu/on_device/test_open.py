"""`embank_server.open` on a GPU, beside the same on the CPU."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import embank_server
from embank import Bag, Feature, InvalidRequest, NotFound, Quantized
from embank.torch import offload
from embank.torch.decoding import as_tensor
from embank_server import Table, publish
from harness.gpu.driver import watching
from harness.servers import wait_until
from tests.kernels.shared.backend import DEVICE
from tests.kernels.shared.samples import assert_same_bytes

ROWS, DIM = 20, 12
FEATURES = [
    Feature("max", "t", "max", missing="skip"),
    Feature("one", "t", max_length=1, shared=True),
    Feature("jagged", "t", "jagged", missing="skip"),
    Feature("padded", "t", "padded", max_length=3, side="left", missing="zero"),
    Feature("codes", "t", "jagged", quantized=True),
]
BAGS = {"max": [[1, 99, 2], [], [3]], "one": [[4]], "jagged": [[5, 99], [6], [98]]}
BAGS |= {"padded": [[7], [8, 97], []], "codes": [[], [], []]}


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    store, values = tmp_path_factory.mktemp("gpu") / "store", torch.randn(ROWS, DIM)
    tables = {"t": Table(values.numpy(), format="uint8"), "0.weight": Table(values.numpy())}
    publish(store, tables | {"1.weight": Table(-values.numpy())})
    with embank_server.open(store, device="cuda:0") as gpu, embank_server.open(store) as cpu:
        yield SimpleNamespace(gpu=gpu, cpu=cpu, values=values)


def tensors_of(reply):
    for value in [*reply.values(), *reply.lengths.values(), *reply.missing_ids.values()]:
        parts = (
            [value.codes, value.scales, value.biases] if isinstance(value, Quantized) else [value]
        )
        yield from (each for each in parts if each is not None)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bf16"},
        {"dtype": "fp16"},
        {"dtype": "uint8"},
        {"dtype": "fp8_e4m3", "rounding": "stochastic", "seed": 1},
    ],
)
def test_outputs_are_tensors_on_the_gpu_with_the_bytes_of_the_cpu(both, options):
    found, expected = (
        each.lookup(FEATURES, BAGS, report_missing=True, **options) for each in (both.gpu, both.cpu)
    )
    assert found.missing_counts == expected.missing_counts
    for ours, theirs in zip(tensors_of(found), tensors_of(expected), strict=True):
        assert ours.device == DEVICE
        assert_same_bytes(ours.cpu().contiguous(), as_tensor(theirs).contiguous())
    if isinstance(found["padded"], Quantized):
        assert found["padded"].dequantize().tolist() == expected["padded"].dequantize().tolist()
    storages = [found.pooled, found["jagged"], found["padded"]]
    storages = [getattr(each, "codes", each).untyped_storage().data_ptr() for each in storages]
    assert len(set(storages)) == 3


def test_outputs_do_not_cross_the_bus(both):
    features = [Feature("t", output="padded", max_length=500)]  # 24,000 bytes.
    with watching() as seen:
        reply = both.gpu.lookup(features, {"t": [[1]]})
    assert reply["t"].shape == (1, 500, DIM)
    assert len(seen.copied_bytes) == 2 and sum(seen.copied_bytes) < 4096


def test_errors_and_scores_are_those_of_the_cpu(both):
    with pytest.raises(NotFound, match="id 20 is not in table 't'"):
        both.gpu.rows("t", [ROWS])
    heavy = [Feature("t", weighted=True)], {"t": [[1]]}
    with pytest.raises(InvalidRequest, match="65,504"):
        both.gpu.lookup(*heavy, weights={"t": [[1e9]]}, dtype="fp16")
    codes = both.gpu.lookup(*heavy, weights={"t": [[1e9]]}, dtype="uint8")["t"]
    with pytest.raises(InvalidRequest, match="65,504"):
        codes.dequantize("fp16")
    assert both.gpu.rows("t", []).shape == (0, DIM)
    options = {"query": Bag("t", [3]), "top_k": 2}
    found, expected = (each.score("t", [1, 2, 3], **options) for each in (both.gpu, both.cpu))
    assert found.ids.tolist() == expected.ids.tolist()


def test_threads_share_a_reader(both):
    with ThreadPoolExecutor(3) as threads:
        rows = list(threads.map(lambda id: both.gpu.rows("0.weight", [id]), range(9)))
    assert torch.equal(torch.cat(rows).cpu(), both.values[:9])


def test_an_offloaded_model_reads_it(both):
    class Model(torch.nn.ModuleList):
        def forward(self, ids):
            return self[0](ids) + 2 * self[1](ids).sum(1)

    layers = torch.nn.EmbeddingBag, torch.nn.Embedding
    weights = both.values, -both.values
    model = Model(a.from_pretrained(b) for a, b in zip(layers, weights, strict=True)).to(DEVICE)
    ids = torch.tensor([[1, 2], [3, 4]], device=DEVICE)
    expected = model(ids)
    torch.testing.assert_close(offload(model, both.gpu)(ids), expected)


def test_closing_gives_back_pinned_memory_and_the_gpus(tmp_path, monkeypatch):
    publish(tmp_path, {"t": Table(np.ones((2, 2)))})
    with embank_server.open(tmp_path, device="cuda:0", host_tables=["t"]) as local:
        assert local.rows("t", [1]).tolist() == [[1, 1]]
        runtime, left_bytes = local._engine.device._runtime, []
    release = runtime.release

    def noting(device_memory):
        release(device_memory)
        left_bytes.append(runtime.used_bytes())

    monkeypatch.setattr(runtime, "release", noting)
    wait_until(lambda: (gc.collect(), 0 in left_bytes)[1])


@pytest.mark.needs_gpu
def test_a_result_outlives_its_last_reference_while_the_callers_stream_reads_it(both):
    with torch.cuda.stream(own := torch.cuda.Stream()):
        copies = []
        for id in range(ROWS):
            rows = both.gpu.rows("0.weight", [id])
            assert torch.cuda.current_stream() == own
            torch.cuda._sleep(5_000_000)  # The next lookups run long before the copy.
            copies.append(rows.clone())
            del rows
        assert torch.equal(torch.cat(copies).cpu(), both.values)
