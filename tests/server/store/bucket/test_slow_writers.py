"""Pruning that overtakes a writer whose commit is on its way, and writers that are killed."""

import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from embank_server import StoreError, Table, erase, publish
from embank_server.store.backends.bucket import claims, commit_files, turns
from embank_server.store.errors import OutcomeUnknown, Replaced, VersionPruned
from embank_server.store.files import never
from embank_server.store.log.history import Retention
from embank_server.store.log.rollback import rollback
from embank_server.store.reader import Store
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.pruning import prune
from embank_server.store.upkeep.verification import verify
from tests.server.store import test_faults
from tests.server.store.bucket import kills
from tests.server.store.contents import compact_to_patches, contents, files, put, remove, vectors

NEWEST_ONLY = Retention(days=0)


@pytest.fixture
def before_commit_arrives(store, proxy):
    def arrange(interloper):
        def delay(request):
            interloper(Store(store.path))
            return proxy.forward(request)

        return proxy.once(lambda request: request.is_commit, delay)

    return arrange


def write_and_forget(store):
    put(store, "t", {1: 4})
    compact(store)
    prune(store, NEWEST_ONLY)


def replace(store):
    return publish(store.path, {"new": Table(vectors(7))}, replace=True)


def test_a_version_that_was_pruned_is_still_taken(store, before_commit_arrives):
    before_commit_arrives(write_and_forget)
    assert put(store, "t", {0: 7}) == 4
    before_commit_arrives(write_and_forget)
    assert replace(store) == 7
    assert contents(store) == {"t": {0: 7, 1: 4}, "new": {0: 7}}
    assert not verify(store).damage


def test_a_write_that_outlasts_the_grace_is_not_acknowledged(store, before_commit_arrives):
    def a_long_time_passes(other):
        patch.setattr(commit_files, "GRACE_S", -1)
        write_and_forget(other)

    before_commit_arrives(a_long_time_passes)
    with pytest.MonkeyPatch.context() as patch:
        with pytest.raises(OutcomeUnknown, match="pruning overtook it"):
            put(store, "t", {0: 7})
        assert (store.head(), contents(store)) == (3, {"t": {0: 0, 1: 4}})
        prune(store)
    assert len(store.backend._s3.entries(store.layout.commits)) == 1


@pytest.mark.parametrize("silent", [False, True])
@pytest.mark.parametrize("write", ["import", "rollback"])
def test_files_stay_unless_their_writer_is_stopped(store, before_commit_arrives, write, silent):
    def prune_meanwhile(other):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(claims, "SILENCE_S", -1 if silent else 900)
            prune(other, NEWEST_ONLY)

    publish(store.path, {"t": Table(vectors(5))}, replace=True)
    before_commit_arrives(prune_meanwhile)
    run, after = {
        "import": (replace, {"t": {0: 5}, "new": {0: 7}}),
        "rollback": (lambda store: rollback(store, 1), {"t": {0: 0, 1: 1}}),
    }[write]
    if silent:
        with pytest.raises(VersionPruned if write == "rollback" else StoreError, match="prun"):
            run(store)
        after = {"t": {0: 5}}
        assert len(files(store.layout.tables)) == 1
    else:
        run(store)
    assert (store.head(), contents(store)) == (3, after)
    assert not verify(store).damage and not files(store.layout.drafts)


def test_a_slow_writer_gets_its_turn_beside_one_that_never_pauses(store, proxy):
    def slowed(request):
        if request.is_commit and b'"import"' in request.body:
            time.sleep(0.2)
        return proxy.forward(request)

    def keep_writing():
        while not done.is_set():
            put(store, "t", {0: 1})

    proxy.handle, done = slowed, threading.Event()
    with ThreadPoolExecutor(2) as pool:
        busy = pool.submit(keep_writing)
        try:
            assert "new" in store.state(pool.submit(replace, store).result(120)).tables
        finally:
            done.set()
        busy.result()


def test_the_maintenance_lock_has_one_holder_until_that_falls_silent(store, monkeypatch):
    with store.backend.maintenance_lock():
        with pytest.raises(BlockingIOError), Store(store.path).backend.maintenance_lock(never):
            pass
        monkeypatch.setattr(turns, "LEASE_S", -1)
        assert prune(Store(store.path)).versions_kept == 1


def test_a_store_that_is_replaced_or_goes_back_is_noticed(store):
    store.lineage.witness(put(store, "t", {0: 5}))
    remove(store.layout.commit(2))
    with pytest.raises(Replaced, match="gone back to before version 2"):
        store.lineage.check()
    for name in files(store.path):
        remove(store.path / name)
    replace(store)
    with pytest.raises(Replaced, match="another store"):
        store.lineage.check()
    assert put(store, "new", {0: 8}) == 2


@pytest.mark.slow
def test_a_kill_at_any_step_leaves_the_version_before_or_after(bucket, tmp_path, monkeypatch):
    tables = {"dense": Table(vectors(0, 1)), "keyed": Table(vectors(10, 6060.5), keys=[10, 60])}
    publish(tmp_path, tables)
    put(seed := Store(tmp_path), "keyed", {40: 4})
    compact(seed)
    put(seed, "dense", {0: 5})
    compact_to_patches(seed)
    put(seed, "keyed", {50: 5})
    erase(tmp_path, "*", [60])
    command = [sys.executable, "-m", kills.__name__, tmp_path, str(bucket)]
    codes_by_write = json.loads(subprocess.check_output(command))

    monkeypatch.setattr(claims, "SILENCE_S", -1)
    monkeypatch.setattr(turns, "LEASE_S", -1)
    for write, codes in codes_by_write.items():
        assert len(codes) > 1 and codes == [-signal.SIGKILL] * (len(codes) - 1) + [0]
        before, after = {} if write == "create" else test_faults.BEFORE, test_faults.AFTER[write]
        for step, code in enumerate(codes):
            if not files(bucket / write / str(step)):
                assert write == "create" and code
                continue
            store = Store(bucket / write / str(step))
            assert (left := contents(store)) in ([before, after] if code else [after])
            prune(store, NEWEST_ONLY)
            needed = {f"tables/{file.name}" for file in store.state(store.head()).files}
            assert {name for name in files(store.path) if name.startswith(("t", "d"))} == needed
            assert contents(store) == left
