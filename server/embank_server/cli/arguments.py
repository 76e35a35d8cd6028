"""The arguments, options and output that the commands on a store share."""

import os
import re
import time
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from embank.commands import ENVIRONMENT_PREFIX, printable

if TYPE_CHECKING:
    from embank_server.store.reader import Store

_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])")
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
# Options that choose the tables, ids or version that a command is about, or reverse what it does.
_SELECTIONS = {"--tables", "--table", "--tensor", "--prefix", "--to", "--from", "--lift", "--mend"}
_SELECTIONS |= {"--ids-file", "--keys", "--keys-tensor", "--id-column", "--hashed"}
_LAST_TIME = 2.0**37  # It is within the years that `datetime` has.


class PathOrUrl(click.Path):
    """Checks a URL as typed. As a Path, s3:///a would name the bucket a, and s3:// a folder."""

    def __init__(self, dir_okay: bool = True) -> None:
        super().__init__(dir_okay=dir_okay, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        from embank_server.store.backends.opening import locate
        from embank_server.store.errors import InvalidInput

        if "://" in str(value):
            try:
                locate(value)
            except InvalidInput as error:
                self.fail(str(error), param, ctx)
        return super().convert(value, param, ctx)


def parse_duration(text: str) -> float:
    """Such as 90s, 15m, 2h or 30d, as seconds."""
    if not (match := _DURATION.fullmatch(text)) or not float(match[1]):
        raise click.BadParameter(f"{text!r} is no length of time such as 90s, 15m, 2h or 30d")
    return float(match[1]) * _UNITS_S[match[2]]


def _parse_time(text: str) -> float:
    """An ISO 8601 time with its zone, or how long ago, as Unix time."""
    if _DURATION.fullmatch(text):
        return max(0.0, time.time() - parse_duration(text))
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter(
            f"{text!r} is no time such as 2026-03-01T14:30Z, or 2h for 2 hours ago"
        ) from None
    if moment.tzinfo is None:
        raise click.BadParameter(f"{text!r} has no time zone; end it with Z for UTC, or as +01:00")
    return min(max(0.0, moment.timestamp()), _LAST_TIME)


def selecting_by_flags_only(command: click.Command) -> click.Command:
    """Keeps a variable that is meant for another command from choosing what this one changes."""
    for option in command.params:
        if option.opts[0] in _SELECTIONS:
            option.envvar = ()
            if option.opts[0] != "--tables":  # EMBANK_TABLES is for `serve`.
                option.callback = _refuse_variable
    return command


def _refuse_variable(ctx: click.Context, option: click.Parameter, value: Any) -> Any:
    flag = option.opts[0]
    variable = ENVIRONMENT_PREFIX + flag.lstrip("-").replace("-", "_").upper()
    is_given = ctx.get_parameter_source(str(option.name)) is click.core.ParameterSource.COMMANDLINE
    if os.environ.get(variable) and not is_given:
        raise click.UsageError(
            f"{variable} is set, but {flag} is taken only from the command line; pass it there, "
            "or unset the variable"
        )
    return value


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


metadata_option = click.option(
    "--metadata",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_metadata,
    help="A note to keep with the commit. Repeatable.",
)
store_argument = click.argument("store", type=PathOrUrl())
backup_option = click.option(
    "--from",
    "backup",
    type=PathOrUrl(),
    required=True,
    metavar="BACKUP",
    help="The store to read from.",
)
at_option = click.option(
    "--at",
    type=_parse_time,
    metavar="TIME",
    envvar=(),
    help="The newest kept version as of this time: 2026-03-01T14:30Z, or 2h for 2 hours ago.",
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


def chosen_version(store: "Store", version: int | None, at: float | None) -> int:
    """The one that a number or a time names, or else the newest."""
    from embank_server.store.listing import time_text, version_at

    if at is None:
        return store.head() if version is None else version
    if version is not None:
        raise click.UsageError("give a version or --at, not both")
    found = version_at(store, at)
    click.echo(f"using version {found.version}, from {time_text(found.time)}", err=True)
    return found.version


def announce(store: "Store", version: int) -> None:
    from embank_server.store.listing import describe, summary

    click.echo(printable(f"version {version}: {summary(describe(store.header(version)))}"))


def parse_id(text: str, is_string: bool) -> int | str:
    if text.startswith("--"):
        raise click.UsageError(f"no such option: {text!r}")
    try:
        return text if is_string else int(text)
    except ValueError:
        raise click.UsageError(
            f"id {text!r} is not an integer; pass --strings to hash it"
        ) from None
