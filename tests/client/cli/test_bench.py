import json
import sys
from importlib.util import find_spec

import pytest
from click.testing import CliRunner

from embank.cli import main, measuring


@pytest.fixture
def bench(server):
    def run(options, *paths, **environment):
        arguments = f"bench {server.address} --duration-s 0.3 --warmup-s 0 {options}".split()
        return CliRunner(env=environment).invoke(
            main, [*arguments, *map(str, paths)], catch_exceptions=False
        )

    return run


@pytest.mark.parametrize("sender", ["auto", "python"])
def test_every_request_that_is_counted_reached_the_server(bench, server, sender):
    before = server.metric("embank_ids_total", table="keyed")
    result = bench(
        f"--sender {sender} --stream --processes 2 --concurrency 3 --ids zipf --batch-size 7 --json"
    )
    is_native = sender == "auto" and find_spec("embank.bench._sender")
    assert json.loads(result.stdout)["sender"] == ("native" if is_native else "python")
    [run] = json.loads(result.stdout)["runs"]
    assert (result.exit_code, run["errors"], run["concurrency"]) == (0, {}, 3)
    assert list(run["latency_ms"]) == ["p50", "p90", "p99", "p99.9", "max"]
    assert "resolve" in run["stages_ms"]
    with_the_trial = run["succeeded"] + 1
    assert server.metric("embank_ids_total", table="keyed") - before == with_the_trial * 7 * 5


def test_the_native_sender_is_refused_where_it_is_not_built(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "embank.bench._sender", None)
    result = bench("--sender native --table dense")
    assert result.exit_code == 1
    assert "installed without Rust" in result.stderr


def test_a_missed_budget_is_exit_code_3_and_is_still_plotted(bench, tmp_path):
    options = "--rate 50 --rate 100 --table uint* --output padded --bag-length 0-9"
    result = bench(f"{options} --p99-budget-ms 0.0001 --plot", tmp_path / "p.svg", FORCE_COLOR="1")
    assert result.exit_code == 3
    assert "budget of 0.0001 ms was missed" in result.stdout
    assert "answers/s" in result.stderr, "live progress"
    assert "latency, ms" in (tmp_path / "p.svg").read_text()


def test_a_sweep_reports_the_rate_that_the_search_found(bench, monkeypatch):
    def short_search(meets_budget, first_rate):
        return max(rate for rate in (80, 40) if meets_budget(rate))

    monkeypatch.setattr(measuring, "highest_rate", short_search)
    result = bench("--sweep --table dense --p99-budget-ms 9000")
    assert result.exit_code == 0
    assert "The highest rate with p99 within 9000 ms is 80/s." in result.stdout


def test_replayed_requests_fail_one_by_one(bench, tmp_path):
    (path := tmp_path / "requests.jsonl").write_text('{"keyed": [["42"]]}\n{"keyed": [[42]]}\n')
    [run] = json.loads(bench("--stream --json --replay", path).stdout)["runs"]
    assert list(run["errors"]) == ["NOT_FOUND (ID_NOT_FOUND)"]
    assert run["succeeded"] - run["errors"]["NOT_FOUND (ID_NOT_FOUND)"] in (0, 1)


@pytest.mark.parametrize(
    ("options", "exit_code", "cause"),
    [
        ("--rate 1 --concurrency 1", 2, "only one of"),
        ("--sweep", 2, "needs --p99-budget-ms"),
        ("--rate inf", 2, "not a finite number"),
        ("--bag-length 9-1", 2, "a range such as 0-200"),
        ("--zipf-exponent 2", 2, "needs --ids zipf"),
        (f"--replay {__file__} --batch-size 1", 2, "--batch-size does not apply"),
        ("--plot latency.txt", 2, "must end in .png"),
        ("--plot nowhere/latency.png", 2, "no folder nowhere"),
        ("--table nothing", 1, "matches 'nothing'"),
        ("--table dense --output padded --max-length 2000000000", 1, "reply"),
    ],
)
def test_what_cannot_run_is_one_line(bench, options, exit_code, cause):
    result = bench(options)
    [line] = result.stderr.splitlines()
    assert result.exit_code == exit_code
    assert cause in line
