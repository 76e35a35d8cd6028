"""The arguments, options and output that the commands on a store share."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from embank.commands import printable

if TYPE_CHECKING:
    from embank_server.store.reader import Store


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


def parse_id(text: str, is_string: bool) -> int | str:
    if text.startswith("--"):
        raise click.UsageError(f"no such option: {text!r}")
    try:
        return text if is_string else int(text)
    except ValueError:
        raise click.UsageError(
            f"id {text!r} is not an integer; pass --strings to hash it"
        ) from None
