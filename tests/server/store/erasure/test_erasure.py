"""Erased ids stay erased, and their rows leave the disk."""

import random
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from embank import hash_id
from embank_server import StoreError, Table, erase, publish, upsert
from embank_server.store.erasure import erasing
from embank_server.store.erasure.pending import status
from embank_server.store.expiry.expiring import expire_locked, set_expiry
from embank_server.store.listing import describe, read_values
from embank_server.store.log import transaction
from embank_server.store.log.history import DAY_S, Retention, read_history
from embank_server.store.log.publishing import drop
from embank_server.store.log.rollback import rollback
from embank_server.store.names import CALLER_KEY
from embank_server.store.reader import Store
from embank_server.store.upkeep.chores import maintain
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.copying import copy
from embank_server.store.upkeep.pruning import prune
from embank_server.store.upkeep.verification import verify
from tests.server.store.contents import (
    compact_to_patches,
    contents,
    files,
    put,
    run,
    vectors,
)
from tests.server.store.erasure.following import Following
from tests.server.store.floods import outrunning_compaction


def on_disk(store, numbers):
    """Those of the rows whose bytes are anywhere in the store's folder."""
    everything = b"".join(files(store.path).values())
    return {number for number in numbers if vectors(number).tobytes() in everything}


@pytest.mark.parametrize(  # One history is enough on a bucket.
    "seed", [0, *(pytest.param(n, marks=pytest.mark.not_for(backend="bucket")) for n in (1, 2, 3))]
)
def test_any_history_reads_as_a_model_of_it_does(
    store, tmp_path, seed, backend, monkeypatch, clocks
):
    """Every row written is unique, so an erasure is a set of rows that must never show again."""
    monkeypatch.setattr(erasing, "INLINE_IDS", [16, 2][seed % 2])
    monkeypatch.setattr(transaction, "_MOST_RECENT_GLOBS", [32, 1][seed // 2])
    chance, numbers = random.Random(seed), (1000.5 + each for each in range(10**6))
    ids_of = {"dense": range(3), "keyed": range(8), "kept": range(8)}
    globs = {"*e[ny]*": ["dense", "keyed"], "keyed": ["keyed"]}
    past, written, gone, waits = {}, [], set(), 0
    banned = {glob: set() for glob in globs}
    hour, hour_of, restored_at, expired = 0, {}, 0, set()

    def fresh(name, ids):
        rows = {id: next(numbers) for id in ids}
        written.extend((name, id, number) for id, number in rows.items())
        hour_of.update(dict.fromkeys(rows.values(), hour))
        bans = set().union(*(banned[glob] for glob in globs if name in globs[glob]))
        gone.update(rows[id] for id in bans & rows.keys())
        return rows

    def load(name):
        rows = fresh(name, ids_of[name])
        keys = None if name == "dense" else list(rows)
        publish(
            store.path, {name: Table(vectors(*rows.values()), keys)}, replace=True, strict=False
        )
        return rows

    def shown(tables):
        return {
            name: {id: number for id, number in rows.items() if number not in gone}
            for name, rows in tables.items()
        }

    def write(name, ids):
        nonlocal now
        put(store, name, rows := fresh(name, ids))
        now = now | {name: now[name] | {id: row for id, row in rows.items() if row not in gone}}

    def erase_rows(glob, ids):
        hit = [id in rows for rows in map(shown(now).get, globs[glob]) for id in ids]
        assert erase(store.path, glob, ids).rows == sum(hit)
        banned[glob] |= {*ids}
        gone.update(row for table, id, row in written if table in globs[glob] and id in ids)

    def write_and_erase(glob, ids):
        write(chance.choice(globs[glob]), ids)
        erase_rows(glob, ids)

    def flood(name):
        folds, fold = [], chance.choice([compact, compact_to_patches])
        with outrunning_compaction(store, lambda: folds.append(fold(store))) as check_backlog:
            for _ in range(6):
                write(name, chance.sample(ids_of[name], 1))
                check_backlog()
        return len(folds)

    def let_an_hour_pass():
        nonlocal now, hour
        clocks.wait(seconds=3600)
        hour += 1
        with store.backend.maintenance_lock():
            expire_locked(store)
        for name in "keyed", "kept":
            old = {row for row in now[name].values() if hour - hour_of[row] >= 2}
            if name == "keyed" and hour - restored_at < 2:  # With erasures, a restore is an import.
                old -= {*backed_up[name].values()} & {*contents(store)[name].values()}
            now = now | {name: {id: row for id, row in now[name].items() if row not in old}}
            expired.update(old - gone)

    now = {name: load(name) for name in ids_of}
    set_expiry(store, "*", 1.5 * 3600)
    copy(store, tmp_path / "backup")
    backup, backed_up, server = Store(tmp_path / "backup"), now, Following(store.path)
    for _ in range(50):
        past[store.head()] = now
        name, glob = chance.choice(list(ids_of)), chance.choice(list(globs))
        some = chance.sample(ids_of[name], 2)
        steps = ["put", "put", "erase", "lift", "lift", "lift", "load", "back", "fold", "start"]
        match chance.choice([*steps, "flood", "age", "age"]):
            case "age":
                let_an_hour_pass()
            case "put":
                write(name, some)
            case "flood" if waits < 3:
                waits += flood(name)
            case "erase":
                erase_rows(glob, some)
            case "start":
                meanwhile = partial(write_and_erase, glob, [chance.randrange(3)])
                server = Following(store.path, meanwhile, after_looks=chance.randrange(3))
            case "lift" if banned[glob]:
                erase(store.path, glob, some := sorted(banned[glob])[:3], lift=True)
                banned[glob] -= {*some}
            case "load":
                now = now | {name: load(name)}
            case "back" if chance.random() < 0.3:
                rollback(store, backup.head(), backup=backup)
                now, restored_at = backed_up, hour
            case "back":
                rollback(store, version := chance.choice(list(past)))
                now = past[version]
            case "fold":
                chance.choice([compact, compact_to_patches])(store)
        assert contents(store) == server.contents(ids_of) == shown(now)
        version = chance.choice(list(past))
        assert contents(store, version) == shown(past[version])
        found = read_values(store.state(version), name, np.array(ids_of[name]))
        expected = shown(past[version])[name]
        assert {id: row[0] for id, row in enumerate(found) if row is not None} == expected

    assert waits and expired and on_disk(store, gone)
    compact(store)
    prune(store, Retention(days=0))
    assert contents(store) == shown(now)
    assert not on_disk(store, gone)
    assert not verify(store).damage
    assert run("erasures", store).exit_code == 0


def test_the_commands_erase_count_tell_what_waits_and_lift(store, tmp_path):
    (tmp_path / "ids").write_bytes(b"\xef\xbb\xbf20\r\n\r\n 30 \r\n")
    assert run("erasures", store).output == "nothing has been erased\n"
    erased = run("erase", store, "k*", -5, "--ids-file", tmp_path / "ids", "--metadata", "ticket=7")
    assert erased.output == "version 2: erase keyed (3 ids under k*, 2 rows) ticket=7\n"
    assert describe(store.header(put(store, "keyed", {20: 21, 40: 41})))["dropped"] == 1
    assert run("rows", store, "keyed", 20, "--version", 1).output == "20: missing\n"

    assert "run `compact`" in run("prune", store).output
    for step, words in ("versions", "3 waiting for compaction"), ("compact", "3 waiting for prun"):
        run(step, store)
        assert ((told := run("erasures", store)).exit_code, words in told.output) == (1, True)
    run("prune", store, "--keep-days", 0)
    assert on_disk(store, [10, 20, 21, 30]) == {10}
    assert run("erasures", store).output == "k*: 3 erased, 0 lifted; no version holds their rows\n"
    store.backend.replace(store.layout.tables / f"{0:032}.safetensors", b"left over")
    assert run("erasures", store).exit_code == 1

    assert "(1 id under k*)" in run("erase", store, "k*", 20, 10, "--lift").output
    put(store, "keyed", {20: 22, 30: 32})
    assert contents(store)["keyed"] == {10: 10, 20: 22, 40: 41}


@pytest.mark.parametrize(
    ("arguments", "text", "words"),
    [
        (["keyed"], None, "no ids to erase"),
        (["keyed", "ann"], None, "--strings"),
        (["keyed", 2**64], None, "64"),
        (["", 1], None, "glob"),
        (["keyd", 1], None, "no table matches 'keyd'; to erase from tables that are yet to come"),
        (["*", "20", "--strings"], None, "has integer ids, and these are strings"),
        (["keyed", 1, "--lift", "--ahead"], None, "does not apply to a lift"),
        (["keyed", "--mend"], None, "no list of ids erased with the glob 'keyed' is damaged"),
        (["keyed", 1, "--lift"], None, "nothing was erased with the glob 'keyed'"),
        (["keyed", "--ids-file", "-"], "user_id\n1\n", "line 1: 'user_id'"),
        (["keyed", "--ids-file", "-", "--strings"], "ann\nbo \n", "line 2"),
        (["keyed", "--ids-file", "-"], "1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_input_is_refused_with_its_cause(store, arguments, text, words):
    result = run("erase", store, *arguments, input=text)
    assert result.exit_code and words in result.output
    assert store.head() == 1


def test_a_glob_that_matches_no_table_needs_ahead_and_binds_later_tables(store):
    assert run("erase", store, "*/users", "ann", "--strings", "--ahead").output.endswith(
        "0 rows)\n"
    )
    with pytest.raises(StoreError, match="has erased only string ids, so it would miss their rows"):
        publish(store.path, {"tue/users": Table(vectors(1), keys=[7])})
    publish(store.path, {"tue/users": Table(vectors(1, 2), keys=["ann", "bo"])})
    assert list(contents(store)["tue/users"].values()) == [2]
    assert "has string ids" in run("erase", store, "*/users", 7).stderr
    assert "1 row)" in run("erase", store, "*/users", hash_id("bo"), "--hashed").output


@pytest.mark.parametrize("partitions", [1, 3])
def test_rows_are_counted_by_probes_and_through_patches(store, partitions):
    keys = np.arange(60_000) * 7
    publish(store.path, {"big": Table(np.ones((len(keys), 4)), keys, partitions=partitions)})
    upsert(store.path, {"big": ([1], vectors(1))}, delete={"big": [7]})
    compact_to_patches(store)
    upsert(store.path, {"big": ([2, 14], vectors(2, 2))}, delete={"big": [21]})
    hits = [erase(store.path, "big", [id]).rows for id in (0, 1, 2, 3, 7, 14, 21, 0)]
    assert hits == [1, 1, 1, 0, 0, 1, 0, 0]
    assert sum(erase(store.path, "big", [id]).rows for id in keys[-20:]) == 20
    assert erase(store.path, "big", range(700)).rows == 96


def test_a_run_of_erasures_counts_right_and_reads_each_upsert_once(store, monkeypatch):
    chance, held, read = np.random.default_rng(0), {10, 20, 30}, []
    commit = Store.commit
    monkeypatch.setattr(Store, "commit", lambda *given: read.append(given[1]) or commit(*given))
    for _ in range(20):
        written, deleted, erased = chance.choice(12, (3, 2), replace=False).tolist()
        upsert(store.path, {"keyed": (written, vectors(1, 2))}, delete={"keyed": deleted})
        held = held - {*deleted} | {*written}
        assert erase(store.path, "keyed", erased).rows == len(held & {*erased})
        held -= {*erased}
        erase(store.path, "keyed", erased, lift=True)
    assert len(read) == len(set(read)) == 20


@pytest.mark.backend("folder")
def test_an_erasure_costs_the_same_in_a_store_of_many_tables(store):
    publish(store.path, {f"t{number}": Table(vectors(1)) for number in range(50)})
    before = sum(map(len, files(store.path).values()))
    erase(store.path, "keyed", [20])
    assert sum(map(len, files(store.path).values())) - before < 1500


def test_an_erasure_during_an_import_applies_to_it(store):
    def chunks():
        yield vectors(5.5)
        yield vectors(6.5)
        erase(store.path, "late", [5], ahead=True)

    publish(store.path, {"late": Table(chunks(), keys=[5, 6])})
    assert contents(store)["late"] == {6: 6.5}
    compact(store)
    prune(store, Retention(days=0))
    assert on_disk(store, [5.5, 6.5]) == {6.5}


def test_a_duplicate_is_named_by_its_rows_in_the_input(store):
    erase(store.path, "t", [1, 3], ahead=True)
    with pytest.raises(StoreError, match="rows 1 and 4 both have id 2"):
        publish(store.path, {"t": Table(vectors(1, 2, 3, 4, 5), keys=[1, 2, 3, 4, 2])})


def test_many_erasures_take_few_files(store):
    for id in range(100):
        erase(store.path, "keyed", [id])
    assert len(store.state(store.head()).erasures) <= 7
    assert contents(store)["keyed"] == {}


def test_rows_go_within_the_retention_and_other_history_stays(store, clocks):
    def maintain_on_day(day):
        clocks.wait(seconds=start + day * DAY_S - time.time())
        maintain(store)
        return on_disk(store, [20, 7.5])

    start = time.time()
    publish(store.path, {"keyed2": Table(vectors(7.5), keys=[20])})
    drop(store, ["keyed2"])
    erase(store.path, "keyed*", [20])
    assert (maintain_on_day(0.9), store.head()) == ({20, 7.5}, 4)
    assert (maintain_on_day(1.1), store.head()) == ({20, 7.5}, 5)
    rollback(store, 2)  # Brings the old files back into the newest version.
    assert maintain_on_day(5.9) == {20, 7.5}
    put(store, "dense", {0: 9})
    assert maintain_on_day(6.1) == set()
    assert read_history(store.backend).versions(store.head()) == [5, 7, 8]
    assert [each.waiting for each in status(store)[0]] == [0]


def test_a_restore_from_another_store_honours_the_erasures_of_both(store, tmp_path):
    publish(tmp_path / "other", {"keyed": Table(vectors(1.5, 2.5, 3.5), keys=[1, 2, 3])})
    erase(tmp_path / "other", "*", [1])
    erase(store.path, "*", [2])
    rollback(store, 1, backup=Store(tmp_path / "other"))
    assert contents(store) == {"keyed": {3: 3.5}}
    assert on_disk(store, [1.5, 2.5, 3.5]) == {3.5}


def test_a_restore_takes_erasures_over_but_for_other_stores_in_our_own_tables(store, tmp_path):
    def users():
        return Table(vectors(1, 2), keys=[1, 2])

    publish(other := tmp_path / "other", {"mon/users": users(), "keyed": users()})
    erase(other, "*/users", [1])
    erase(other, "keyed", [10])
    rollback(store, 3, backup=Store(other))
    assert 10 in contents(store, 1)["keyed"]
    publish(store.path, {"tue/users": users()})
    assert contents(store)["tue/users"] == {2: 2}


def test_a_restore_takes_over_a_backups_erasures_but_no_lifted_id(store, tmp_path):
    erase(store.path, "keyed", [10])
    copy(store, backup := tmp_path / "backup")
    erase(store.path, "keyed", [10], lift=True)
    rollback(store, erase(backup, "keyed", [20]), backup=Store(backup))
    put(store, "keyed", {10: 1, 20: 2})
    assert contents(store)["keyed"] == {10: 1, 30: 30}
    erase(backup, "keyed", [10], lift=True)
    rollback(store, erase(backup, "keyed", [10]), backup=Store(backup))
    put(store, "keyed", {10: 1})
    assert contents(store)["keyed"] == {30: 30}


@pytest.mark.parametrize("copy_erases", [False, True])
def test_a_copy_that_went_its_own_way_brings_no_erased_row_back(store, tmp_path, copy_erases):
    erase(store.path, "keyed", [10])
    erase(store.path, "keyed", [10], lift=True)
    put(store, "keyed", {10: 1})
    copy(store, tmp_path / "fork")
    erase(store.path, "keyed", [20])
    erase(store.path, "keyed", [20], lift=True)
    for number in range(2):
        newest = put(fork := Store(tmp_path / "fork"), "keyed", {40: number})
    if copy_erases:
        newest = erase(fork.path, "keyed", [99])
    rollback(store, newest, backup=fork)
    assert contents(store)["keyed"] == {10: 1, 30: 30, 40: 1}


def test_neither_a_repeat_nor_a_later_erasure_puts_off_the_deadline(store, monkeypatch):
    start = int(time.time())
    for day, ids in enumerate([[20], [30], [20, 30]]):
        monkeypatch.setattr(time, "time", lambda day=day: start + day * DAY_S)
        erase(store.path, "keyed", ids)
        assert [each.since for each in status(store)[0]] == [start]
    assert store.header(store.head()).erasure.ids == 0


def test_erased_rows_count_toward_the_next_compaction(store):
    version = erase(store.path, "keyed", [10, 20])
    assert store.header(version).backlog_bytes == vectors(10, 20).nbytes


def test_a_row_in_an_upsert_that_another_table_needs_is_still_waiting(store):
    upsert(store.path, {"dense": ([0], vectors(9)), "keyed": ([20], vectors(7.5))})
    erase(store.path, "keyed", [20])
    publish(store.path, {"keyed": Table(vectors(1), keys=[1])}, replace=True, strict=False)
    prune(store, Retention(days=0))
    assert on_disk(store, [7.5]) and run("erasures", store).exit_code == 1


@pytest.mark.backend("folder")
def test_an_erasure_is_not_done_while_a_draft_or_a_pruned_commit_is_left(store):
    commit = store.layout.commit(put(store, "keyed", {20: 7.5}))
    with_the_row = commit.read_bytes()
    erase(store.path, "keyed", [20])
    compact(store)
    prune(store, Retention(days=0))
    with store.backend.draft_folder():
        assert run("erasures", store).exit_code == 1
    assert run("erasures", store).exit_code == 0
    commit.write_bytes(with_the_row)  # As if pruning had been killed before it came to this.
    assert run("erasures", store).exit_code == 1


@pytest.mark.backend("folder")
def test_an_erasure_gets_through_while_a_table_file_is_missing(store, tmp_path):
    base = store.layout.tables / store.state(1).table("keyed").base.name
    base.rename(tmp_path / "away")
    erase(store.path, "keyed", [20])
    (tmp_path / "away").rename(base)
    assert contents(store)["keyed"] == {10: 10, 30: 30}


def test_each_caller_has_its_own_globs_and_a_table_can_always_be_named(store, monkeypatch):
    def erase_as(caller, glob, id):
        erase(store.path, glob, [id], metadata={CALLER_KEY: caller})

    monkeypatch.setattr(erasing, "MAX_GLOBS", 1)
    erase_as("ads", "k*", 1)
    with pytest.raises(StoreError, match="under 1 globs"):
        erase_as("ads", "ke*", 10)
    erase_as("ads", "k*", 10)
    erase_as("ads", "keyed", 20)
    erase_as("feed", "ke*", 30)
    assert contents(store)["keyed"] == {}


@pytest.mark.parametrize("partitions", [1, 2])
def test_an_erased_dense_row_is_missing_until_it_is_written_again(store, tmp_path, partitions):
    def missing(store):
        rows = read_values(store.state(store.head()), "d", np.arange(4))
        return [id for id, row in enumerate(rows) if row is None]

    erase(store.path, "d", [3], ahead=True)
    publish(store.path, {"d": Table(vectors(0, 1, 2, 3), partitions=partitions)})
    assert (erase(store.path, "d", [1, 2, 3, 4]).rows, missing(store)) == (2, [1, 2, 3])
    compact(store)
    assert compact(store) is None
    erase(store.path, "d", [1, 2], lift=True)
    put(store, "d", {2: 0})
    compact(store)
    assert missing(store) == [1, 3]
    publish(tmp_path / "other", {"x": Table(vectors(1))})
    rollback(other := Store(tmp_path / "other"), store.head(), backup=store)
    assert missing(other) == [1, 3]


@pytest.mark.backend("folder")
def test_a_dense_row_that_format_2_only_zeroed_is_missing_too(store):
    def without_patch(commit):
        entry = commit.state.tables["dense"]
        old = replace(entry.partitions[0], patch=None, only_zeroed=True)
        tables = commit.state.tables | {"dense": replace(entry, partitions=(old,))}
        commit.commit_manifest("compact", [], tables, backlog_bytes=0, metadata={})

    erase(store.path, "dense", [1])
    compact(store)
    transaction.transact(store, without_patch)
    assert contents(store)["dense"] == {0: 0, 2: 2}
    put(store, "dense", {2: 5})
    compact(store)
    assert contents(store)["dense"] == {0: 0, 2: 5}
    assert not store.state(store.head()).table("dense").partitions[0].only_zeroed


def test_an_id_lifted_under_one_glob_stays_banned_under_another(store):
    erase(store.path, "k*", [20])
    erase(store.path, "keyed", [20])
    erase(store.path, "keyed", [20], lift=True)
    put(store, "keyed", {20: 7.5})
    assert 20 not in contents(store)["keyed"] and not on_disk(store, [7.5])
