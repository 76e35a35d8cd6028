"""No one clock ends a version early, and a version can be found by its time."""

import os
import time
from contextlib import nullcontext

import pytest
from click.testing import CliRunner

from embank_server import Table, erase, publish
from embank_server.cli import main
from embank_server.store.erasure import erasing
from embank_server.store.listing import time_text
from embank_server.store.log.history import DAY_S, Retention, read_history
from embank_server.store.upkeep.chores import maintain
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.pruning import prune
from tests.server.store.contents import FIRST, contents, put, vectors

folder = pytest.mark.backend("folder")


def kept(store):
    return read_history(store.backend).versions(store.head())


def stamp(store, version):
    """Gives its file the simulated time."""
    os.utime(store.layout.commit(version), (time.time(), time.time()))


def run(store, command, *arguments):
    return CliRunner().invoke(main, [command, str(store.path), *arguments])


@pytest.mark.parametrize("reboot", [False, True])
@pytest.mark.parametrize("wrong", ["host", "storage", "both"])
def test_a_clock_that_is_ahead_prunes_nothing(store, clocks, backend, wrong, reboot):
    if (backend, wrong) == ("bucket", "both"):  # Those would be two clocks.
        wrong = "host"
    put(store, "keyed", {40: 4})
    erase(store.path, "keyed", [20])
    compact(store)
    if reboot:
        clocks.reboot()
    with clocks.wrong(30, host=wrong != "storage", storage=wrong != "host"):
        for _ in range(2):
            put(store, "dense", {0: 5})
            maintain(store)
            prune(store)
    prune(store)
    assert kept(store) == [1, 2, 3, 4, 5, 6]

    put(store, "dense", {0: 6})
    clocks.wait(7.1)
    prune(store)
    assert kept(store) == [7]


@pytest.mark.parametrize("write", ["upsert", "erase"])
def test_a_commit_from_a_host_that_is_behind_prunes_nothing(store, clocks, write):
    put(store, "keyed", {40: 4})
    with clocks.on_another_host(), clocks.wrong(-8):
        put(store, "dense", {0: 5}) if write == "upsert" else erase(store.path, "keyed", [20])
    compact(store)
    prune(store)
    assert kept(store) == [1, 2, 3, 4]


def test_a_commit_from_the_future_does_not_stop_history_from_ageing(store, clocks):
    with clocks.wrong(9999):
        put(store, "dense", {0: 5})
    put(store, "dense", {0: 6})
    clocks.wait(7.1)
    prune(store)
    assert kept(store) == [3]


def test_an_erasure_from_the_future_is_not_put_off(store, clocks):
    with clocks.on_another_host(), clocks.wrong(30):
        erase(store.path, "keyed", [20])
    maintain(store)
    clocks.wait(6.1)
    maintain(store)
    assert kept(store) == [3]


@folder
def test_a_folder_without_commits_ages_though_its_host_restarts_daily(store, clocks):
    put(store, "dense", {0: 5})
    counts = []
    for _ in range(9):
        clocks.wait(1.01)
        clocks.reboot()
        counts.append(prune(store).versions_kept)
    assert counts == [2] * 7 + [1] * 2


@folder
def test_a_bad_trainer_is_undone_by_the_time(store, clocks):
    clocks.wait_for_midnight()
    start = time.time()
    for step in range(1, 41):
        clocks.wait(seconds=600)
        for version in put(store, "dense", {0: step}), compact(store):
            stamp(store, version)
        prune(store)
    assert len(kept(store)) < 20
    at = time_text(start + 4 * 3600)
    shown = run(store, "rows", "dense", "0", "--at", at)
    assert shown.stdout == "0: 23.0 23.0 23.0 23.0\n"
    assert shown.stderr.startswith(f"using version 47, from {at[:11]}03:50:")
    assert run(store, "rows", "dense", "0", "--at", "5m").stdout.startswith("0: 39.0")
    assert run(store, "rollback", "--at", at).stdout.endswith("rollback dense (to version 47)\n")
    assert contents(store) == FIRST | {"dense": {0: 23, 1: 1, 2: 2}}
    prune(store, Retention(days=0))
    assert "keeps no version from" in run(store, "rollback", "--at", at).stderr


@folder
def test_a_writers_wrong_clock_does_not_mislead_a_search_by_time(store, clocks):
    with clocks.wrong(-8):
        put(store, "dense", {0: 5})
    put(store, "dense", {0: 6})
    refused = run(store, "rows", "dense", "0", "--at", time_text(time.time() - DAY_S))
    assert "version 1 has a later time than version 2" in refused.stderr
    with clocks.wrong(30):
        put(store, "dense", {0: 7})
    put(store, "dense", {0: 8})
    found = run(store, "rows", "dense", "0", "--at", time_text(time.time() + 1))
    assert found.stdout.startswith("0: 8.0")


@folder
@pytest.mark.parametrize("days", [-1, 1])
@pytest.mark.parametrize("is_local_disk", [False, True])
def test_a_wrong_clock_after_a_quiet_spell_is_found_out(store, clocks, days, is_local_disk):
    clocks.wait(days=10)
    with nullcontext() if is_local_disk else clocks.on_another_host():
        with clocks.wrong(days):
            version = put(store, "dense", {0: 5})
        with clocks.wrong(days * is_local_disk):
            stamp(store, version)
    clocks.wait(seconds=3600)
    refused = run(store, "rollback", "--at", "2h" if days < 0 else "30m")
    assert "the clocks disagree: by one, that was version" in refused.stderr
    assert run(store, "rows", "dense", "0", "--at", "5d").stdout.startswith("0: 0.0")


def test_a_late_sweep_leaves_the_way_back_from_the_last_import(store, clocks):
    erase(store.path, "keyed", [10])
    clocks.wait(days=6.1)
    bad = publish(store.path, {"dense": Table(vectors(7, 7, 7))}, replace=True)
    maintain(store)
    assert contents(store, bad - 1)["dense"] == FIRST["dense"]
    clocks.wait(days=4.1)
    maintain(store)
    assert kept(store) == [store.head()]


def test_erasures_by_a_host_that_is_behind_end_no_version_at_once(store, clocks):
    clocks.wait(days=10)
    with clocks.wrong(-8):
        for id in 10, 20:
            erasing.erase(store, erasing.Asked("keyed", [id]))
    for step in range(4):
        put(store, "dense", {0: step})
        compact(store)
    for _ in range(2):
        prune(store)
    assert 1 in kept(store)
