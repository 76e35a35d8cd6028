"""`embank_server.open` reads as a client does, inside the test's own process."""

import asyncio
import dataclasses
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank_server
from embank import Client, EmbankError, Feature, InvalidRequest, Quantized, Unavailable
from embank.inputs.arrays import REPLY_DTYPES
from embank_server import StoreError, Table, erase, publish, upsert
from harness.servers import serve, wait_until
from tests.server.rpc import model, scores
from tests.support.manual import blocks


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    store, tables = tmp_path_factory.mktemp("open") / "store", model.TABLES.items()
    publish(store, {name: Table(t.values, keys=t.keys, format=t.format) for name, t in tables})
    with (
        serve(store) as server,
        Client(server.address) as client,
        embank_server.open(store) as local,
    ):
        yield local, client


def plain(value):
    """Comparable, and true to every byte."""
    if isinstance(value, Quantized):
        return [plain(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


def test_lookups_give_what_a_server_gives(both):
    rng = np.random.default_rng(0)
    for number in range(60):
        features = model.random_features(rng)
        bags, weights = model.random_bags(rng, features)
        options = {"weights": weights, "dtype": [*REPLY_DTYPES][number % 6], "report_missing": True}
        ours, theirs = (each.lookup(features, bags, **options) for each in both)
        assert plain(dict(ours)) == plain(dict(theirs))
        for name in [
            "version",
            "pooled",
            "shared_pooled",
            "lengths",
            "columns",
            "missing_counts",
            "missing_ids",
        ]:
            assert plain(getattr(ours, name)) == plain(getattr(theirs, name)), name


def test_so_do_scores_rows_and_tables(both):
    rng = np.random.default_rng(0)
    for _ in range(15):
        table, candidates, options = scores.random_score(rng)
        scores.assert_same_scores(*(each.score(table, candidates, **options) for each in both))
    local, client = both
    many = rng.integers(model.ROWS, size=300_000)  # More than a turn has room for.
    for ids in many, [3], []:
        assert plain(local.rows("uint4", ids)) == plain(client.rows("uint4", ids))
    assert local.tables() == client.tables()


@pytest.mark.parametrize(
    "call",
    [
        lambda it: it.rows("fp32", [model.ROWS]),
        lambda it: it.rows("absent", [1]),
        lambda it: it.rows("fp32", ["text"]),
        lambda it: it.lookup([Feature("fp32", output="padded")], {"fp32": [[1]]}),
        lambda it: it.score("fp32", [1], query=[1.0]),
    ],
)
def test_errors_are_those_of_the_sdk(both, call):
    errors = []
    for each in both:
        with pytest.raises(EmbankError) as caught:
            call(each)
        error = caught.value
        errors.append((type(error), str(error), error.code, error.reason, error.metadata))
    assert errors[0] == errors[1]


def test_threads_share_a_reader_and_each_keeps_its_own_rows(both):
    rows = model.TABLES["fp32"].rows
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda n: both[0].rows("fp32", [n % 50] * 999), range(400)))
    assert all((each == rows[n % 50]).all() for n, each in enumerate(found))


def test_it_follows_upserts_erasures_and_imports(tmp_path):
    publish(tmp_path, {"t": Table(np.eye(2), keys=[5, 6]), "other": Table(np.eye(2))})
    with embank_server.open(tmp_path, tables=["t"]) as local:
        assert list(local.tables()) == ["t"]
        version = upsert(tmp_path, {"t": ([7], [[3.0, 4.0]])})
        assert local.rows("t", [7], min_version=version).tolist() == [[3, 4]]
        assert local.rows("t", [7], version=version - 1, missing="zero").tolist() == [[0, 0]]
        erase(tmp_path, "t", [7])
        wait_until(lambda: not local.rows("t", [7], missing="zero").any())
        version = publish(tmp_path, {"t": Table(2 * np.eye(2), keys=[5, 6])}, replace=True)
        assert local.rows("t", [6], min_version=version).tolist() == [[0, 2]]
        with pytest.raises(Unavailable, match="was not reached"):
            local.rows("t", [6], min_version=version + 1, timeout_s=0.05)


def test_closing_ends_its_threads_and_frees_the_tables(tmp_path):
    publish(tmp_path, {"t": Table(np.eye(2))})
    before = set(threading.enumerate())
    local = embank_server.open(tmp_path)
    rows, snapshot = local.rows("t", [1]), weakref.ref(local._engine.versions.newest)
    local.close()
    wait_until(lambda: set(threading.enumerate()) <= before)
    gc.collect()
    assert (snapshot(), rows.tolist()) == (None, [[0, 1]])
    with pytest.raises(EmbankError, match="closed"):
        local.rows("t", [1])


def test_closing_ends_the_calls_that_wait(tmp_path):
    publish(tmp_path, {"t": Table(np.eye(2))})
    local = embank_server.open(tmp_path, timeout_s=20)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(local.rows, "t", [1], min_version=99)
        wait_until(lambda: asyncio.all_tasks(local._loop))
        local.close()
        with pytest.raises(EmbankError, match="closed"):
            waiting.result(10)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_told_to_open_it_again(tmp_path):
    publish(tmp_path, {"t": Table(np.eye(2))})
    with embank_server.open(tmp_path) as local:
        if not (child := os.fork()):
            try:
                local.rows("t", [1])
            except InvalidRequest as error:
                os._exit(7 if "open it again" in str(error) else 1)
            finally:
                os._exit(2)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert local.rows("t", [1]).tolist() == [[0, 1]]


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(StoreError, match=str(tmp_path)):
        embank_server.open(tmp_path)
    for options, message in [
        ({"device": "tpu"}, "'tpu' is not"),
        ({"tables": "t"}, "a list of globs"),
        ({"host_tables": ["t"]}, "apply to a GPU"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            embank_server.open(tmp_path, **options)


def test_the_manual(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    publish("store", {"movies": Table(np.eye(40))})
    exec(*blocks("in-process.md", "python"), {})
    assert capsys.readouterr().out == "(1, 40) 1\n"
