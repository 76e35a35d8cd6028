"""Whatever could be the ids of a table is used, or named in a refusal."""

import argparse
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch

BIG = [7, 2**63 + 1, 9]
VECTORS = np.array([[0.5, 1.25], [2.5, -1], [3, 0.25]], np.float32)


@pytest.mark.parametrize(
    ("saved", "ids"),
    [
        (BIG, BIG),
        (("b", "a", "c"), "bac"),
        (np.array(BIG, np.uint64), BIG),
        (np.array(["b", "a", "c"]), "bac"),
        (np.array(["b", "a", "c"], object), "bac"),
        (list(np.array([7, 8, 5])), [7, 8, 5]),
        (range(5, 8), [5, 6, 7]),
        (torch.tensor([[7], [8], [5]]), [7, 8, 5]),
        (torch.tensor([[7, 8, 5]]), [7, 8, 5]),
        ({"a": 2, "b": 0, "c": 1}, "bca"),
        ({2: "a", 0: "b", 1: "c"}, "bca"),
        ({7: 2, 8: 0, 9: 1}, [8, 9, 7]),
    ],
    ids=str,
)
@pytest.mark.parametrize("protocol", [2, 5])
def test_ids_in_a_torch_file(importer, saved, ids, protocol):
    model = {"vectors": torch.from_numpy(VECTORS)}
    torch.save({"model": model, "movies": saved}, "t.pt", pickle_protocol=protocol)
    assert "--keys-tensor movies" in importer.refuses("t.pt", "--tensor", "vectors")
    importer.one("t.pt", "--keys-tensor", "movies").assert_holds(VECTORS, ids)
    importer.one("t.pt", "--tensor", "vectors", "--ids", "none").assert_holds(VECTORS)


@pytest.mark.parametrize(
    "beside",
    [
        {"movies": [7.0, 8.0, 5.0]},
        {"movies": torch.tensor([7.0, 8.0, 5.0])},
        {"movies": [7, "a", 5]},
        {"movies": {7, 8, 5}},
        {"movies": list(torch.tensor([7, 8, 5]))},
        {"movies": pd.Index([7, 8, 5])},
        {"movies": pd.Index(["a", "b", "c"], dtype=object)},
        {"movie_ids": pd.Index(["a", "b", "c"])},
        {"movie_ids": [7, 8]},
        {"args": argparse.Namespace(movies=[7, 8, 5])},
    ],
    ids=str,
)
def test_what_may_be_ids_is_named(importer, beside):
    torch.save({"vectors": torch.from_numpy(VECTORS), **beside}, "t.pt")
    error = importer.refuses("t.pt")
    assert "movie" in error and "may be its ids" in error


def test_a_pair_of_ids_and_vectors(importer):
    torch.save((BIG, torch.from_numpy(VECTORS)), "t.pt")
    assert "--keys-tensor 0" in importer.refuses("t.pt")
    importer.one("t.pt", "--keys-tensor", "0").assert_holds(VECTORS, BIG)


def test_a_models_other_values_are_no_ids(importer):
    state = {
        "weight": torch.from_numpy(VECTORS),
        "bias": torch.zeros(3),
        "norm": torch.tensor([0.5, 1, 2]),
        "mask": torch.ones(3, dtype=torch.bool),
        "position_ids": torch.arange(3)[None],
    }
    torch.save({"model": state, "losses": [0.9, 0.5, 0.4], "run_id": 7, "gpu_ids": [0]}, "t.pt")
    importer.one("t.pt", "--tensor", "weight").assert_holds(VECTORS)


@pytest.mark.parametrize(
    "ids", [[7.0, 8.0, 5.0], [b"a", b"b", b"c"], np.array(BIG, object), {"a": 0, "b": 1, "c": 2}]
)
def test_ids_in_an_npz(importer, ids):
    np.savez("t.npz", vectors=VECTORS, ids=ids)
    assert "t.npz, vectors: ids " in importer.refuses("t.npz")


def test_ids_in_a_files_metadata(importer):
    safetensors.numpy.save_file({"v": VECTORS}, "t.safetensors", {"movies": json.dumps(BIG)})
    assert "--keys-tensor __metadata__.movies" in importer.refuses("t.safetensors")
    importer.one("t.safetensors", "--keys-tensor", "__metadata__.movies").assert_holds(VECTORS, BIG)

    pq.write_table(pa.table({"v": list(VECTORS)}, metadata={"ids": "7,8,5"}), "t.parquet")
    assert "ids in its metadata may be its ids" in importer.refuses("t.parquet")
    importer.one("t.parquet", "--ids", "none").assert_holds(VECTORS)


def test_float_ids_beside_named_dimensions(importer):
    frame = pd.DataFrame(VECTORS, pd.Index([7.0, 8.0, 5.0], name="movie"), ["x", "y"])
    frame.to_parquet("t.parquet")
    assert "column movie may be ids" in importer.refuses("t.parquet")
    frame.rename_axis(None).to_parquet("t.parquet")
    assert "__index_level_0__" in importer.refuses("t.parquet")


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("mapping", torch.tensor([0, 2, 1, 1, 0, 2, 2, 0])),
        ("anything", torch.tensor([0, 2, -1, 1, 0, 2, 2, 0], dtype=torch.int32)),
        ("token2row", [2, 1]),
        ("field_offsets", torch.tensor([0, 2])),
        ("vocab", {token: row % 3 for row, token in enumerate("abcdefgh")}),
    ],
)
def test_what_may_give_each_id_its_row_is_named(importer, name, saved):
    torch.save({"vectors": torch.from_numpy(VECTORS), name: saved}, "t.pt")
    refusal = importer.refuses("t.pt")
    assert name in refusal and "may say which row each id gets" in refusal
    importer.one("t.pt", "--ids", "none").assert_holds(VECTORS)


def test_other_lists_of_integers_are_no_map_of_rows(importer):
    others = {
        "steps": [1, 2],
        "counts": torch.arange(8) * 2,
        "token_types": torch.zeros(1, 8).long(),
    }
    torch.save({"vectors": torch.ones(300, 2), "rng": torch.get_rng_state()}, "t.pt")
    importer.one("t.pt").assert_holds(np.ones((300, 2)))
    torch.save({"vectors": torch.from_numpy(VECTORS), **others}, "t.pt")
    importer.one("t.pt", "--tensor", "vectors").assert_holds(VECTORS)
