"""Codes a lookup's fp32 results in 8 bits, with the codecs that quantize tables.

One launch does many jobs, such as each feature of each request. It follows the kernels that wrote
the results, since a row's scale needs values that lay in several of their threads.
"""

import triton.language as tl

from embank_kernels.formats import FORMATS
from embank_kernels.gpu.codecs import CODECS
from embank_kernels.gpu.indexing import Fields, int64s, search
from embank_kernels.gpu.launching.jit import Pointer, device_function, kernel
from embank_kernels.gpu.quantizing import fit_rows, max_abs_bits, widen
from embank_kernels.records import Record

ROWS, _COLUMNS = tl.constexpr(8), tl.constexpr(64)  # That a program reads at once.
_NO_BOUND = tl.constexpr(max_abs_bits(None))


class CodingJob(Record):
    """Rows that are coded as `quantize_rows` would code them alone."""

    first_program: int
    rows: int
    dim: int
    values: int  # The address of the first, as are `codes`, `scales` and `biases`.
    codes: int
    pitch: int  # From a row's values or codes to the next row's, in values.
    scales: int
    biases: int  # 0 for a format without them.
    scale_pitch: int
    is_stochastic: bool
    key: int  # Both halves of `seeds.generator_key`.
    flag: int  # The address of an int64 that gets 1 if a value has no code.


_JOB = Fields(CodingJob)


@device_function
def _floats_at(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.pointer_type(tl.float32))


@kernel(
    4,
    {name: (CODECS[name].fit, CODECS[name].encode) for name, f in FORMATS.items() if f.bits == 8},
    is_served=True,
)
def code_rows(
    jobs: Pointer,
    job_count: tl.int64,
    largest: tl.int64,
    fraction_bits: tl.int64,
    lowest_power: tl.int64,
    FIT: tl.constexpr,
    ENCODE: tl.constexpr,
) -> None:
    """Two passes over a few rows: their range, then their codes. Rows may start at any value."""
    program, firsts = tl.program_id(0).to(tl.int64), int64s(jobs) + _JOB.first_program
    job = int64s(jobs) + _JOB.words * search(firsts, _JOB.words, job_count, program)
    rows = (program - tl.load(job + _JOB.first_program)) * ROWS + tl.arange(0, ROWS)[:, None]
    live, dim = rows < tl.load(job + _JOB.rows), tl.load(job + _JOB.dim)
    source, starts = _floats_at(job + _JOB.values), rows * tl.load(job + _JOB.pitch)
    limits, lanes = (largest, fraction_bits, lowest_power), tl.arange(0, _COLUMNS)[None, :]

    lows = tl.full([ROWS, _COLUMNS], float("inf"), tl.float32)
    highs = tl.full([ROWS, _COLUMNS], float("-inf"), tl.float32)
    for first in range(0, dim, _COLUMNS):
        columns = first + lanes.to(tl.int64)
        values = tl.load(source + starts + columns, live & (columns < dim), other=0.0)
        lows, highs = widen(lows, highs, values, columns < dim)
    grid, is_bad = fit_rows(lows, highs, dim * 0 + _NO_BOUND, limits, FIT)
    tl.store(int64s(tl.load(job + _JOB.flag)) + rows * 0, rows * 0 + 1, live & is_bad)
    places, biases = rows * tl.load(job + _JOB.scale_pitch), _floats_at(job + _JOB.biases)
    tl.store(_floats_at(job + _JOB.scales) + places, grid[0], live)
    tl.store(biases + places, grid[1], live & (biases.to(tl.int64) != 0))

    out = tl.load(job + _JOB.codes).to(tl.pointer_type(tl.int8))
    is_stochastic, key = tl.load(job + _JOB.is_stochastic), tl.load(job + _JOB.key)
    for first in range(0, dim, _COLUMNS):
        columns = first + lanes.to(tl.int64)
        values = tl.load(source + starts + columns, live & (columns < dim), other=0.0)
        codes = ENCODE(values, grid, limits, is_stochastic, rows * dim + columns, key, key >> 32)
        tl.store(out + starts + columns, codes.to(tl.int8), live & (columns < dim))
