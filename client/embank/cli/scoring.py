"""`embank score`."""

import json
import math
from typing import Any

import click

from embank.cli.connecting import RETRIES, connecting
from embank.cli.reading import read_id
from embank.commands import printable


# Unknown options pass as ids, so that a negative id needs no "--" before it.
@click.command(context_settings={"show_default": True, "ignore_unknown_options": True})
@connecting
@click.argument("table")
@click.argument("words", metavar="CANDIDATES...", nargs=-1, required=True)
@click.option("--query", metavar="X,Y,...", help="The query's values.")
@click.option(
    "--query-id",
    "query_words",
    metavar="ID",
    multiple=True,
    help="Or a row to pool it from; repeat.",
)
@click.option("--query-table", metavar="NAME", help="The table of those rows.  [default: TABLE]")
@click.option(
    "--pool", type=click.Choice(["sum", "mean", "max"]), help="How to pool them.  [default: sum]"
)
@click.option("--metric", type=click.Choice(["dot", "cosine", "l2"]), default="dot")
@click.option("--top-k", type=click.IntRange(1), help="Print only this many, the best first.")
@click.option(
    "--strings", is_flag=True, help="The ids are strings, even if they look like numbers."
)
@click.option(
    "--missing",
    type=click.Choice(["error", "zero", "skip"]),
    default="error",
    help="What an id that its table lacks stands for.",
)
@click.option("--min-version", type=click.IntRange(0), help="Wait for this version of the store.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def score(
    server: dict[str, Any],
    table: str,
    words: tuple[str, ...],
    query: str | None,
    query_words: tuple[str, ...],
    query_table: str | None,
    pool: Any,
    strings: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Scores candidates against a query: on each line an id, a tab and the score."""
    from embank import Bag, Client
    from embank.ids import as_ids

    candidates = [read_id(word, strings) for word in words]
    if (query is None) == (not query_words):
        raise click.UsageError("give either --query or --query-id")
    if query is None:
        ids = [read_id(word, strings) for word in query_words]
        asked: Any = Bag(query_table or table, ids, pool or "sum", missing=options["missing"])
    elif query_table or pool:
        raise click.UsageError("--query-table and --pool apply to --query-id, not to --query")
    else:
        asked = _read_vector(query)
    with Client(**server, max_retries=RETRIES, connections=1) as client:
        scores = client.score(table, candidates, query=asked, **options)
    as_given = dict(zip(as_ids(candidates).tolist(), candidates, strict=True))
    ids = [as_given[id] for id in scores.ids.tolist()]
    if as_json:
        values = [x if math.isfinite(x) else None for x in scores.values.tolist()]
        found = {"version": scores.version, "missing": scores.missing_counts}
        click.echo(json.dumps(found | {"ids": ids, "scores": values}))
        return
    for id, value in zip(ids, scores.values, strict=True):
        click.echo(f"{printable(str(id))}\t{value!s}")


def _read_vector(text: str) -> list[float]:
    try:
        return [float(word) for word in text.replace(",", " ").split()]
    except ValueError as error:
        raise click.UsageError(
            f"--query takes numbers, split by commas or spaces: {error}"
        ) from None
