"""What `embank bench` does: it makes the requests, runs the loads and prints the figures."""

import json
import time
from dataclasses import replace
from typing import Any

import click
from rich import progress
from rich.console import Console

from embank.bench.generator import Load, run_on_time
from embank.bench.processes import Generators, Progress
from embank.bench.report import PERCENTILES, describe
from embank.bench.sender import Sender, Target
from embank.bench.sweep import highest_rate
from embank.bench.tally import Tally
from embank.bench.traffic import Traffic, draw_requests, replay_requests, select_tables
from embank.cli.connecting import RETRIES
from embank.cli.printing import print_table
from embank.client import Client
from embank.commands import printable

BUDGET_MISSED = 3
DEFAULT_CALLERS = 16


def measure(server: dict[str, Any], options: dict[str, Any]) -> int:
    """Returns the exit code."""
    target = Target(**server, connections=options["connections"], stream=options["stream"])
    requests = _make_requests(server, options)
    reply_bytes = run_on_time(_try_once(replace(target, stream=False), requests[0]))
    budget_ms = options["p99_budget_ms"]
    timing = Load(duration_s=options["duration_s"], warmup_s=options["warmup_s"])
    runs: list[dict[str, Any]] = []
    best_rate = None
    generators = Generators(
        target, requests, options["processes"], options["seed"], options["sender"]
    )
    with generators:

        def run(load: Load) -> bool:
            runs.append(describe(load, _run_in_view(generators, load), budget_ms))
            return bool(runs[-1]["within_budget"])

        if options["sweep"]:
            # Busy callers show roughly what the server can do, which saves the search many steps.
            probe = _run_in_view(generators, replace(timing, concurrency=DEFAULT_CALLERS))
            first_rate = max(probe.throughput / 4, 1)
            best_rate = highest_rate(lambda rate: run(replace(timing, rate=rate)), first_rate)
            runs.sort(key=lambda each: each["rate"])
        elif options["rate"]:
            for rate in options["rate"]:
                run(replace(timing, rate=rate))
        else:
            for callers in options["concurrency"] or [DEFAULT_CALLERS]:
                run(replace(timing, concurrency=callers))

    met = best_rate is not None if options["sweep"] else all(r["within_budget"] for r in runs)
    result = {
        "address": target.address,
        "stream": target.stream,
        "sender": generators.sender,
        "processes": options["processes"],
        "request_bytes": len(requests[0]),
        "reply_bytes": reply_bytes,
        "p99_budget_ms": budget_ms,
        "within_budget": None if budget_ms is None else met,
        "highest_rate": best_rate,
        "runs": runs,
    }
    if options["as_json"]:
        click.echo(json.dumps(result, indent=2))
    else:
        _print_result(result)
    if options["plot"] is not None:
        from embank.bench.plot import plot_runs

        plot_runs(runs, budget_ms, options["plot"])
    if budget_ms is not None:
        return 0 if met else BUDGET_MISSED
    if any(run["errors"] for run in runs) and not any(run["succeeded"] for run in runs):
        raise click.ClickException("every request failed")
    return 0


def _make_requests(server: dict[str, Any], options: dict[str, Any]) -> list[bytes]:
    traffic = Traffic(
        batch_size=options["batch_size"],
        bag_lengths=options["bag_length"],
        output=options["output"],
        max_length=options["max_length"],
        missing=options["missing"],
        dtype=options["dtype"],
        zipf_exponent=options["zipf_exponent"] if options["ids"] == "zipf" else None,
    )
    if options["replay"] is not None:
        return replay_requests(options["replay"], traffic)
    with Client(**server, max_retries=RETRIES, connections=1) as client:
        tables = client.tables(sample_ids=options["sample_ids"])
    return draw_requests(select_tables(tables, options["table"]), traffic, options["seed"])


async def _try_once(target: Target, request: bytes) -> int:
    """Sends one request and returns its reply's size, so that a refusal is shown in full."""
    async with Sender(target, [request]) as sender:
        return len(await sender.ask(request))


def _run_in_view(generators: Generators, load: Load) -> Tally:
    console = Console(stderr=True)
    columns = (
        progress.TextColumn(str(load)),
        progress.BarColumn(),
        progress.TextColumn("{task.description}"),
    )
    hidden = not console.is_terminal
    with progress.Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=hidden
    ) as bar:
        task = bar.add_task("warming up", total=load.warmup_s + load.duration_s)
        began = time.monotonic()

        def show(counts: Progress) -> None:
            elapsed_s = time.monotonic() - began
            if (measured_s := min(elapsed_s - load.warmup_s, load.duration_s)) > 0:
                text = f"{counts.answered / measured_s:,.0f} answers/s, {counts.failed:,} failed"
                bar.update(task, description=text)
            bar.update(task, completed=elapsed_s, refresh=True)

        return generators.run(load, show)


def _print_result(result: dict[str, Any]) -> None:
    runs, budget_ms = result["runs"], result["p99_budget_ms"]
    click.echo(
        f"{printable(result['address'])}, {'stream' if result['stream'] else 'unary'}, "
        f"{result['sender']} sender: "
        f"{result['request_bytes']:,} bytes out and {result['reply_bytes']:,} back; times in ms\n"
    )
    verdicts = {None: [], True: ["met"], False: ["missed"]}
    print_table(
        ["load", "answers/s", *PERCENTILES, "failed", *["budget"] * (budget_ms is not None)],
        (
            [
                run["load"],
                f"{run['throughput']:,.0f}",
                *_cells(run["latency_ms"]),
                f"{sum(run['errors'].values()):,}",
                *verdicts[run["within_budget"]],
            ]
            for run in runs
        ),
    )
    best = next(
        (run for run in runs if run["rate"] and run["rate"] == result["highest_rate"]), None
    )
    staged = best or runs[-1]
    if stages := staged["stages_ms"]:
        click.echo()
        rows = ([stage, *_cells(times)] for stage, times in stages.items())
        print_table([f"server stage at {staged['load']}", *PERCENTILES], rows)
    for run in runs:
        if errors := ", ".join(f"{count:,} {name}" for name, count in run["errors"].items()):
            click.echo(f"\nFailed at {run['load']}: {printable(errors)}")
        if cause := run["generator"]["bottleneck"]:
            click.echo(
                f"\nThe generator was the bottleneck at {run['load']}: {cause}. "
                "Give it more --processes, on cores that the server does not use."
            )
    if best is not None:
        click.echo(f"\nThe highest rate with p99 within {budget_ms:g} ms is {best['load']}.")
    elif budget_ms is not None:
        outcome = "met" if result["within_budget"] else "missed"
        click.echo(f"\nThe p99 budget of {budget_ms:g} ms was {outcome}.")


def _cells(milliseconds: dict[str, float] | None) -> list[str]:
    return [f"{milliseconds[name]:,.3f}" if milliseconds else "-" for name in PERCENTILES]
