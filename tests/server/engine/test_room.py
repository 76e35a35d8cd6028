"""Upserts that would grow a table past --max-table-bytes cost no other table."""

import numpy as np
import pytest

from embank import Client, EmbankError
from embank_server import Table, publish, upsert
from embank_server.store.reader import Store
from embank_server.store.upkeep.compaction import compact
from harness.servers import serve, wait_until
from tests.server.engine.test_unloadable import check_refused, filled, read
from tests.server.router.clusters import route

LIMIT = "--max-table-bytes", 32_000  # For 1,000 keyed rows, of which upserts may fill 900.


def rows(first, end, value=1.0):
    return {"hog": (np.arange(first, end), np.full((end - first, 2), value, np.float32))}


@pytest.fixture
def store(tmp_path):
    publish(tmp_path, {"hog": filled(0, keys=range(4))})
    publish(tmp_path, {"other": filled(2)})  # As large as one keyed row.
    return Store(tmp_path)


def check_no_room(client, tables):
    with pytest.raises(EmbankError, match=r"ids in table 'hog'.*--max-table-bytes") as raised:
        client.upsert(tables)
    assert raised.value.reason == "OUT_OF_SPACE"


def test_a_server_refuses_only_the_ids_that_do_not_fit(store):
    with serve(store.path, "--allow-writes", *LIMIT) as server, Client(server.address) as client:
        client.upsert(rows(0, 899))
        client.upsert(rows(0, 899, 3.0))
        check_no_room(client, rows(0, 900))
        assert store.head() == 4
        client.upsert({"other": ([0], [[4.0, 4.0]])}, delete={"hog": [0]})
        client.upsert(rows(899, 900))
        compact(store)
        assert read(client, "new", min_version=publish(store.path, {"new": filled(5, 400)})) == 5
        assert read(client, "hog", 1) == 3
    assert "ERROR" not in server.log()


def test_a_table_that_hardly_grows_goes_on_beside_one_that_has_filled_the_room(store):
    publish(store.path, {"modest": filled(0, keys=range(4))})
    with serve(store.path, "--allow-writes", *LIMIT) as server, Client(server.address) as client:
        client.upsert(rows(0, 895))
        check_no_room(client, rows(895, 896))
        client.upsert({"modest": rows(0, 14)["hog"]})
        with pytest.raises(EmbankError, match="ids in table 'modest'"):
            client.upsert({"modest": rows(14, 15)["hog"]})


@pytest.mark.slow
def test_a_router_sends_an_upsert_to_the_shard_that_can_tell(store):
    with (
        serve(store.path, "--allow-writes", "--tables", "other") as first,
        serve(store.path, "--allow-writes", "--tables", "hog", *LIMIT) as second,
        route(first.address, second.address, flags=["--allow-writes"]) as router,
        Client(router.address) as client,
    ):
        for _ in range(2):
            check_no_room(client, rows(0, 901) | {"other": ([0], [[4.0, 4.0]])})


def test_a_table_that_a_direct_writer_grows_too_far_is_left_out_alone(store):
    with serve(store.path, *LIMIT) as server, Client(server.address) as client:
        upsert(store.path, rows(0, 3000))
        compact(store)
        version = publish(store.path, {"new": Table(np.full((400, 2), 5, np.float32))})
        assert read(client, "new", min_version=version) == 5
        wait_until(lambda: server.metric("embank_table_unloadable", table="hog"))
    with serve(store.path, "--allow-writes", *LIMIT) as server, Client(server.address) as client:
        assert (read(client, "other"), read(client, "new")) == (2, 5)
        check_refused(read(client, "hog"), "hog", "OUT_OF_SPACE", "--max-table-bytes")
        check_no_room(client, rows(3000, 3001))
        client.upsert({}, delete={"hog": range(1, 3000)})
        compact(store)
        wait_until(lambda: read(client, "hog") == 1)
