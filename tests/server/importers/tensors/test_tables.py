import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch


def cut(path, missing_bytes):
    os.truncate(path, Path(path).stat().st_size - missing_bytes)


SAVERS = [("t.npy", np.save), ("t.npz", np.savez), ("t.npz", np.savez_compressed)]


@pytest.mark.parametrize(("file", "save"), SAVERS)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("dtype", "format"),
    [
        ("<f8", "fp32"),
        (">f8", "fp32"),
        (">f4", "fp32"),
        (">f2", "fp16"),
        (ml_dtypes.bfloat16, "bf16"),
    ],
)
def test_numpy_arrays_keep_their_values(importer, vectors, file, save, order, dtype, format):
    array = vectors.astype(dtype, order=order)
    save(file, array)
    table = importer.one(file)
    table.assert_holds(array)
    assert table.format == format


@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
@pytest.mark.parametrize(
    ("dtype", "format"),
    [
        (torch.float64, "fp32"),
        (torch.float32, "fp32"),
        (torch.float16, "fp16"),
        (torch.bfloat16, "bf16"),
    ],
)
def test_tensors_keep_their_values(importer, vectors, save, dtype, format):
    tensor = torch.from_numpy(vectors).to(dtype)
    file = "t.pt" if save is torch.save else "t.safetensors"
    others = {"bias": torch.ones(3, dtype=torch.bool), "step": torch.tensor(3)}
    save({"emb.weight": tensor, **others}, file)
    importer.output(file)
    table = importer.tables()["emb.weight"]
    table.assert_holds(tensor.float())
    assert table.format == format


@pytest.mark.parametrize("file", ["model", "model/model.safetensors.index.json"])
def test_sharded_safetensors_follow_their_index(importer, vectors, file):
    Path("model").mkdir()
    Path("model/vocab.txt").write_text("a\n")
    shards = {"users": "model-1.safetensors", "items": "model-2.safetensors"}
    for sign, (name, shard) in zip((1, -1), shards.items(), strict=True):
        safetensors.torch.save_file({name: torch.from_numpy(sign * vectors)}, f"model/{shard}")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    importer.output(file, "--tensor", "*", "--prefix", "tue/")
    importer.tables()["tue/users"].assert_holds(vectors)
    importer.tables()["tue/items"].assert_holds(-vectors)


def test_an_unclear_choice_lists_the_matrices(importer, vectors):
    np.savez("t.npz", user_a=vectors, user_b=-vectors, item=vectors[:3], bias=np.ones(2))
    for flags in ([], ["--tensor", "nope"]):
        error = importer.refuses("t.npz", *flags)
        assert "--tensor" in error and "item float32 [3, 6]" in error and "bias" not in error
    assert "--table names one table" in importer.refuses("t.npz", "--tensor", "u*", "--table", "x")
    importer.output("t.npz", "--tensor", "user_*")
    assert set(importer.tables()) == {"user_a", "user_b"}


@pytest.mark.parametrize("wrapper", ["state_dict", "model"])
def test_a_training_checkpoint_gives_the_model_and_not_the_optimizer(importer, wrapper):
    model = torch.nn.Embedding(30, 5)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    torch.save({wrapper: model.state_dict(), "optimizer": optimizer.state_dict()}, "t.ckpt")
    importer.one("t.ckpt").assert_holds(model.weight.detach())


@pytest.mark.parametrize("zipped", [True, False])
def test_a_bare_strided_parameter(importer, vectors, zipped):
    parameter = torch.nn.Parameter(torch.from_numpy(vectors).T[1:, ::2])
    torch.save(parameter, "t.pt", _use_new_zipfile_serialization=zipped)
    importer.one("t.pt").assert_holds(vectors.T[1:, ::2])


def test_pickled_objects_are_never_loaded(importer, vectors):
    np.save("t.npy", vectors.astype(object))
    assert "pickled" in importer.refuses("t.npy")


def test_types_that_are_no_table_are_refused(importer):
    safetensors.torch.save_file({"w": torch.ones(2, 2, dtype=torch.complex64)}, "t.safetensors")
    assert "is C64" in importer.refuses("t.safetensors")
    np.save("t.npy", np.ones((2, 2), np.int32))
    assert "is int32" in importer.refuses("t.npy")
    np.save("t.npy", np.ones((2, 2, 2)))
    assert "no 2-D tensor" in importer.refuses("t.npy")


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e300])
def test_a_value_that_is_not_finite_is_named(importer, vectors, bad):
    np.save("good.npy", vectors)
    importer.output("good.npy")
    vectors = vectors.astype(np.float64)
    vectors[37, 4] = bad
    np.save("t.npy", vectors)
    for flags in ([], ["--format", "uint8"], ["--dry-run"]):
        error = importer.refuses("t.npy", *flags)
        assert "t.npy, row 37 holds NaN" in error and "dimension 4" in error


def test_cut_off_files_are_refused(importer, vectors):
    np.save("t.npy", vectors)
    safetensors.torch.save_file({"w": torch.from_numpy(vectors)}, "t.safetensors")
    np.savez("t.npz", vectors)
    torch.save(torch.from_numpy(vectors), "t.pt")
    for file in ("t.npy", "t.safetensors", "t.npz", "t.pt"):
        cut(file, 30)
        row = " in row 48 of 50" if file in ("t.npy", "t.safetensors") else ""
        assert f"{file} is cut off{row}" in importer.refuses(file)
        for size in (20, 0):
            os.truncate(file, size)
            assert f"{file} is cut off" in importer.refuses(file)


def test_a_flipped_bit_in_an_npz_is_found(importer, vectors):
    np.savez("t.npz", np.tile(vectors, (10, 1)))
    data = bytearray(Path("t.npz").read_bytes())
    data[8000] ^= 1
    Path("t.npz").write_bytes(data)
    assert "t.npz is damaged" in importer.refuses("t.npz")


def test_arrays_appended_to_an_npy_are_not_dropped(importer, vectors):
    with Path("t.npy").open("wb") as file:
        np.save(file, vectors)
        np.save(file, vectors)
    assert "goes on after its array" in importer.refuses("t.npy")


@pytest.mark.parametrize("dtype", ["<i8", ">i8", "<u8", "U20"])
def test_keys_from_npy_are_exact(importer, vectors, ids, dtype):
    keys = ids.astype(dtype)
    if dtype == "<u8":
        keys[0] = 2**64 - 1
    np.save("t.npy", vectors)
    np.save("keys.npy", keys)
    importer.one("t.npy", "--keys", "keys.npy").assert_holds(vectors, keys.tolist())


def test_keys_from_text(importer, vectors, ids):
    np.save("t.npy", vectors)
    np.savetxt("keys.txt", ids, "%d")
    importer.one("t.npy", "--keys", "keys.txt").assert_holds(vectors, ids)
    words = [f"naïve, {each}" for each in range(50)]
    pd.Series(words, name="word").to_csv("keys.csv", index=False)
    assert "50 rows, but keys.csv has 51 keys" in importer.refuses("t.npy", "--keys", "keys.csv")
    importer.one("t.npy", "--keys", "keys.csv", "--header").assert_holds(vectors, words)


def test_bad_keys_are_refused(importer, vectors, ids):
    np.save("t.npy", vectors)
    np.save("keys.npy", ids.astype(float))
    assert "keys.npy is float64" in importer.refuses("t.npy", "--keys", "keys.npy")
    ids[41] = ids[3]
    np.save("keys.npy", ids)
    error = importer.refuses("t.npy", "--keys", "keys.npy")
    assert f"t.npy, row 41 repeats the id {ids[3]} of t.npy, row 3" in error
    np.savetxt("keys.txt", ids, "%d")
    assert "keys.txt, line 42" in importer.refuses("t.npy", "--keys", "keys.txt")


def test_ids_beside_the_vectors_are_not_overlooked(importer, vectors, ids):
    np.savez("t.npz", vectors=vectors, ids=ids)
    assert "--keys-tensor ids" in importer.refuses("t.npz")
    importer.one("t.npz", "--keys-tensor", "ids").assert_holds(vectors, ids)
    importer.one("t.npz", "--ids", "none").assert_holds(vectors)


def test_hugectr_folders(importer, vectors, ids):
    Path("sparse_0.model").mkdir()
    ids.tofile("sparse_0.model/key")
    vectors.tofile("sparse_0.model/emb_vector")
    importer.output("sparse_0.model")
    importer.tables()["sparse_0"].assert_holds(vectors, ids)

    cut("sparse_0.model/emb_vector", 24)
    assert "has 50 keys" in importer.refuses("sparse_0.model")
    assert "end in row 49" in importer.refuses("sparse_0.model", "--dim", 6)
    cut("sparse_0.model/key", 4)
    assert "key is cut off in row 49" in importer.refuses("sparse_0.model")
