import os
import shutil
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch

from embank_kernels import reference
from embank_kernels.formats import FORMATS
from embank_server import StoreError, Table, publish, upsert
from embank_server.store.errors import GenerationMismatch, InvalidInput, TableNotFound
from embank_server.store.files import locked
from embank_server.store.log import changes
from embank_server.store.log.changes import Change, merge
from embank_server.store.log.writer import Edit, UpsertWriter
from embank_server.store.reader import Store
from harness.servers import wait_until
from tests.server.store.contents import FIRST, contents, encoded, files, put, vectors


class Held:
    """Ids whose reading waits, which holds the writer's thread after it has read the head."""

    def __init__(self, ids):
        self.ids, self.reached, self.released = ids, threading.Event(), threading.Event()

    def __array__(self, dtype=None, copy=None):
        self.reached.set()
        self.released.wait()
        return np.array(self.ids)


@pytest.fixture
def writer(store):
    writer = UpsertWriter(Store(store.path))
    yield writer
    writer.close()


def test_one_commit_changes_several_tables(store):
    version = upsert(
        store.path,
        {"dense": ([2, 0, 2], vectors(5, 6, 7)), "keyed": ([-7, 10], vectors(8, 9))},
        delete={"keyed": [20, 20, 999]},
        if_generation={"dense": 1},
        metadata={"step": "7"},
    )
    assert version == 2
    assert contents(store) == {
        "dense": {0: 6, 1: 1, 2: 7},
        "keyed": {10: 9, 30: 30, -7: 8},
    }
    assert contents(store, 1) == FIRST
    assert store.commit(2).metadata == [{"step": "7"}]


@pytest.mark.parametrize("format", FORMATS)
def test_vectors_are_quantized_to_the_format_of_their_table(tmp_path, format):
    publish(tmp_path, {"t": Table(np.zeros((2, 3)), format=format)})
    values = torch.tensor([[0.1, -2.0, 0.7], [5.0, 6.0, 7.5]], requires_grad=True).bfloat16()
    upsert(tmp_path, {"t": (torch.tensor([0, 1]), values)})
    expected = reference.quantize_rows(values.detach(), format)
    np.testing.assert_array_equal(encoded(Store(tmp_path), "t")[1], expected)


def test_a_step_that_touched_no_rows_may_be_upserted(store):
    assert upsert(store.path, {"dense": ([], []), "keyed": ([], np.empty((0, 4)))}) == 2
    assert contents(store) == FIRST


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tables": {"gone": ([1], vectors(1))}}, TableNotFound, "no table 'gone' at version 1"),
        ({"tables": {"dense": ([3], vectors(1))}}, InvalidInput, "3 rows, so it cannot take id 3"),
        ({"tables": {"dense": ([-1], vectors(1))}}, InvalidInput, "cannot take id -1"),
        ({"tables": {"dense": ([1.0], vectors(1))}}, InvalidInput, "not float"),
        ({"tables": {"dense": ([0, 1], vectors(1))}}, InvalidInput, r"\[2, 4\], not \[1, 4\]"),
        ({"tables": {"dense": ([0], np.ones((1, 5)))}}, InvalidInput, "has dim 4"),
        ({"tables": {"dense": ([0, 1], vectors(1, np.inf))}}, InvalidInput, "row 1 holds NaN"),
        ({"tables": {"dense": vectors(1, 2)}}, InvalidInput, r"pair of \(ids, vectors\)"),
        ({"delete": {"dense": [1]}}, InvalidInput, "dense, so id 1 cannot be deleted"),
        ({"delete": {"keyed": [7]}}, InvalidInput, "id 7 is both written and deleted"),
        ({"delete": [7]}, InvalidInput, "delete must be a dict by table name"),
        ({"if_generation": {"keyed": 0}}, GenerationMismatch, "has generation 1, not 0"),
        ({"if_generation": {"dense": 2}}, GenerationMismatch, "'dense' has generation 1, not 2"),
        ({"metadata": {"step": 7}}, InvalidInput, "must be a string"),
    ],
)
def test_a_bad_upsert_writes_none_of_its_tables(store, options, error, message):
    before = files(store.path)
    tables = {"keyed": ([7], vectors(7))} | options.get("tables", {})
    with pytest.raises(error, match=message):
        upsert(store.path, **options | {"tables": tables})
    assert files(store.path) == before


def test_an_upsert_needs_a_store_and_a_table(store, tmp_path):
    with pytest.raises(StoreError, match="there is no store at"):
        upsert(tmp_path / "typo", {"t": ([0], vectors(1))})
    assert not (tmp_path / "typo").exists()
    with pytest.raises(InvalidInput, match="at least one table"):
        upsert(store.path, {})


def test_waiting_upserts_share_a_commit_and_a_bad_one_fails_alone(store, writer):
    held = Held([0])
    first = writer.submit({"dense": Edit(held, vectors(9))})
    held.reached.wait()
    waiting = [
        writer.submit({"keyed": Edit([1, 2], vectors(1, 2), deleted=[10])}, {"by": "a"}),
        writer.submit({"keyed": Edit([10], vectors(3), deleted=[1])}, {"by": "b"}),
        writer.submit({"keyed": Edit([2], vectors(4))}, {"by": "a"}),
    ]
    bad = writer.submit({"keyed": Edit([2], vectors(np.nan))}, {"by": "c"})
    assert writer.submit({"keyed": Edit([2], vectors(5))}).cancel()
    held.released.set()

    assert [each.result() for each in [first, *waiting]] == [2, 3, 3, 3]
    assert isinstance(bad.exception(), InvalidInput)
    assert contents(store)["keyed"] == {2: 4, 10: 3, 20: 20, 30: 30}
    assert store.commit(3).metadata == [{"by": "a"}, {"by": "b"}]


@pytest.mark.parametrize("if_generation", [None, 1])
def test_an_upsert_that_an_import_overtakes_is_held_to_the_new_table(store, writer, if_generation):
    held = Held([0])
    written = writer.submit({"dense": Edit(held, vectors(9), if_generation=if_generation)})
    held.reached.wait()
    publish(store.path, {"dense": Table(vectors(1), format="fp16")}, replace=True, strict=False)
    held.released.set()
    if if_generation:
        assert isinstance(written.exception(), GenerationMismatch)
    else:
        assert written.result() == 3
    assert encoded(store, "dense")[1].view(np.float16).tolist() == [[1 if if_generation else 9] * 4]


def test_closing_commits_what_was_submitted(store, writer):
    submitted = [writer.submit({"keyed": Edit([id], vectors(id))}) for id in range(20)]
    writer.close()
    assert all(each.done() for each in submitted)
    assert contents(store)["keyed"] == FIRST["keyed"] | {id: id for id in range(20)}
    with pytest.raises(StoreError, match="closed"):
        writer.submit({"keyed": Edit([1], vectors(1))})


@pytest.mark.backend("folder")
def test_upserts_that_are_cancelled_behind_the_lock_are_dropped_and_freed_at_once(store, writer):
    def submit(number):
        rows = vectors(number)
        return writer.submit({"keyed": Edit([number], rows)}), weakref.ref(rows)

    with locked(store.layout.commit_lock):
        jobs = [submit(1)]
        wait_until(lambda: jobs[0][0].changes)  # It is quantized, and the writer wants the lock.
        quantized = weakref.ref(jobs[0][0].changes["keyed"].rows)
        jobs += [submit(2), submit(3)]
        for future, rows in reversed(jobs[:2]):
            assert future.cancel()
            assert rows() is None
        assert quantized() is None
    assert jobs[2][0].result() == 2
    assert contents(store)["keyed"] == FIRST["keyed"] | {3: 3}


@pytest.mark.backend("folder")
def test_closing_does_not_wait_for_a_lock_that_is_kept(store, writer, monkeypatch):
    monkeypatch.setattr("embank_server.store.log.writer._CLOSING_PATIENCE_S", 0.01)
    with locked(store.layout.commit_lock):
        waiting = [writer.submit({"keyed": Edit([id], vectors(id))}) for id in range(3)]
        writer.close()
    assert all("nothing was written" in str(each.exception(0)) for each in waiting)
    assert store.head() == 1


@pytest.mark.backend("folder")
def test_a_writer_does_not_write_into_a_store_that_took_the_place_of_its_own(store, writer):
    shutil.rmtree(store.path)
    publish(store.path, {"keyed": Table(vectors(1), [1])})
    with pytest.raises(StoreError, match="it is another store now"):
        writer.submit({"keyed": Edit([1], vectors(2))}).result()


@pytest.mark.parametrize("write", ["upsert", "import"])
@pytest.mark.backend("folder")
def test_each_file_is_synced_before_its_name_and_its_name_before_the_return(
    store, monkeypatch, write
):
    steps = []
    sync, rename, link = os.fsync, os.rename, os.link
    monkeypatch.setattr(os, "fsync", lambda fd: (steps.append(os.fstat(fd).st_ino), sync(fd)))
    monkeypatch.setattr(os, "rename", lambda old, new: (steps.append(new.parent), rename(old, new)))
    monkeypatch.setattr(os, "link", lambda old, new: (steps.append(new.parent), link(old, new)))
    if write == "upsert":
        put(store, "dense", {0: 5})
        paths = [store.layout.commit(2)]
    else:
        publish(store.path, {"new": Table(vectors(1))})
        paths = [
            store.layout.tables / store.state(2).table("new").base.name,
            store.layout.commit(2),
        ]
    expected = [
        step
        for path in paths
        for step in (path.stat().st_ino, path.parent, path.parent.stat().st_ino)
    ]
    assert steps == [*expected, store.layout.head]


RACER = """
import sys
from embank_server import StoreError, upsert
from embank_server.store.upkeep.compaction import compact
from embank_server.store.log.history import Retention
from embank_server.store.upkeep.pruning import prune
from embank_server.store.reader import Store

store, first = Store(sys.argv[1]), int(sys.argv[2])
print(upsert(store.path, {"keyed": ([first], [[first] * 4])}), flush=True)
input()
for id in range(first + 1, first + 80):
    print(upsert(store.path, {"keyed": ([id], [[id] * 4])}))
    if id % 10 == 0:
        try:
            compact(store)
            prune(store, Retention(days=0))
        except StoreError as error:
            assert sys.argv[3] == "deleted" and "try again" in str(error), error
"""


@pytest.mark.parametrize("locks", ["kept", "deleted"])
@pytest.mark.not_for(backend="bucket", locks="deleted")  # A bucket has no commit lock.
def test_racing_processes_that_upsert_compact_and_prune_lose_nothing(store, locks):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [
        subprocess.Popen([sys.executable, "-c", RACER, str(store.path), first, locks], **pipes)
        for first in ("100", "180", "260")
    ]
    versions = [racer.stdout.readline().strip() for racer in racers]
    for racer in racers:
        print(file=racer.stdin, flush=True)
    while locks == "deleted" and any(racer.poll() is None for racer in racers):
        store.layout.commit_lock.unlink(missing_ok=True)
        time.sleep(0.0005)
    for racer in racers:
        versions += racer.communicate()[0].split()
        assert racer.returncode == 0
    assert len(set(versions)) == 240
    assert contents(store)["keyed"] == FIRST["keyed"] | {id: id for id in range(100, 340)}


def test_merging_in_stages_equals_a_dictionary(monkeypatch):
    monkeypatch.setattr(changes, "_FOLD_BYTES", 2000)
    rng = np.random.default_rng(0)
    steps, expected = [], {}
    for _ in range(100):
        ids, deleted = np.split(rng.permutation(30)[:6], [rng.integers(7)])
        rows = rng.integers(0, 256, (len(ids), 8), np.uint8)
        steps.append(Change(ids, rows, deleted))
        expected |= dict(zip(ids, rows.tolist(), strict=True)) | dict.fromkeys(deleted)
    ids, rows, deleted = merge({"t": step} for step in steps)["t"]
    assert len(ids) + len(deleted) == len(expected)
    assert dict(zip(ids, rows.tolist(), strict=True)) | dict.fromkeys(deleted) == expected
