"""The commands that erase ids from a store, and tell whether their rows have left the disk."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import click

from embank.commands import printable
from embank_server.cli.arguments import (
    announce,
    json_option,
    metadata_option,
    open_store,
    parse_id,
    store_argument,
)


# Unknown options pass as arguments, so that an id can be negative.
@click.command(context_settings={"ignore_unknown_options": True})
@store_argument
@click.argument("table_glob")
@click.argument("ids", nargs=-1)
@click.option(
    "--ids-file",
    type=click.File(encoding="utf-8-sig"),
    help="A UTF-8 file with an id on each line, or - for standard input.",
)
@click.option("--strings", is_flag=True, help="The ids are strings, to be hashed.")
@click.option("--hashed", is_flag=True, help="The ids are hashes of strings already.")
@click.option("--ahead", is_flag=True, help="Erase even if TABLE_GLOB matches no table yet.")
@click.option("--lift", is_flag=True, help="Let these ids be written again. No old row comes back.")
@click.option(
    "--mend",
    is_flag=True,
    help="Replace the glob's damaged lists of ids: from their spare copies, or else with IDS.",
)
@click.option(
    "--force",
    is_flag=True,
    envvar=(),
    help="With --mend, take IDS for all that were lost, even if they seem not to be.",
)
@metadata_option
def erase(
    store: Path,
    table_glob: str,
    ids: list[str],
    ids_file: TextIO | None,
    strings: bool,
    hashed: bool,
    ahead: bool,
    lift: bool,
    mend: bool,
    force: bool,
    metadata: dict[str, str],
) -> None:
    """Erase IDS for good from every table that TABLE_GLOB matches, now or later.

    They read as missing in every version, and writes of them are dropped. `erasures` tells when
    their rows have left the disk.
    """
    from embank import Hashed
    from embank_server.store import api
    from embank_server.store.erasure import erasing

    if strings and hashed:
        raise click.UsageError("--strings and --hashed exclude each other")
    if mend and (lift or ahead):
        raise click.UsageError("--mend goes with neither --lift nor --ahead")
    if force and not mend:
        raise click.UsageError("--force applies only to --mend")
    typed = [parse_id(text, strings) for text in ids]
    if ids_file:
        typed += _read_ids(ids_file, strings)
    opened, given = open_store(store), Hashed(typed) if hashed else typed
    if not mend:
        version = api.erase(store, table_glob, given, lift=lift, ahead=ahead, metadata=metadata)
        announce(opened, version)
        return
    mended, lost = erasing.mend(opened, table_glob, given, metadata, force)
    announce(opened, mended)
    if lost:
        click.echo(
            f"the list of {lost:,} ids is lost: nothing keeps them from being written again, and a "
            "table that may still hold their rows is closed until it is imported again or dropped; "
            "to undo that, repeat this command with all ids that the glob has erased"
        )


def _read_ids(file: TextIO, strings: bool) -> Iterator[int | str]:
    try:
        for number, line in enumerate(file, 1):
            if not (text := line.rstrip("\r\n")).strip():
                continue
            # Either guess could leave a user in the store.
            if strings and (text != text.strip() or text[0] == text[-1] == '"'):
                raise click.ClickException(
                    f"--ids-file, line {number}: {text[:40]!r} starts or ends with a space, or is "
                    "in quotes; remove those, or pass such an id as an argument"
                )
            yield text if strings else int(text)
    except UnicodeDecodeError:
        raise click.ClickException("--ids-file is not UTF-8; save it as that") from None
    except ValueError:
        raise click.ClickException(
            f"--ids-file, line {number}: {text[:40]!r} is not an integer; remove a header, or "
            "pass --strings to hash the ids"
        ) from None


@click.command()
@store_argument
@json_option
def erasures(store: Path, as_json: bool) -> int:
    """List what has been erased, and what is still waiting to leave the disk.

    The exit status is 1 while any erased row may be left.
    """
    from embank_server.store import listing
    from embank_server.store.erasure import pending
    from embank_server.store.log import history

    opened = open_store(store)
    globs, strays = pending.status(opened)
    keep_s = history.read_retention(opened.backend).days * history.DAY_S
    for each in globs:
        since, due = (
            None if each.since is None else listing.time_text(each.since + s) for s in (0, keep_s)
        )
        line = f"{each.glob}: {each.erased:,} erased, {each.lifted:,} lifted"
        line += f", {each.lost:,} lost; " if each.lost else "; "
        if as_json:
            line = json.dumps(each._asdict() | {"since": since, "due": due, "stray_files": strays})
        elif each.waiting:
            step = "compaction and pruning" if each.in_newest else "pruning"
            line += f"{each.waiting:,} waiting for {step} since {since}, due by {due}"
        else:
            line += "no version holds their rows"
        click.echo(printable(line))
    if not as_json and not globs:
        click.echo("nothing has been erased")
    elif not as_json and strays:
        click.echo(f"files that are damaged, left by a killed writer or being written: {strays:,}")
    return int(any(each.waiting or strays for each in globs))


COMMANDS: list[click.Command] = [erase, erasures]
