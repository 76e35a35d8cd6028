import json
import re

import pytest
from click.testing import CliRunner

from embank_server import Table, publish, upsert
from embank_server.cli import main
from embank_server.store.log.history import Retention, read_retention
from tests.server.store.contents import FIRST, contents, overwrite, put, vectors


@pytest.fixture
def run(store):
    def run(command, *arguments, status=0):
        result = CliRunner().invoke(main, [command, str(store.path), *arguments])
        assert result.exit_code == status, result.output
        return re.sub(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", "TIME", result.output).splitlines()

    return run


def test_versions_tells_what_each_commit_did(store, run):
    put(store, "keyed", {1: 1, 2: 2}, delete={"keyed": [10]}, metadata={"step": "7"})
    assert run("compact") == ["version 3: compact keyed"]
    assert run("compact") == ["nothing to compact"]
    assert run("drop", "d*", "--metadata", "why=a=b") == ["version 4: drop dense why=a=b"]
    assert run("rollback", "--to", "1", "--tables", "dense") == [
        "version 5: rollback dense (to version 1)"
    ]
    assert contents(store)["dense"] == FIRST["dense"]
    assert [line.split(maxsplit=2) for line in run("versions")] == [
        ["version", "time", "change"],
        ["1", "TIME", "import dense, keyed"],
        ["2", "TIME", "upsert keyed (2 written, 1 deleted) step=7"],
        ["3", "TIME", "compact keyed"],
        ["4", "TIME", "drop dense why=a=b"],
        ["5", "TIME", "rollback dense (to version 1)"],
    ]
    assert json.loads(run("versions", "--json")[1]) == {
        "version": 2,
        "time": "TIME",
        "action": "upsert",
        "tables": ["keyed"],
        "written": 2,
        "deleted": 1,
        "metadata": [{"step": "7"}],
    }


def test_versions_shortens_long_runs_and_escapes_what_a_terminal_acts_on(store, run):
    for step in range(15):
        put(store, "dense", {0: step})
    publish(store.path, {"\x1b[2J[bold]\n": Table(vectors(1))})
    lines = run("versions")
    assert (len(lines), lines[7].strip()) == (14, "...  5 upserts; see --all")
    assert lines[-1].endswith(r"import \x1b[2J[bold]\n")
    assert len(run("versions", "--all")) == 18


def test_rows_reads_any_kept_version(store, run):
    upsert(store.path, {"keyed": ([-5, 12, 10], vectors(0.1, 2, 3))}, delete={"keyed": [20]})
    assert run("rows", "keyed", "10", "-5", str(2**64 - 5), "20", status=1) == [
        "10: 3.0 3.0 3.0 3.0",
        "-5: 0.1 0.1 0.1 0.1",
        f"{2**64 - 5}: 0.1 0.1 0.1 0.1",
        "20: missing",
    ]
    assert run("rows", "dense", "3", "-1", status=1) == ["3: missing", "-1: missing"]
    [line] = run("rows", "keyed", "20", "--version", "1", "--json")
    assert json.loads(line) == {"version": 1, "id": 20, "values": [20.0] * 4}


def test_prune_can_rehearse_and_save_its_settings(store, run):
    run("drop", "dense")
    assert run("prune") == [
        "files deleted: 0 (0 B); versions kept: 2 (--keep-days 7 --keep-compactions 3)"
    ]
    assert run("prune", "--keep-days", "0", "--dry-run")[0].startswith("files to delete: 2 (")
    run("prune", "--keep-compactions", "9", "--keep-every", "2h", "--save")
    assert run("prune", "--keep-days", "0")[0].startswith("files deleted: 2 (")
    assert read_retention(store.backend) == Retention(7, 9, spacing_s=7200)
    assert "version 1 has been pruned" in run("rollback", "--to", "1", status=1)[0]


def test_no_variable_chooses_what_a_command_changes(store, run, monkeypatch):
    put(store, "dense", {0: 5})
    put(store, "keyed", {10: 5})
    for name, value in {"TABLES": "dense", "TO": "2", "PREFIX": "a/", "IDS_FILE": "ids"}.items():
        monkeypatch.setenv(f"EMBANK_{name}", value)
    assert "EMBANK_TO is set" in run("rollback", status=2)[0]
    assert "EMBANK_PREFIX is set" in run("import", "t.npy", status=2)[0]
    assert "EMBANK_IDS_FILE is set" in run("erase", "keyed", "10", status=2)[0]
    run("rollback", "--to", "1")
    assert contents(store) == FIRST


@pytest.mark.parametrize(
    ("name", "command"),
    [("LIFT", "erase keyed 10"), ("HASHED", "erase keyed 10"), ("KEYS", "import t.npy")],
)
def test_no_variable_reverses_an_erasure_or_chooses_ids(run, monkeypatch, name, command):
    monkeypatch.setenv(f"EMBANK_{name}", __file__ if name == "KEYS" else "1")
    assert f"EMBANK_{name} is set" in run(*command.split(), status=2)[0]


def test_a_quoted_line_is_not_taken_for_an_id_to_erase(store, run, tmp_path):
    publish(store.path, {"users": Table(vectors(1), keys=["ann"])})
    (file := tmp_path / "ids.csv").write_text('"ann"\n')
    said = run("erase", "users", "--strings", "--ids-file", str(file), status=1)
    assert "line 1" in said[0] and "quotes" in said[0]


def test_verify_and_versions_name_damage(store, run):
    put(store, "dense", {0: 5})
    assert run("verify") == ["no damage; versions: 2, files: 4"]
    overwrite(store.layout.commit(2), b"x")
    named, summary = run("verify", status=1)
    assert named == f"{store.layout.commit(2)} does not match its checksum"
    assert summary.startswith("error: damaged files: 1;")
    assert run("versions")[2].split() == ["2", "damaged"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["rows", "gone", "1"], 1, "no table 'gone' at version 1"),
        (["rows", "keyed", "1.5"], 2, "id '1.5' is not an integer"),
        (["rows", "keyed", "--strings", "a", "--verison", "1"], 2, "'--verison'"),
        (["rows", "keyed", "1", "--version", "9"], 1, "there is no version 9"),
        (["drop", "dense", "--metadata", "x"], 2, "'x' is not KEY=VALUE"),
        (["prune", "--save", "--dry-run"], 2, "cannot go with --save"),
        (["rollback"], 2, "--to VERSION or --at TIME"),
        (["rollback", "--to", "1", "--at", "1h"], 2, "not both"),
        (["rollback", "--at", "2026-03-01 14:30"], 2, "has no time zone"),
        (["rows", "keyed", "1", "--at", "yesterday"], 2, "is no time such as"),
        (["prune", "--keep-every", "0m"], 2, "no length of time"),
        (["prune", "--keep-days", "nan"], 2, "--keep-days"),
    ],
)
def test_mistakes_get_one_line(store, run, arguments, status, message):
    [line] = run(*arguments, status=status)
    assert line.startswith("error: ") and message in line
    assert store.head() == 1
