"""Writers that outrun compaction wait for it."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from embank_server import StoreError, Table, publish
from embank_server.store.errors import WriterClosed
from embank_server.store.log.publishing import drop
from embank_server.store.log.writer import Edit, UpsertWriter
from embank_server.store.upkeep import compaction, pacing
from embank_server.store.upkeep.chores import maintain
from embank_server.store.upkeep.maintenance import Maintenance
from harness.servers import wait_until
from tests.server.store.contents import contents, put, vectors

pytestmark = pytest.mark.backend("folder")

ROW_BYTES = 24


@pytest.fixture
def maintenance(store, monkeypatch):
    """A compaction is due after 16 rows, and only the test makes one."""
    monkeypatch.setattr(compaction, "BACKLOG_BYTES", 16 * ROW_BYTES)
    monkeypatch.setattr(compaction, "SHARE_OF_BASE", 0)
    monkeypatch.setattr(Maintenance, "start", lambda *_, **__: False)
    return Maintenance(store.backend, give_way=False)


@pytest.fixture
def writer(store, maintenance):
    writer = UpsertWriter(store, maintenance)
    yield writer
    writer.close()


def write(writer, table, number, rows=1):
    return writer.submit({table: Edit(range(rows), vectors(*[number] * rows))})


def test_a_flooded_table_waits_in_order_and_another_does_not(store, maintenance, writer):
    write(writer, "keyed", 1, rows=50).result(10)
    held = [write(writer, "keyed", 2), write(writer, "keyed", 3)]
    called_off = write(writer, "keyed", 4)
    write(writer, "dense", 5).result(10)
    assert wait_until(lambda: maintenance.pacer.waited_s) and called_off.cancel()
    assert not any(each.done() for each in held)
    maintain(store)
    assert not wait(held, 10).not_done
    assert (contents(store)["keyed"][0], contents(store)["dense"][0]) == (3, 5)


def test_a_later_offset_does_not_overtake_one_that_waits(store, writer):
    write(writer, "keyed", 1, rows=50).result(10)
    held = [
        writer.submit({table: Edit([0], vectors(7))}, source=("clicks", offset))
        for offset, table in enumerate(["keyed", "dense"], 1)
    ]
    assert len(wait(held, 0.2).not_done) == 2
    maintain(store)
    assert not wait(held, 10).not_done
    assert contents(store)["keyed"][0] == contents(store)["dense"][0] == 7


def test_once_the_backlog_is_full_a_writer_that_has_just_come_waits_too(store, writer):
    write(writer, "keyed", 1, rows=int(16 * pacing.FULL)).result(10)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(put, store, "dense", {0: 7})
        assert wait([held], 0.2).not_done
        compacted = compaction.compact(store)
        assert held.result(10) == compacted + 1


def test_a_backlog_of_dropped_tables_is_cleared_too(store, writer):
    write(writer, "keyed", 1, rows=100).result(10)
    drop(store, ["*"])
    publish(store.path, {"keyed": Table(vectors(1), keys=[1])})
    held = write(writer, "keyed", 2)
    maintain(store)
    assert store.header(held.result(10)).backlog_bytes == ROW_BYTES


def test_the_wait_ends_if_compaction_keeps_failing_or_the_writer_closes(maintenance, writer):
    write(writer, "keyed", 1, rows=50).result(10)
    maintenance.pacer.compaction_fails = "the disk is full"
    with pytest.raises(StoreError, match=r"the disk is full.*nothing was written"):
        write(writer, "keyed", 2).result(10)
    write(writer, "dense", 3).result(10)
    maintenance.pacer.compaction_fails = None
    held = write(writer, "keyed", 4)
    writer.close()
    assert isinstance(held.exception(10), WriterClosed)
