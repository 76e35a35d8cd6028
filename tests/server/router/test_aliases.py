"""Reads through an alias: on a server, in the caller's process, and through a router."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import embank_server
from embank import Client, DeadlineExceeded, Feature, InvalidRequest, NotFound, Unavailable
from embank.cli import main
from embank.v1.table_pb2 import ListTablesRequest
from embank_server import Table, alias, erase, publish
from embank_server.store.log.publishing import drop
from embank_server.store.reader import Store
from harness.raw import connect, failure, lookup_request
from harness.servers import serve
from tests.server.access.files import caller, replace
from tests.server.access.test_served import bearer
from tests.server.router.clusters import only, route

NAMES = (f"live{number}/" for number in itertools.count())
FRONTS = "server", "local", "router"


def filled(value, dim=2, rows=8, **options):
    return Table(np.full((rows, dim), value, np.float32), **options)


def read(client, *tables, **options):
    """The version, and the first value of each table's row."""
    features, bags = [Feature(name) for name in tables], {name: [[1]] for name in tables}
    reply = client.lookup(features, bags, **options)
    return reply.version, [reply[name][0, 0].item() for name in tables]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Of the two shards, one has every table "a", and the other every "b". Only the router and the
    whole server know the callers."""
    folder = tmp_path_factory.mktemp("aliases")
    store, days = folder / "store", {"mon/": 1, "tue/": 2, "secret/": 3}
    tables = {day + name: filled(value) for day, value in days.items() for name in "ab"}
    tables["mon/split"] = filled(1, partitions=2)
    tables["tue/split"] = filled(2, keys=np.arange(8), partitions=4)
    publish(store, tables)
    ranker = caller("ranker", read=["mon/*", "tue/*", "live*"], write=["live*"])
    access = "--access", replace(folder / "access.toml", ranker, caller("all", read=["*"]))
    with ExitStack() as stack:
        enter = stack.enter_context
        shards = [
            enter(serve(store, *only(glob, "*/split"), "--partition", f"{at}/2", *room))
            for at, (glob, room) in enumerate([("*/a", ()), ("*/b", ("--max-table-bytes", 10**5))])
        ]
        fronts = {
            "server": enter(serve(store, *access, "--allow-writes")),
            "router": enter(route(*(each.address for each in shards), flags=access)),
        }

        def client(front, name="ranker"):
            if front == "local":
                return embank_server.open(store)
            address = fronts[front].address
            return Client(address, token=f"{name}-secret", timeout_s=30, max_retries=0)

        yield SimpleNamespace(store=store, client=client, shards=shards, **fronts)


@pytest.mark.parametrize("front", FRONTS)
def test_a_prefix_switches_in_one_version(cluster, front):
    live = next(NAMES)
    with cluster.client(front) as client:
        for names in [f"{live}a", f"{live}b"], [f"{live}split", f"{live}b"], [f"{live}b"]:
            first = alias(cluster.store, live, "mon/", force=True)
            assert read(client, *names, min_version=first) == (first, [1] * len(names))
            second = alias(cluster.store, live, "tue/", force=True)
            assert read(client, *names, min_version=second) == (second, [2] * len(names))
            assert read(client, *names, version=first) == (first, [1] * len(names))
        listed = client.tables()
        assert listed[f"{live}split"] is listed["tue/split"]
        removed = alias(cluster.store, live, None)
        with pytest.raises(NotFound, match=f"no table '{live}a'"):
            read(client, f"{live}a", min_version=removed)
        assert read(client, f"{live}b", version=second) == (second, [2])


@pytest.mark.parametrize("front", FRONTS)
def test_a_reply_reads_one_version_of_the_aliases(cluster, front):
    live = next(NAMES)
    values = {(first := alias(cluster.store, live, "mon/")): 1}

    def flip():
        for day, value in [("tue/", 2), ("mon/", 1)] * 5:
            values[version := alias(cluster.store, live, day, force=True)] = value
            read(client, f"{live}a", min_version=version)

    with cluster.client(front) as client, ThreadPoolExecutor(1) as thread:
        replies, flipping = [], thread.submit(flip)
        for names in itertools.cycle([("a", "b"), ("a", "split")]):
            replies.append(read(client, *(live + name for name in names), min_version=first))
            if flipping.done():
                break
        flipping.result()
    assert replies == [(version, [values[version]] * 2) for version, _ in replies]


def test_an_alias_moves_to_another_shard(cluster):
    name = f"{next(NAMES)}t"
    with cluster.client("router") as client:
        for target, value in ("mon/a", 1), ("tue/b", 2), ("mon/split", 1), ("tue/a", 2):
            version = alias(cluster.store, name, target, force=True)
            assert read(client, name, min_version=version) == (version, [value])


@pytest.mark.parametrize("front", ["server", "router"])
def test_an_alias_widens_no_right(cluster, front):
    live, name = next(NAMES), f"other-{front}"
    with cluster.client(front) as ranker, cluster.client(front, "all") as admin:
        version = alias(cluster.store, name, "mon/a")
        assert read(ranker, name, min_version=version)[1] == [1]  # No glob matches this name.
        assert read(ranker, f"{live}a", min_version=alias(cluster.store, live, "mon/"))[1] == [1]
        hidden = alias(cluster.store, live, "secret/", force=True)
        with pytest.raises(NotFound, match=f"no table '{live}a' is served here"):
            read(ranker, f"{live}a", min_version=hidden)  # The router's map still says mon/.
        assert read(admin, f"{live}a", min_version=hidden)[1] == [3]
        with connect(getattr(cluster, front).address) as stub:
            listing = stub.ListTables(ListTablesRequest(), metadata=bearer("ranker"))
        assert listing.aliases[name] == "mon/a"
        assert "secret" not in str(listing)
        assert read(ranker, f"{live}a", min_version=alias(cluster.store, live, "tue/"))[1] == [2]
        with pytest.raises(NotFound):
            read(ranker, f"{live}a", version=hidden)


def test_a_table_that_becomes_an_alias_widens_no_right(cluster):
    name = f"{next(NAMES)}a"
    with cluster.client("router") as ranker:
        assert read(ranker, name, min_version=publish(cluster.store, {name: filled(9)}))[1] == [9]
        drop(Store(cluster.store), [name])
        with pytest.raises(NotFound):
            read(ranker, name, min_version=alias(cluster.store, name, "secret/a"))


def test_a_guess_at_a_hidden_target_learns_nothing(cluster):
    version = alias(cluster.store, name := f"{next(NAMES)}a", "secret/a")

    def guess(front, real_table, who="ranker"):
        features = [{"name": "f", "table": name, "real_table": real_table}]
        request = lookup_request(features, [1], [1], min_version=version)
        with connect(front.address) as stub:
            return failure(stub.Lookup, request, metadata=bearer(who))

    assert guess(cluster.server, "secret/a") == guess(cluster.server, "secret/b")
    assert guess(cluster.server, "secret/b", "all").reason == "ALIAS_MOVED"
    assert guess(cluster.router, "secret/a", "all").reason == "INVALID_REQUEST"


def test_writes_and_erasures_go_by_the_real_table(cluster):
    alias(cluster.store, live := next(NAMES), "tue/")
    with cluster.client("server") as client:
        with pytest.raises(InvalidRequest, match="goes through an alias"):
            client.upsert({f"{live}a": ([1], [[9.0, 9.0]])})
        with pytest.raises(InvalidRequest, match="goes through an alias"):
            client.erase(f"{live}*", [5], ahead=True)
    version = erase(cluster.store, "tue/split", [5])
    for front in FRONTS:
        with cluster.client(front) as client:
            rows = client.rows(f"{live}split", [4, 5], missing="zero", min_version=version)
            assert rows[:, 0].tolist() == [2, 0]


def test_the_tables_command_shows_the_aliases(cluster):
    with Client(cluster.shards[0].address) as client:
        client.tables(min_version=alias(cluster.store, "shown", "mon/a"))
    output = CliRunner().invoke(main, ["tables", cluster.shards[0].address]).output
    assert "shown -> mon/a" in output.splitlines()


def test_while_a_shard_cannot_load_the_new_tables_the_old_ones_are_read(cluster):
    """It leaves that shard behind, so it comes last."""
    live = next(NAMES)
    names = f"{live}a", f"{live}b"
    with cluster.client("router") as client, Client(cluster.shards[0].address) as ahead:
        late = {f"{next(NAMES)}t": target for target in ("tue/b", "tue/new/b")}
        for name in late:
            alias(cluster.store, name, "mon/a")
        before = alias(cluster.store, live, "mon/")
        assert read(client, *names, min_version=before) == (before, [1, 1])
        publish(cluster.store, {"tue/new/a": filled(4), "tue/new/b": filled(4, rows=10**5)})
        for name, target in late.items():
            alias(cluster.store, name, target, force=True)
        moved = alias(cluster.store, live, "tue/new/", force=True)
        ahead.tables(min_version=moved)
        assert read(client, *names) == (before, [1, 1])
        assert read(client, names[1]) == (before, [1])
        assert read(client, names[0]) == (moved, [4])
    for name in late:  # Only the shard that lags has their targets. They are late, not unknown.
        with cluster.client("router") as client, pytest.raises((Unavailable, DeadlineExceeded)):
            read(client, name, timeout_s=0.5)
