"""The router follows tables and shards that come and go."""

import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from embank import (
    Client,
    EmbankError,
    FailedPrecondition,
    Feature,
    InvalidRequest,
    NotFound,
    Unavailable,
)
from embank_server import Table, erase, publish
from embank_server.store.reader import Store
from embank_server.store.upkeep.copying import copy
from harness.servers import serve, wait_until
from tests.server.router.clusters import free_address, only, route


def filled(value, dim=2):
    return Table(np.full((3, dim), value, np.float32))


def pooled(client, *tables, **options):
    features = [Feature(table) for table in tables]
    return client.lookup(features, {table: [[1]] for table in tables}, **options).pooled[0].tolist()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("changes") / "store"
    publish(path, {"a": filled(1), "b": filled(2), "c": filled(3), "both": filled(4)})
    return path


@pytest.fixture(scope="module")
def shards(store):
    """Only the first takes writes."""
    with serve(store, *only("a*", "both"), "--allow-writes") as a, serve(store, *only("b*")) as b:
        yield a.address, b.address


@pytest.fixture(scope="module")
def client(shards):
    with (
        route(*shards, flags=["--allow-writes"]) as router,
        Client(router.address, max_retries=0) as connected,
    ):
        yield connected


def test_new_and_replaced_tables_are_served_at_once(store, client):
    version = publish(store, {"a1": filled(5), "b1": filled(6)})
    assert pooled(client, "b1", "a1", min_version=version) == [6, 6, 5, 5]
    version = publish(store, {"b1": filled(7, dim=3)}, replace=True, strict=False)
    assert pooled(client, "b1", "a1", min_version=version) == [7, 7, 7, 5, 5]


@pytest.mark.parametrize("dtype", ["fp32", "uint8"])
def test_replies_are_joined_in_the_shape_of_their_own_version(store, client, dtype):
    """The two tables on one shard swap their dims, so its reply keeps its size."""
    values = {f"b5{dtype}": 1, f"a5{dtype}": 2, f"b6{dtype}": 3}
    features = [Feature(name, output="sum") for name in values]
    features.append(Feature("rows", table=f"b5{dtype}", output="jagged"))

    def replace(*dims):
        tables = {name: filled(values[name], dim) for name, dim in zip(values, dims, strict=True)}
        return publish(store, tables, replace=True, strict=False)

    def assert_read(dims, **options):
        reply = client.lookup(features, {f.name: [[1]] for f in features}, dtype=dtype, **options)
        for feature, value, dim in zip(features, [1, 2, 3, 1], [*dims, dims[0]], strict=True):
            found = reply[feature.name]
            assert (found if dtype == "fp32" else found.dequantize()).tolist() == [[value] * dim]

    old = replace(2, 4, 3)
    assert_read([2, 4, 3], min_version=old)
    new = replace(3, 4, 2)
    assert_read([3, 4, 2], min_version=new)
    client.tables(min_version=new)  # Whichever the router has listed, one of these is the other.
    assert_read([2, 4, 3], version=old)
    assert_read([3, 4, 2], version=new)


def test_a_dropped_table_is_not_found(store, client):
    version = publish(store, {"b2": filled(5)})
    assert pooled(client, "a", "b2", min_version=version) == [1, 1, 5, 5]
    subprocess.run([sys.executable, "-m", "embank_server", "drop", store, "b2"], check=True)
    assert "b2" not in client.tables(min_version=version + 1)
    assert pooled(client, "a", "b2", version=version) == [1, 1, 5, 5]
    with pytest.raises(NotFound, match="no table 'b2'"):
        pooled(client, "a", "b2")


def test_a_table_that_no_shard_holds_is_not_found(client):
    with pytest.raises(NotFound, match="no table 'c'"):
        pooled(client, "a", "c")


def test_an_upsert_across_shards_is_one_commit(store, client):
    before = publish(store, {"a3": filled(0), "b3": filled(0)})
    for number in 1, 2:  # Each shard has its turn.
        rows = [1], [[float(number)] * 2]
        assert client.upsert({"a3": rows, "b3": rows}) == before + number
        assert pooled(client, "a3", "b3") == [number] * 4
    with pytest.raises(FailedPrecondition):
        client.upsert({"a3": rows, "b3": rows}, if_generation={"b3": 0})
    assert client.tables() and client.version == before + 2


def test_an_erasure_across_shards_is_one_commit(store, client):
    before = publish(store, {"a4": filled(1), "b4": filled(2), "b5": filled(3)})
    for number in 1, 2:  # Each shard has its turn.
        assert client.erase("?4", [1]) == before + number
        assert pooled(client, "a4", "b4", "b5") == [0, 0, 0, 0, 3, 3]
        assert pooled(client, "a4", "b4", version=before) == [0, 0, 0, 0]


@pytest.mark.slow
def test_a_reply_has_an_erasure_from_all_shards_or_from_none(store, shards, tmp_path):
    """One shard follows a copy of the store, so it lags until that is brought up to date."""
    before = publish(store, {"a6": filled(1), "c6": filled(2)})
    copy(Store(store), tmp_path / "copy")
    with (
        serve(tmp_path / "copy", *only("c*")) as lagging,
        route(shards[0], lagging.address) as router,
        Client(router.address, max_retries=0) as client,
        Client(shards[0]) as leading,
    ):
        assert pooled(client, "a6", "c6", min_version=before) == [1, 1, 2, 2]
        leading.tables(min_version=erase(store, "?6", [1]))
        for options in {"version": before}, {}:
            with pytest.raises(EmbankError, match=r"was not reached|[Dd]eadline"):
                pooled(client, "a6", "c6", timeout_s=0.5, **options)
        copy(Store(store), tmp_path / "copy")
        assert pooled(client, "a6", "c6") == [0] * 4
        with pytest.raises(InvalidRequest, match="feature 'c6': table 'c6' has integer ids"):
            client.lookup([Feature("a6"), Feature("c6")], {"a6": [[1]], "c6": [["1"]]})


@pytest.mark.slow
def test_a_shard_that_lags_goes_on_beside_erasures_from_other_tables(store, shards, tmp_path):
    before = publish(store, {"a7": filled(1), "c7": filled(2)})
    copy(Store(store), tmp_path / "copy")
    with (
        serve(tmp_path / "copy", *only("c*")) as lagging,
        route(shards[0], lagging.address) as router,
        Client(router.address, max_retries=0) as client,
    ):
        version = erase(store, "a7", [1])
        wait_until(lambda: router.metric("embank_shard_version", shard=shards[0]) == version)
        assert pooled(client, "c7") == pooled(client, "c7", version=before) == [2, 2]


@pytest.mark.parametrize("stream", [False, True])
def test_an_old_version_has_the_clients_own_erasure_at_once(store, client, stream):
    name = f"b8 {stream}"
    before = publish(store, {name: Table(np.ones((8, 2), np.float32))})
    with Client(client._endpoint.address, stream=stream) as own:
        own.tables(min_version=before)
        for id in range(4):
            own.erase(name, [id])
            assert not own.rows(name, [id], version=before).any()
        client.tables(min_version=client.erase(name, [7]))
        assert own.rows(name, [6, 7], version=before).tolist() == [[1, 1], [0, 0]]


def test_a_shard_that_is_down_fails_only_its_own_tables(store, shards):
    late = free_address()
    with route(late, shards[0]) as router, Client(router.address, max_retries=0) as client:
        assert pooled(client, "a") == [1, 1]
        assert router.metric("embank_shard_up", shard=late) == 0
        with pytest.raises(Unavailable, match=f"table 'c', and shard {late} has no live replica"):
            pooled(client, "a", "c")

        with ExitStack() as stack:
            shard = stack.enter_context(serve(store, *only("c", "both"), "--listen", late))
            wait_until(lambda: router.metric("embank_shard_tables", shard=late) == 2)
            assert pooled(client, "a", "c") == [1, 1, 3, 3]
            assert pooled(client, "both") == [4, 4]
            assert shard.metric("embank_ids_total", table="both") > 0
            shard.process.kill()

        assert pooled(client, "both") == [4, 4]  # From the other shard that holds it.
        for call in lambda: pooled(client, "a", "c"), client.tables:
            with pytest.raises(Unavailable, match=f"shard {late} has no live replica"):
                call()
