"""`embank tables` and `embank lookup`."""

import json
import math
import re
from typing import Any

import click

from embank.cli.connecting import RETRIES, connecting
from embank.cli.printing import print_table
from embank.commands import printable

_FIELDS = ("name", "format", "dim", "rows", "keyed", "generation", "size_bytes", "placement")
_JSON = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command(context_settings={"show_default": True})
@connecting
@_JSON
def tables(server: dict[str, Any], as_json: bool) -> None:
    """Lists the tables being served."""
    from rich.filesize import decimal

    from embank import Client

    with Client(**server, max_retries=RETRIES, connections=1) as client:
        listed = client.tables()
    found = [table for name, table in listed.items() if name == table.name]
    aliases = {name: table.name for name, table in listed.items() if name != table.name}
    if as_json:
        described = [{name: getattr(table, name) for name in _FIELDS} for table in found]
        whole = {"version": client.version, "tables": described, "aliases": aliases}
        click.echo(json.dumps(whole, indent=2))
        return
    rows = [
        (
            table.name,
            table.format,
            "keyed" if table.keyed else "dense",
            table.placement,
            f"{table.rows:,}",
            table.dim,
            decimal(table.size_bytes),
            table.generation,
        )
        for table in found
    ]
    header = ("table", "format", "ids", "placement", "rows", "dim", "size", "generation")
    print_table(header, rows, left=range(4))
    for alias, real in aliases.items():
        click.echo(printable(f"{alias} -> {real}"))
    click.echo(f"version {client.version}")


# Unknown options pass as ids, so that a negative id needs no "--" before it.
@click.command(context_settings={"show_default": True, "ignore_unknown_options": True})
@connecting
@click.argument("table")
@click.argument("words", metavar="IDS...", nargs=-1, required=True)
@click.option(
    "--strings", is_flag=True, help="The ids are strings, even if they look like numbers."
)
@click.option("--pool", type=click.Choice(["sum", "mean", "max"]), help="Pool the rows into one.")
@click.option(
    "--missing",
    type=click.Choice(["error", "zero"]),
    default="error",
    help="What an id that the table lacks stands for.",
)
@click.option("--min-version", type=click.IntRange(0), help="Wait for this version of the store.")
@_JSON
def lookup(
    server: dict[str, Any],
    table: str,
    words: tuple[str, ...],
    strings: bool,
    pool: Any,
    missing: Any,
    min_version: int | None,
    as_json: bool,
) -> None:
    """Prints the rows of some ids: on each line an id, a tab and the values."""
    from embank import Client, Feature

    ids = [read_id(word, strings) for word in words]
    feature = Feature(table, output=pool or "jagged", missing=missing)
    with Client(**server, max_retries=RETRIES, connections=1) as client:
        reply = client.lookup([feature], {table: [ids]}, min_version=min_version)
    if as_json:
        # JSON has no infinity, which a sum can reach.
        rows = [[x if math.isfinite(x) else None for x in row] for row in reply[table].tolist()]
        found = {"version": reply.version, "missing": reply.missing_counts[table], "rows": rows}
        click.echo(json.dumps(found))
        return
    for label, row in zip([pool] if pool else words, reply[table], strict=True):
        click.echo(f"{printable(label)}\t{' '.join(map(str, row))}")


def read_id(word: str, strings: bool) -> int | str:
    if word.startswith("--"):
        raise click.NoSuchOption(word)
    if strings:
        return word
    if not re.fullmatch(r"[+-]?[0-9]{1,40}", word):
        raise click.UsageError(f"the id {word!r} is not an integer; for string ids, add --strings")
    return int(word)
