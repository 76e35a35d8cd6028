"""Erasure under running servers."""

import math
from functools import partial

import numpy as np
import pytest

from embank import (
    Bag,
    Batch,
    Client,
    DeadlineExceeded,
    EmbankError,
    Feature,
    Hashed,
    InvalidRequest,
    NotFound,
    hash_id,
)
from embank_server import Table, erase, publish
from embank_server.engine.following import follower, served
from embank_server.engine.following.loader import Loader
from embank_server.store.log.history import DAY_S, Retention
from embank_server.store.log.rollback import rollback
from embank_server.store.log.transaction import transact
from embank_server.store.reader import Store
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.pruning import save_retention
from harness.servers import serve, wait_until
from tests.server.store.contents import files, put, vectors
from tests.server.store.erasure.following import Following, rows_in

ROOM_BYTES = 1 << 20


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("erasure") / "store"
    publish(path, {"other": Table(vectors(1))})
    return Store(path)


@pytest.fixture(scope="module")
def server(store):
    with serve(store.path, "--allow-writes", "--max-table-bytes", ROOM_BYTES) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.address, timeout_s=60, max_retries=0) as connected:
        yield connected


def read(client, table, ids, **options):
    """Each row's value, or None."""
    features = [Feature(table, output="jagged", missing="skip")]
    found = client.lookup(features, {table: [[id] for id in ids]}, **options)
    values = iter(found[table][:, 0].tolist())
    return [next(values) if length else None for length in found.lengths[table]]


def test_erased_ids_are_missing_in_every_version_that_a_server_has(server, store, client):
    tables = {"a/keyed": Table(vectors(1, 2), keys=[1, 2]), "a/dense": Table(vectors(5, 6, 7, 8))}
    first = publish(store.path, tables)
    before = client.upsert({name: ([3], vectors(3)) for name in tables})
    client.upsert({}, delete={"a/keyed": [3]})
    assert read(client, "a/keyed", [1, 2, 3], version=before) == [1, 2, 3]

    def check(version, keyed=(None, 2, None), dense=(5, None, 7, None)):
        assert read(client, "a/keyed", [1, 2, 3], version=version) == [*keyed]
        assert read(client, "a/dense", range(4), version=version) == [*dense]

    for version in erase(store.path, "a/*", [1, 3, 99]), before, first:
        check(version)
    assert [client.tables()[name].rows for name in tables] == [1, 4]
    check(client.upsert({name: ([1, 3], vectors(9, 9)) for name in tables}))
    assert server.metric("embank_erased_writes_total", table="a/keyed") == 2
    check(rollback(store, before))
    check(publish(store.path, tables, replace=True, strict=False))
    check(erase(store.path, "a/*", [1], lift=True))
    lifted = {"keyed": (4, 2, None), "dense": (5, 4, 7, None)}
    written = client.upsert({name: ([1, 3], vectors(4, 4)) for name in tables})
    check(written, **lifted)
    check(rollback(store, written), **lifted)
    check(compact(store), **lifted)


def test_a_reply_is_all_before_an_erasure_or_all_after(tmp_path):
    """A batch keeps its snapshot, so an erasure must leave that as it is."""
    publish(tmp_path, {name: Table(vectors(1, 2), keys=[1, 2]) for name in "ab"})
    put(Store(tmp_path), "a", {1: 3})
    server, ids_of = Following(tmp_path), {"a": [1, 2], "b": [1, 2]}
    running = server.versions.newest
    erase(tmp_path, "*", [1, 2])
    assert server.contents(ids_of) == {"a": {}, "b": {}}
    assert rows_in(running, ids_of) == {"a": {1: 3, 2: 2}, "b": {1: 1, 2: 2}}
    assert rows_in(server.versions.find(running.version, 0), ids_of) == {"a": {}, "b": {}}


@pytest.mark.parametrize("after_looks", range(3))
def test_a_row_that_is_written_and_erased_while_a_server_starts_is_not_served(place, after_looks):
    def meanwhile():
        put(Store(place), "t", {7: 7})
        erase(place, "t", [7])

    publish(place, {"t": Table(vectors(1), keys=[1])})
    assert Following(place, meanwhile, after_looks).contents({"t": [1, 7]}) == {"t": {1: 1}}


def test_an_erasure_does_not_wait_for_an_import_to_load(place, monkeypatch):
    """What comes between the two must not bring the row back, at any version."""

    def users(*numbers):
        return Table(vectors(*numbers), keys=[7, 8])

    def load_slowly(*arguments):
        monkeypatch.undo()
        put(store, "kept", {7: 3, 8: 4})
        erase(place, "*", [99])
        publish(place, {"late": users(5, 6)})
        erase(place, "*", [7])
        wait_until(lambda: rows_in(versions.newest, {"kept": [7, 8]}) == {"kept": {8: 2}})
        assert versions.newest.version == 1
        erase(place, "*", [7], lift=True)
        put(store, "kept", {7: 9})
        return load(*arguments)

    def note():
        advance()
        seen[versions.newest.version] = rows_in(
            versions.newest, dict.fromkeys(versions.newest.tables, (7, 8))
        )

    publish(place, {"kept": users(1, 2)})
    store, following, load, seen = Store(place), Following(place), Loader.load, {}
    versions, advance = following.versions, following.versions._advance
    publish(place, {"new": users(1, 2)})
    monkeypatch.setattr(Loader, "load", load_slowly)
    versions._advance = note
    for _ in range(2):
        following.contents({})
    assert seen[2] == {"kept": {8: 2}, "new": {8: 2}}
    assert seen[3] == seen[4] == {"kept": {8: 4}, "new": {8: 2}}
    assert seen[5] == seen[6] == seen[7] == {"kept": {8: 4}, "new": {8: 2}, "late": {8: 6}}
    assert seen[8]["kept"] == {7: 9, 8: 4}


def test_an_erasure_does_not_wait_for_the_next_try_at_a_table_that_failed(tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    publish(tmp_path, {"t": Table(vectors(1, 2), keys=[7, 8])})
    following = Following(tmp_path)
    monkeypatch.setattr(Loader, "load", fail)
    monkeypatch.setattr(follower, "retry_at", lambda _: math.inf)
    publish(tmp_path, {"large": Table(vectors(1))})
    for id, left in (7, {8: 2}), (8, {}):
        following.follower._follow()
        erase(tmp_path, "t", [id])
        following.follower._follow()
        assert following.versions.obstacle
        assert rows_in(following.versions.newest, {"t": [7, 8]}) == {"t": left}


def test_an_erasure_does_not_wait_for_compacted_files_that_writers_outrun(tmp_path, monkeypatch):
    def load_slowly(*arguments):
        wait_until(lambda: following.versions.newest.version == written)
        erase(tmp_path, "t", [7])
        wait_until(lambda: 7 not in rows_in(following.versions.newest, {"t": [7]})["t"], 5)
        loaded.append(load(*arguments))
        return loaded[-1]

    publish(tmp_path, {"t": Table(vectors(1, 2), keys=[7, 8])})
    put(store := Store(tmp_path), "t", {7: 3})
    following, load, loaded = Following(tmp_path), Loader.load, []
    compact(store)
    written = put(store, "t", {8: 4})
    monkeypatch.setattr(served.Served, "_full_bytes", lambda _: 0)
    monkeypatch.setattr(Loader, "load", lambda *a: load_slowly(*a) if a[2] else load(*a))
    following.contents({})
    assert following.contents({"t": [7, 8]}) == {"t": {8: 4}} and loaded


def test_a_server_that_cannot_read_a_list_stops_serving_its_tables(tmp_path):
    publish(tmp_path, {name: Table(vectors(1), keys=[1]) for name in "ab"})
    server, store = Following(tmp_path), Store(tmp_path)
    for file in store.state(erase(tmp_path, "a", range(50))).erasures[0].files:
        (store.layout.tables / file.name).unlink()
    assert server.contents({"b": [1]}) == {"b": {1: 1}}
    assert "a list of erased ids" in server.versions.newest.catalog.unloadable["a"].cause


def test_a_client_erases_and_lifts(store, client):
    publish(store.path, {"rpc/users": Table(vectors(1, 2), keys=["ann", "bob"])})
    version = client.erase("rpc/*", ["ann", "cy"], metadata={"ticket": "4711"})
    assert (version, version.rows) == (client.version, 1) == (store.head(), 1)
    assert "4711" in str(store.header(version).metadata)
    client.upsert({"rpc/users": (["ann"], vectors(3))})
    assert read(client, "rpc/users", ["ann", "bob"]) == [None, 2]
    client.erase("rpc/*", ["ann"], lift=True)
    assert read(client, "rpc/users", ["ann"]) == [None]
    client.upsert({"rpc/users": (["ann"], vectors(4))})
    assert read(client, "rpc/users", ["ann"]) == [4]


@pytest.mark.parametrize(
    ("glob", "ids", "options", "cause"),
    [
        ("", [1], {}, "a glob has from 1 to 255"),
        (["a", "b"], [1], {}, "one glob as a string, not list"),
        ("othe", [1], {}, "no table matches 'othe'"),
        ("other", ["0"], {}, "table 'other' has integer ids, and these are strings"),
        ("a", [], {}, "no ids to erase"),
        ("a", "ann", {}, "must be a list or an array"),
        ("a", [1.0], {}, "must be integers or strings"),
        ("never", [1], {"lift": True}, "nothing was erased with the glob 'never'"),
        ("a", [1], {"metadata": {"ticket": 1}}, "metadata must be strings"),
    ],
)
def test_a_bad_erasure_is_refused(store, client, glob, ids, options, cause):
    head = store.head()
    with pytest.raises(InvalidRequest, match=cause):
        client.erase(glob, ids, **options)
    assert store.head() == head


def test_an_erasure_whose_caller_gave_up_behind_the_lock_is_not_made(server, store, client):
    head = publish(store.path, {"locked": Table(vectors(1), keys=[1])})

    def give_up(_):
        with pytest.raises(DeadlineExceeded):
            client.erase("locked", [1], timeout_s=0.3)
        wait_until(lambda: server.metric("embank_queue_requests") == 0)

    transact(store, give_up)
    assert client.erase("locked", [2]) == head + 1
    assert read(client, "locked", [1]) == [1]


def test_a_version_before_an_import_does_not_show_what_is_erased_after_it(store, client):
    old = publish(store.path, {"b": Table(vectors(1), keys=[1])})
    publish(store.path, {"b": Table(vectors(2), keys=[1])}, replace=True, strict=False)
    assert read(client, "b", [1], min_version=erase(store.path, "b", [1])) == [None]
    with pytest.raises(EmbankError) as caught:
        read(client, "b", [1], version=old)
    assert caught.value.reason == "VERSION_EXPIRED"


def test_a_server_that_is_held_back_still_erases(store, client):
    held = publish(store.path, {"c": Table(vectors(1, 2), keys=[1, 2])})
    assert read(client, "c", [1, 2], min_version=held) == [1, 2]
    publish(store.path, {"huge": Table(np.zeros((ROOM_BYTES, 1)))})
    erase(store.path, "c", [1])
    wait_until(lambda: read(client, "c", [1, 2], version=held) == [None, 2])
    assert read(client, "c", [1, 2], min_version=rollback(store, held)) == [None, 2]


def test_the_bytes_go_unprompted_under_a_server_that_takes_no_writes(place):
    def is_on_disk(number):
        try:
            return any(vectors(number).tobytes() in data for data in files(place).values())
        except FileNotFoundError:
            return True

    publish(place, {"t": Table(vectors(1.5, 2.5), keys=[1, 2])})
    put(store := Store(place), "t", {1: 3.5})
    erase(place, "t", [1])
    save_retention(store, Retention(days=0.001 / DAY_S))
    assert is_on_disk(1.5) and is_on_disk(3.5)
    with serve(place) as server, Client(server.address) as client:
        assert read(client, "t", [1, 2]) == [None, 2.5]
        wait_until(lambda: not is_on_disk(1.5) and not is_on_disk(3.5))
        assert read(client, "t", [1, 2], min_version=store.head()) == [None, 2.5]


@pytest.mark.parametrize("partitions", [1, 2])
def test_an_erased_dense_id_fails_no_request_and_is_never_ranked(store, client, partitions):
    name, rows = f"ranked/{partitions}", np.float32([[3, 4], [5, 5], [-6, 8]])
    publish(store.path, {name: Table(rows, partitions=partitions)})
    assert client.erase(name, [2]).rows == 1
    score = partial(client.score, name, [0, 1, 2], query=[1, 1], metric="l2")
    for version in client.version, compact(store):
        for missing in "error", "zero", "skip":
            best = score(top_k=3, missing=missing, min_version=version)
            assert (best.ids.tolist(), best.missing_counts["candidates"]) == ([0, 1], 1)
        assert score().values[2] == np.inf
        assert client.rows(name, [2]).tolist() == [[0, 0]]
        assert client.rows(name, [2], missing="fallback", fallback_id=1).tolist() == [[5, 5]]
        with pytest.raises(NotFound, match="id 3 is not in"):
            client.rows(name, [2, 3])


def test_strings_are_refused_by_a_table_of_integers(store, client):
    tables = {"kind/int": Table(vectors(1), [42]), "kind/str": Table(vectors(2), ["42"])}
    client.tables(min_version=publish(store.path, tables))
    both = [Feature(name, missing="zero") for name in tables]
    for call in (
        lambda: client.rows("kind/int", ["42"], missing="zero"),
        lambda: client.rows("kind/int", [42], missing="fallback", fallback_id="42"),
        lambda: client.lookup(both, {"kind/int": [["42"]], "kind/str": [["42"]]}),
        lambda: client.lookup(both, Batch([42, "42", "42"], [2, 1])),
        lambda: client.score("kind/int", ["42"], query=[1] * 4, missing="skip"),
        lambda: client.score("kind/str", ["42"], query=Bag("kind/int", ["42"], missing="skip")),
        lambda: client.upsert({"kind/int": (["44"], vectors(1))}),
        lambda: client.erase("kind/int", ["42"]),
    ):
        with pytest.raises(InvalidRequest, match="'kind/int' has integer ids, and these are str"):
            call()
    for call in (
        lambda: client.erase("kind/str", [42]),
        lambda: client.upsert(delete={"kind/str": [42]}),
    ):
        with pytest.raises(InvalidRequest, match="'kind/str' has string ids"):
            call()
    for inputs in Batch([42, "42"], [1, 1]), {"kind/int": [[42]], "kind/str": [[hash_id("42")]]}:
        assert client.lookup(both, inputs).pooled.tolist() == [[1] * 4 + [2] * 4]
    assert [client.tables()[name].string_ids for name in tables] == [False, True]
    assert client.erase("kind/str", Hashed([hash_id("42")])).rows == 1


@pytest.mark.parametrize("partitions", [1, 3])
def test_scores_and_reports_treat_erased_ids_as_missing(store, client, partitions):
    name = f"scored/{partitions}"
    before = publish(store.path, {name: Table(vectors(1, 2, 3), [1, 2, 3], partitions=partitions)})
    query = Bag(name, [1, 3], missing="skip")
    assert client.score(name, [1, 2, 3], query=query, min_version=before).values[2] == 48
    features = [Feature("all", name, missing="skip"), Feature("padded", name, padding_id=3)]

    def check(version):
        top = client.score(name, [1, 2, 3], query=query, missing="skip", top_k=3, version=version)
        assert (top.ids.tolist(), top.values.tolist()) == ([2, 1], [8, 4])
        assert top.missing_counts == {"candidates": 1, "query": 1}
        for policy in {}, {"missing": "fallback", "fallback_id": 3}:
            with pytest.raises(NotFound, match="id 3 is not in"):
                client.score(name, [3], query=query, version=version, **policy)
        bags = {"all": [[3, 1, 3]], "padded": [[3, 1, 3]]}
        reply = client.lookup(features, bags, report_missing=True, version=version)
        assert [reply.missing_ids[each].tolist() for each in bags] == [[3, 3], []]
        assert (reply.pooled == 1).all()

    check(client.erase(name, [3]))
    check(rollback(store, before, [name]))
    check(compact(store))
