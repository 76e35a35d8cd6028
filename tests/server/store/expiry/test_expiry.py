"""Ids that nobody writes are deleted in time, and never early."""

import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from embank import Client, NotFound
from embank_server import Table, erase, publish, upsert
from embank_server.store.erasure.sweeper import Sweeper
from embank_server.store.errors import OutOfSpace
from embank_server.store.expiry import expiring
from embank_server.store.expiry.expiring import set_expiry
from embank_server.store.listing import kept_versions
from embank_server.store.log.history import DAY_S
from embank_server.store.log.rollback import rollback
from embank_server.store.reader import Store
from embank_server.store.upkeep.chores import maintain
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.copying import copy
from embank_server.store.upkeep.pruning import prune
from embank_server.store.upkeep.verification import verify
from harness.servers import serve, wait_until
from tests.server.store.contents import (
    FIRST,
    compact_to_patches,
    contents,
    encoded,
    put,
    run,
    vectors,
)

folder = pytest.mark.backend("folder")
MONTH_S = 30 * DAY_S
ALL = [10, 20, 30]


def left(store, name="keyed"):
    """The table's ids after a round of upkeep."""
    maintain(store)
    return sorted(encoded(store, name)[0])


def expired_counts(store):
    return [each["deleted"] for each in kept_versions(store) if each["action"] == "expired"]


@pytest.mark.parametrize("upkeep", ["prune", "maintain"])
def test_upkeep_writes_nothing_to_a_backup(store, clocks, tmp_path, upkeep):
    version = set_expiry(store, "keyed", MONTH_S)
    copy(store, tmp_path / "backup")
    clocks.wait(days=40)
    backup = Store(tmp_path / "backup")
    assert run(upkeep, backup).exit_code == 0
    assert backup.head() == version
    put(store, "keyed", {10: 1})
    copy(store, backup.path)
    assert contents(backup) == contents(store)


def test_a_server_starts_upkeep_in_a_copy_only_after_its_first_commit(store, clocks, tmp_path):
    set_expiry(store, "keyed", MONTH_S)
    copy(store, tmp_path / "moved")
    clocks.wait(days=40)
    moved, maintenance = Store(tmp_path / "moved"), Mock()
    sweeper = Sweeper(moved, maintenance)
    sweeper._look()
    maintenance.start.assert_not_called()
    put(moved, "dense", {0: 1})
    sweeper._look()
    maintenance.start.assert_called_once()


@pytest.mark.parametrize("upkeep", ["prune", "maintain"])
def test_ids_go_from_a_quiet_store_when_their_time_is_up(store, clocks, upkeep):
    assert run("expire", store, "*", "--after", "30d").stdout == (
        "version 2: expire keyed (after 30d)\n"
    )
    clocks.wait(10)
    put(store, "keyed", {20: 2, 40: 4})
    for days, rows in [(19.9, {10: 10, 20: 2, 30: 30, 40: 4}), (0.2, {20: 2, 40: 4})]:
        clocks.wait(days)
        assert run(upkeep, store).exit_code == 0
        assert contents(store) == FIRST | {"keyed": rows}
    assert "expired keyed (0 written, 2 deleted)" in run("versions", store).stdout
    head = store.head()
    assert run(upkeep, store).exit_code == 0 and store.head() == head
    clocks.wait(10)
    assert run("prune", store, "--dry-run").exit_code == 0 and store.head() == head
    assert run(upkeep, store).exit_code == 0
    assert contents(store) == FIRST | {"keyed": {}}
    assert store.state(store.head()).table("keyed").generation == 1
    assert not verify(store).damage


@folder
def test_the_command_shows_ends_and_refuses(store, clocks):
    run("expire", store, "keyed", "--after", "36h")
    shown = run("expire", store, "*", env={"EMBANK_AFTER": "1s"})
    assert shown.stdout == "dense: never\nkeyed: after 36h\n"
    run("alias", store, "live", "keyed")
    for arguments, complaint in [
        (["live", "--after", "1d"], "alias"),
        (["dense", "--after", "1d"], "'dense' is dense"),
        (["nothing*", "--after", "1d"], "no table matches 'nothing*'"),
        (["keyed", "--after", "30"], "no length of time"),
        (["keyed", "--after", "0d"], "no length of time"),
        (["keyed", "--metadata", "a=b"], "needs --after"),
    ]:
        refused = run("expire", store, *arguments)
        assert refused.exit_code and complaint in refused.stderr
    assert run("expire", store, "keyed", "--after", "never").stdout.startswith("version 4")
    clocks.wait(99)
    assert left(store) == ALL


@pytest.mark.parametrize("partitions", [1, 3])
@pytest.mark.parametrize("way", ["patch", "base", "copy", "rollback", "restore"])
def test_an_ids_age_survives(place, tmp_path, clocks, way, partitions, monkeypatch):
    """It is also kept from before the table had an expiry."""
    monkeypatch.setattr(expiring, "IDS_PER_COMMIT", 4)
    publish(place, {"keyed": Table(vectors(*range(12)), range(12), partitions=partitions)})
    store, fold = Store(place), compact if way == "base" else compact_to_patches
    clocks.wait(10)
    put(store, "keyed", {13: 1, 2: 1, 12: 1, 0: 1})
    fold(store)
    clocks.wait(10)
    version = upsert(place, {"keyed": ([14, 2, 5], vectors(1, 1, 1))}, delete={"keyed": [1]})
    clocks.wait(5)
    if way == "copy":
        copy(store, tmp_path / "copy")
        store = Store(tmp_path / "copy")
    elif way == "rollback":
        put(store, "keyed", dict.fromkeys(range(15), 2))
        rollback(store, version)
    elif way == "restore":
        publish(tmp_path / "other", {"keyed": Table(vectors(7), [7])})
        backup, store = store, Store(tmp_path / "other")
        rollback(store, version, backup=backup)
    else:
        fold(store)
    set_expiry(store, "keyed", MONTH_S)
    clocks.wait(4.9)
    assert len(left(store)) == 14
    clocks.wait(0.2)
    assert left(store) == [0, 2, 5, 12, 13, 14]
    assert expired_counts(store) == [4, 4]
    clocks.wait(10)
    assert left(store) == [2, 5, 14]
    clocks.wait(10)
    assert left(store) == []


@folder
def test_the_setting_outlasts_an_import_and_a_rollback_undoes_a_mistake(store, clocks):
    set_expiry(store, "keyed", MONTH_S)
    clocks.wait(20)
    imported = publish(store.path, {"keyed": Table(vectors(*ALL), ALL)}, replace=True)
    clocks.wait(29)
    assert left(store) == ALL
    clocks.wait(2)
    assert left(store) == []
    set_expiry(store, "keyed", None)
    rollback(store, imported)
    assert left(store) == ALL


@folder
@pytest.mark.parametrize("step", ["unraced", "delete"])
@pytest.mark.parametrize("rival", ["upsert", "import", "never"])
def test_a_racing_writer_wins(store, clocks, monkeypatch, step, rival):
    set_expiry(store, "keyed", MONTH_S)
    clocks.wait(31)
    rivals = {
        "upsert": lambda: put(store, "keyed", {20: 2}),
        "import": lambda: publish(store.path, {"keyed": Table(vectors(*ALL), ALL)}, replace=True),
        "never": lambda: set_expiry(store, "keyed", None),
    }
    original = getattr(expiring._Deleter, step)

    def after_the_rival(deleter, batch):
        rivals.pop(rival, int)()
        return original(deleter, batch)

    monkeypatch.setattr(expiring._Deleter, step, after_the_rival)
    survivors = [20] if rival == "upsert" else ALL
    assert left(store) == survivors
    assert expired_counts(store) == [2] * (rival == "upsert")
    clocks.wait(29)
    assert left(store) == survivors
    clocks.wait(2)
    assert left(store) == ALL * (rival == "never")


@folder
def test_a_round_that_fails_is_finished_by_the_next_and_does_not_stop_pruning(
    store, clocks, monkeypatch, caplog
):
    monkeypatch.setattr(expiring, "IDS_PER_COMMIT", 1)
    erase(store.path, "keyed", [10])
    set_expiry(store, "keyed", MONTH_S)
    clocks.wait(31)
    original = expiring._Deleter.delete

    def fill_the_disk(deleter, batch):
        original(deleter, batch)
        raise OutOfSpace("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(expiring._Deleter, "delete", fill_the_disk)
        assert prune(store).files
    assert "expired ids" in caplog.text and len(contents(store)["keyed"]) == 1
    assert left(store) == []
    assert expired_counts(store) == [1, 1]


@pytest.mark.parametrize("reboots", [0, 1, 3])
@pytest.mark.parametrize("wrong", ["host", "storage", "both"])
def test_a_clock_that_is_ahead_expires_nothing(store, clocks, backend, wrong, reboots):
    if (backend, wrong) == ("bucket", "both"):  # Those would be two clocks.
        wrong = "host"
    set_expiry(store, "keyed", MONTH_S)
    for _ in range(2):
        with clocks.wrong(99, host=wrong != "storage", storage=wrong != "host"):
            for _ in range(reboots):
                clocks.reboot()
                assert left(store) == ALL
            put(store, "keyed", {10: 1})
            assert left(store) == ALL
        assert left(store) == ALL
    clocks.wait(29)
    assert left(store) == ALL
    clocks.wait(2)
    assert left(store) == []


@pytest.mark.parametrize("where", ["here", "before a reboot", "on another host"])
@pytest.mark.parametrize("write", ["upsert", "import"])
def test_a_writer_whose_clock_is_behind_loses_nothing(store, clocks, backend, where, write):
    def write_in_the_past():
        with clocks.wrong(-99, storage=backend == "folder"):
            if write == "import":
                publish(store.path, {"keyed": Table(vectors(*ALL), ALL)}, replace=True)
            else:
                put(store, "keyed", {10: 1})
            compact(store)

    set_expiry(store, "keyed", MONTH_S)
    if where == "on another host":
        with clocks.on_another_host():
            write_in_the_past()
    else:
        write_in_the_past()
    for _ in range(2 * (where == "before a reboot")):
        clocks.reboot()
        assert left(store) == ALL
    for days in 0, 1, 28.9:
        clocks.wait(days)
        assert left(store) == ALL
    clocks.wait(2)
    assert left(store) == []


@folder
def test_a_folder_ages_though_its_host_restarts_daily(store, clocks):
    set_expiry(store, "keyed", 5 * DAY_S)
    counts = []
    for _ in range(7):
        clocks.wait(1.01)
        clocks.reboot()
        counts.append(len(left(store)))
    assert counts == [3] * 5 + [0] * 2


@pytest.mark.parametrize(("fixture", "name"), [("format_1", "keyed"), ("format_2", "items")])
@pytest.mark.parametrize("compacted", [False, True])
def test_ids_of_earlier_formats_count_as_new(tmp_path, clocks, fixture, name, compacted):
    store = Store(shutil.copytree(Path(__file__).parents[1] / fixture, tmp_path / "store"))
    ids = sorted(encoded(store, name)[0])
    clocks.wait(999)
    if compacted:
        compact(store)
    set_expiry(store, name, MONTH_S)
    assert left(store, name) == ids
    clocks.wait(29)
    assert left(store, name) == ids
    clocks.wait(2)
    assert left(store, name) == []


@folder
def test_ages_take_four_bytes_a_row(place):
    ids = np.arange(1600)
    publish(place, {"keyed": Table(vectors(*ids), ids)})
    put(store := Store(place), "keyed", {0: 1})
    before, after = (store.state(at).table("keyed").base for at in (1, compact(store)))
    assert after.size_bytes - before.size_bytes == 4 * len(ids)


@folder
@pytest.mark.slow
def test_a_server_expires_ids_by_itself_and_counts_them(store):
    with serve(store.path) as server, Client(server.address, timeout_s=60) as client:
        assert client.rows("keyed", [10]).tolist() == vectors(10).tolist()
        set_expiry(store, "keyed", 1.0)
        wait_until(lambda: server.metric("embank_expired_ids_total", table="keyed") == 3)
        with pytest.raises(NotFound):
            client.rows("keyed", [10])
        assert server.metric("embank_expired_ids_total", table="dense") == 0
