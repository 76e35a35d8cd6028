"""The commands that show a store's versions, go back to an earlier one, and drop tables."""

import json
from pathlib import Path

import click

from embank.commands import printable
from embank_server.cli.arguments import (
    announce,
    at_option,
    backup_option,
    chosen_version,
    json_option,
    metadata_option,
    open_store,
    parse_id,
    store_argument,
)

_tables_option = click.option(
    "--tables", multiple=True, metavar="GLOB", help="Only these tables and aliases. Repeatable."
)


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
@at_option
@click.option("--strings", is_flag=True, help="The ids are strings, to be hashed.")
@json_option
def rows(
    store: Path,
    table: str,
    ids: list[str],
    version: int | None,
    at: float | None,
    strings: bool,
    as_json: bool,
) -> int:
    """Print rows of TABLE as they are, or as they were at a past version or time.

    The exit status is 1 if the table lacks any of the IDS.
    """
    from embank.inputs.ids import as_ids
    from embank_server.store.id_kinds import check_id_kind, table_to_read
    from embank_server.store.listing import read_values
    from embank_server.store.tables.arrays import naming_table

    typed = [parse_id(text, strings) for text in ids]
    opened = open_store(store)
    state = opened.state(chosen_version(opened, version, at))
    entry = table_to_read(state, table)
    with naming_table(entry.name):
        numbers = as_ids(typed)
    if strings:
        check_id_kind(state, entry, numbers, strings)
    found = read_values(state, entry.name, numbers)
    for id, row in zip(typed, found, strict=True):
        if as_json:
            values = None if row is None else row.tolist()
            click.echo(json.dumps({"version": state.version, "id": id, "values": values}))
        else:
            click.echo(printable(f"{id}: {'missing' if row is None else ' '.join(map(str, row))}"))
    return int(any(row is None for row in found))


@click.command()
@store_argument
@click.option("--to", type=int, metavar="VERSION", help="The version to go back to.")
@at_option
@_tables_option
@metadata_option
def rollback(
    store: Path, to: int | None, at: float | None, tables: list[str], metadata: dict[str, str]
) -> None:
    """Make a new version whose tables and aliases are as they were at an earlier one.

    Upserts up to that version are kept. A table that did not exist then is dropped, and one that
    has not changed since keeps its generation. Without --tables, this works even if the newest
    commit is lost.
    """
    from embank_server.store.log import rollback

    if to is None and at is None:
        raise click.UsageError("say how far back to go, with --to VERSION or --at TIME")
    opened = open_store(store)
    announce(opened, rollback.rollback(opened, chosen_version(opened, to, at), tables, metadata))


@click.command()
@store_argument
@click.argument("tables", nargs=-1, required=True)
@click.option(
    "--force",
    is_flag=True,
    envvar=(),
    help="Also drop tables that an alias names. An alias goes with its last table.",
)
@metadata_option
def drop(store: Path, tables: list[str], force: bool, metadata: dict[str, str]) -> None:
    """Remove TABLES, given by name or glob. Until they are pruned, a rollback brings them back."""
    from embank_server.store.log import publishing

    opened = open_store(store)
    announce(opened, publishing.drop(opened, tables, metadata, force))


@click.command()
@store_argument
@backup_option
@click.option("--version", type=int, envvar=(), help="The backup's version.  [default: its newest]")
@at_option
@_tables_option
@metadata_option
def restore(
    store: Path,
    backup: Path,
    version: int | None,
    at: float | None,
    tables: list[str],
    metadata: dict[str, str],
) -> None:
    """Make a new version whose tables hold what they hold in a backup, or in any other store.

    Servers follow it like an import. A table that the backup lacks is dropped. Rows that either
    store has erased are left out. The backup's erasures are taken over, but another store's only
    where they match none of this store's own tables.
    """
    from embank_server.store.log import rollback

    opened, source = open_store(store), open_store(backup)
    version = chosen_version(source, version, at)
    if not source.state(version).tables:
        raise click.ClickException(f"{source.path} has no tables at version {version}")
    announce(opened, rollback.rollback(opened, version, tables, metadata, source))


COMMANDS: list[click.Command] = [versions, rows, rollback, drop, restore]
