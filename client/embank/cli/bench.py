"""`embank bench`: its options, and the checks of how they go together."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from embank.cli.connecting import FILE, FiniteFloat, connecting
from embank.inputs.arrays import REPLY_DTYPES

COUNT = click.IntRange(1)
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_DRAWING = ("table", "batch_size", "bag_length", "ids", "zipf_exponent", "sample_ids")


def _read_range(ctx: click.Context, param: click.Parameter, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise click.BadParameter(f"{text!r} is not a length such as 5, or a range such as 0-200.")
    return int(match[1]), int(match[2] or match[1])


@click.command(context_settings={"show_default": True})
@click.option(
    "--rate",
    type=FiniteFloat(),
    multiple=True,
    help="Open loop: requests a second. May be repeated.",
)
@click.option(
    "--concurrency",
    type=COUNT,
    multiple=True,
    help="Closed loop: callers that each wait for their answer. May be repeated.  [default: 16]",
)
@click.option("--sweep", is_flag=True, help="Find the highest rate that meets the budget.")
@click.option(
    "--p99-budget-ms", type=FiniteFloat(), help="Exit with 3 if p99 is above it or calls fail."
)
@click.option(
    "--duration-s", type=FiniteFloat(), default=5.0, help="How long each run is measured."
)
@click.option("--warmup-s", type=FiniteFloat(zero=True), default=1.0, help="Load before each run.")
@click.option("--stream", is_flag=True, help="Use LookupStream, not unary calls.")
@click.option(
    "--sender",
    type=click.Choice(["auto", "native", "python"]),
    default="auto",
    help="Auto takes the native one, if it is built and can reach the server.",
)
@click.option("--processes", type=COUNT, default=1, help="Generator processes that share the load.")
@click.option("--connections", type=COUNT, default=4, help="From each process to each address.")
@click.option(
    "--table",
    metavar="GLOB",
    multiple=True,
    help="Each request has a feature for each of these. May be repeated.  [default: all]",
)
@click.option("--batch-size", type=COUNT, default=128, help="Samples in a request.")
@click.option(
    "--bag-length",
    metavar="N|N-M",
    default="5",
    callback=_read_range,
    help="Ids in a bag, or a range to draw that from.",
)
@click.option(
    "--output",
    type=click.Choice(["sum", "mean", "jagged", "padded"]),
    default="sum",
    help="Of every feature.",
)
@click.option("--max-length", type=COUNT, help="Cuts bags. Padded output needs it to replay.")
@click.option(
    "--missing",
    type=click.Choice(["error", "zero", "skip"]),
    default="error",
    help="What an id that its table lacks stands for.",
)
@click.option(
    "--dtype", type=click.Choice(list(REPLY_DTYPES)), default="fp16", help="Of the replies."
)
@click.option(
    "--ids",
    type=click.Choice(["uniform", "zipf"]),
    default="uniform",
    help="How ids are drawn. The popular ids of zipf are scattered over the table.",
)
@click.option("--zipf-exponent", type=FiniteFloat(), default=1.05, help="Higher is more skewed.")
@click.option(
    "--sample-ids",
    type=COUNT,
    default=100_000,
    help="Draw a keyed table's ids from this many. Raise it to touch more of a large table.",
)
@click.option("--replay", type=FILE, help="Send the requests of this JSON Lines file.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Of ids and arrival times.")
@click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print JSON: sender, within_budget, a sweep's highest_rate, and runs, each with its "
    "throughput, errors, latency_ms and stages_ms.",
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Draw latency against throughput into this .png, .svg or .pdf file.",
)
@connecting
def bench(server: dict[str, Any], **options: Any) -> int:
    """Loads a server with lookups, and reports throughput, latency and errors.

    Requests are made before the run: up to 32,768, with up to 8 million ids in all. The exit status
    is 1 if the server cannot be used, 2 for a wrong option, and 3 for a missed budget.
    """
    _check_combinations(options)
    if options["plot"] is not None:
        _check_plot(options["plot"])
    from embank.cli.measuring import measure

    return measure(server, options)


def _check_combinations(options: dict[str, Any]) -> None:
    context = click.get_current_context()
    given = {
        name
        for name in options
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT
    }
    if sum(bool(options[name]) for name in ("rate", "concurrency", "sweep")) > 1:
        raise click.UsageError("give only one of --rate, --concurrency and --sweep")
    if options["sweep"] and options["p99_budget_ms"] is None:
        raise click.UsageError("--sweep needs --p99-budget-ms")
    if options["replay"] and (drawing := [name for name in _DRAWING if name in given]):
        raise click.UsageError(f"--{drawing[0].replace('_', '-')} does not apply to --replay")
    if "zipf_exponent" in given and options["ids"] != "zipf":
        raise click.UsageError("--zipf-exponent needs --ids zipf")
    if options["output"] == "padded" and options["max_length"] is None:
        if options["replay"]:
            raise click.UsageError("--output padded needs --max-length with --replay")
        options["max_length"] = max(options["bag_length"][1], 1)


def _check_plot(path: Path) -> None:
    """Before the runs, so that they are not made in vain."""
    if find_spec("matplotlib") is None:
        raise click.ClickException("--plot needs Matplotlib: install embank with its 'plot' extra")
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise click.UsageError(f"--plot is {path}; it must end in {', '.join(PLOT_SUFFIXES)}")
    if not path.parent.is_dir():
        raise click.UsageError(f"--plot is {path}, but there is no folder {path.parent}")
