"""A search on the GPU returns what `score` does there over all ids, bit for bit."""

import numpy as np
import pytest

import embank_server
from embank import Bag
from embank_kernels.formats import FORMATS
from embank_server import Table, erase, publish, upsert
from embank_server.search import gpu
from harness.gpu.target import ON_GPU
from tests.server.search.oracle import METRICS, assert_exact, awkward_queries, awkward_rows

COUNT = 4000 if ON_GPU else 80
DIMS = {name: (7, 64, 131)[number % 3] for number, name in enumerate(FORMATS)}
USUAL = np.random.default_rng(0).standard_normal((4 * COUNT, 8), np.float32)
KEYS = np.random.default_rng(1).integers(-(2**63), 2**63, len(USUAL))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("search") / "store", np.random.default_rng(2)
    tables = {
        name: Table(awkward_rows(rng, COUNT, dim, 1e3 if name == "fp16" else 1e30), format=name)
        for name, dim in DIMS.items()
    }
    tables["dense"] = Table(USUAL, format="uint8")
    tables["host"] = Table(USUAL, KEYS, "uint8", partitions=3)
    tables["rising"] = Table(np.arange(len(USUAL), dtype=np.float32)[:, None])
    publish(path, tables)
    return path


@pytest.fixture(scope="module")
def local(store):
    with embank_server.open(store, device="cuda:0", host_tables=["host"]) as opened:
        yield opened


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_and_metric(local, format):
    queries = awkward_queries(np.random.default_rng(3), local.rows(format, [0, 1]).cpu().numpy())
    for metric in METRICS:
        assert_exact(local, format, range(COUNT), queries, 3, metric=metric)


@pytest.mark.parametrize(("table", "ids"), [("dense", np.arange(len(USUAL))), ("host", KEYS)])
def test_upserts_erasures_exclusions_and_within(store, local, table, ids):
    queries = USUAL[:2]
    best = np.concatenate(local.search(table, query=queries, top_k=6).ids)
    publish(store, {f"{table}/{n}": Table(np.ones((n, 1)), ids[:n]) for n in (9, len(ids) // 8)})
    upsert(store, {table: (np.r_[best[::2], ids[20:24]], USUAL[-10:] * 2)})
    local.tables(min_version=erase(store, table, best[1:4]))
    assert_exact(local, table, ids, Bag(table, [ids[30:33]]), 8, [best[-3:]])
    for count in 9, len(ids) // 8:
        assert_exact(local, table, ids[:count], queries, 10, within=f"{table}/{count}", metric="l2")


def test_more_queries_than_a_tile_and_more_keys_than_there_is_room_for(local, monkeypatch):
    monkeypatch.setattr(gpu, "_ROOM", 3)
    monkeypatch.setattr(gpu, "_LAUNCH_BYTES", 8 * 200)
    found = local.search("rising", query=np.r_[np.ones(65), -1][:, None], top_k=2)
    last = len(USUAL) - 1
    assert [each.tolist() for each in found.ids] == [[last, last - 1]] * 65 + [[0, 1]]
