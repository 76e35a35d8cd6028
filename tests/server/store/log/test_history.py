"""Compaction, rollback and pruning."""

import numpy as np
import pytest

from embank_server import Table, erase, publish, upsert
from embank_server.store.errors import GenerationMismatch, InvalidInput, VersionPruned
from embank_server.store.log import rollback as rolling_back
from embank_server.store.log.history import Retention, read_history
from embank_server.store.log.publishing import drop
from embank_server.store.log.rollback import rollback
from embank_server.store.reader import Store
from embank_server.store.upkeep import compaction
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.pruning import prune, save_retention
from embank_server.store.upkeep.verification import verify
from tests.server.store.contents import (
    FIRST,
    compact_to_patches,
    contents,
    files,
    put,
    remove,
    vectors,
)

NEWEST_ONLY = Retention(days=0)


def kept(store):
    return read_history(store.backend).versions(store.head())


def just_before_commit(monkeypatch, module, interloper):
    """Runs `interloper` when `module` has written its files and is about to take the lock."""
    transact = module.transact

    def overtaken(store, build):
        monkeypatch.undo()
        interloper()
        return transact(store, build)

    monkeypatch.setattr(module, "transact", overtaken)


@pytest.mark.parametrize("run", [compact, compact_to_patches])
def test_compaction_changes_no_row_generation_or_time(store, run):
    put(store, "keyed", {10: 1, 40: 4, 50: 5})
    put(store, "dense", {1: 7}, delete={"keyed": [20, 50]})
    expected = {"dense": {0: 0, 1: 7, 2: 2}, "keyed": {10: 1, 30: 30, 40: 4}}
    assert run(store) == 4
    for entry in store.state(4).tables.values():
        assert (entry.generation, entry.updated_at) == (1, store.commit(3).time)
    prune(store, NEWEST_ONLY)
    assert store.backend.listed_versions() == [4]
    assert contents(store) == expected
    assert run(store) is None


def test_empty_upserts_and_swept_erasures_cost_a_table_no_generation(store):
    version = put(store, "dense", {0: 5})
    put(store, "keyed", {})
    erase(store.path, "keyed", [20])
    compact(store)
    assert store.state(rollback(store, version - 1)).table("keyed").generation == 1


def test_a_full_compaction_takes_patches_in_and_leaves_other_tables_alone(store):
    put(store, "keyed", {40: 4})
    compact_to_patches(store)
    state = store.state(compact(store))
    assert (state.table("keyed").rows, state.table("keyed").patch) == (4, None)
    assert state.table("dense").base == store.state(1).table("dense").base
    assert list(state.upserts(state.tables)) == [] and not any(
        each.patch for each in state.tables.values()
    )


def test_compaction_of_a_table_of_many_chunks(store):
    ids = np.arange(600_000)
    publish(store.path, {"big": Table(vectors(*ids), keys=ids * 3)})
    written, deleted = ids[::1024] * 3, np.append(ids[1023::1024] * 3, 1)
    upsert(store.path, {"big": (written, vectors(*-written))}, delete={"big": deleted})
    base = store.open_base(store.state(compact(store)).table("big"))
    expected = np.where(ids % 1024, ids, -3 * ids)[ids % 1024 != 1023]
    rows = base.find(ids * 3)
    assert (base.rows.view(np.float32)[rows[rows >= 0], 0] == expected).all()
    assert len(base.rows) == len(expected)


@pytest.mark.parametrize(
    ("interloper", "keyed"),
    [
        (lambda store: put(store, "keyed", {40: 5}), FIRST["keyed"] | {40: 5}),
        (lambda store: rollback(store, 1, ["keyed"]), FIRST["keyed"]),
        (
            lambda store: publish(
                store.path, {"keyed": Table(vectors(9))}, replace=True, strict=False
            ),
            {0: 9},
        ),
        (lambda store: drop(store, ["keyed"]), None),
    ],
    ids=["upsert", "rollback", "import", "drop"],
)
def test_what_overtakes_a_compaction_stands(store, monkeypatch, interloper, keyed):
    upsert(store.path, {"keyed": ([40], vectors(4)), "dense": ([0], vectors(8))})
    just_before_commit(monkeypatch, compaction, lambda: interloper(store))
    assert compact(store) == 4
    prune(store, NEWEST_ONLY)
    assert contents(store).get("keyed") == keyed
    assert contents(store)["dense"] == {0: 8, 1: 1, 2: 2}
    assert len(files(store.layout.tables)) == len(contents(store))


def test_compaction_and_rollback_read_each_commit_once_however_many_tables(tmp_path, monkeypatch):
    names = [f"t{number}" for number in range(12)]
    publish(tmp_path, {name: Table(vectors(0, 0)) for name in names})
    for number in 1, 2, 3:
        upsert(tmp_path, {name: ([number % 2], vectors(number)) for name in names})
    store, read = Store(tmp_path), []
    monkeypatch.setattr(store, "commit", lambda v: read.append(v) or Store.commit(store, v))
    compact(store)
    assert read == [2, 3, 4]
    assert contents(Store(tmp_path)) == {name: {0: 2, 1: 3} for name in names}
    rollback(store, 3)
    assert read[3:] == [2, 3]
    assert contents(store) == {name: {0: 2, 1: 1} for name in names}


def test_rollback_restores_upserts_up_to_its_version_and_can_be_undone(store):
    put(store, "keyed", {40: 4}, delete={"keyed": [10]})
    then = contents(store)
    put(store, "keyed", {50: 5})
    compact(store)
    drop(store, ["dense"])
    publish(store.path, {"new": Table(vectors(1))})
    later = contents(store)

    assert rollback(store, 2) == 7
    assert contents(store) == then
    assert store.commit(7).changed == ["dense", "keyed", "new"]
    with pytest.raises(GenerationMismatch, match="generation 7, not 1"):
        put(store, "keyed", {60: 6}, if_generation={"keyed": 1})
    rollback(store, 6)
    assert contents(store) == later
    rollback(store, 7)
    prune(store, NEWEST_ONLY)
    assert contents(store) == then


def test_rollback_of_some_tables_leaves_the_others(store):
    put(store, "keyed", {40: 4})
    put(store, "dense", {0: 8})
    publish(store.path, {"keen": Table(vectors(1))})
    state = store.state(rollback(store, 1, ["ke*"]))
    assert contents(store) == FIRST | {"dense": {0: 8, 1: 1, 2: 2}}
    assert state.table("dense").generation == 1
    with pytest.raises(InvalidInput, match="no table matches 'x'"):
        rollback(store, 1, ["x"])
    for version in (0, 6):
        with pytest.raises(InvalidInput, match=f"no version {version}; the store's newest is 5"):
            rollback(store, version)


@pytest.mark.parametrize("fold", [compact, compact_to_patches, lambda store: None])
def test_a_rollback_stops_only_the_writers_of_tables_that_it_changes(store, fold):
    good = put(store, "keyed", {40: 4})
    put(store, "dense", {0: 8})
    fold(store)
    assert store.commit(rollback(store, good)).changed == ["dense"]
    put(store, "keyed", {50: 5}, if_generation={"keyed": 1})
    with pytest.raises(GenerationMismatch):
        put(store, "dense", {0: 9}, if_generation={"dense": 1})
    prune(store, NEWEST_ONLY)
    assert contents(store) == FIRST | {"keyed": FIRST["keyed"] | {40: 4, 50: 5}}


@pytest.mark.parametrize("fold", [compact, lambda store: None])
def test_an_upsert_of_no_rows_is_no_change_to_roll_back(store, fold):
    put(store, "dense", {0: 8}, if_generation={"keyed": 1})
    fold(store)
    assert store.commit(rollback(store, 1)).changed == ["dense"]


def test_a_write_that_overtakes_a_rollback_is_rolled_back_too(store, monkeypatch):
    just_before_commit(monkeypatch, rolling_back, lambda: put(store, "dense", {0: 8}))
    assert store.commit(rollback(store, 1)).changed == ["dense"]
    assert contents(store) == FIRST


def test_a_rollback_mends_a_table_whose_rows_have_not_changed(store):
    good = put(store, "keyed", {40: 4})
    remove(store.layout.tables / store.state(compact(store)).table("keyed").base.name)
    rollback(store, good)
    assert contents(store)["keyed"] == FIRST["keyed"] | {40: 4}


def test_a_rollback_whose_version_is_pruned_under_it_fails(store, monkeypatch):
    publish(store.path, {"dense": Table(vectors(9))}, replace=True, strict=False)
    just_before_commit(monkeypatch, rolling_back, lambda: prune(store, NEWEST_ONLY))
    with pytest.raises(VersionPruned, match="version 1 has been pruned"):
        rollback(store, 1)
    assert contents(store) == FIRST | {"dense": {0: 9}}


def test_pruning_keeps_recent_versions_and_those_next_to_a_rollout(store, clocks):
    clocks.wait_for_midnight()
    history = {1: FIRST}

    def note(version):
        history[version] = contents(store)

    for day in range(6):
        note(put(store, "keyed", {day: day}))
        note(put(store, "dense", {0: day}))
        if day == 1:
            note(publish(store.path, {"dense": Table(vectors(9))}, replace=True, strict=False))
        note(compact(store))
    before = files(store.path)
    planned = prune(store, dry_run=True)
    assert files(store.path) == before

    assert prune(store) == planned
    assert planned.files == len(before) - len(files(store.path)) > 0
    assert kept(store) == [1, 6, 7, *range(14, 21)]
    assert prune(store).files == 0
    assert not verify(store).damage
    for version, expected in history.items():
        if version in kept(store):
            assert contents(store, version) == expected
        else:
            with pytest.raises(VersionPruned):
                store.state(version)
    rollback(store, 6)
    assert contents(store) == history[6]


def test_a_version_is_kept_for_days_after_it_is_superseded(store, clocks):
    clocks.wait(30)
    publish(store.path, {"dense": Table(vectors(9))}, replace=True, strict=False)
    clocks.wait(6.9)
    assert prune(store).versions_kept == 2
    clocks.wait(0.2)
    save_retention(store, Retention(days=8))
    assert prune(store).versions_kept == 2
    clocks.wait(1)
    assert prune(store).versions_kept == 1
    assert len(files(store.layout.tables)) == 2


def test_a_table_that_never_changes_holds_no_commit_back(store):
    for number in range(5):
        publish(store.path, {"daily": Table(vectors(number))}, replace=True, strict=False)
    prune(store, NEWEST_ONLY)
    assert store.backend.listed_versions() == [6]


def test_a_reader_that_pruning_overtakes_is_told_so_and_finds_the_head(store):
    mapped = store.open_base(store.state(1).table("dense"))
    behind = store.state(put(store, "dense", {0: 8}))
    compact(store)
    prune(store, NEWEST_ONLY)
    for read in (lambda: store.commit(2), lambda: behind.read_table("dense")):
        with pytest.raises(VersionPruned, match="version 2"):
            read()
    assert contents(store)["dense"] == {0: 8, 1: 1, 2: 2}
    assert mapped.rows.view(np.float32)[:, 0].tolist() == [0, 1, 2]


def test_pruning_spares_a_live_import_and_files_that_are_not_the_stores(store):
    foreign = [store.layout.tables / "mine.safetensors", store.layout.drafts / "notes"]
    for path in foreign:
        store.backend.replace(path, b"keep")

    def chunks():
        yield vectors(1)
        prune(store, NEWEST_ONLY)
        yield vectors(2)

    publish(store.path, {"slow": Table(chunks())})
    assert contents(store)["slow"] == {0: 1, 1: 2}
    assert all(store.backend.size(path) for path in foreign)
