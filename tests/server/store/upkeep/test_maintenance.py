"""Compaction and pruning that start by themselves."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace

import numpy as np
import psutil
import pytest

from embank_server import Table, publish, upsert
from embank_server.store.files import locked, never
from embank_server.store.log.history import Retention
from embank_server.store.log.transaction import transact
from embank_server.store.reader import Store
from embank_server.store.upkeep import compaction
from embank_server.store.upkeep.chores import maintain
from embank_server.store.upkeep.compaction import pressure
from embank_server.store.upkeep.maintenance import Maintenance
from embank_server.store.upkeep.pruning import save_retention
from embank_server.store.upkeep.runners import when_idle
from harness.servers import wait_until
from tests.server.store.contents import contents, files, put, vectors

# No `if __name__ == "__main__"`, as in many a training script.
TRAINER = """
import sys
import numpy as np
from embank_server import upsert

print("started", flush=True)
upsert(sys.argv[1], {"wide": (np.arange(65), np.ones((65, 2**18), np.float32))})
"""


def maintenance_threads():
    return [thread for thread in threading.enumerate() if thread.name == "embank-maintenance"]


def at_pressure(store, times):
    return store.header(1), replace(store.header(1), backlog_bytes=times * compaction.BACKLOG_BYTES)


@pytest.mark.backend("folder")
def test_compaction_is_due_by_commits_or_by_bytes(store):
    manifest, head = store.header(1), store.header(put(store, "dense", {0: 1}))
    entry = manifest.tables["dense"]
    large = replace(entry.partitions[0], base=replace(entry.base, size_bytes=1e10))
    huge = replace(manifest, tables={"t": replace(entry, partitions=(large,))})
    assert pressure(manifest, replace(head, version=5_000)) < 1
    assert pressure(manifest, replace(head, version=5_001)) == 1
    assert pressure(manifest, replace(head, backlog_bytes=64 << 20)) == 1
    assert pressure(huge, replace(head, backlog_bytes=5e8)) == 0.5


@pytest.mark.backend("folder")
def test_endless_upserts_take_bounded_files_and_rewrite_no_large_base(store, monkeypatch, clocks):
    clocks.wait_for_midnight()
    monkeypatch.setattr(compaction, "BACKLOG_COMMITS", 10)
    monkeypatch.setattr(Maintenance, "start", lambda *_, idle: maintain(store))
    publish(store.path, {"large": Table(np.zeros((10_000, 4)))})
    counts = []
    for step in range(150):
        upsert(store.path, {"large": ([step], vectors(step)), "dense": ([0], vectors(step))})
        counts.append(len(files(store.path)))
    assert max(counts[100:]) <= max(counts[:50]) < 60
    state = store.state(store.head())
    assert state.table("large").base == store.state(2).table("large").base
    assert state.table("dense").patch is None
    assert contents(store)["large"] == {id: id if id < 150 else 0 for id in range(10_000)}


def test_a_script_that_upserts_and_ends_sees_its_compaction_through(tmp_path):
    publish(tmp_path, {"wide": Table(np.zeros((1, 2**18)), keys=[0])})
    store = Store(tmp_path)
    save_retention(store, Retention(days=0))
    ran = subprocess.run([sys.executable, "-c", TRAINER, tmp_path], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "started\n", "")
    assert store.backend.listed_versions() == [3]
    assert (store.header(3).backlog_bytes, store.header(3).tables["wide"].rows) == (0, 65)


@pytest.mark.backend("folder")
def test_a_failure_is_logged_and_not_retried_at_once(store, caplog):
    maintenance = Maintenance(store.backend, give_way=False)
    due = at_pressure(store, 1)
    store.layout.commit(1).unlink()
    for _ in range(2):
        maintenance.start_if_due(*due)
        for thread in maintenance_threads():
            thread.join()
    [message] = caplog.messages
    assert "0001.commit is missing" in message


def test_the_child_ends_when_its_parent_is_killed(tmp_path):
    publish(tmp_path, {"wide": Table(np.zeros((1, 2**18)), keys=[0])})
    retention = Store(tmp_path).layout.retention
    os.mkfifo(retention)  # Holds the child, once it has compacted and turns to pruning.
    with (
        subprocess.Popen([sys.executable, "-c", TRAINER, tmp_path]) as trainer,
        retention.open("w"),
    ):
        trainer.kill()
        with locked(Store(tmp_path).layout.maintenance_lock):  # Waits for the child's end.
            assert Store(tmp_path).head() == 3


@pytest.mark.skipif(sys.platform != "linux", reason="SCHED_IDLE is Linux's")
@pytest.mark.backend("folder")
def test_no_idle_thread_is_at_work_while_the_commit_lock_is_held(store, monkeypatch):
    save_retention(store, Retention(days=0))
    put(store, "dense", {0: 5})
    monkeypatch.setattr(compaction, "BACKLOG_COMMITS", 1)
    idle_calls = set()

    def on_call(frame, event, function):
        if event == "c_call" and function.__name__ in ("fsync", "unlink"):
            assert os.sched_getscheduler(0) == os.SCHED_IDLE
            with locked(store.layout.commit_lock, never):
                idle_calls.add(function.__name__)

    threading.setprofile(on_call)
    try:
        maintain(store, when_idle)
    finally:
        threading.setprofile(None)
    assert idle_calls == {"fsync", "unlink"}
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
    assert store.backend.listed_versions() == [3]


def pile_up(store, times):
    """Commits a backlog that no upsert had to be written for."""

    def build(commit):
        backlog = times * compaction.BACKLOG_BYTES
        tables = commit.state.tables
        return commit.commit_manifest("drop", [], tables, backlog_bytes=backlog, metadata={})

    header = store.header(transact(store, build))
    return header, header


def child_of(store, share):
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        for child in psutil.Process().children():
            if child.cmdline()[-2:] == [str(store.path), share]:
                return child
    return None


@pytest.fixture
def maintenance(store):
    yield (maintenance := Maintenance(store.backend, give_way=True))
    maintenance.stop()


@pytest.mark.backend("folder")
@pytest.mark.parametrize("told", [True, False])
def test_an_idle_child_is_replaced_once_it_is_urgent(store, maintenance, caplog, told):
    """With no further upsert, and also if it is another process that has written."""
    maintenance.start_if_due(*pile_up(store, 1))
    wait_until(lambda: child_of(store, "idle")).send_signal(signal.SIGSTOP)
    urgent = pile_up(store, 3)
    if told:
        maintenance.start_if_due(*urgent)
    wait_until(lambda: child_of(store, "fair"))
    if told:
        wait_until(lambda: not store.header(store.head()).backlog_bytes, 120)
    maintenance.stop()
    assert not (child_of(store, "idle") or child_of(store, "fair") or caplog.messages)


@pytest.mark.backend("folder")
def test_a_compaction_that_was_killed_or_locked_out_starts_again(store, maintenance, caplog):
    with store.backend.maintenance_lock():
        maintenance.start_if_due(*pile_up(store, 3))
        wait_until(lambda: maintenance._retry_at)
    wait_until(lambda: child_of(store, "fair")).kill()
    wait_until(lambda: not maintenance_threads(), 120)
    assert not store.header(store.head()).backlog_bytes
    [message] = caplog.messages
    assert "exit status -9" in message
