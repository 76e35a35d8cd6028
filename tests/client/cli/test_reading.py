import json
import socket

import pytest
from click.testing import CliRunner

from embank.cli import main
from embank.cli.printing import print_table
from tests.client.tables import ROWS, WIDE


def embank(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_tables_prints_names_as_they_are(server):
    lines = embank("tables", server.address).stdout.splitlines()
    assert any(line.startswith(f"{WIDE}  fp32") for line in lines)
    described = json.loads(embank("tables", server.address, "--json").stdout)["tables"]
    assert {table["name"]: table["dim"] for table in described}[WIDE] == 128


def test_a_name_can_neither_steer_the_terminal_nor_be_cut_off(capsys):
    print_table(["table"], [["\x1b[2Ja\nb" + "x" * 300]])
    assert capsys.readouterr().out.splitlines()[1] == r"\x1b[2Ja\nb" + "x" * 300


def test_lookup_prints_a_line_for_each_id(server):
    ids = ["-1", str(2**63 + 1)]
    lines = embank("lookup", server.address, "keyed", *ids).stdout.splitlines()
    assert [line.split("\t")[0] for line in lines] == ids
    assert [list(map(float, line.split()[1:])) for line in lines] == ROWS[[2, 0]].tolist()


def test_lookup_pools_string_ids(server):
    options = "--strings", "--pool", "sum", "--missing", "zero", "--json"
    found = json.loads(
        embank("lookup", server.address, "keyed", "42", "Amélie", "5", *options).stdout
    )
    assert (found["rows"], found["missing"]) == ([(ROWS[5] + ROWS[4]).tolist()], 1)


@pytest.mark.parametrize(
    ("arguments", "exit_code", "cause"),
    [
        (["dense", "50"], 1, "50"),
        (["nothing", "1"], 1, "nothing"),
        (["dense", "1.0"], 2, "add --strings"),
        (["dense", "1", "--strings", "--jsn"], 2, "--jsn"),
        (["dense", "1", "--tls-client-key", __file__], 1, "both a certificate and its key"),
    ],
)
def test_a_failure_is_one_line(server, arguments, exit_code, cause):
    result = embank("lookup", server.address, *arguments)
    [line] = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (exit_code, "")
    assert cause in line


def test_score_prints_the_best_under_the_ids_as_given(server):
    query = ",".join(map(str, ROWS[4]))
    options = "--strings", "--missing", "skip", "--metric", "l2", "--top-k", "5", "--query", query
    lines = embank("score", server.address, "keyed", "42", "nobody", "Amélie", *options).stdout
    [best, other] = [line.split("\t") for line in lines.splitlines()]
    assert best == ["Amélie", "0.0"] and other[0] == "42"

    query = "--query-id", "1", "--query-id", "3", "--query-table", "dense", "--pool", "max"
    ids = [2**63 + 1, -1]
    found = embank("score", server.address, "keyed", *map(str, ids), *query, "--json").stdout
    assert json.loads(found)["ids"] == ids
    assert json.loads(found)["scores"] == pytest.approx(ROWS[[0, 2]] @ ROWS[[1, 3]].max(axis=0))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "either --query or --query-id"),
        (["--query", "1", "--query-id", "1"], "either --query or --query-id"),
        (["--query", "1", "--pool", "sum"], "apply to --query-id"),
        (["--query", "1,x"], "'x'"),
        (["--query", "1"], "has dim"),
        (["--query-id", "1", "--top-k", "0"], "--top-k"),
    ],
)
def test_score_names_what_is_wrong(server, options, cause):
    result = embank("score", server.address, "dense", "1", *options)
    assert result.exit_code and cause in result.stderr


def test_a_server_that_is_not_there_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert embank("tables", address).stderr.startswith(f"error: {address}: UNAVAILABLE")
