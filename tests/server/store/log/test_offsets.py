"""An upsert with a source is written once, and its offset goes where its rows go."""

import pytest

from embank_server import StoreError, Table, erase, publish, sources, upsert
from embank_server.store.log import offsets
from embank_server.store.log.history import Retention
from embank_server.store.log.rollback import rollback
from embank_server.store.log.writer import Edit, Job, commit_jobs
from embank_server.store.reader import Store
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.copying import copy
from embank_server.store.upkeep.maintenance import Maintenance
from embank_server.store.upkeep.pruning import prune
from tests.server.store.contents import contents, put, vectors


def test_a_replay_writes_nothing_whatever_came_between(store, tmp_path):
    put(store, "keyed", {10: 1}, source=("clicks/3", 0))
    put(store, "keyed", {10: 2}, source=("clicks/3", 200))
    upsert(store.path, source=("views", 2**64 - 1))
    for step in (
        lambda: put(store, "dense", {0: 5}),
        lambda: erase(store.path, "keyed", [20]),
        lambda: compact(store),
        lambda: publish(store.path, {"new": Table(vectors(1))}),
        lambda: prune(store, Retention(days=0)),
    ):
        step()
        head = store.head()
        for offset in 0, 200:
            assert put(store, "keyed", {10: 9}, source=("clicks/3", offset)) == head
        assert sources(store.path) == {"clicks/3": 200, "views": 2**64 - 1}
    assert contents(store)["keyed"][10] == 2
    copy(store, tmp_path / "copy")
    assert sources(tmp_path / "copy") == sources(store.path)


def test_upserts_that_share_a_commit_are_judged_in_order_and_by_caller(store):
    def job(number, offset, caller="a"):
        edits = {"keyed": Edit([number], vectors(number))}
        return Job(edits, {"embank.caller": caller}, ("s", offset))

    jobs = [job(1, 5), job(2, 5), job(3, 4), job(4, 4, "b"), job(float("nan"), 9), job(6, 6)]
    commit_jobs(store, jobs, Maintenance(store.backend, give_way=True))
    assert [each.exception() is None for each in jobs] == [True] * 4 + [False, True]
    assert {*contents(store)["keyed"]} == {1, 4, 6, 10, 20, 30}
    assert store.offsets(store.header(2)) == {"a": {"s": 6}, "b": {"s": 4}}
    assert sources(store.path) == {}


def test_offsets_go_back_with_the_whole_store_and_not_with_some_tables(store, tmp_path):
    first = put(store, "keyed", {10: 1}, source=("s", 1))
    put(store, "keyed", {10: 2}, source=("s", 2))
    copy(store, tmp_path / "backup")
    rollback(store, first, ["dense"])
    assert sources(store.path) == {"s": 2}
    rollback(store, first)
    assert sources(store.path) == {"s": 1}
    rollback(store, first + 1, backup=Store(tmp_path / "backup"))
    assert sources(store.path) == {"s": 2}


@pytest.mark.backend("folder")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("ab", "a pair"),
        (("", 1), "a name has from 1 to 255"),
        ((3, 1), "must be a string"),
        *((("s", offset), "an offset is from 0") for offset in (-1, 2**64, 1.0, None, True)),
        (("another", 1), "this caller has 1 already"),
    ],
)
def test_a_bad_source_is_refused_with_its_rows(store, source, cause, monkeypatch):
    monkeypatch.setattr(offsets, "MAX_SOURCES", 1)
    head = upsert(store.path, source=("s", 0))
    with pytest.raises(StoreError, match=cause):
        put(store, "keyed", {10: 1}, source=source)
    assert (store.head(), sources(store.path)) == (head, {"s": 0})
