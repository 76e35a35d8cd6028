"""A search returns what `score` does over all ids, bit for bit."""

from functools import partial

import faiss
import numpy as np
import pytest

import embank_server
from embank import Bag, Hashed, InvalidRequest, NotFound, StringIds, hash_id
from embank_kernels.formats import FORMATS
from embank_server import Table, erase, publish, upsert
from tests.server.search.oracle import METRICS, assert_exact, awkward_queries, awkward_rows

DIMS = 1, 7, 64, 131
KEYS = np.random.default_rng(0).integers(-(2**63), 2**63, 40_000)
LARGE = np.random.default_rng(1).standard_normal((40_000, 64), np.float32)
SHAPES = {"dense": (None, 1), "keyed": (KEYS, 1), "dense/5": (None, 5), "keyed/5": (KEYS, 5)}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("search") / "store", np.random.default_rng(2)
    tables = {name: Table(LARGE, keys, "uint8", partitions=n) for name, (keys, n) in SHAPES.items()}
    for format in FORMATS:
        for dim in DIMS:
            rows = awkward_rows(rng, 3000, dim, largest=1e3 if format == "fp16" else 1e30)
            tables[f"{format}/{dim}/awkward"] = Table(rows, format=format)
            tables[f"{format}/{dim}/usual"] = Table(rng.standard_normal((3000, dim)), format=format)
    tables["named"] = Table(np.eye(3), keys=["a", "b", "c"])
    publish(path, tables)
    return path


@pytest.fixture(scope="module")
def local(store):
    with embank_server.open(store) as opened:
        yield opened


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_dim_and_metric(local, format):
    rng = np.random.default_rng(3)
    for table in (f"{format}/{dim}/{kind}" for dim in DIMS for kind in ("awkward", "usual")):
        queries = awkward_queries(rng, local.rows(table, [0, 1]))
        for metric, top_k in ((each, k) for each in METRICS for k in (1, 20, 700)):
            assert_exact(local, table, range(3000), queries, top_k, metric=metric)


@pytest.mark.parametrize("metric", METRICS)
def test_it_finds_what_faiss_does(local, metric):
    rows, queries = local.rows("dense", range(len(LARGE))), LARGE[:8] + 0.5
    found = local.search("dense", query=queries, top_k=100, metric=metric)
    if metric == "cosine":
        faiss.normalize_L2(rows)
        faiss.normalize_L2(queries)
    kind = faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT
    values, ids = faiss.knn(queries, rows, 100, kind)
    np.testing.assert_allclose(found.values, np.sqrt(values) if metric == "l2" else values, 1e-4)
    assert [set(each) for each in found.ids] == [set(each) for each in ids]


@pytest.mark.parametrize("table", SHAPES)
def test_upserts_deletes_erasures_and_within_at_every_version(store, local, table):
    rng, keys = np.random.default_rng(4), SHAPES[table][0]
    ids = np.arange(len(LARGE)) if keys is None else np.concatenate([keys, np.arange(50)])
    queries = np.concatenate([LARGE[:4], np.zeros((1, 64), np.float32)])
    stocks = {f"few/{table}": ids[:500].copy(), f"most/{table}": ids[::2].copy()}
    versions = [publish(store, {n: Table(np.ones((len(k), 1)), k) for n, k in stocks.items()})]

    def best():
        found = local.search(table, query=queries, top_k=30, min_version=versions[-1])
        return np.unique(np.concatenate(found.ids))

    for _ in range(2):  # The best rows become poor ones, and others become the best.
        changed = np.union1d(best()[::2], rng.choice(ids, 2000))
        rows = rng.standard_normal((len(changed), 64))
        versions.append(upsert(store, {table: (changed, rows)}))
    if keys is not None:
        versions.append(upsert(store, delete={table: best()[::3]}))
    for name, own in stocks.items():  # One is written twice, one comes, and one goes.
        written = {name: ([own[1], ids[-1]], np.ones((2, 1)))}
        upsert(store, written)
        versions.append(upsert(store, written, delete={name: own[:1]}))
        own[0] = ids[-1]
    erased = best()[::4]
    local.tables(min_version=erase(store, table, erased))

    for version in versions[0], versions[1], None:
        for metric in METRICS:
            found = assert_exact(local, table, ids, queries, 50, metric=metric, version=version)
            assert not np.isin(found.ids, erased).any()
    exclude = [each[::2] for each in found.ids]
    assert_exact(local, table, ids, queries, 50, exclude, metric="l2")
    for name, own in stocks.items():
        for top_k in 50, 10_000:
            assert_exact(local, table, own, queries, top_k, exclude, within=name)


def test_queries_are_pooled_as_for_a_score(local):
    history, table = [[1, 2, 9999], [], [5]], "uint8/64/usual"
    for pool in "sum", "mean", "max":
        query = Bag("fp16/64/usual", history, pool, missing="skip")
        assert assert_exact(local, table, range(3000), query, 10, history).missing_counts["query"]
    with pytest.raises(InvalidRequest, match="more than fp32 can hold"):
        local.search(table, query=Bag(table, [1] * 50, weights=[3e38] * 50), top_k=1)
    with pytest.raises(NotFound, match="id 9999 is not in table"):
        local.search(table, query=Bag(table, [9999]), top_k=1)


def test_more_queries_than_one_scan_takes(local):
    exclude = [[each] for each in range(150)]
    assert_exact(local, "uint4/64/usual", range(3000), LARGE[:150], 5, exclude)
    assert_exact(local, "uint4/64/usual", range(3000), LARGE[:30], 10_000)
    assert local.search("uint4/64/usual", query=LARGE[:0], top_k=5).ids == []


def test_string_ids_come_back_as_hashes_that_the_sdk_maps(local):
    found = local.search("named", query=[1, 2, 3], top_k=5, exclude=["b"])
    assert found.values.tolist() == [3, 1]
    assert StringIds(["a", "b", "c"]).of(found.ids) == ["c", "a"]
    assert StringIds(["c"]).of([found.ids, found.ids[:1]]) == [["c", None], ["c"]]


def test_the_ids_to_exclude_are_of_the_tables_kind(local):
    search, [a, c] = partial(local.search, "named", top_k=1), map(hash_id, "ac")
    assert search(query=[3, 1, 2], exclude=Hashed([a])).ids.tolist() == [c]
    assert search(query=[3, 1, 2], exclude={"a"}).ids.tolist() == [c]
    assert np.ravel(search(query=[[3, 1, 2]] * 2, exclude=[{"a"}, set()]).ids).tolist() == [c, a]
    best = search(query=[[3, 1, 2], [2, 1, 3]]).ids
    for exclude in Hashed(best), [Hashed(best[0]), ["c"]]:
        assert np.ravel(search(query=[[3, 1, 2], [2, 1, 3]], exclude=exclude).ids).tolist() == [
            c,
            a,
        ]
    with pytest.raises(InvalidRequest, match=r"has string ids.*Hashed\(ids\)"):
        search(query=[3, 1, 2], exclude=[12])
    with pytest.raises(InvalidRequest, match="mixes strings and integers"):
        search(query=[[3, 1, 2]] * 2, exclude=[["a"], [12]])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"top_k": 10_001}, "top_k is 10,001, over the limit of 10,000"),
        ({"top_k": None}, "needs top_k"),
        ({"top_k": 0}, "top_k"),
        ({"query": [1, 2]}, "queries has 2 values and needs 64"),
        ({"query": [np.nan] * 64}, "not a finite number"),
        ({"query": Bag("named", ["a"])}, "has dim 3"),
        ({"exclude": [[1], [2]]}, "exclude is 2 lists of ids, but query is a single query"),
        ({"exclude": ["a"]}, "has integer ids, and these are strings"),
        ({"within": "named"}, "one has string ids and the other integers"),
        ({"within": ""}, "within is ''"),
        ({"within": "nothing"}, "no table 'nothing'"),
    ],
)
def test_a_bad_request_names_its_cause(local, options, words):
    with pytest.raises((InvalidRequest, NotFound), match=words):
        local.search("dense", **{"query": LARGE[0], "top_k": 5} | options)
