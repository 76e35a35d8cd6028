import os
import shutil
import time

import pytest

from embank_server import StoreError, Table, publish
from embank_server.store.errors import Damaged
from embank_server.store.log.history import Retention
from embank_server.store.log.publishing import drop
from embank_server.store.log.rollback import rollback
from embank_server.store.log.writer import Edit, Job, commit_jobs
from embank_server.store.reader import Store
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.maintenance import Maintenance
from embank_server.store.upkeep.pruning import prune, save_retention
from embank_server.store.upkeep.verification import verify
from tests.server.store.contents import (
    FIRST,
    compact_to_patches,
    contents,
    files,
    overwrite,
    put,
    vectors,
)

pytestmark = pytest.mark.backend("folder")


@pytest.fixture
def paths(store):
    """One file of each kind, all needed by the head."""
    put(store, "keyed", {40: 4})
    compact_to_patches(store)
    put(store, "keyed", {50: 5}, delete={"keyed": [10]})
    put(store, "dense", {0: 6})
    entry = store.state(5).table("keyed")
    return {
        "manifest": store.layout.commit(3),
        "upsert": store.layout.commit(4),
        "head": store.layout.commit(5),
        "base": store.layout.tables / entry.base.name,
        "patch": store.layout.tables / entry.patch.name,
    }


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]


def mutations(data):
    """Flips a bit in each byte, but samples the spaces that pad a header. Cuts, and appends."""
    places = [at for at, byte in enumerate(data) if byte != ord(" ") or at % 500 == 0]
    yield from (flipped(data, at) for at in places)
    yield from (data[:at] for at in [*places[::16], len(data) - 1])
    yield from (data + b"\n", bytes(len(data)))


@pytest.mark.parametrize("kind", ["manifest", "upsert", "head", "base", "patch"])
def test_any_flipped_cut_or_missing_byte_is_named_and_never_read(store, paths, kind):
    path = paths[kind]
    for number, mutated in enumerate([*mutations(path.read_bytes()), None]):
        path.unlink()
        if mutated is not None:
            path.write_bytes(mutated)
        reopened = Store(store.path)
        assert reopened.head() == 5
        with pytest.raises(Damaged, match=path.name):
            contents(reopened)
        if number % 20 == 0 or mutated is None:
            assert [damage.path for damage in verify(reopened).damage] == [path]


def test_damage_to_the_identity_and_the_retention_is_named(store):
    save_retention(store, Retention(days=30))
    path = store.layout.retention
    for mutated in mutations(path.read_bytes()):
        path.write_bytes(mutated)
        with pytest.raises(Damaged, match=path.name):
            prune(store)
    assert [damage.path for damage in verify(store).damage] == [path]

    path = store.layout.identity
    for mutated in mutations(path.read_bytes().strip()):
        path.write_bytes(mutated)
        if mutated.endswith(b"\n"):  # Still the same JSON.
            continue
        with pytest.raises(StoreError, match=path.name):
            contents(Store(store.path))
    path.unlink()
    with pytest.raises(Damaged, match=r"embank-store.json is missing"):
        publish(store.path, {"t": Table(vectors(1))})


def test_a_commit_in_the_wrong_place_is_named(store, paths, tmp_path):
    shutil.copy(paths["upsert"], paths["head"])
    with pytest.raises(Damaged, match="holds version 4"):
        store.state(5)
    publish(tmp_path / "other", {"t": Table(vectors(1))})
    shutil.copy(Store(tmp_path / "other").layout.commit(1), store.layout.commit(1))
    with pytest.raises(Damaged, match="is not from the store"):
        store.state(1)


def test_the_head_is_found_if_its_mark_is_old_or_lost(store, paths):
    next(store.layout.head.iterdir()).rename(store.layout.head / f"{2:016}")
    assert store.head() == 5
    paths["upsert"].unlink()
    assert [damage.path for damage in verify(store).damage] == [paths["upsert"]]
    shutil.rmtree(store.layout.head)
    assert store.head() == 5


def test_finding_the_head_does_not_list_the_commits(store, paths, monkeypatch):
    monkeypatch.setattr(store.backend, "listed_versions", None)
    assert store.head() == 5


def test_a_rollback_gets_past_a_lost_head_and_nothing_else_does(store, paths):
    paths["head"].unlink()
    before = files(store.path)
    for write in (lambda: put(store, "dense", {0: 7}), lambda: prune(store, Retention(days=0))):
        with pytest.raises(Damaged, match="is missing"):
            write()
    assert files(store.path) == before
    assert rollback(store, 4) == 6
    prune(store, Retention(days=0))
    assert contents(store) == FIRST | {"keyed": {20: 20, 30: 30, 40: 4, 50: 5}}
    assert not verify(store).damage


def test_damage_is_not_rolled_back_to_or_compacted_under_a_new_checksum(store, paths):
    overwrite(paths["patch"], flipped(paths["patch"].read_bytes(), 4100))
    for write in (lambda: rollback(store, 3), lambda: compact_to_patches(store)):
        with pytest.raises(Damaged, match=paths["patch"].name):
            write()
    assert store.head() == 5


def test_a_newer_format_is_refused_by_name(store, monkeypatch):
    with monkeypatch.context() as later_release:
        later_release.setattr("embank_server.store.files.FORMAT", 4)
        later_release.setattr("embank_server.store.backends.backend.FORMAT", 4)
        drop(store, ["dense"])
    with pytest.raises(StoreError, match=r"0002.commit has store format 4.*up to 3; upgrade"):
        store.commit(2)
    with pytest.raises(StoreError, match="has store format 4"):
        Store(store.path)


@pytest.mark.parametrize("last_writer", ["the same", "another"])
@pytest.mark.parametrize(("kind", "way_out"), [("upsert", 3), ("manifest", 2), ("head", 4)])
def test_nothing_is_committed_on_top_of_a_missing_commit(store, paths, kind, way_out, last_writer):
    if last_writer == "another":
        compact_to_patches(Store(store.path))
        paths["manifest"] = store.layout.commit(6)
        paths["upsert"] = store.layout.commit(put(store, "dense", {0: 7}))
        job = Job({"dense": Edit([0], vectors(8))}, None)
        commit_jobs(Store(store.path), [job], Maintenance(store.backend, give_way=False))
        paths["head"], way_out = store.layout.commit(job.result()), way_out + 3
    time.sleep(0.02)  # Longer than a tick of the file system's clock.
    paths[kind].unlink()
    before = files(store.path)
    for write in (
        lambda: put(store, "dense", {0: 9}),
        lambda: publish(store.path, {"new": Table(vectors(1))}),
        lambda: drop(store, ["dense"]),
    ):
        with pytest.raises(Damaged, match=f"is missing.*repair.*rollback STORE --to {way_out}"):
            write()
    assert files(store.path) == before
    rollback(store, way_out)
    put(store, "dense", {0: 9})
    assert contents(store)["dense"][0] == 9


def test_a_gap_beyond_an_old_mark_is_not_filled_with_another_commit(store, paths):
    next(store.layout.head.iterdir()).rename(store.layout.head / f"{3:016}")
    paths["upsert"].unlink()
    with pytest.raises(Damaged, match=r"0004.commit is missing"):
        drop(Store(store.path), ["dense"])
    assert rollback(Store(store.path), 3) == 6


def test_a_table_whose_file_is_missing_takes_no_upsert_and_others_do(store, paths):
    paths["base"].unlink()
    with pytest.raises(Damaged, match=paths["base"].name):
        put(store, "keyed", {1: 1})
    assert put(store, "dense", {0: 1}) == 6


def test_a_file_that_changes_while_it_is_compacted_gets_no_new_checksum(store, paths, monkeypatch):
    def changed_once_checked(entry, partition):
        base = Store.open_base(store, entry, partition)
        overwrite(base.file.path, flipped(base.file.path.read_bytes(), 4100))
        os.utime(base.file.path, (0, 0))  # The clock may not have ticked since it was written.
        return base

    monkeypatch.setattr(store, "open_base", changed_once_checked)
    with pytest.raises(Damaged, match="was changed while it was in use"):
        compact(store)
    assert store.head() == 5


def test_a_damaged_rollout_does_not_take_the_version_before_it_along(store, caplog):
    before = put(store, "keyed", {10: 5})
    rollout = publish(store.path, {"keyed": Table(vectors(1, 2), keys=[10, 20])}, replace=True)
    for number in range(4):
        put(store, "dense", {0: number})
        compact(store)
    prune(store)
    overwrite(store.layout.commit(rollout), b"torn")
    for _ in range(2):
        prune(store)
        assert contents(store, before)["keyed"][10] == 5
    assert caplog.text.count(f"not kept: 1, from version {rollout} on") == 1
