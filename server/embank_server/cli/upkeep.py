"""The commands that compact, prune, verify, repair and copy a store, or expire its ids."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from embank.commands import printable
from embank_server.cli.arguments import (
    PathOrUrl,
    announce,
    backup_option,
    metadata_option,
    open_store,
    parse_duration,
    size_text,
    store_argument,
)

if TYPE_CHECKING:
    from embank_server.store.upkeep.verification import Verified


def _parse_imports(_: click.Context, __: click.Parameter, text: str | None) -> int | str | None:
    return text if text in (None, "all") else int(click.IntRange(1)(text))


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
    help="Keep every version back to this many compactions ago, and before that only points in "
    "time and those next to an import, drop or rollback.  [default: 3]",
)
@click.option(
    "--keep-every",
    type=parse_duration,
    metavar="DURATION",
    help="The least time between points in time. Each can hold a copy of the tables that have "
    "changed.  [default: 1m]",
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
    keep_every: float | None,
    keep_imports: int | str | None,
    save: bool,
    dry_run: bool,
) -> None:
    """Delete expired ids, forget old versions, and delete the files that only those need."""
    from embank_server.store.erasure import pending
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
    if keep_every is not None:
        keep = replace(keep, spacing_s=keep_every)
    if keep_imports is not None:
        keep = replace(keep, imports=None if keep_imports == "all" else int(keep_imports))
    pruned = pruning.prune(opened, keep, dry_run)
    if save:
        pruning.save_retention(opened, keep)
    click.echo(
        f"files {'to delete' if dry_run else 'deleted'}: {pruned.files:,} "
        f"({size_text(pruned.size_bytes)}); versions kept: {pruned.versions_kept:,} "
        f"(--keep-days {keep.days:g} --keep-compactions {keep.compactions}"
        + (
            f" --keep-every {keep.spacing_s:g}s"
            if keep.spacing_s != history.Retention.spacing_s
            else ""
        )
        + (f" --keep-imports {keep.imports})" if keep.imports else ")")
    )
    if pending.waiting_since(opened.state(opened.head())) is not None:
        is_backup = history.is_backup(opened.backend, opened.head())
        step = "`compact` the original, `copy` it" if is_backup else "run `compact`"
        click.echo(f"the newest version may hold erased rows; {step}, and prune again")


@click.command()
@store_argument
@click.option("--missing-ok", is_flag=True, help="Do nothing if STORE has had no import yet.")
def maintain(store: Path, missing_ok: bool) -> None:
    """Do the upkeep that is due, such as removing erased rows and expired ids.

    A server that can write to STORE does this by itself. If none can, run this every hour.
    """
    from embank_server.store.backends.opening import open_backend
    from embank_server.store.log.history import is_backup
    from embank_server.store.upkeep import chores, pruning

    if missing_ok and not open_backend(store).newest_version():
        click.echo("there is no store yet")
        return
    opened = open_store(store)
    if is_backup(opened.backend, before := opened.head()):
        if opened.state(before).erasures:
            pruning.prune(opened)
        click.echo("this is a copy that nobody has written to, so nothing is committed to it")
        return
    chores.maintain(opened)
    if (version := opened.head()) != before:
        announce(opened, version)


@click.command()
@store_argument
@click.argument("table_glob")
@click.option(
    "--after",
    metavar="DURATION|never",
    envvar=(),
    help="Such as 12h or 30d. Without it, the tables' settings are shown.",
)
@metadata_option
def expire(store: Path, table_glob: str, after: str | None, metadata: dict[str, str]) -> None:
    """Have upkeep delete the ids of keyed tables that nobody has written for some time.

    It applies to the tables that match now, and stays when one is replaced or rolled back.
    """
    from embank_server.store.expiry.expiring import set_expiry
    from embank_server.store.listing import expiry_text
    from embank_server.store.names import select_tables

    if after is None and metadata:
        raise click.UsageError("--metadata needs --after")
    after_s = None if after in (None, "never") else parse_duration(after)
    opened = open_store(store)
    if after is not None:
        announce(opened, set_expiry(opened, table_glob, after_s, metadata))
        return
    (state := opened.state(opened.head())).check_no_alias(table_glob)
    tables = state.tables
    for name in sorted(select_tables(tables, [table_glob])):
        click.echo(printable(f"{name}: {expiry_text(tables[name].expire_after_s)}"))


@click.command()
@store_argument
def verify(store: Path) -> None:
    """Check every file of every kept version, and name those that are damaged or missing."""
    from embank_server.store.upkeep import verification

    _report(verification.verify(open_store(store)))


@click.command()
@store_argument
@backup_option
def repair(store: Path, backup: Path) -> None:
    """Put damaged and missing files back from a copy of the store. Servers may keep running.

    It then reports as `verify` does. The exit status is 1 if any damage is left.
    """
    from embank_server.store.upkeep import repairing

    mended, verified = repairing.repair(store, open_store(backup))
    for path in mended:
        click.echo(printable(f"{path} is repaired"))
    _report(verified)


@click.command()
@store_argument
@click.argument("target", type=PathOrUrl())
def copy(store: Path, target: Path) -> None:
    """Copy STORE with all its versions to TARGET, while servers and writers go on.

    Either is a folder or s3://BUCKET/PREFIX. If TARGET is an earlier copy, it gets what is new,
    erasures included, and keeps its older versions until it is pruned itself. A copy that was cut
    short is incomplete until you run this again.
    """
    from embank_server.store.upkeep import copying

    copied = copying.copy(open_store(store), target)
    click.echo(
        f"the copy is at version {copied.version}; files copied: {copied.files:,} "
        f"({size_text(copied.size_bytes)})"
    )
    if copied.left_out:
        click.echo(f"old versions left out, as they are damaged: {copied.left_out:,}; see `verify`")
    if (made := open_store(target)).state(copied.version).erasures:
        click.echo(printable(f"erased rows leave the copy by `prune`; see `erasures {made.path}`"))


def _report(verified: "Verified") -> None:
    for damage in verified.damage:
        click.echo(printable(f"{damage.path} {damage.problem}"))
    if verified.damage:
        raise click.ClickException(
            f"damaged files: {len(verified.damage):,}; put them back with `repair --from` a "
            "backup that has them, or roll back to a version that does not need them; for a list "
            "of erased ids, use `erase --mend`"
        )
    click.echo(f"no damage; versions: {verified.versions:,}, files: {verified.files:,}")


COMMANDS: list[click.Command] = [compact, prune, maintain, expire, verify, copy, repair]
