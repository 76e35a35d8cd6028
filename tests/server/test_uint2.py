"""uint2 from a file or a caller to a reply, on both devices."""

import warnings

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from embank import Client, Feature
from embank_kernels import reference
from embank_server import Table, publish
from embank_server.cli import main
from embank_server.store.reader import Store
from harness.servers import serve

with warnings.catch_warnings(action="ignore"):  # TorchRec uses parts of torch that are deprecated.
    import torchrec
    from torchrec.inference.modules import quantize_inference_model

DIM = 37
VALUES = np.random.default_rng(0).standard_normal((20, DIM), np.float32)


def stored(values, seed=None):
    rows = reference.quantize_rows(torch.from_numpy(values), "uint2", seed)
    return reference.dequantize_rows(rows, "uint2", DIM).numpy()


@pytest.fixture(scope="module", params=["cpu", "cuda:0"])
def client(request, tmp_path_factory):
    store = tmp_path_factory.mktemp("uint2") / "store"
    publish(store, {"t": Table(VALUES, format="uint2")})
    flags = "--allow-writes", "--device", request.param, "--max-queue-wait-ms", "60000"
    how = {} if request.param == "cpu" else {"module": "harness.gpu.server"}
    with serve(store, *flags, **how) as server, Client(server.address, timeout_s=120) as client:
        yield client


def test_lookups_give_the_stored_values(client):
    features = [
        Feature("sum", table="t"),
        Feature("rows", table="t", output="jagged"),
        Feature("codes", table="t", output="padded", max_length=3, quantized=True),
    ]
    found = client.lookup(features, {each.name: [[3, 7], []] for each in features})
    rows, zeros = stored(VALUES[[3, 7]]), np.zeros((4, DIM))
    np.testing.assert_allclose(found["sum"], [rows.sum(0), zeros[0]], rtol=0, atol=1e-6)
    np.testing.assert_array_equal(found["rows"], rows)
    codes = found["codes"]
    assert (codes.format, codes.codes.shape) == ("uint2", (2, 3, 10))
    np.testing.assert_array_equal(codes.dequantize().reshape(6, DIM), [*rows, *zeros])
    assert client.tables()["t"].format == "uint2"


def test_upserted_rows_are_quantized_and_read_back(client):
    client.upsert({"t": ([0, 19], 3 * VALUES[:2])})
    np.testing.assert_array_equal(client.rows("t", [0, 19]), stored(3 * VALUES[:2]))


@pytest.mark.parametrize("seed", [None, 2**63 + 1])
def test_convert_goes_both_ways(client, seed):
    rounding = {} if seed is None else {"rounding": "stochastic", "seed": seed}
    quantized = client.convert(VALUES, "uint2", **rounding)
    np.testing.assert_array_equal(quantized.dequantize(), stored(VALUES, seed))
    np.testing.assert_array_equal(client.convert(quantized, "fp32"), stored(VALUES, seed))


@pytest.mark.filterwarnings("ignore:::torch.*")
def test_torchrec_codes_are_kept(tmp_path):
    config = torchrec.EmbeddingBagConfig(40, 56, name="t", feature_names=["t"])
    model = torch.nn.ModuleDict({"sparse": torchrec.EmbeddingBagCollection([config])})
    model = quantize_inference_model(model, quantization_dtype=torch.quint2x4)
    packed = model.state_dict()["sparse.embedding_bags.t.weight"]
    packed.elem[0, 4:18] = 0b01_10_10_01  # To quantize this row again would spread it from 0 to 3.
    torch.save(model.state_dict(), tmp_path / "model.pt")
    layout = "--layout", "torchrec-int2", "--dim", "56"

    command = ["import", str(tmp_path / "store"), str(tmp_path / "model.pt"), *layout]
    result = CliRunner().invoke(main, command, catch_exceptions=False)

    assert result.exit_code == 0, result.output
    store = Store(tmp_path / "store")
    table = store.state(store.head()).read_table("t")
    rows = np.concatenate([chunk.rows for chunk in table.chunks])
    assert table.format.name == "uint2"
    ids = torch.arange(40)
    theirs = model["sparse"](torchrec.KeyedJaggedTensor(["t"], ids, lengths=torch.ones_like(ids)))
    ours = reference.dequantize_rows(torch.from_numpy(rows), "uint2", 56)
    torch.testing.assert_close(ours, theirs.values(), rtol=0, atol=1e-6)  # FBGEMM fuses two steps.
    np.testing.assert_array_equal(rows[:, 8:22], packed.elem[:, 4:18])
