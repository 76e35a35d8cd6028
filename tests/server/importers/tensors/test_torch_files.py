"""torch makes the files, and its own values are the oracle."""

import argparse
import collections
import enum
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.ao import quantization
from torch.ao.nn import quantized

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore::DeprecationWarning")


class Stage(enum.Enum):
    FIT = 1


class LeavesAFile:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.fixture
def weight(vectors):
    return torch.from_numpy(vectors)


def model_of(weight):
    return torch.nn.Sequential(
        collections.OrderedDict(items=torch.nn.Embedding.from_pretrained(weight))
    )


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_objects_beside_the_weights_are_passed_over_and_never_run(
    importer, weight, protocol, zipped
):
    cycle = []
    cycle.append(cycle)
    state, doubled = model_of(weight).state_dict(), []
    for _ in range(60):
        doubled = [doubled, doubled]
    saved = {
        "best_state": state,
        "state_dict": state,
        "doubled": doubled,
        "best": np.float64(0.5),
        "args": argparse.Namespace(lr=0.1, out=Path("runs"), stage=Stage.FIT, type=torch.half),
        "random": np.random.RandomState(0).get_state(),
        "generator": np.random.default_rng(0),
        "others": [
            collections.defaultdict(list, a=[1]),
            collections.deque([1]),
            {Stage.FIT},
            b"",
            cycle,
        ],
        "arrays": [np.ones(()), np.ones((0, 2)), np.zeros(2, "i4,O"), np.datetime64("2026-01-01")],
        "record": np.zeros(1, "i4,O")[0],
        "code": LeavesAFile(),
    }
    torch.save(saved, "t.pth.tar", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    importer.output("t.pth.tar")
    importer.tables()["items.weight"].assert_holds(weight)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("save", "name"),
    [
        (torch.save, "items.weight"),
        (lambda model, file: torch.jit.script(model).save(file), "items.weight"),
        (lambda model, file: torch.jit.trace(model, torch.tensor([1])).save(file), "items.weight"),
        (lambda model, file: torch.jit.freeze(torch.jit.script(model)).save(file), "CONSTANTS.c0"),
    ],
    ids=["module", "script", "trace", "frozen"],
)
def test_whole_modules_and_torchscript(importer, weight, save, name):
    save(model_of(weight).eval(), "t.pt")
    importer.output("t.pt")
    importer.tables()[name].assert_holds(weight)


def test_a_numpy_array_and_an_archive_that_was_zipped_again(importer, vectors, weight):
    torch.save({"a": np.asfortranarray(vectors.astype(">f8")), "b": -weight}, "first.pt")
    with zipfile.ZipFile("first.pt") as old, zipfile.ZipFile("t.pt", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    importer.output("t.pt", "--tensor", "*")
    importer.tables()["a"].assert_holds(vectors)
    importer.tables()["b"].assert_holds(-vectors)


@pytest.mark.parametrize("file", ["model", "model/pytorch_model.bin.index.json"])
def test_sharded_bin_files_follow_their_index(importer, weight, file):
    Path("model").mkdir()
    Path("model/vocab.txt").write_text("a\n")
    shards = {name: f"pytorch_model-0000{at}-of-00002.bin" for at, name in enumerate("ab", 1)}
    for sign, (name, shard) in zip((1, -1), shards.items(), strict=True):
        torch.save({name: sign * weight}, f"model/{shard}")
    Path("model/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    importer.output(file, "--tensor", "*")
    importer.tables()["b"].assert_holds(-weight)
    Path("model", shards["b"]).unlink()
    assert f"lists {shards['b']}, which is not beside it" in importer.refuses(file)


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize(
    ("qconfig", "format"),
    [
        (quantization.float_qparams_weight_only_qconfig, "uint8"),
        (quantization.float_qparams_weight_only_qconfig_4bit, "uint4"),
    ],
)
def test_torch_aos_quantized_embeddings(importer, weight, qconfig, format, scripted):
    bags = torch.nn.EmbeddingBag.from_pretrained(weight, mode="sum", include_last_offset=True)
    bags.qconfig = qconfig
    model = torch.nn.Sequential(
        collections.OrderedDict(emb=quantized.EmbeddingBag.from_float(bags))
    )
    torch.jit.script(model).save("t.pt") if scripted else torch.save(model.state_dict(), "t.pt")
    importer.output("t.pt")
    table = importer.tables()["emb.weight"]
    assert table.format == format
    # FBGEMM decodes with a fused multiply-add, so the last bit may differ.
    expected = model.emb(torch.arange(50), torch.arange(51))
    np.testing.assert_allclose(table.values, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8])
def test_quantized_tensors(importer, weight, dtype):
    scales, zero_points = 2.0 ** -(torch.arange(50) % 7), torch.arange(50)
    for tensor in (
        torch.quantize_per_tensor(weight, 1 / 32, 3, dtype),
        torch.quantize_per_channel(weight, scales, zero_points, 0, dtype),
    ):
        torch.save(tensor, "t.pt")
        importer.one("t.pt").assert_holds(tensor.dequantize())
    torch.save(torch.quantize_per_channel(weight, scales[:6], zero_points[:6], 1, dtype), "t.pt")
    assert "save its dequantize()" in importer.refuses("t.pt")


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
@pytest.mark.parametrize(
    ("dtype", "format"),
    [
        (torch.float8_e4m3fn, "fp8_e4m3"),
        (torch.float8_e5m2, "fp8_e5m2"),
        (torch.float8_e4m3fnuz, "fp32"),
    ],
)
def test_fp8_keeps_its_codes_and_takes_its_scale(importer, weight, save, dtype, format):
    file = "t.pt" if save is torch.save else "t.safetensors"
    codes = (weight * 50).to(dtype)
    for scale in None, torch.tensor(0.3), torch.rand(50, 1):
        save({"e.weight": codes} | ({} if scale is None else {"e.weight_scale": scale}), file)
        table = importer.one(file)
        table.assert_holds(codes.float() * (1 if scale is None else scale))
        assert table.format == format
    save({"e.weight": codes, "e.weight_scale_inv": torch.ones(2, 2)}, file)
    assert "unclear how e.weight_scale_inv scales it" in importer.refuses(file)
    codes[7, 1] = torch.nan
    save({"e.weight": codes}, file)
    assert "row 7 holds NaN" in importer.refuses(file)


@pytest.mark.parametrize(
    ("saved", "problem"),
    [
        (torch.eye(3).to_sparse(), "is sparse"),
        (torch.empty(3, 2, device="meta"), "was saved without values"),
        (torch.ones(3, 2, dtype=torch.complex64), "is complex64"),
        (torch.ones(3, 2, dtype=torch.complex64).conj().imag, "is a negated view"),
        (7, "has no 2-D tensor"),
        ({"a.b": torch.eye(2), "a": {"b": torch.eye(2)}}, "of both ['a.b'] and ['a']['b']"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_whole_file_without_a_table_says_why(importer, saved, problem):
    torch.save(saved, "t.pt")
    assert problem in importer.refuses("t.pt")


def test_a_whole_file_of_another_kind_is_not_called_damaged(importer, vectors):
    Path("plain.pt").write_bytes(pickle.dumps(vectors))
    Path("pointer.pt").write_text("version 1 of a pointer to a large file\n")
    with zipfile.ZipFile("other.pt", "w") as archive:
        archive.writestr("model/a.json", "{}")
    for file in "plain.pt", "pointer.pt", "other.pt":
        error = importer.refuses(file)
        assert "not from torch.save" in error and "damaged" not in error


def test_two_tensors_with_one_table_name_get_longer_names_or_are_both_named(importer, weight):
    names = [f"{side}.embedding_bags.users.weight" for side in ("left", "right")]
    torch.save(dict.fromkeys(names, weight), "t.pt")
    importer.output("t.pt")
    assert list(importer.tables()) == names
    torch.save({"model": {names[0]: weight}, "ema": {names[0]: weight}}, "t.pt")
    refusal = importer.refuses("t.pt", "--tensor", names[0], "--tensor", f"ema.{names[0]}")
    assert f"t.pt ({names[0]}) and t.pt (ema.{names[0]}) give two" in refusal


@pytest.mark.parametrize("chosen", ["items.weight", "module._orig_mod.items.weight", "items.*"])
def test_wrappers_are_left_out_of_a_tables_name(importer, weight, chosen):
    state = {"module._orig_mod.items.weight": weight, "module._orig_mod.head.weight": weight}
    torch.save({"model": state, "ema": state}, "model.pt")
    importer.output("model.pt", "--tensor", chosen)
    assert list(importer.tables()) == ["items.weight"]
