"""The commands that compare a new model's tables with the old, and switch readers over to them."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from embank.commands import printable
from embank_server.cli.arguments import (
    announce,
    json_option,
    metadata_option,
    open_store,
    store_argument,
)

if TYPE_CHECKING:
    from embank_server.store.diff import Difference


@click.command()
@store_argument
@click.argument("name", required=False)
@click.argument("target", required=False)
@click.option("--force", is_flag=True, envvar=(), help="Skip the checks of the new tables.")
@click.option("--remove", is_flag=True, envvar=(), help="Remove the alias NAME. No table changes.")
@metadata_option
@json_option
def alias(
    store: Path,
    name: str | None,
    target: str | None,
    force: bool,
    remove: bool,
    metadata: dict[str, str],
    as_json: bool,
) -> None:
    """Make reads of NAME go to the table TARGET, in one commit. Without TARGET, list aliases.

    If both end in "/" they are prefixes, and all their tables switch together. A TARGET that is an
    alias is resolved now. An alias moves only if each of its tables has a successor that passes
    the checks of `import --replace`. It cannot cover the name of a table or of another alias, and
    writes through it are refused.
    """
    from embank_server.store.listing import describe
    from embank_server.store.log import aliasing

    if remove and (name is None or target is not None):
        raise click.UsageError("--remove takes the name of an alias, and no target")
    opened = open_store(store)
    if name is not None and (remove or target is not None):
        version = aliasing.set_alias(opened, name, target, force, metadata)
        if as_json:
            click.echo(json.dumps(describe(opened.header(version))))
        else:
            announce(opened, version)
        return
    if force:
        raise click.UsageError("--force moves an alias, so it needs a NAME and a TARGET")
    aliases = opened.state(opened.head()).aliases
    if name is not None and name not in aliases:
        raise aliasing.no_alias(name)
    for each in aliases if name is None else [name]:
        record = json.dumps({"alias": each, "target": aliases[each]})
        click.echo(record if as_json else printable(f"{each} -> {aliases[each]}"))
    if not (aliases or as_json):
        click.echo("there are no aliases")


def _finite(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):  # NaN lies in every range.
        raise click.BadParameter(f"{value} is not a finite number")
    return value


@click.command()
@store_argument
@click.argument("old")
@click.argument("new")
@click.option(
    "--min-overlap",
    type=click.FloatRange(0, 1),
    callback=_finite,
    help="The share of each old table's ids that its successor must have.",
)
@click.option(
    "--min-cosine",
    type=click.FloatRange(-1, 1),
    callback=_finite,
    help="The least mean cosine between an id's old and new row. It is near 0 for a model that "
    "was trained from scratch.",
)
@click.option(
    "--max-norm-ratio",
    type=click.FloatRange(1),
    callback=_finite,
    help="How many times larger or smaller the mean norm of a table's rows may become.",
)
@json_option
def diff(store: Path, old: str, new: str, as_json: bool, **limits: float | None) -> int:
    """Compare two tables, or two prefixes that end in "/". Either may be an alias.

    Prints shapes, norms, the overlap of ids, and how far the rows of common ids have moved. The
    exit status is 1 if any table misses a threshold: one that has gone misses all, and one that is
    new none. Rows are read a block at a time, so memory grows only with uncompacted upserts.
    """
    from embank_server.store.diff import Thresholds, differences

    opened, has_failed = open_store(store), False
    state = opened.state(opened.head())
    for difference in differences(state, old, new):
        failures = Thresholds(**limits).failures(difference)
        has_failed |= bool(failures)
        if as_json:
            record = {"version": state.version, **asdict(difference), "failures": failures}
            click.echo(json.dumps(record))
            continue
        for line in *_lines(difference), *(f"  FAILED  {each}" for each in failures):
            click.echo(printable(line))
    return int(has_failed)


def _lines(difference: "Difference") -> Iterator[str]:
    old, new, moved = difference.old, difference.new, difference.moved
    yield " -> ".join(each.name if each else "(no table)" for each in (old, new))
    for label, side in ("old", old), ("new", new):
        if side:
            line = (
                f"  {label}     {side.rows:,} rows, dim {side.dim}, {side.format}, {side.ids} ids"
            )
            if side.rows:
                line += f"; norms: mean {side.mean_norm:.4g}, max {side.max_norm:.4g}"
            yield line + (f"; {side.zero_rows:,} rows of zeros" if side.zero_rows else "")
    if old and new:
        common = difference.common_ids
        yield (
            f"  ids     overlap {difference.overlap:.4g}: {common:,} in both, "
            f"{old.rows - common:,} only old, {new.rows - common:,} only new"
        )
    if moved and not moved.changed_rows:
        yield "  moved   no row"
    elif moved:
        yield (
            f"  moved   {moved.changed_rows:,} rows; mean cosine {moved.mean_cosine:.4g}; "
            f"distances: mean {moved.mean_distance:.4g}, "
            f"max {moved.max_distance:.4g} (id {moved.farthest_id})"
        )


COMMANDS: list[click.Command] = [alias, diff]
