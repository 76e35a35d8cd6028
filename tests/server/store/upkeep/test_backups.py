"""`repair` and `restore`."""

import shutil

import pytest
from click.testing import CliRunner

from embank_server import Table, erase, publish
from embank_server.cli import main
from embank_server.store.log.history import Retention
from embank_server.store.reader import Store
from embank_server.store.upkeep.copying import copy
from embank_server.store.upkeep.pruning import save_retention
from tests.server.store.contents import (
    FIRST,
    compact_to_patches,
    contents,
    files,
    overwrite,
    put,
    remove,
    vectors,
)

BACKED_UP = {"dense": {0: 6, 1: 1, 2: 2}, "keyed": FIRST["keyed"] | {40: 4}}


@pytest.fixture
def backup(store, tmp_path):
    put(store, "keyed", {40: 4})
    compact_to_patches(store)
    put(store, "dense", {0: 6})
    save_retention(store, Retention(days=9))
    copy(store, tmp_path / "backup")
    return Store(tmp_path / "backup")


def run(command, store, backup, *flags, status=0):
    result = CliRunner().invoke(
        main, [command, str(store.path), "--from", str(backup.path), *flags]
    )
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize("harm", [remove, lambda path: overwrite(path, b"x")])
def test_repair_puts_back_every_kind_of_file_and_keeps_later_commits(store, backup, harm):
    put(store, "keyed", {50: 5})
    before = files(store.path)
    for name in files(backup.path).keys() - {"retention.jsonl"}:
        harm(store.path / name)
    overwrite(store.layout.retention, b"x")
    assert run("repair", store, backup).count("is repaired") == len(before) - 1
    assert files(store.path) == before


@pytest.mark.backend("folder")
def test_repair_never_writes_into_a_file(store, backup):
    entry = store.state(4).table("dense")
    path = store.layout.tables / entry.base.name
    overwrite(path, b"mapped")
    with path.open("rb") as old:
        run("repair", store, backup)
        assert old.read() == b"mapped"


def test_repair_takes_nothing_that_is_damaged_in_the_backup_too(store, backup):
    put(store, "keyed", {50: 5})
    name = f"tables/{store.state(4).table('dense').base.name}"
    for each in name, "commits/0000000000000004.commit":
        overwrite(backup.path / each, (backup.path / each).read_bytes()[:-1] + b"\1")
        remove(store.path / each)
    before = files(store.path)
    assert "damaged files: 2" in run("repair", store, backup, status=1)
    assert files(store.path) == before


def test_repair_mixes_in_no_commit_of_another_history(store, backup, tmp_path):
    for number in 7, 8:
        put(store, "dense", {1: number})
        put(backup, "dense", {1: -number})
    remove(store.layout.commit(5))
    assert "took different commits" in run("repair", store, backup, status=1)
    publish(tmp_path / "other", {"t": Table(vectors(1))})
    assert "is not a copy" in run("repair", store, Store(tmp_path / "other"), status=1)
    assert store.backend.size(store.layout.commit(5)) is None


@pytest.mark.backend("folder")
def test_restore_is_a_new_version_that_needs_neither_the_backup_nor_old_files(store, backup):
    put(store, "keyed", {50: 5})
    publish(store.path, {"later": Table(vectors(1))})
    printed = run("restore", store, backup, "--tables", "dense", "--version", "1")
    assert printed == "version 7: restore dense (to version 1)\n"
    assert contents(store) == FIRST | {"keyed": BACKED_UP["keyed"] | {50: 5}, "later": {0: 1}}
    for path in [*store.layout.tables.iterdir(), store.layout.commit(7)]:
        path.unlink()
    run("restore", store, backup)
    shutil.rmtree(backup.path)
    assert (store.head(), contents(store)) == (8, BACKED_UP)


def test_a_backup_is_not_told_to_compact_which_would_end_its_copies(store, tmp_path):
    def advice(path):
        return CliRunner().invoke(main, ["prune", str(path)]).stdout.splitlines()[-1]

    erase(store.path, "keyed", [10])
    copy(store, tmp_path / "own")
    assert "run `compact`" in advice(store.path)
    assert "`compact` the original, `copy` it" in advice(tmp_path / "own")


@pytest.mark.parametrize("which", [0, 1])
def test_one_damaged_copy_of_a_list_of_erased_ids_stops_no_backup(store, tmp_path, which):
    version = erase(store.path, "keyed", range(20))
    [listed] = store.state(version).erasures
    overwrite(store.layout.tables / listed.files[which].name, b"torn")
    copy(store, tmp_path / "own")
    assert contents(backup := Store(tmp_path / "own"))["keyed"] == {20: 20, 30: 30}
    assert "no damage" in run("repair", store, backup)
