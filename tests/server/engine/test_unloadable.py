"""One table that does not fit, is damaged, or has its file written to under a running server."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from embank import Client, EmbankError
from embank_server import Table, publish, upsert
from embank_server.store.errors import Damaged
from embank_server.store.log.publishing import drop
from embank_server.store.log.rollback import rollback
from embank_server.store.reader import Store
from embank_server.store.tables.mappings import FileWatch, MappedFile
from embank_server.store.upkeep.repairing import repair
from harness.servers import launch, serve, wait_until
from tests.server.store.contents import overwrite
from tests.server.store.test_served import paused

ROOM_ROWS = 1_000_000  # Of 8 bytes.


def filled(value, rows=4, **options):
    return Table(np.full((rows, 2), value, np.float32), **options)


def file_of(store, table):
    return store.layout.tables / store.state(store.head()).table(table).base.name


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("unloadable") / "store"
    publish(path, {"fine": filled(0), "huge": filled(1, 2 * ROOM_ROWS), "torn": filled(2)})
    overwrite(file_of(Store(path), "torn"), b"torn")
    return Store(path)


@pytest.fixture(scope="module")
def server(store):
    flags = "--allow-writes", "--skip-unloadable", "--max-table-bytes", 8 * ROOM_ROWS
    with serve(store.path, *flags) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.address, timeout_s=60, max_retries=0) as connected:
        yield connected


def read(client, table, id=0, **options):
    """The row's value, or the error."""
    try:
        return client.rows(table, [id], **options)[0, 0]
    except EmbankError as error:
        return error


def check_refused(error, table, reason, cause):
    assert (error.reason, error.metadata["table"]) == (reason, table)
    assert cause in str(error)


def test_a_server_starts_without_them_and_tells_the_cause_through_a_router_too(server, client):
    with launch("route", "--shard", server.address) as router, Client(router.address) as routed:
        for each in client, routed:
            assert list(each.tables()) == ["fine", "huge", "torn"]
            assert read(each, "fine", 1) == 0
            check_refused(read(each, "huge"), "huge", "OUT_OF_SPACE", "--max-table-bytes")
            check_refused(read(each, "torn"), "torn", "STORE_DAMAGED", "has 4 bytes")
    failing = [each for each in server.samples() if each.name == "embank_table_unloadable"]
    assert {each.labels["table"]: each.value for each in failing} == {
        "fine": 0,
        "huge": 1,
        "torn": 1,
    }
    assert server.log().count("table 'torn' is not served") == 1


def test_an_import_that_does_not_fit_is_refused_alone_and_never_read_stale(server, store, client):
    good = publish(store.path, {"grown": filled(1)})
    assert read(client, "grown", min_version=good) == 1
    publish(
        store.path,
        {"grown": filled(2, 2 * ROOM_ROWS), "new": filled(3)},
        replace=True,
        strict=False,
    )
    client.upsert({"fine": ([0], [[4.0, 4.0]]), "grown": ([0], [[5.0, 5.0]])})
    assert (read(client, "fine"), read(client, "new")) == (4, 3)
    check_refused(read(client, "grown"), "grown", "OUT_OF_SPACE", "--max-table-bytes")
    assert read(client, "grown", min_version=rollback(store, good, ["grown"])) == 1
    assert server.metric("embank_table_unloadable", table="grown") == 0


def test_a_table_loads_with_its_upserts_once_there_is_room(store, client):
    publish(store.path, {"first": filled(1, ROOM_ROWS * 6 // 10)})
    publish(store.path, {"second": filled(2, ROOM_ROWS * 5 // 10)})
    client.upsert({"second": ([1], [[3.0, 3.0]])})
    assert (read(client, "first"), read(client, "second").reason) == (1, "OUT_OF_SPACE")
    drop(store, ["first"])
    for number in range(100, 10_000):  # Some of these come while it loads.
        client.upsert({"second": ([0], [[number, number]])})
        if not isinstance(found := read(client, "second"), EmbankError):
            break
    assert (found, read(client, "second", 1), read(client, "second", 2)) == (number, 3, 2)
    drop(store, ["second"])


def test_a_damaged_patch_costs_only_its_table(server, store, client):
    publish(store.path, {"patched": filled(1)})
    version = upsert(store.path, {"patched": ([0], [[2.0, 2.0]])})
    upsert(store.path, {"patched": ([0], [[3.0, 3.0]])})
    with paused(server):
        version = rollback(store, version, ["patched"])
        (store.layout.tables / store.state(version).table("patched").patch.name).unlink()
    check_refused(read(client, "patched", min_version=version), "patched", "STORE_DAMAGED", "miss")
    drop(store, ["patched"])


@pytest.mark.parametrize("keyed", [False, True])
def test_copying_over_a_mapped_file_gives_no_wrong_row_and_repair_mends_it(
    server, store, client, tmp_path, keyed
):
    rows, name = 50_000, f"copied/{keyed}"
    version = publish(store.path, {name: filled(1, rows, keys=np.arange(rows) if keyed else None)})
    backup = Store(shutil.copytree(store.path, tmp_path / "backup"))
    path, done = file_of(store, name), threading.Event()
    assert read(client, name, min_version=version) == 1
    if f":{path.stat().st_ino} " not in Path("/proc/locks").read_text():
        pytest.skip("this file system grants no leases")

    def read_on():
        seen = set()
        while not done.is_set():
            found = read(client, name, rows - 1)
            seen.add(getattr(found, "reason", found))
        return seen

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read_on)
        try:
            overwrite(path, path.read_bytes())
            wait_until(lambda: read(client, name) == 1)
            overwrite(path, b"\x41" * path.stat().st_size)
            check_refused(read(client, name), name, "STORE_DAMAGED", path.name)
            assert read(client, name, version=version).reason == "STORE_DAMAGED"
            assert server.metric("embank_table_unloadable", table=name) == 1
            assert read(client, "fine", 1) == 0
            assert path in repair(store.path, backup)[0]
            wait_until(lambda: read(client, name) == 1)
        finally:
            done.set()
    assert reader.result() <= {1, "STORE_DAMAGED"}
    assert f"{path} is being written to" in server.log()


@pytest.mark.parametrize("keeps_time", [False, True])
def test_without_a_lease_a_change_is_noticed_afterwards(tmp_path, keeps_time):
    publish(tmp_path, {"t": filled(1)})
    store = Store(tmp_path)
    path = file_of(store, "t")
    os.utime(path, (1, 1))
    mapped = MappedFile(store.layout.tables, store.state(1).table("t").base)
    path.chmod(0o644)
    mapped.check_unchanged()
    changed_at = path.stat().st_ctime_ns

    def change():
        overwrite(path, path.read_bytes()[:-1] + b"\1")
        if keeps_time:
            os.utime(path, (1, 1))
        return path.stat().st_ctime_ns != changed_at

    wait_until(change)
    with pytest.raises(Damaged, match="checksum" if keeps_time else "was changed"):
        mapped.check_unchanged()


def test_a_file_that_a_forked_writer_still_has_open_is_served(tmp_path):
    publish(tmp_path, {"t": filled(1)})
    store = Store(tmp_path, watch := FileWatch())
    file_of(store, "t").chmod(0o644)
    with file_of(store, "t").open("r+b"):
        base = store.open_base(store.state(1).table("t"))
        assert not watch.find_changed(1) and base.rows.view(np.float32).all()


def test_there_can_be_more_tables_than_open_files(server, store, client):
    psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_NOFILE, (128, 128))
    version = publish(store.path, {f"many/{number}": filled(number) for number in range(130)})
    found = [read(client, f"many/{number}", min_version=version) for number in range(130)]
    assert found == list(range(130))
