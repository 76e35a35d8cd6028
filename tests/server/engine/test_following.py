"""A running server beside a store that changes. Each test has tables of its own."""

import numpy as np
import pytest

from embank import Client, EmbankError, FailedPrecondition, Feature, InvalidRequest, NotFound
from embank_server import Table, publish, upsert
from embank_server.engine.devices.cpu import CpuDevice
from embank_server.engine.following.loader import Loader
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.engine.tables.versions import Versions
from embank_server.store.log.publishing import drop
from embank_server.store.reader import Store
from embank_server.store.upkeep.compaction import compact
from harness.servers import serve, wait_until


def filled(value, rows=4, dim=2, **options):
    return Table(np.full((rows, dim), value, np.float32), **options)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("following") / "store"
    publish(path, {"elsewhere": filled(0)})
    return path


@pytest.fixture(scope="module")
def server(store):
    with serve(store, "--allow-writes", "--tables", "t/*", "--max-table-bytes", 10**7) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.address, timeout_s=60, max_retries=0) as connected:
        yield connected


def value(client, table, **options):
    return client.rows(table, [0], **options)[0, 0]


def test_a_glob_that_matches_no_table_is_warned_of(server):
    assert "--tables 't/*' matches no table yet" in server.log()


def test_a_commit_is_picked_up_unasked_and_a_plan_follows_its_table(server, store, client):
    for number, table in enumerate([filled(0), filled(1, dim=5, format="uint4")]):
        version = publish(store, {"t/swapped": table}, replace=True, strict=False)
        wait_until(lambda v=version: server.metric("embank_store_version") == v)
        assert client.rows("t/swapped", [3]).tolist() == [[number] * (2, 5)[number]]
    assert server.metric("embank_ids_total", table="t/swapped") == 2
    version = drop(Store(store), ["t/swapped"])
    with pytest.raises(NotFound):
        value(client, "t/swapped", min_version=version)
    assert not any(each.labels.get("table") == "t/swapped" for each in server.samples())


def test_only_the_named_tables_are_loaded_but_any_can_be_written(client):
    client.upsert({"elsewhere": ([0], [[1.0, 1.0]])})
    assert "elsewhere" not in client.tables()


@pytest.fixture
def whole_client(store):
    """Of a server without --tables. A shard would hold a version for as long as it is read."""
    with serve(store, "--allow-writes") as running, Client(running.address) as connected:
        yield connected


@pytest.mark.slow
def test_superseded_versions_stay_readable_and_then_expire(store, whole_client):
    client = whole_client
    first = publish(store, {"t/history": filled(0)})
    versions = [first, *(client.upsert({"t/history": ([0], [[n, n]])}) for n in (1.0, 2.0))]
    versions.append(publish(store, {"t/history": filled(3)}, replace=True, strict=False))
    for number, version in reversed(list(enumerate(versions))):
        assert value(client, "t/history", version=version) == number

    def expired():
        try:
            assert value(client, "t/history", version=first) == 0
        except FailedPrecondition as error:
            return error

    error = wait_until(expired)
    assert (error.reason, error.metadata) == ("VERSION_EXPIRED", {"version": str(versions[-1])})


def test_a_version_that_never_comes_is_named_before_the_deadline(client):
    with pytest.raises(EmbankError, match="version 99999 was not reached") as raised:
        client.tables(min_version=99_999, timeout_s=1.5)
    assert raised.value.reason == "VERSION_NOT_REACHED"


def test_keys_come_and_go_while_the_update_index_grows(server, store, client):
    rng = np.random.default_rng(0)
    universe = rng.integers(-(2**63), 2**63, 3000)
    model = dict.fromkeys(universe[:500].tolist(), -1.0)
    publish(store, {"t/keyed": filled(-1, 500, 1, keys=universe[:500])})
    feature = Feature("t/keyed", output="jagged", missing="zero")
    history = []
    for step in range(1, 13):
        picked = rng.choice(universe, step * 50, replace=False)
        written, deleted = picked[: step * 30], picked[step * 30 :]
        vectors = np.full((len(written), 1), step, np.float32)
        version = client.upsert({"t/keyed": (written, vectors)}, delete={"t/keyed": deleted})
        model |= dict.fromkeys(written.tolist(), step)
        model = {id: row for id, row in model.items() if id not in set(deleted.tolist())}
        history.append((version, [model.get(id, 0) for id in universe.tolist()]))
        for version, rows in history[-2:]:
            reply = client.lookup([feature], {"t/keyed": [universe]}, version=version)
            assert reply["t/keyed"][:, 0].tolist() == rows
            assert reply.missing_counts["t/keyed"] == rows.count(0)
    info = client.tables(sample_ids=10_000)["t/keyed"]
    assert info.rows == len(model)
    assert sorted(info.sample_ids.tolist()) == sorted(model)
    assert len(client.tables(sample_ids=7)["t/keyed"].sample_ids) == 7


def test_compaction_frees_the_update_area_and_changes_no_answer(server, store, client):
    generation = publish(store, {"t/compacted": filled(0, rows=5000)})
    before = server.metric("embank_table_updated_timestamp_seconds", table="t/compacted")
    client.upsert({"t/compacted": (np.arange(5000), np.ones((5000, 2), np.float32))})
    assert value(client, "t/compacted") == 1
    loaded = server.metric("embank_table_update_bytes", table="t/compacted")
    assert server.metric("embank_table_updated_timestamp_seconds", table="t/compacted") > before
    compact(Store(store))
    client.upsert({"t/compacted": ([1], [[2.0, 2.0]])})
    wait_until(lambda: server.metric("embank_table_update_bytes", table="t/compacted") < loaded / 4)
    assert client.rows("t/compacted", [0, 1, 4999])[:, 0].tolist() == [1, 2, 1]
    assert client.tables()["t/compacted"].generation == generation


def test_a_bad_upsert_writes_nothing(store, client):
    generation = publish(store, {"t/a": filled(0), "t/b": filled(0)})
    good = ([0], [[1.0, 1.0]])
    with pytest.raises(InvalidRequest, match="t/b"):
        client.upsert({"t/a": good, "t/b": ([0], [[np.nan, 1.0]])})
    with pytest.raises(NotFound):
        client.upsert({"t/a": good, "t/c": good})
    with pytest.raises(FailedPrecondition):
        client.upsert({"t/a": good}, if_generation={"t/a": generation - 1})
    assert Store(store).head() == generation


def test_a_version_that_does_not_fit_leaves_the_old_one_serving(server, store, client):
    good = publish(store, {"t/grown": filled(1)})
    assert value(client, "t/grown", min_version=good) == 1
    failures = server.metric("embank_reload_failures_total")
    publish(store, {"t/grown": filled(2, rows=2_000_000)}, replace=True, strict=False)
    upsert(store, {"t/grown": ([0], [[3.0, 3.0]])})
    wait_until(lambda: server.metric("embank_store_lag_versions") == 2)
    wait_until(lambda: server.metric("embank_reload_failures_total") > failures)
    assert server.metric("embank_store_lag_seconds") > 0
    assert value(client, "t/grown") == 1
    assert server.metric("embank_table_unloadable", table="t/grown") == 1
    with pytest.raises(EmbankError, match=r"'t/grown' is in the way.*--max-table-bytes") as raised:
        client.tables(min_version=good + 2, timeout_s=1.5)
    assert (raised.value.reason, raised.value.metadata["table"]) == (
        "VERSION_NOT_REACHED",
        "t/grown",
    )
    wait_until(lambda: "raise --max-table-bytes; still serving" in server.log())
    mended = publish(store, {"t/grown": filled(4)}, replace=True, strict=False)
    assert value(client, "t/grown", min_version=mended) == 4
    wait_until(lambda: server.metric("embank_store_lag_seconds") == 0)
    wait_until(lambda: server.metric("embank_table_unloadable") == 0)


def test_upserts_to_other_tables_leave_no_copy_of_what_describes_them_all(store):
    device, versions = CpuDevice(), Versions(None)
    version = publish(store, {f"many/{number}": filled(0) for number in range(20)})
    state, loader = Store(store).state(version), Loader(device, [], None)
    versions.publish(Snapshot(version, loader.load(state, state.tables, {})))
    for number in range(20):
        commit = state.store.commit(upsert(store, {f"many/{number}": ([0], [[1.0, 1.0]])}))
        versions.publish_upsert(commit.version, loader.apply(commit, versions.newest.tables), 0)
    readable = [versions.find(each, 0) for each in range(version, version + 21)]
    assert [each.version for each in readable] == list(range(version, version + 21))
    assert len({(id(each.tables), id(each.descriptors)) for each in readable}) == 1
