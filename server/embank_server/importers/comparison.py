"""`import --dry-run`: the error of each row format, measured on a sample of a table's rows."""

from dataclasses import dataclass

import numpy as np

from embank_kernels import cpu
from embank_kernels.checks import BadRow
from embank_kernels.formats import FORMATS, FP32, RowFormat
from embank_server.importers.conversion import Conversion, Progress, float_values, refusal
from embank_server.importers.fidelity import Fidelity
from embank_server.importers.source import Array, Source

_SAMPLE_VALUES = 1 << 22


@dataclass(frozen=True)
class Comparison:
    rows: int
    sampled_rows: int
    # A format that cannot hold the sample has None. Worst rows count in the whole table.
    formats: dict[RowFormat, Fidelity | None]


def compare_formats(conversion: Conversion, progress: Progress) -> Comparison:
    source = conversion.source
    rows, step, values = _sample(source, progress)
    formats: dict[RowFormat, Fidelity | None] = {}
    for format in FORMATS.values():
        formats[format] = fidelity = Fidelity()
        if format is source.format and format.kind != "plain":
            continue  # These rows would be copied, not quantized again.
        try:
            seed = None if format.kind == "plain" else conversion.seed
            fidelity.add(values, cpu.quantize_rows(values, format, seed), format)
            fidelity.worst_row *= step
        except BadRow as error:
            if format in (FP32, conversion.format):
                raise refusal(source, error.row * step, values[error.row], error) from None
            formats[format] = None
    return Comparison(rows, len(values), formats)


def _sample(source: Source, progress: Progress) -> tuple[int, int, Array]:
    """The number of rows, a step, and every row at a multiple of that step.

    Some files do not tell their length, so the step doubles whenever the sample grows too large.
    """
    max_rows = max(2, _SAMPLE_VALUES // source.dim)
    rows, step = 0, max(1, -(-(source.rows or 0) // max_rows))
    parts = [np.empty((0, source.dim), np.float32)]
    for block in source.blocks:
        parts.append(float_values(source, block.values[-rows % step :: step]).astype(np.float32))
        rows += len(block.values)
        while rows > max_rows * step:
            parts, step = [np.concatenate(parts)[::2]], 2 * step
        progress(source.name, block.progress)
    return rows, step, np.concatenate(parts)
