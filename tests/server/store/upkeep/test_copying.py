"""`copy`, from a folder or a bucket and to either."""

import pytest
from click.testing import CliRunner

from embank_server import Table, erase, publish
from embank_server.cli import main
from embank_server.store.errors import Damaged, InvalidInput
from embank_server.store.log.history import Retention, read_history
from embank_server.store.log.publishing import drop
from embank_server.store.log.rollback import rollback
from embank_server.store.reader import Store
from embank_server.store.upkeep import copying
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.copying import copy
from embank_server.store.upkeep.pruning import prune, save_retention
from embank_server.store.upkeep.verification import verify
from tests.server.store.contents import FIRST, contents, files, overwrite, put, vectors


def forget_all_but_the_newest(store):
    compact(store)
    prune(store, Retention(days=0))


def test_a_copy_and_its_copy_have_every_byte_and_follow_their_source(store, tmp_path):
    there, back = tmp_path / "there", store.path / "back"
    put(store, "keyed", {40: 4})
    save_retention(store, Retention(days=9))
    before = files(store.path)
    printed = CliRunner().invoke(main, ["copy", str(store.path), str(there)]).output
    assert printed.startswith("the copy is at version 2; files copied: 4 (")
    copy(Store(there), back)
    assert files(there) == files(back) == before

    follower = Store(back)
    assert follower.head() == 2
    for number in range(3):
        put(store, "dense", {0: number})
    erase(store.path, "keyed", [20])
    forget_all_but_the_newest(store)
    assert copy(store, there)[:2] == copy(store, back)[:2] == (7, 3)
    assert copy(store, back).files == 0
    assert follower.head() == 7 and contents(follower) == contents(store)
    assert contents(follower, 1) == FIRST | {"keyed": {10: 10, 30: 30}}
    assert not verify(follower).damage
    prune(follower, Retention(days=0))
    assert not any(vectors(20).tobytes() in data for data in files(back).values())
    assert put(follower, "keyed", {50: 5}) == 8 and not verify(follower).damage


def test_a_backup_loses_a_version_only_by_its_own_pruning(store, tmp_path, clocks):
    for number in range(3):
        put(store, "dense", {0: number})
    copy(store, tmp_path / "backup")
    save_retention(backup := Store(tmp_path / "backup"), Retention(days=30))
    put(store, "dense", {0: 9})
    drop(store, ["*"])
    save_retention(store, Retention(days=0))
    prune(store)
    copy(store, backup.path)
    assert read_history(backup.backend).versions(backup.head()) == [1, 2, 3, 4, 6]
    assert not verify(backup).damage
    clocks.wait(29)
    prune(backup)
    rollback(store, 4, backup=backup)
    assert contents(store) == FIRST | {"dense": {0: 2, 1: 1, 2: 2}}
    clocks.wait(2)
    assert prune(backup).versions_kept == 1


def test_a_later_copy_that_was_cut_short_leaves_no_broken_version(store, tmp_path):
    copy(store, tmp_path / "backup")
    for number in range(3):
        put(store, "dense", {0: number})
    overwrite(place := store.layout.commit(3), store.backend.read(place)[:-1] + b"\1")
    with pytest.raises(Damaged):
        copy(Store(store.path), tmp_path / "backup")
    rollback(store, 2)
    prune(store, Retention(days=0))
    copy(store, tmp_path / "backup")
    backup = Store(tmp_path / "backup")
    assert read_history(backup.backend).versions(backup.head()) == [1, 5]
    assert not verify(backup).damage


def test_pruning_in_mid_copy_only_makes_it_newer(store, tmp_path, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        put(other := Store(store.path), "dense", {0: 9})
        forget_all_but_the_newest(other)
        return copying._copy_files(*arguments)

    monkeypatch.setattr(copying, "_copy_files", overtaken)
    assert copy(store, tmp_path / "copy").version == 3
    assert files(tmp_path / "copy") == files(store.path)


def test_a_copy_that_fails_is_no_store_until_it_is_finished(store, tmp_path):
    place = store.layout.commit(put(store, "dense", {0: 9}))
    whole = store.backend.read(place)
    overwrite(place, whole[:-1] + b"\1")
    with pytest.raises(Damaged, match=r"2\.commit does not match"):
        copy(Store(store.path), tmp_path / "copy")
    with pytest.raises(Damaged, match=r"embank-store\.json is missing"):
        Store(tmp_path / "copy")
    overwrite(place, whole)
    assert copy(Store(store.path), tmp_path / "copy").files == 1
    assert contents(Store(tmp_path / "copy"), 1) == FIRST


def test_a_copy_overwrites_no_other_history(store, tmp_path):
    publish(tmp_path / "other", {"t": Table(vectors(1))})
    copy(store, tmp_path / "fork")
    put(Store(tmp_path / "fork"), "dense", {0: 8})
    before = files(tmp_path / "other"), files(tmp_path / "fork")
    for target, words in (
        ("other", "is another store"),
        ("fork", "has commits"),
        ("fork", "has com"),
    ):
        with pytest.raises(InvalidInput, match=words):
            copy(store, tmp_path / target)
        if target == "fork":
            put(store, "dense", {0: 9})
    with pytest.raises(InvalidInput, match="onto itself"):
        copy(store, store.path)
    assert (files(tmp_path / "other"), files(tmp_path / "fork")) == before


def test_a_write_to_a_copy_is_kept_though_the_source_has_pruned_that_version(store, tmp_path):
    copy(store, tmp_path / "fork")
    put(Store(tmp_path / "fork"), "dense", {0: 8})
    put(store, "dense", {0: 9})
    forget_all_but_the_newest(store)
    with pytest.raises(InvalidInput, match=r"version 2 of \S+fork did not come by `copy`"):
        copy(store, tmp_path / "fork")
    assert contents(Store(tmp_path / "fork"))["dense"][0] == 8
