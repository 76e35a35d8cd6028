import os
import pickle
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

from embank import hash_id
from embank_kernels import reference
from embank_kernels.formats import FORMATS, FP32
from embank_server import StoreError, Table, publish
from embank_server.store.errors import DuplicateKey, InvalidInput
from embank_server.store.log.publishing import drop, publish_rows
from embank_server.store.reader import Store
from embank_server.store.tables.sources import Chunk, RowSource
from tests.server.store.contents import FIRST, contents, encoded, files, put, vectors

VALUES = np.random.default_rng(0).standard_normal((50, 7), np.float32)


def published(tmp_path, table):
    publish(tmp_path, {"t": table}, replace=True)
    return encoded(Store(tmp_path), "t")


@pytest.mark.parametrize("format", FORMATS)
def test_rows_are_the_reference_encoding(tmp_path, format):
    _, rows = published(tmp_path, Table(VALUES, format=format))
    np.testing.assert_array_equal(rows, reference.quantize_rows(torch.tensor(VALUES), format))


@pytest.mark.parametrize(
    ("rows", "format"),
    [
        (VALUES.astype(np.float64), "fp32"),
        (VALUES.astype(">f4"), "fp32"),
        (np.asfortranarray(VALUES), "fp32"),
        (VALUES.tolist(), "fp32"),
        (list(VALUES), "fp32"),
        (torch.nn.Parameter(torch.tensor(VALUES).T.contiguous().T), "fp32"),
        (VALUES.astype(np.float16), "fp16"),
        (VALUES.astype(ml_dtypes.bfloat16), "bf16"),
        (torch.tensor(VALUES).bfloat16(), "bf16"),
        (torch.tensor(VALUES).bfloat16().split(16), "bf16"),
    ],
)
def test_without_a_format_nothing_is_quantized(tmp_path, rows, format):
    _, stored = published(tmp_path, Table(rows))
    assert Store(tmp_path).state(1).table("t").format.name == format
    np.testing.assert_array_equal(stored, reference.quantize_rows(torch.tensor(VALUES), format))


def test_chunking_changes_no_byte_and_the_seed_does(tmp_path):
    def stochastic(rows, seed):
        return published(tmp_path, Table(rows, format="uint4", rounding="stochastic", seed=seed))[1]

    whole = stochastic(VALUES, 2**63)
    assert (stochastic(iter(np.split(VALUES, [0, 1, 1, 33])), 2**63) == whole).all()
    assert (stochastic(VALUES, 8) != whole).any()
    assert (stochastic(VALUES, None) != stochastic(VALUES, None)).any()


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        ([2**63 + 1, 5, -1], [1 - 2**63, 5, -1]),
        (np.array([2**64 - 1, 0, 2**53 + 1], np.uint64), [-1, 0, 2**53 + 1]),
        (torch.tensor([3, 2, 1], dtype=torch.int32), [3, 2, 1]),
        (["a", "é", ""], [hash_id("a"), hash_id("é"), hash_id("")]),
    ],
)
def test_keys_keep_every_bit(tmp_path, keys, ids):
    assert published(tmp_path, Table(vectors(1, 2, 3), keys))[0] == ids


@pytest.mark.parametrize("keys", [None, []])
def test_a_table_may_be_empty(tmp_path, keys):
    publish(tmp_path, {"t": Table(np.empty((0, 4)), keys)})
    assert contents(Store(tmp_path)) == {"t": {}}


def test_a_large_table_streams_through_a_reused_buffer(tmp_path):
    def chunks():
        buffer = np.empty((10_000, 64), np.float32)
        for number in range(30):
            buffer[:] = number
            yield buffer

    publish(tmp_path, {"warm": Table(vectors(1))})
    tracemalloc.start()
    publish(tmp_path, {"t": Table(chunks())})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20e6  # Of 77 MB.
    store = Store(tmp_path)
    rows = store.open_base(store.state(2).table("t")).rows.view(np.float32)
    assert (rows == np.arange(30).repeat(10_000)[:, None]).all()


def test_a_base_is_an_aligned_read_only_safetensors_file(tmp_path):
    publish(tmp_path, {"t": Table(VALUES[:3], [7, 8, 9], "uint8")})
    store = Store(tmp_path)
    entry = store.state(1).table("t")
    base = store.open_base(entry)
    tensors = safetensors.numpy.load_file(store.layout.tables / entry.base.name)
    np.testing.assert_array_equal(tensors["rows"], base.rows)
    np.testing.assert_array_equal(tensors["index"], base.index)
    assert (base.rows.ctypes.data % 4096, base.index.ctypes.data % 64) == (0, 0)
    assert not (base.rows.flags.writeable or base.rows.flags.owndata)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (Table([vectors(1), vectors(2, np.nan)]), "'bad': row 2 holds NaN"),
        (Table(np.array([[1.0], [1e300]])), "row 1 holds NaN or infinity"),
        (Table(vectors(1e6), format="fp16"), "row 0 holds a value beyond the range of fp16"),
        (Table(vectors(1, 2), keys=[1]), "1 keys for 2 rows"),
        (Table([vectors(1), vectors(2)], keys=[1]), "1 keys for at least 2 rows"),
        (Table([vectors(1)], keys=[1, 2]), "2 keys for 1 rows"),
        (Table(vectors(1), keys=np.array([1.0])), "integers or strings, not float64"),
        (Table(vectors(1), keys=[2**64]), "does not fit in 64 bits"),
        (Table(np.ones(4)), r"shape \[n, dim\], not \[4\]"),
        (Table(np.ones((4, 0))), "dim 0"),
        (Table([[1.0, 2.0], [3.0]]), "not an array"),
        (Table(np.ones((1, 8), np.uint8)), "quantized already"),
        (Table(np.ones((1, 8), complex)), "must be numbers"),
        (Table(iter([])), "no chunks"),
        (Table([vectors(1), np.ones((1, 5))]), "chunk 1 has dim 5"),
        (Table([vectors(1).astype(np.float16), vectors(2)]), "chunk 1 is fp32.*choose a format"),
        (Table(vectors(1), format="int8"), "unknown row format 'int8'"),
        (Table(vectors(1), format="uint8", seed=1), "only to stochastic"),
        (Table(vectors(1), rounding="stochastic"), "not fp32"),
        (Table(vectors(1), format="uint8", rounding="up"), "not 'up'"),
        (Table(vectors(1), format="uint8", rounding="stochastic", seed=-1), "not -1"),
        (vectors(1), r"must be a Table\(rows\)"),
    ],
)
def test_a_bad_table_is_named_and_the_store_is_unchanged(store, table, message):
    before = files(store.path)
    with pytest.raises(InvalidInput, match=message):
        publish(store.path, {"good": Table(vectors(1)), "bad": table})
    assert files(store.path) == before


def test_a_duplicate_key_names_both_rows(tmp_path):
    with pytest.raises(DuplicateKey, match="rows 1 and 3 both have id -6") as caught:
        publish(tmp_path, {"t": Table([vectors(1, 2), vectors(3, 4)], [5, -6, 7, -6])})
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (RowSource(2, FP32, False, [Chunk(np.zeros((1, 16), np.uint8))]), r"uint8 \[n, 8\]"),
        (RowSource(2, FP32, True, [Chunk(np.zeros((1, 8), np.uint8))]), "an int64 key for each"),
        (RowSource(2, FP32, False, [], rows=1), "should have 1 rows and has 0"),
    ],
)
def test_a_source_that_breaks_its_word_is_refused(tmp_path, source, message):
    with pytest.raises(InvalidInput, match=message):
        publish_rows(tmp_path, {"t": source})


@pytest.mark.parametrize(
    ("name", "metadata", "message"),
    [
        ("", None, "from 1 to 255"),
        ("é" * 128, None, "256 bytes"),
        ("\udcff", None, "not valid Unicode"),
        (7, None, "must be a string, not int"),
        ("t", {"run": 7}, "metadata 'run' must be a string"),
        ("t", {"notes": "x" * 70_000}, "the limit is 65,536"),
    ],
)
def test_bad_text_is_refused(tmp_path, name, metadata, message):
    with pytest.raises(InvalidInput, match=message):
        publish(tmp_path, {name: Table(vectors(1))}, metadata=metadata)


def test_a_store_is_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "rows.npy").touch()
    for path, message in (("rows.npy", "is a file"), ("gs://bucket/store", "neither a path")):
        with pytest.raises(InvalidInput, match=message):
            publish(path, {"t": Table(vectors(1))})
    publish("~/store", {"t": Table(vectors(1))})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rows.npy", "store"]


def test_a_large_base_fills_its_last_huge_page_and_a_small_one_is_not_padded(tmp_path):
    tables = {"large": Table(np.ones((250_000, 4))), "small": Table(np.ones((1000, 4)))}
    publish(tmp_path, tables)
    state = Store(tmp_path).state(1)
    assert [entry.base.size_bytes for entry in state.tables.values()] == [4 << 20, 4096 + 16_000]
    path = state.store.layout.tables / state.table("large").base.name
    assert safetensors.numpy.load_file(path)["rows"].shape == (250_000, 16)


def test_names_never_become_paths(tmp_path):
    names = ["../../up", str(tmp_path / "absolute"), "a\0b\n", ".", "T", "t", "表"]
    publish(tmp_path / "a" / "store", {name: Table(vectors(1)) for name in names})
    store = Store(tmp_path / "a" / "store")
    put(store, "../../up", {0: 5})
    assert contents(store) == {name: {0: 1} for name in names} | {"../../up": {0: 5}}
    assert all(path.startswith("a/store/") for path in files(tmp_path))


def test_overwriting_takes_replace_and_starts_a_generation(store):
    put(store, "keyed", {40: 4})
    with pytest.raises(InvalidInput, match=r"'keyed' exists already.*--replace"):
        publish(store.path, {"keyed": Table(vectors(9))})
    assert publish(store.path, {"keyed": Table(vectors(9))}, replace=True, strict=False) == 3
    assert contents(store) == FIRST | {"keyed": {0: 9}}
    assert [entry.generation for entry in store.state(3).tables.values()] == [1, 3]


def test_others_commit_while_an_import_is_writing(store):
    def chunks():
        yield vectors(1)
        put(store, "keyed", {40: 4})
        publish(store.path, {"other": Table(vectors(3))})
        yield vectors(2)

    assert publish(store.path, {"slow": Table(chunks())}) == 4
    keyed = FIRST["keyed"] | {40: 4}
    assert contents(store) == FIRST | {"keyed": keyed, "other": {0: 3}, "slow": {0: 1, 1: 2}}


def test_of_two_imports_that_race_to_make_a_store_and_a_table_one_wins(tmp_path):
    both_writing = threading.Barrier(2)
    winners, refusals = [], []

    def chunks(number):
        yield vectors(number)
        both_writing.wait()

    def race(number):
        try:
            publish(tmp_path, {"t": Table(chunks(number))})
            winners.append(number)
        except InvalidInput as error:
            refusals.append(str(error))

    threads = [threading.Thread(target=race, args=[number]) for number in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(refusals) == 1 and "exists already" in refusals[0]
    assert contents(Store(tmp_path)) == {"t": {0: winners[0]}}


def test_drop_takes_names_before_globs(tmp_path):
    publish(tmp_path, {name: Table(vectors(1)) for name in ["a*", "ab", "mon/x", "mon/y"]})
    store = Store(tmp_path)
    with pytest.raises(StoreError, match="no table matches 'tue/"):
        drop(store, ["ab", "tue/*"])
    assert drop(store, ["a*", "mon/*"]) == 2
    assert list(contents(store)) == ["ab"]


def test_other_users_can_read_every_file(tmp_path):
    umask = os.umask(0o022)
    try:
        publish(tmp_path / "store", {"t": Table(vectors(1))})
        put(Store(tmp_path / "store"), "t", {0: 2})
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o755), (False, 0o644), (False, 0o444)}


def test_a_first_import_that_fails_leaves_things_as_they_were(tmp_path):
    def chunks(path):
        yield vectors(1)
        with pytest.raises(StoreError, match="there is no store"):  # Nor if it were killed now.
            Store(path)
        yield vectors(np.nan)

    (tmp_path / "mine").touch()
    for path in tmp_path, tmp_path / "new" / "store":
        with pytest.raises(InvalidInput, match="NaN"):
            publish(path, {"t": Table(chunks(path))})
        assert list(tmp_path.iterdir()) == [tmp_path / "mine"]


def test_a_first_import_that_fails_spares_one_that_succeeded_meanwhile(tmp_path):
    def chunks():
        yield vectors(1)
        publish(tmp_path / "store", {"other": Table(vectors(3))})
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        publish(tmp_path / "store", {"t": Table(chunks())})
    assert contents(Store(tmp_path / "store")) == {"other": {0: 3}}
