"""The commands that bring tables into a store from files, and write them back out."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from embank.commands import printable
from embank_server.cli.arguments import PathOrUrl, metadata_option, size_text, store_argument
from embank_server.cli.import_options import FILE_OPTIONS, read_import_list
from embank_server.importers.options import ImportOptions

if TYPE_CHECKING:
    from embank_kernels.formats import RowFormat
    from embank_server.importers.comparison import Comparison
    from embank_server.importers.conversion import Conversion, Progress
    from embank_server.importers.fidelity import Fidelity
    from embank_server.importers.source import Source

_COST_HEADINGS = ("format", "size", "saved", "relative RMS", "worst row", "mean cosine")
_IDS = {"none": "dense", "integer": "integer", "string": "string"}


@click.command("import", params=list(FILE_OPTIONS))
@store_argument
@click.argument("file", type=PathOrUrl())
@click.option("--allow-pickle", is_flag=True, help="Trust a torch.distributed checkpoint's pickle.")
@click.option("--replace", is_flag=True, help="Overwrite tables; keep their format and partitions.")
@click.option(
    "--strict/--no-strict",
    default=None,
    help="With --replace, refuse another dim, another kind of ids, under half the rows, only zeros "
    "or no id in common.  [default: strict]",
)
@click.option("--dry-run", is_flag=True, help="Compare all formats on a sample; write nothing.")
@metadata_option
def import_(
    store: Path,
    allow_pickle: bool,
    replace: bool,
    strict: bool | None,
    dry_run: bool,
    metadata: dict[str, str],
    **settings: Any,
) -> None:
    """Add the tables in FILE to STORE as one version, making the store if need be.

    FILE is .npy, .npz, safetensors, a torch checkpoint, Parquet, Arrow, CSV, TSV, word2vec or
    GloVe; a folder of parts, of HugeCTR or of torch.distributed.checkpoint; or a .toml file that
    lists several of these. Any of them may be at s3://BUCKET/KEY.
    """
    from embank_server.importers.comparison import compare_formats
    from embank_server.importers.conversion import import_tables, plan
    from embank_server.importers.downloads import Downloads
    from embank_server.store.log.publishing import tables_in

    if strict is not None and (dry_run or not replace):
        raise click.UsageError(
            "--strict and --no-strict apply only with --replace, and not to --dry-run"
        )
    downloads = click.get_current_context().with_resource(Downloads())
    imports = _imports(ImportOptions(**settings, allow_pickle=allow_pickle), downloads.local)
    replaced = tables_in(store) if replace else {}
    conversions = plan([downloads.localize(each) for each in imports], replaced)
    if dry_run:
        for conversion in conversions:
            with _progress_bar() as progress:
                comparison = compare_formats(conversion, progress)
            _print_comparison(conversion.source, comparison)
        click.echo("dry run: nothing was written")
        return
    with _progress_bar() as progress:
        version = import_tables(
            store, conversions, metadata, replace, progress, strict is not False
        )
    _print_summary(conversions)
    count = len(conversions)
    click.echo(f"version {version}: imported {count} table{'s' * (count != 1)}")


@click.command()
@store_argument
@click.argument("table")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--version", type=int, envvar=(), help="The version to read.  [default: the newest]")
@click.option("--replace", is_flag=True, help="Overwrite FILE if it exists.")
def export(store: Path, table: str, file: Path, version: int | None, replace: bool) -> None:
    """Write the ids and values of TABLE to FILE, which ends in .safetensors or .parquet."""
    from embank_server.importers.exporting import export_table
    from embank_server.store.backends.opening import locate
    from embank_server.store.id_kinds import table_to_read
    from embank_server.store.layout import Url
    from embank_server.store.reader import Store

    if not str(file).startswith("~") and isinstance(url := locate(file), Url):
        raise click.ClickException(f"export writes local files only, and {url} is a URL")
    if file.exists() and not replace:
        raise click.ClickException(f"{file} exists already; overwrite it with --replace")
    opened = Store(store)
    state = opened.state(opened.head() if version is None else version)
    source = state.read_table(table := table_to_read(state, table).name)
    export_table(source, file)
    click.echo(printable(f"{file}: {source.rows:,} rows of {table} at version {state.version}"))


def _imports(options: ImportOptions, local: Callable[[Path], Path]) -> list[ImportOptions]:
    if options.file.suffix.lower() != ".toml" or options.file_type:
        return [options]
    inside = {str(option.name) for option in FILE_OPTIONS} - {"prefix"}
    options.refuse(sorted(inside), "a list of files; set it in an [[import]] section")
    return read_import_list(options.file, local(options.file), options.prefix, options.allow_pickle)


@contextlib.contextmanager
def _progress_bar() -> Iterator["Progress"]:
    if not sys.stderr.isatty():
        yield lambda table, share: None
        return
    from rich import progress
    from rich.console import Console

    name = progress.TextColumn("{task.description}", markup=False)
    rest = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
    with progress.Progress(name, *rest, console=Console(stderr=True), transient=True) as bar:
        tasks: dict[str, progress.TaskID] = {}

        def advance(table: str, share: float) -> None:
            if table not in tasks:
                tasks[table] = bar.add_task(printable(table), total=1)
            bar.update(tasks[table], completed=share)

        yield advance


def _print_summary(conversions: Sequence["Conversion"]) -> None:
    lines = [
        (
            printable(each.source.name),
            f"{each.rows:,}",
            str(each.source.dim),
            _IDS[each.source.ids],
            *_cost(each.source, each.rows, each.format, each.fidelity),
        )
        for each in conversions
    ]
    _print_columns([("table", "rows", "dim", "ids", *_COST_HEADINGS), *lines])
    for each in conversions:
        _print_id_column(each.source)


def _print_id_column(source: "Source") -> None:
    if source.id_column is not None:
        click.echo(printable(f"the ids of {source.name} come from column {source.id_column}"))


def _print_comparison(source: "Source", comparison: "Comparison") -> None:
    click.echo(
        f"{printable(source.name)}: {comparison.rows:,} rows of dim {source.dim}, "
        f"{source.format.name}, {_IDS[source.ids]} ids; "
        f"errors of a sample of {comparison.sampled_rows:,} rows"
    )
    lines = [
        _cost(source, comparison.rows, format, fidelity)
        if fidelity
        else (format.name, "-", "-", "out of range", "-", "-")
        for format, fidelity in comparison.formats.items()
    ]
    _print_columns([_COST_HEADINGS, *lines])
    _print_id_column(source)
    click.echo()


def _cost(
    source: "Source", rows: int, format: "RowFormat", fidelity: "Fidelity | None"
) -> tuple[str, ...]:
    """A table's size, saving and error in a format, against the rows as they were read."""
    stride, before = format.stride(source.dim), source.format.stride(source.dim)
    saved = "-" * (stride > before) + size_text(abs(before - stride) * rows)
    size = format.name, size_text(rows * stride), f"{saved} ({1 - stride / before:.0%})"
    if fidelity is None or not fidelity.worst_error:
        return *size, "exact", "-", "1"
    worst = f"{fidelity.worst_error:.3%} (row {fidelity.worst_row})"
    return *size, f"{fidelity.relative_rms:.3%}", worst, f"{fidelity.mean_cosine:.6f}"


def _print_columns(lines: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())


COMMANDS: list[click.Command] = [import_, export]
