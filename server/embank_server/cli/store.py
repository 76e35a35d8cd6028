"""The commands that look into a store and look after it. None needs a server."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from embank.commands import printable

if TYPE_CHECKING:
    from embank_server.store.reader import Store
    from embank_server.store.upkeep.verification import Verified


class PathOrUrl(click.Path):
    """Checks a URL as typed. As a Path, s3:///a would name the bucket a, and s3:// a folder."""

    def __init__(self, dir_okay: bool = True) -> None:
        super().__init__(dir_okay=dir_okay, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        from embank_server.store.errors import InvalidInput
        from embank_server.store.layout import locate

        if "://" in str(value):
            try:
                locate(value)
            except InvalidInput as error:
                self.fail(str(error), param, ctx)
        return super().convert(value, param, ctx)


def _parse_metadata(_: click.Context, __: click.Parameter, pairs: list[str]) -> dict[str, str]:
    metadata = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE")
        if key in metadata:
            raise click.BadParameter(f"{key!r} is given twice")
        metadata[key] = value
    return metadata


def _parse_imports(_: click.Context, __: click.Parameter, text: str | None) -> int | str | None:
    return text if text in (None, "all") else int(click.IntRange(1)(text))


metadata_option = click.option(
    "--metadata",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_metadata,
    help="A note to keep with the commit. Repeatable.",
)
store_argument = click.argument("store", type=PathOrUrl())
_tables_option = click.option(
    "--tables", multiple=True, metavar="GLOB", help="Only these tables. Repeatable."
)
_backup_option = click.option(
    "--from",
    "backup",
    type=PathOrUrl(),
    required=True,
    metavar="BACKUP",
    help="The store to read from.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, an object a line.")


def size_text(size_bytes: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= size:
            return f"{size_bytes / size:.1f} {unit}"
    return f"{size_bytes:.0f} B"


def open_store(path: Path) -> "Store":
    from embank_server.store.reader import Store

    return Store(path)


def announce(store: "Store", version: int) -> None:
    from embank_server.store.listing import describe, summary

    click.echo(printable(f"version {version}: {summary(describe(store.header(version)))}"))


@click.command()
@store_argument
@click.option("--all", "everything", is_flag=True, help="Do not shorten long runs of upserts.")
@json_option
def versions(store: Path, everything: bool, as_json: bool) -> None:
    """List the versions that a store keeps, oldest first."""
    from embank_server.store.listing import kept_versions, text_lines

    found = kept_versions(open_store(store))
    for line in map(json.dumps, found) if as_json else text_lines(found, everything):
        click.echo(printable(line))


# Unknown options pass as arguments, so that an id can be negative.
@click.command(context_settings={"ignore_unknown_options": True})
@store_argument
@click.argument("table")
@click.argument("ids", nargs=-1, required=True)
@click.option("--version", type=int, envvar=(), help="The version to read.  [default: the newest]")
@click.option("--strings", is_flag=True, help="The ids are strings, to be hashed.")
@json_option
def rows(
    store: Path, table: str, ids: list[str], version: int | None, strings: bool, as_json: bool
) -> int:
    """Print rows of TABLE as they are, or as they were at a past version.

    The exit status is 1 if the table lacks any of the IDS.
    """
    from embank_server.store.listing import read_values
    from embank_server.store.tables.arrays import as_keys

    typed = [parse_id(text, strings) for text in ids]
    opened = open_store(store)
    state = opened.state(opened.head() if version is None else version)
    found = read_values(state, table, as_keys(table, typed))
    for id, row in zip(typed, found, strict=True):
        if as_json:
            values = None if row is None else row.tolist()
            click.echo(json.dumps({"version": state.version, "id": id, "values": values}))
        else:
            click.echo(printable(f"{id}: {'missing' if row is None else ' '.join(map(str, row))}"))
    return int(any(row is None for row in found))


def parse_id(text: str, is_string: bool) -> int | str:
    if text.startswith("--"):
        raise click.UsageError(f"no such option: {text!r}")
    try:
        return text if is_string else int(text)
    except ValueError:
        raise click.UsageError(
            f"id {text!r} is not an integer; pass --strings to hash it"
        ) from None


@click.command()
@store_argument
@click.option("--to", type=int, required=True, metavar="VERSION", help="The version to go back to.")
@_tables_option
@metadata_option
def rollback(store: Path, to: int, tables: list[str], metadata: dict[str, str]) -> None:
    """Make a new version whose tables hold what they held at an earlier one.

    Upserts up to that version are kept. A table that did not exist then is dropped.
    """
    from embank_server.store.log import rollback

    opened = open_store(store)
    announce(opened, rollback.rollback(opened, to, tables, metadata))


@click.command()
@store_argument
@click.argument("tables", nargs=-1, required=True)
@metadata_option
def drop(store: Path, tables: list[str], metadata: dict[str, str]) -> None:
    """Remove TABLES, given by name or glob. Until they are pruned, a rollback brings them back."""
    from embank_server.store.log import publishing

    opened = open_store(store)
    announce(opened, publishing.drop(opened, tables, metadata))


@click.command()
@store_argument
def compact(store: Path) -> None:
    """Fold all upserts and erasures into their tables' base files. No answer changes."""
    from embank_server.store.upkeep import compaction

    opened = open_store(store)
    if (version := compaction.compact(opened)) is None:
        click.echo("nothing to compact")
    else:
        announce(opened, version)


@click.command()
@store_argument
@click.option(
    "--keep-days",
    type=click.FloatRange(0, 36_500),
    help="How long a superseded version may stay; 0 keeps only the newest.  [default: 7]",
)
@click.option(
    "--keep-compactions",
    type=click.IntRange(1),
    help="Keep every version back to this many compactions ago, and before that only those next "
    "to an import, drop or rollback.  [default: 3]",
)
@click.option(
    "--keep-imports",
    metavar="N|all",
    callback=_parse_imports,
    help="Keep only the N newest imports of each table, the current one included. Once saved, "
    "this applies after every import.  [default: all]",
)
@click.option("--save", is_flag=True, help="Make these the defaults, for automatic pruning too.")
@click.option("--dry-run", is_flag=True, help="Tell what would be deleted, and delete nothing.")
def prune(
    store: Path,
    keep_days: float | None,
    keep_compactions: int | None,
    keep_imports: int | str | None,
    save: bool,
    dry_run: bool,
) -> None:
    """Forget old versions, and delete the files that only they need."""
    from embank_server.store.erasure import remains
    from embank_server.store.log import history
    from embank_server.store.upkeep import pruning

    if save and dry_run:
        raise click.UsageError("--dry-run writes nothing, so it cannot go with --save")
    if keep_days is not None and math.isnan(keep_days):
        raise click.UsageError("--keep-days must be a number")
    opened = open_store(store)
    keep = history.read_retention(opened.backend)
    if keep_days is not None:
        keep = replace(keep, days=keep_days)
    if keep_compactions is not None:
        keep = replace(keep, compactions=keep_compactions)
    if keep_imports is not None:
        keep = replace(keep, imports=None if keep_imports == "all" else int(keep_imports))
    pruned = pruning.prune(opened, keep, dry_run)
    if save:
        pruning.save_retention(opened, keep)
    click.echo(
        f"files {'to delete' if dry_run else 'deleted'}: {pruned.files:,} "
        f"({size_text(pruned.size_bytes)}); versions kept: {pruned.versions_kept:,} "
        f"(--keep-days {keep.days:g} --keep-compactions {keep.compactions}"
        + (f" --keep-imports {keep.imports})" if keep.imports else ")")
    )
    if remains.waiting_since(opened.state(opened.head())) is not None:
        click.echo("the newest version may hold erased rows; run `compact`, and prune again")


@click.command()
@store_argument
def verify(store: Path) -> None:
    """Check every file of every kept version, and name those that are damaged or missing."""
    from embank_server.store.upkeep import verification

    _report(verification.verify(open_store(store)))


@click.command()
@store_argument
@_backup_option
def repair(store: Path, backup: Path) -> None:
    """Put damaged and missing files back from a copy of the store. Servers may keep running."""
    from embank_server.store.upkeep import repairing

    mended, verified = repairing.repair(store, open_store(backup))
    for path in mended:
        click.echo(printable(f"{path} is repaired"))
    _report(verified)


@click.command()
@store_argument
@_backup_option
@click.option("--version", type=int, envvar=(), help="The backup's version.  [default: its newest]")
@_tables_option
@metadata_option
def restore(
    store: Path, backup: Path, version: int | None, tables: list[str], metadata: dict[str, str]
) -> None:
    """Make a new version whose tables hold what they hold in a backup, or in any other store.

    Servers follow it like an import. A table that the backup lacks is dropped.
    """
    from embank_server.store.log import rollback

    opened, source = open_store(store), open_store(backup)
    version = source.head() if version is None else version
    if not source.state(version).tables:
        raise click.ClickException(f"{source.path} has no tables at version {version}")
    announce(opened, rollback.rollback(opened, version, tables, metadata, source))


@click.command()
@store_argument
@click.argument("target", type=PathOrUrl())
def copy(store: Path, target: Path) -> None:
    """Copy STORE with all its versions to TARGET, while servers and writers go on.

    Either is a folder or s3://BUCKET/PREFIX. If TARGET is an earlier copy, it gets only what is
    new, and loses what STORE has pruned.
    """
    from embank_server.store.upkeep import copying

    copied = copying.copy(open_store(store), target)
    click.echo(
        f"the copy is at version {copied.version}; files copied: {copied.files:,} "
        f"({size_text(copied.size_bytes)})"
    )


def _report(verified: "Verified") -> None:
    for damage in verified.damage:
        click.echo(printable(f"{damage.path} {damage.problem}"))
    if verified.damage:
        raise click.ClickException(
            f"damaged files: {len(verified.damage):,}; put them back with `repair --from` a "
            "backup that has them, or roll back to a version that does not need them"
        )
    click.echo(f"no damage; versions: {verified.versions:,}, files: {verified.files:,}")


COMMANDS: list[click.Command] = [
    versions,
    rows,
    rollback,
    drop,
    compact,
    prune,
    verify,
    copy,
    repair,
    restore,
]
