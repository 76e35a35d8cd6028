"""Aliases in the store: setting, moving and keeping them, and what they refuse."""

import json
import re

import numpy as np
import pytest

from embank_server import StoreError, Table, alias, aliases, erase, publish, upsert
from embank_server.store.log import aliasing
from embank_server.store.log.history import Retention, read_history
from embank_server.store.log.publishing import drop
from embank_server.store.log.rollback import rollback
from embank_server.store.reader import Store
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.copying import copy
from embank_server.store.upkeep.pruning import prune
from tests.server.store.contents import contents, overwrite, put, remove, run, vectors

KEYS = [1, 2, 3]


def day(prefix, value):
    rows = vectors(value, value, value)
    return {f"{prefix}items": Table(rows), f"{prefix}users": Table(rows, keys=KEYS)}


@pytest.fixture
def store(place):
    """At version 2, live/ stands for mon/."""
    publish(place, day("mon/", 1) | day("tue/", 2))
    alias(place, "live/", "mon/")
    return Store(place)


def said(command, store, *arguments, status=0):
    result = run(command, store, *arguments)
    assert result.exit_code == status, result.output
    return result.output.strip()


def test_the_command_sets_moves_lists_and_removes(store, tmp_path):
    assert said("alias", store, "last/", "live/") == "version 3: alias last/ -> mon/"
    assert said("alias", store, "live/", "tue/", "--metadata", "run=42").endswith("tue/ run=42")
    assert said("alias", store, "who", "live/users") == "version 5: alias who -> tue/users"
    assert said("alias", store).splitlines() == [
        "last/ -> mon/",
        "live/ -> tue/",
        "who -> tue/users",
    ]
    assert json.loads(said("alias", store, "who", "--json")) == {
        "alias": "who",
        "target": "tue/users",
    }
    assert said("rows", store, "live/users", 1) == "1: 2.0 2.0 2.0 2.0"
    assert said("rows", store, "live/users", 1, "--version", 2) == "1: 1.0 1.0 1.0 1.0"
    assert "rows of tue/users" in said("export", store, "who", tmp_path / "who.safetensors")
    assert said("alias", store, "who", "--remove") == "version 6: alias who (removed)"
    assert "there is no alias 'who'" in said("alias", store, "who", status=1)
    assert "no target" in said("alias", store, "live/", "mon/", "--remove", status=2)
    assert aliases(store.path) == {"last/": "mon/", "live/": "tue/"}


@pytest.mark.parametrize(
    ("name", "target", "cause"),
    [
        ("new/", "wed/", "no table's name starts with 'wed/'"),
        ("new", "tue", "there is no table 'tue'; end a prefix with '/'"),
        ("live", "tue/", "only one ends in '/'"),
        ("mon/", "tue/", "alias 'mon/' would hide table 'mon/items'"),
        ("tue/items", "tue/items", "would hide table 'tue/items'"),
        ("live/x", "tue/items", "alias 'live/' would hide alias 'live/x'"),
        ("", "tue/items", "has 0 bytes"),
        (7, "tue/items", "an alias name must be a string"),
        ("new/", None, "there is no alias 'new/'"),
    ],
)
def test_a_name_has_one_meaning(store, name, target, cause):
    with pytest.raises(StoreError, match=cause):
        alias(store.path, name, target)
    assert store.head() == 2


@pytest.mark.parametrize(
    ("users", "cause"),
    [
        (None, "no table 'wed/users' to take the place of 'mon/users'"),
        (Table(np.ones((3, 2)), keys=KEYS), "dim 2 instead of 4"),
        (Table(vectors(1, 1, 1)), "dense ids instead of integer ones"),
        (Table(vectors(1), keys=[1]), "1 rows instead of 3"),
        (Table(vectors(0, 0, 0), keys=KEYS), "nothing but zeros"),
        (Table(vectors(1, 1, 1), keys=[7, 8, 9]), "no id in common"),
    ],
)
def test_a_move_makes_the_checks_of_a_replacement(store, users, cause):
    publish(
        store.path, {"wed/items": Table(vectors(3, 3, 3))} | ({"wed/users": users} if users else {})
    )
    with pytest.raises(StoreError, match=f"{cause}.*was not moved.*--force"):
        alias(store.path, "live/", "wed/")
    assert aliases(store.path) == {"live/": "mon/"}
    said("alias", store, "live/", "wed/", "--force")
    assert aliases(store.path) == {"live/": "wed/"}


def test_a_move_checks_again_after_an_import_that_overtook_it(store, monkeypatch):
    def overtaken(*arguments):
        zeros = {"tue/items": Table(vectors(0, 0, 0))}
        publish(store.path, zeros, replace=True, strict=False)
        return transact(*arguments)

    transact = aliasing.transact
    monkeypatch.setattr(aliasing, "transact", overtaken)
    with pytest.raises(StoreError, match="nothing but zeros"):
        alias(store.path, "live/", "tue/")


def test_an_alias_can_leave_a_damaged_table_and_not_go_to_one(store):
    overwrite(store.layout.tables / store.state(2).tables["mon/users"].base.name, b"torn")
    alias(store.path, "live/", "tue/")
    with pytest.raises(StoreError, match="damaged"):
        alias(store.path, "live/", "mon/")


@pytest.mark.parametrize(
    "write",
    [
        lambda path: upsert(path, {"live/users": ([1], vectors(9))}),
        lambda path: upsert(path, delete={"live/users": [1]}),
        lambda path: publish(path, {"live/users": Table(vectors(9))}, replace=True),
        lambda path: publish(path, {"live/other": Table(vectors(9))}),
        lambda path: erase(path, "live/users", [1]),
        lambda path: erase(path, "live/*", [1], ahead=True),
        lambda path: erase(path, "l*", [1], ahead=True),
        lambda path: drop(Store(path), ["live/*"], force=True),
    ],
)
def test_nothing_is_written_through_an_alias(store, write):
    with pytest.raises(StoreError, match="goes through an alias"):
        write(store.path)
    assert store.head() == 2


def test_an_erased_id_shows_under_no_alias_that_its_glob_matches(store):
    publish(store.path, day("last/", 3))
    with pytest.raises(StoreError, match="matches 'live/users', which goes through an alias"):
        erase(store.path, "l*/users", [1])
    erase(store.path, "mon/users", [1])
    assert erase(store.path, "l*/users", [1]).rows == 1
    with pytest.raises(StoreError, match="erased from 'live/users' and not from 'tue/users': 1;"):
        alias(store.path, "live/", "tue/")
    erase(store.path, "l*/users", [1], lift=True)
    alias(store.path, "live/", "tue/")

    erase(store.path, "next/users", [2], ahead=True)
    with pytest.raises(StoreError, match="erased from 'next/users' and not from 'tue/users'"):
        alias(store.path, "next/", "tue/")
    erase(store.path, "*/users", [2])
    alias(store.path, "next/", "tue/")


@pytest.mark.parametrize("selected", [[], ["live/"]])
@pytest.mark.parametrize("is_restore", [False, True])
def test_going_back_shows_no_erased_id_under_an_alias(store, tmp_path, selected, is_restore):
    copy(store, tmp_path / "backup")
    backup = Store(tmp_path / "backup") if is_restore else None
    alias(store.path, "live/", "tue/")
    erase(store.path, "[lt]*/users", [1])
    with pytest.raises(StoreError, match="erased from 'live/users' and not from 'mon/users': 1;"):
        rollback(store, 2, selected, backup=backup)
    erase(store.path, "mon/users", [1])
    rollback(store, 2, selected, backup=backup)
    assert aliases(store.path) == {"live/": "mon/"}


def test_an_old_version_shows_no_erased_id_under_an_alias(store, tmp_path):
    alias(store.path, "live/", "tue/")
    erase(store.path, "[lt]*/users", [1])
    for command in ["rows", "live/users", 1], ["export", "live/users", tmp_path / "users.npz"]:
        refusal = said(command[0], store, *command[1:], "--version", 2, status=1)
        assert "erased from 'live/users' and not from 'mon/users': 1;" in refusal
    assert said("rows", store, "live/items", 1, "--version", 2).startswith("1: 1.0")
    erase(store.path, "mon/users", [1])
    assert said("rows", store, "live/users", 1, "--version", 2, status=1) == "1: missing"


def test_a_rollback_past_a_damaged_head_shows_no_erased_id_under_an_alias(store):
    alias(store.path, "live/", "tue/")
    erase(store.path, "[lt]*/users", [1])
    overwrite(store.layout.commit(4), b"damaged")
    with pytest.raises(StoreError, match=r"not from 'mon/users': 1;.*first roll back to version 3"):
        rollback(store := Store(store.path), 2)
    rollback(store, 3)
    erase(store.path, "mon/users", [1])
    rollback(store, 2)
    assert aliases(store.path) == {"live/": "mon/"}


def test_an_erasure_outlasts_a_damaged_move_of_its_alias(store):
    alias(store.path, "live/", "tue/")
    erase(store.path, "[lt]*/users", [1])
    overwrite(store.layout.commit(3), b"damaged")
    with pytest.raises(StoreError, match=r"not from 'mon/users': 1;.*give their erasures up"):
        rollback(store := Store(store.path), 2)
    [spare] = store.backend.names(store.layout.erasures, re.compile("0+4-.*"))
    remove(store.layout.erasures / spare)
    rollback(store, 2)
    with pytest.raises(StoreError, match="goes through an alias"):
        erase(store.path, "[lt]*/users", [1])


def test_an_import_shows_no_erased_id_under_an_alias(store):
    shops = {"mon/shops": Table(vectors(1, 1, 1), keys=KEYS)}
    erase(store.path, "l*/shops", [1], ahead=True)
    with pytest.raises(StoreError, match="erased from 'live/shops' and not from 'mon/shops': 1;"):
        publish(store.path, shops)
    erase(store.path, "*/shops", [1], ahead=True)
    publish(store.path, shops)
    assert contents(store)["mon/shops"].keys() == {2, 3}

    erase(store.path, "next/users", [2], ahead=True)
    alias(store.path, "next/", "tue/", force=True)
    publish(store.path, day("tue/", 3), replace=True)  # What was forced stands in no later way.


def test_a_table_that_an_alias_names_is_dropped_only_by_force(store):
    for glob in "mon/users", "*":
        assert "alias 'live/' would lose table 'mon/" in said("drop", store, glob, status=1)
    assert said("drop", store, "mon/users", "--force") == "version 3: drop mon/users"
    assert aliases(store.path) == {"live/": "mon/"}
    assert said("drop", store, "mon/*", "--force") == "version 4: drop live/, mon/items"
    assert aliases(store.path) == {}


def test_a_rollback_takes_aliases_back(store):
    alias(store.path, "live/", "tue/")
    alias(store.path, "who", "tue/users")
    put(store, "tue/users", {4: 4})
    only = said("rollback", store, "--to", 2, "--tables", "live/")
    assert only == "version 6: rollback live/ (to version 2)"
    assert aliases(store.path) == {"live/": "mon/", "who": "tue/users"}
    assert 4 in contents(store)["tue/users"]
    whole = said("rollback", store, "--to", 2)
    assert whole == "version 7: rollback tue/users, who (to version 2) (removed who)"
    assert aliases(store.path) == {"live/": "mon/"}


def test_a_rollback_of_some_names_breaks_no_alias(store):
    publish(store.path, day("wed/", 3))
    alias(store.path, "live/", "wed/")
    drop(store, ["mon/*"])
    alias(store.path, "mon/", "tue/")
    for glob, cause in [
        ("wed/*", "'live/' would lose table 'wed/items'.*select the alias too"),
        ("live/", "'live/' would lose table 'mon/items'.*select that table too"),
        ("mon/items", "alias 'mon/' would hide table 'mon/items'"),
    ]:
        with pytest.raises(StoreError, match=cause):
            rollback(store, 2, [glob])
    rollback(store, 2, ["live/", "mon/*"])
    assert aliases(store.path) == {"live/": "mon/"}


def test_aliases_outlast_other_commits_pruning_and_copies(store, tmp_path):
    put(store, "mon/users", {4: 4})
    moved = alias(store.path, "live/", "tue/")
    erase(store.path, "*/users", [1])
    publish(store.path, day("wed/", 3))
    for value in 5, 6:
        put(store, "tue/users", {4: value})
        compact(store)
    prune(store, Retention(compactions=1, spacing_s=10**9))
    kept = read_history(store.backend)
    assert kept.oldest > moved
    assert {moved - 1, moved} <= {*kept.landmarks}
    prune(store, Retention(days=0))
    copy(store, tmp_path / "copy")
    publish(tmp_path / "other", day("sun/", 0))
    rollback(Store(tmp_path / "other"), store.head(), backup=store)
    for path in store.path, tmp_path / "copy", tmp_path / "other":
        assert aliases(path) == {"live/": "tue/"}
