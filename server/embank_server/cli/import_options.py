"""The options that describe one file to import, and the TOML file that lists several."""

import tomllib
from pathlib import Path
from typing import Any

import click

from embank_kernels.formats import FORMATS
from embank_server.cli.arguments import PathOrUrl
from embank_server.importers.file_types import FILE_TYPES
from embank_server.importers.options import LAYOUT_NAMES, ImportOptions
from embank_server.store.log.commits import MAX_PARTITIONS


def _option(flags: str, help: str, **settings: Any) -> click.Option:
    return click.Option([flags], help=help, **settings)


FILE_OPTIONS = [
    _option("--table", "The table's name.  [default: the file's or the tensor's]", metavar="NAME"),
    _option("--prefix", "Goes before every table's name, such as tue/.", metavar="TEXT"),
    _option(
        "--format",
        "The row format to store.  [default: the values as they are]",
        type=click.Choice(list(FORMATS)),
    ),
    _option(
        "--rounding",
        "How to quantize.  [default: nearest]",
        type=click.Choice(["nearest", "stochastic"]),
    ),
    _option("--seed", "Makes stochastic rounding repeatable.", type=int),
    _option(
        "--partitions",
        "Store each table in this many parts, for `serve --partition`.  [default: 1]",
        type=click.IntRange(1, MAX_PARTITIONS),
        metavar="P",
    ),
    _option(
        "--file-type",
        f"For a file whose name does not tell: {', '.join(FILE_TYPES)}.",
        type=click.Choice(list(FILE_TYPES)),
        metavar="TYPE",
    ),
    _option(
        "--tensor",
        "The tensors to import, by name or glob. Repeatable.",
        multiple=True,
        metavar="NAME",
    ),
    _option(
        "--keys",
        "The rows' ids: an .npy file, text with one on each line, a CSV of one column, or JSON "
        "with a list, {token: row} or {row: token}.",
        type=PathOrUrl(dir_okay=False),
    ),
    _option(
        "--keys-tensor",
        "The rows' ids, from the same file: a tensor, a list or vocabulary in a torch file, or a "
        "JSON list in safetensors' metadata.",
        metavar="NAME",
    ),
    _option(
        "--layout",
        f"How quantized rows are packed: {', '.join(LAYOUT_NAMES)}.",
        type=click.Choice(LAYOUT_NAMES),
        metavar="NAME",
    ),
    _option(
        "--dim",
        "Values in a row. TorchRec's padded layouts need it. For HugeCTR it is only checked.",
        type=click.IntRange(1),
        metavar="D",
    ),
    _option(
        "--fallback-id",
        "Keep the row that TorchRec's managed collisions give unknown ids, under this id. Of a "
        "sharded module, it is the last shard's.",
        type=click.IntRange(-(2**63), 2**64 - 1),
        metavar="ID",
    ),
    _option(
        "--ids",
        "What the ids are. Strings are hashed; with none, rows are numbered from 0.",
        type=click.Choice(["integer", "string", "none"]),
    ),
    _option(
        "--hashed",
        "The integer ids are hashes of strings, as in the export of a table of string ids.",
        is_flag=True,
        default=None,
    ),
    _option(
        "--id-column",
        "The column of ids: by name or, without a header, by position from 1. pandas' nameless "
        "index is called unnamed.",
        metavar="NAME",
    ),
    _option(
        "--vector-columns",
        "One column of vectors, or one for each dimension: a name, a glob or FIRST:LAST.",
        metavar="NAMES",
    ),
    _option(
        "--header/--no-header",
        "Whether a text table, or else the --keys file, has a header line.",
        default=None,
    ),
    _option(
        "--skip-lines",
        "Lines to ignore at the top of text.",
        type=click.IntRange(0, 10**6),
        metavar="N",
    ),
    _option("--delimiter", "Between the cells of text: a character, tab or space.", metavar="CHAR"),
    _option("--decimal", "The decimal mark of text.", type=click.Choice([".", ","])),
    _option(
        "--quoting",
        "Whether quotes enclose the cells of text, as in CSV, or are part of them.",
        type=click.Choice(["csv", "none"]),
    ),
    _option(
        "--encoding",
        "The encoding of text. Naming utf-8 also lets in word2vec tokens that were cut within a "
        "character.  [default: utf-8]",
        metavar="NAME",
    ),
]


def read_import_list(
    path: Path, copy: Path, prefix: str | None, allow_pickle: bool
) -> list[ImportOptions]:
    """Each [[import]] section has a `file` and options. Its paths start from the list's folder.

    `copy` is the list on the local disk.
    """
    try:
        document = tomllib.loads(copy.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise click.ClickException(f"{path} is not valid TOML: {error}") from None
    sections = document.pop("import", None)
    if document:
        raise click.ClickException(
            f"{path}: {next(iter(document))} is not in an [[import]] section"
        )
    if not (isinstance(sections, list) and sections and all(isinstance(s, dict) for s in sections)):
        raise click.ClickException(f"{path} needs an [[import]] section for each file")
    imports = []
    for number, section in enumerate(sections, 1):
        try:
            settings = _read_section(section, path.parent)
        except click.BadParameter as error:
            raise click.ClickException(f"{path}, [[import]] {number}: {error.message}") from None
        settings["prefix"] = (prefix or "") + settings.get("prefix", "")
        imports.append(ImportOptions(**settings, allow_pickle=allow_pickle))
    return imports


def _read_section(section: dict[str, Any], folder: Path) -> dict[str, Any]:
    options = {option.name: option for option in [_option("--file", ""), *FILE_OPTIONS]}
    settings: dict[str, Any] = {}
    for key, value in section.items():
        name = key.replace("-", "_")
        if name not in options:
            known = ", ".join(str(each).replace("_", "-") for each in options)
            raise click.BadParameter(f"{key} is not one of {known}")
        if name in settings:
            raise click.BadParameter(f"{key} is given twice")
        option = options[name]
        values = value if option.multiple and isinstance(value, list) else [value]
        if not all(isinstance(each, str | int) for each in values):
            raise click.BadParameter(f"{key} takes a string, an integer or a boolean, not {value}")
        try:
            converted = tuple(option.type(str(each)) for each in values)
        except click.BadParameter as error:
            raise click.BadParameter(f"{key}: {error.message}") from None
        settings[name] = converted if option.multiple else converted[0]
    if "file" not in settings:
        raise click.BadParameter("file is missing")
    for name in settings.keys() & {"file", "keys"}:
        try:
            given = Path(settings[name]).expanduser()
            settings[name] = given if str(given).startswith("s3:/") else folder / given
        except RuntimeError:
            raise click.BadParameter(f"{settings[name]} is in no known home folder") from None
    return settings
