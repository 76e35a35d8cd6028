"""No damage to a store brings an erased row back, and each has a way out."""

import re
import shlex

import pytest

from embank_server import StoreError, Table, erase, publish
from embank_server.store.log.history import Retention, read_history
from embank_server.store.log.rollback import rollback
from embank_server.store.reader import Store
from embank_server.store.upkeep.chores import maintain
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.copying import copy
from embank_server.store.upkeep.pruning import prune
from embank_server.store.upkeep.repairing import repair
from embank_server.store.upkeep.verification import verify
from tests.server.store.contents import FIRST, contents, overwrite, put, remove, run, vectors

IDS = [20, *range(100, 120)]  # Too many to stand in a commit.
WITHOUT = FIRST | {"keyed": {10: 10, 30: 30}}
KEYED = Table(vectors(10, 20, 30), keys=[10, 20, 30])


def flip(store, place, at=-2):
    data = bytearray(store.backend.read(place))
    data[at] ^= 1
    overwrite(place, bytes(data))
    return Store(store.path)


def damage_list(store, copies):
    entry, *_ = store.state(store.head()).erasures
    for file in entry.files[:copies]:
        store = flip(store, store.layout.tables / file.name)
    return store


def check_all_works(store, tmp_path):
    assert not verify(store).damage
    copy(store, tmp_path / "copy")
    compact(store)
    prune(store, Retention(days=0))
    assert run("erasures", store).exit_code == 0


@pytest.mark.parametrize("ids", [[20], IDS])
@pytest.mark.parametrize("damaged", [[2], [2, 3], [2, 3, 4], [3, 4], [4]])
def test_a_rollback_past_damaged_commits_keeps_their_erasures(store, ids, damaged):
    erase(store.path, "k*", ids)
    erase(store.path, "dense", [1])
    put(store, "dense", {0: 9})
    for version in damaged:
        store = flip(store, store.layout.commit(version))
    rollback(store, 1)
    assert contents(store) == WITHOUT | {"dense": {0: 0, 2: 2}}


@pytest.mark.parametrize(("damaged", "advice"), [(3, "roll back to version 2"), (2, "put them")])
def test_a_rollback_past_damage_revives_no_table_that_an_erasure_would_miss(place, damaged, advice):
    publish(place, {"users": Table(vectors(1), keys=["42"])})
    publish(place, {"users": Table(vectors(1), keys=[42])}, replace=True, strict=False)
    erase(place, "users", [42])
    store = flip(Store(place), Store(place).layout.commit(damaged))
    with pytest.raises(StoreError, match=f"has erased only integer ids.*so first {advice}"):
        rollback(store, 1)


def test_a_backup_has_spares_and_pruning_leaves_one_for_each_glob(store, tmp_path):
    for id in 10, 20:
        newest = erase(store.path, "keyed", [id])
    copy(store, tmp_path / "copy")
    backup = flip(Store(tmp_path / "copy"), Store(tmp_path / "copy").layout.commit(newest))
    rollback(backup, 1)
    assert contents(backup)["keyed"] == {30: 30}
    prune(store)
    assert len(store.backend.names(store.layout.erasures, re.compile(".*"))) == 1


@pytest.mark.backend("folder")
def test_an_erasure_without_commit_and_spare_is_given_up_only_by_hand(store):
    store = flip(store, store.layout.commit(erase(store.path, "keyed", [20])))
    [spare] = store.layout.erasures.iterdir()
    with pytest.raises(StoreError, match=f"give that erasure up by deleting {spare}"):
        rollback(flip(store, spare), 1)
    remove(spare)
    rollback(store, 1)


def test_one_damaged_copy_of_a_list_blocks_nothing_and_the_advice_mends_it(store, tmp_path):
    erase(store.path, "k*", IDS)
    store = damage_list(store, copies=1)
    publish(store.path, {"keyed": KEYED}, replace=True)
    rollback(store, 1)
    [damage] = verify(store).damage
    _, command, _, *arguments = shlex.split(str(damage).split("`")[-2])
    assert run(command, store, *arguments).exit_code == 0
    check_all_works(store, tmp_path)
    assert contents(store) == WITHOUT


def test_a_list_comes_back_from_a_backup(store, tmp_path):
    erase(store.path, "k*", IDS)
    copy(store, tmp_path / "backup")
    with pytest.raises(StoreError, match="a list of erased ids, does not match its checksum"):
        contents(store := damage_list(store, copies=2))
    repair(store.path, Store(tmp_path / "backup"))
    assert contents(store) == WITHOUT


def test_a_list_is_replaced_by_its_ids(store, tmp_path):
    erase(store.path, "k*", IDS)
    store = damage_list(store, copies=2)
    assert "16 ids is lost" in run("erase", store, "k*", *IDS[-5:], "--mend").output
    assert "lost" not in run("erase", store, "k*", *IDS, "--mend").output
    rollback(store, 1)
    check_all_works(store, tmp_path)
    assert contents(store) == WITHOUT


@pytest.mark.parametrize("others", [[*IDS[1:], 999], [*IDS, 999]])
def test_other_ids_replace_a_list_only_by_force(store, others):
    erase(store.path, "k*", IDS)
    store = damage_list(store, copies=2)
    assert "are not known to be those" in run("erase", store, "k*", *others, "--mend").stderr
    assert store.head() == 2
    assert run("erase", store, "k*", *others, "--mend", "--force").exit_code == 0
    assert (20 in contents(store)["keyed"]) == (20 not in others)


@pytest.mark.parametrize("given", [IDS, IDS[1:]])
def test_mending_leaves_a_later_lift_standing(store, given):
    erase(store.path, "k*", IDS)
    erase(store.path, "k*", [20], lift=True)
    put(store, "keyed", {20: 5})
    store = damage_list(store, copies=2)
    assert "lost" not in run("erase", store, "k*", *given, "--mend").output
    assert (contents(store)["keyed"][20], contents(store, 1)) == (5, WITHOUT)


@pytest.mark.parametrize("meanwhile", [[100], [999], [100, 999]])
def test_ids_that_were_erased_while_a_list_was_lost_do_not_hinder_its_mending(store, meanwhile):
    erase(store.path, "k*", IDS)
    store = damage_list(store, copies=2)
    assert "is lost" in run("erase", store, "k*", *meanwhile, "--mend").output
    assert "lost" not in run("erase", store, "k*", *IDS, "--mend").output
    assert contents(store) == WITHOUT


def test_a_damaged_old_commit_costs_no_other_version(store):
    for number in range(6):
        last = put(store, "keyed", {10: number})
    compact(store)
    store = flip(store, store.layout.commit(last), at=20)
    for _ in range(2):
        prune(store)
    assert read_history(store.backend).versions(store.head()) == [*range(1, last), last + 1]


@pytest.mark.parametrize("write", ["erasure", "upsert"])
def test_all_works_after_the_advised_rollback(store, tmp_path, write):
    copy(store, tmp_path / "backup")
    version = (
        erase(store.path, "keyed", [20]) if write == "erasure" else put(store, "keyed", {9: 9})
    )
    rollback(store := flip(store, store.layout.commit(version)), 1)
    expected = WITHOUT if write == "erasure" else FIRST
    for target in tmp_path / "backup", tmp_path / "new":
        assert "left out, as they are damaged: 1" in run("copy", store, target).output
        assert not verify(made := Store(target)).damage
        assert (contents(made), contents(made, 1)) == (expected, expected)
    assert "error" not in run("erasures", store).output
    prune(store)
    maintain(store)
    assert contents(store, 1) == expected


def test_a_lost_list_closes_the_rows_that_it_may_have_named(store, tmp_path):
    copy(store, tmp_path / "backup")
    erase(store.path, "k*", IDS)
    store = damage_list(store, copies=2)
    assert "21 ids is lost" in run("erase", store, "k*", "--mend").output
    assert "21 lost" in run("erasures", store).output
    put(store, "dense", {0: 9})
    publish(store.path, {"keyed": Table(vectors(10), keys=[10])}, replace=True)
    for revive in (
        lambda: contents(store, 1),
        lambda: rollback(store, 1),
        lambda: rollback(store, 1, backup=Store(tmp_path / "backup")),
    ):
        with pytest.raises(StoreError, match=r"has lost a list of 21 ids erased with 'k\*'"):
            revive()
    check_all_works(store, tmp_path)
    assert contents(store)["keyed"] == {10: 10}
