"""What happens in the middle of a commit whose lock an operator has deleted."""

import errno
import os

import pytest

from embank_server import StoreError, Table, publish
from embank_server.store.backends.durable import DraftFile
from embank_server.store.errors import VersionPruned
from embank_server.store.log import publishing
from embank_server.store.log.history import Retention
from embank_server.store.log.publishing import drop
from embank_server.store.log.rollback import rollback
from embank_server.store.log.transaction import transact
from embank_server.store.reader import Store
from embank_server.store.upkeep import compaction
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.pruning import prune
from embank_server.store.upkeep.verification import verify
from tests.server.store.contents import FIRST, contents, put, vectors
from tests.server.store.log.test_history import just_before_commit

pytestmark = pytest.mark.backend("folder")

WRITES = {
    "upsert": (lambda store: put(store, "dense", {0: 7}), {0: 7, 1: 5, 2: 2}),
    "import": (
        lambda s: publish(s.path, {"dense": Table(vectors(7))}, replace=True, strict=False),
        {0: 7},
    ),
    "compact": (compact, {0: 0, 1: 5, 2: 2}),
    "rollback": (lambda store: rollback(store, 1, ["dense"]), FIRST["dense"]),
    "drop": (lambda store: drop(store, ["dense"]), None),
}


@pytest.fixture
def at_the_last_moment(store, monkeypatch):
    """Deletes the locks and runs another writer just as the next commit is to get its name."""
    put(store, "dense", {1: 5})

    def arrange(interloper):
        def overtaken(draft, path):
            monkeypatch.undo()
            for lock in store.path.glob("*.lock"):
                lock.unlink()
            interloper(Store(store.path))
            return draft.create(path)

        monkeypatch.setattr(DraftFile, "create", overtaken)

    return arrange


def write_and_forget(store):
    """Takes the version that the other writer is after, and frees that name again."""
    put(store, "keyed", {40: 4})
    compact(store)
    prune(store, Retention(days=0))


@pytest.mark.parametrize("name", WRITES)
def test_the_writer_that_finds_its_version_taken_takes_the_next(store, at_the_last_moment, name):
    write, dense = WRITES[name]
    at_the_last_moment(lambda other: put(other, "keyed", {40: 4}))
    assert write(store) == 4
    assert contents(store).get("dense") == dense
    assert contents(store)["keyed"] == FIRST["keyed"] | {40: 4}
    assert not verify(store).damage


@pytest.mark.parametrize("name", WRITES)
def test_no_commit_rests_on_what_was_pruned_under_it(store, at_the_last_moment, name):
    write, dense = WRITES[name]
    at_the_last_moment(write_and_forget)
    if name in ("upsert", "drop"):
        assert write(store) == 5
    else:
        dense = {0: 0, 1: 5, 2: 2}
        with pytest.raises(VersionPruned if name == "rollback" else StoreError, match="pruned"):
            write(store)
    assert contents(store).get("dense") == dense
    assert contents(store)["keyed"] == FIRST["keyed"] | {40: 4}
    assert not verify(store).damage


def test_a_compaction_that_another_overtakes_does_not_undo_it(store, monkeypatch):
    def compact_too():
        store.layout.maintenance_lock.unlink()
        write_and_forget(Store(store.path))

    put(store, "keyed", {50: 5})
    just_before_commit(monkeypatch, compaction, compact_too)
    compact(store)
    assert contents(store)["keyed"] == FIRST["keyed"] | {40: 4, 50: 5}


def test_an_import_whose_files_were_swept_away_commits_nothing(store, monkeypatch):
    def sweep():
        next(store.layout.drafts.glob("*/owner.lock")).unlink()
        prune(store)

    just_before_commit(monkeypatch, publishing, sweep)
    with pytest.raises(StoreError, match="is missing"):
        publish(store.path, {"new": Table(vectors(1))})
    assert store.head() == 1


def test_a_second_try_that_is_shorter_leaves_nothing_of_the_first(store, at_the_last_moment):
    at_the_last_moment(lambda other: drop(other, ["keyed"]))
    assert drop(store, ["dense"]) == 4
    assert contents(Store(store.path)) == {}
    assert not verify(store).damage


def test_a_writer_whose_head_is_pruned_before_it_reads_it_starts_again(store):
    def build(commit):
        if commit.version == 2:
            store.layout.commit_lock.unlink()
            write_and_forget(Store(store.path))
        return commit.commit_upsert({}, []).version

    assert transact(Store(store.path), build) == 4


def refuse_to_link(*_):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


def test_without_hard_links_a_commit_is_not_written_over(store, at_the_last_moment, monkeypatch):
    def write_without_links(other):
        monkeypatch.setattr(os, "link", refuse_to_link)
        put(other, "keyed", {40: 4})

    at_the_last_moment(write_without_links)
    assert put(store, "dense", {0: 7}) == 4
    assert contents(Store(store.path))["keyed"] == FIRST["keyed"] | {40: 4}


def test_a_file_system_without_hard_links_still_takes_commits(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", refuse_to_link)
    publish(tmp_path, {"t": Table(vectors(1))})
    put(Store(tmp_path), "t", {0: 2})
    assert contents(Store(tmp_path)) == {"t": {0: 2}}
