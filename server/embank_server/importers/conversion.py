"""Converts the tables of files to their row formats, measures the error, and commits them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from embank_kernels import cpu
from embank_kernels.checks import BadRow
from embank_kernels.formats import FP32, row_format
from embank_server.importers.fidelity import Fidelity
from embank_server.importers.options import ImportOptions
from embank_server.importers.readers import read_sources, tell_type
from embank_server.importers.source import Array, Source
from embank_server.store.errors import DuplicateKey, InvalidInput
from embank_server.store.log.commits import TableEntry
from embank_server.store.log.publishing import publish_rows
from embank_server.store.tables.arrays import rounding_seed
from embank_server.store.tables.sources import Chunk, RowSource

Progress = Callable[[str, float], None]  # Takes a table's name and the share of it that is done.


class Conversion:
    """One table being imported. `rows` and `fidelity` are complete once its chunks are read."""

    def __init__(self, source: Source, options: ImportOptions, replaced: TableEntry | None) -> None:
        self.source = source
        self.origin = f"{options.file}" + (f" ({source.tensor})" if source.tensor else "")
        usual = replaced.format if replaced else source.format
        self.format = row_format(options.format) if options.format else usual
        if options.rounding and self.format is source.format:
            raise InvalidInput(
                f"{options.file}: --rounding does not apply, as {source.name} stays "
                f"{self.format.name}; --format quantizes"
            )
        self.seed = rounding_seed(options.rounding or "nearest", options.seed, self.format)
        self.partitions = options.partitions or (len(replaced.partitions) if replaced else 1)
        if options.hashed and source.ids != "integer":
            raise InvalidInput(f"{options.file}: --hashed needs a file with integer ids")
        self._has_strings = options.hashed or source.ids == "string"
        self.rows = 0
        self.fidelity = None if self.format is source.format else Fidelity()

    def row_source(self, progress: Progress) -> RowSource:
        source = self.source
        keyed = source.ids != "none"
        chunks = self._chunks(progress)
        strings = self._has_strings if keyed else None
        return RowSource(
            source.dim, self.format, keyed, chunks, source.rows, strings, self.partitions
        )

    def _chunks(self, progress: Progress) -> Iterator[Chunk]:
        for block in self.source.blocks:
            yield Chunk(self._encode(block.values), block.keys)
            self.rows += len(block.values)
            progress(self.source.name, block.progress)

    def _encode(self, block: Array) -> Array:
        if self.format is self.source.format and self.format.kind != "plain":
            return block
        values = float_values(self.source, block)
        try:
            rows = cpu.quantize_rows(values, self.format, self.seed, self.rows)
        except BadRow as error:
            raise refusal(self.source, error.row, values[error.row - self.rows], error) from None
        if self.fidelity:
            self.fidelity.add(values, rows, self.format)
        return rows


def plan(imports: Sequence[ImportOptions], replaced: Mapping[str, TableEntry]) -> list[Conversion]:
    """Opens every file and checks its options before any rows are read.

    A table keeps the format and partitions that it has in `replaced`, unless options name others.
    """
    conversions: dict[str, Conversion] = {}
    for options in imports:
        for source in read_sources(options):
            conversion = Conversion(source, options, replaced.get(source.name))
            if (other := conversions.setdefault(source.name, conversion)) is not conversion:
                raise InvalidInput(
                    f"{other.origin} and {conversion.origin} give two tables the name "
                    f"{source.name}; choose one with --tensor, or give each its own --table or "
                    "--prefix in a .toml list"
                )
    if imports[0].allow_pickle and "torch-distributed" not in map(tell_type, imports):
        raise InvalidInput("--allow-pickle applies only to torch.distributed checkpoints")
    return list(conversions.values())


def import_tables(
    store: Path,
    conversions: Sequence[Conversion],
    metadata: Mapping[str, str],
    replace: bool,
    progress: Progress,
    strict: bool,
) -> int:
    """Returns the new version."""
    by_name = {each.source.name: each for each in conversions}
    sources = {name: each.row_source(progress) for name, each in by_name.items()}
    try:
        return publish_rows(store, sources, dict(metadata), replace, strict)
    except DuplicateKey as error:
        source = by_name[error.table].source
        shown = f" {error.id}" if source.ids == "integer" else ""
        raise InvalidInput(
            f"{source.locate(error.second_row)} repeats the id{shown} of "
            f"{source.locate(error.first_row)}; ids must be distinct"
        ) from None


def float_values(source: Source, block: Array) -> Array:
    """A block as contiguous fp32, fp16 or bf16 [n, dim], in this machine's byte order."""
    if source.format.kind != "plain":
        return cpu.dequantize_rows(block, source.format, source.dim, FP32)
    with np.errstate(over="ignore"):  # The infinity is refused later, with its row.
        return np.ascontiguousarray(block, source.format.dtype)


def refusal(source: Source, row: int, values: Array, error: BadRow) -> InvalidInput:
    finite = np.isfinite(values)
    if finite.all():
        return InvalidInput(f"{source.locate(row)} {error.problem}")
    return InvalidInput(
        f"{source.locate(row)} holds NaN, a null, infinity or a value beyond fp32, "
        f"in dimension {finite.argmin()}"
    )
