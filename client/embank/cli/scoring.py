"""`embank score` and `embank search`."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, TextIO

import click

from embank.cli.connecting import RETRIES, connecting
from embank.cli.reading import read_id
from embank.commands import printable

_OPTIONS = [
    click.option("--query", metavar="X,Y,...", help="The query's values."),
    click.option(
        "--query-id",
        "query_words",
        metavar="ID",
        multiple=True,
        help="Or a row to pool it from; repeat.",
    ),
    click.option(
        "--query-table", metavar="NAME", help="The table of those rows.  [default: TABLE]"
    ),
    click.option(
        "--pool",
        type=click.Choice(["sum", "mean", "max"]),
        help="How to pool them.  [default: sum]",
    ),
    click.option("--metric", type=click.Choice(["dot", "cosine", "l2"]), default="dot"),
    click.option(
        "--strings", is_flag=True, help="The ids are strings, even if they look like numbers."
    ),
    click.option(
        "--missing",
        type=click.Choice(["error", "zero", "skip"]),
        default="error",
        help="What an id that its table lacks stands for.",
    ),
    click.option(
        "--min-version", type=click.IntRange(0), help="Wait for this version of the store."
    ),
    click.option("--json", "as_json", is_flag=True, help="Print JSON."),
]


def _querying(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that both commands have, and makes one `query` of those that give it."""

    @functools.wraps(command)
    def run(
        *given: Any,
        query: str | None,
        query_words: tuple[str, ...],
        query_table: str | None,
        pool: Any,
        **others: Any,
    ) -> None:
        from embank import Bag

        if (query is None) == (not query_words):
            raise click.UsageError("give either --query or --query-id")
        if query is None:
            ids = [read_id(word, others["strings"]) for word in query_words]
            table = query_table or others["table"]
            asked: Any = Bag(table, ids, pool or "sum", missing=others["missing"])
        elif query_table or pool:
            raise click.UsageError("--query-table and --pool apply to --query-id, not to --query")
        else:
            asked = _read_vector(query)
        command(*given, query=asked, **others)

    return functools.reduce(lambda wrapped, option: option(wrapped), _OPTIONS[::-1], run)


# Unknown options pass as ids, so that a negative id needs no "--" before it.
@click.command(context_settings={"show_default": True, "ignore_unknown_options": True})
@connecting
@click.argument("table")
@click.argument("words", metavar="CANDIDATES...", nargs=-1, required=True)
@click.option("--top-k", type=click.IntRange(1), help="Print only this many, the best first.")
@_querying
def score(
    server: dict[str, Any],
    table: str,
    words: tuple[str, ...],
    strings: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Scores candidates against a query: on each line an id, a tab and the score."""
    from embank import Client
    from embank.inputs.ids import as_ids

    candidates = [read_id(word, strings) for word in words]
    with Client(**server, max_retries=RETRIES, connections=1) as client:
        scores = client.score(table, candidates, **options)
    as_given = dict(zip(as_ids(candidates).tolist(), candidates, strict=True))
    _print(scores, [as_given[id] for id in scores.ids.tolist()], as_json)


@click.command(context_settings={"show_default": True})
@connecting
@click.argument("table")
@click.option("--top-k", type=click.IntRange(1), default=10, help="How many rows to find.")
@click.option("--exclude", metavar="ID", multiple=True, help="An id never to return; repeat.")
@click.option("--hashed", is_flag=True, help="The ids to exclude are hashes of string ids.")
@click.option("--within", metavar="NAME", help="Return only ids that this table has too.")
@click.option(
    "--names",
    type=click.File(encoding="utf-8-sig"),
    help="A file of the table's string ids, one a line, to print in place of their hashes.",
)
@_querying
def search(
    server: dict[str, Any],
    table: str,
    exclude: tuple[str, ...],
    hashed: bool,
    names: TextIO | None,
    missing: str,
    strings: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Finds the best rows of a whole table: on each line an id, a tab and the score."""
    from embank import Client, Hashed, StringIds

    if missing != "error" and isinstance(options["query"], list):
        raise click.UsageError("--missing applies to --query-id, not to --query")
    ids = [read_id(word, strings and not hashed) for word in exclude]
    try:
        known = StringIds(line.removesuffix("\n") for line in names or ())
    except UnicodeDecodeError as error:
        raise click.UsageError(f"--names is not UTF-8: {error}") from None
    with Client(**server, max_retries=RETRIES, connections=1) as client:
        found = client.search(table, exclude=Hashed(ids) if hashed else ids, **options)
    pairs = zip(known.of(found.ids), found.ids.tolist(), strict=True)
    _print(found, [id if name is None else name for name, id in pairs], as_json)


def _print(scores: Any, ids: Sequence[object], as_json: bool) -> None:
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
