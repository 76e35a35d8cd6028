"""Quantizing with a scale for each row, and the cast to plain rows."""

import struct

import torch
import triton.language as tl

from embank_kernels import checks, formats
from embank_kernels.formats import HEADER_BYTES, RowFormat
from embank_kernels.gpu.codecs import CODECS, code_limits
from embank_kernels.gpu.codecs.scales import rounding_arguments
from embank_kernels.gpu.indexing import NONE_BAD, int64s, new_report, places, report
from embank_kernels.gpu.jit import Pointer, device_function, kernel, programs_for
from embank_kernels.gpu.values import (
    GROUP,
    INFINITY_BITS,
    format_number,
    in_groups,
    load_values,
    magnitude_bits,
    store_values,
    typed,
)

# The rows and columns that a program reads at once: one shape for embeddings, and one for
# activations, which have too few rows to fill a GPU with the first.
_NARROW, _WIDE = (16, 64), (2, 1024)
_CAST_GROUPS = tl.constexpr(512)
# The least magnitude that each plain format rounds to infinity, as fp32 bits.
_OVERFLOW_BITS = {"fp32": INFINITY_BITS.value, "fp16": 0x477FF000, "bf16": 0x7F7F8000}


def quantize_rows(
    values: torch.Tensor, format: RowFormat, seed: int | None = None, first_row: int = 0
) -> torch.Tensor:
    checks.check_quantize_rows(values.shape, format, seed, first_row)
    if format.kind == "plain":
        return _cast_rows(values, format, first_row)
    rows = values.new_empty((len(values), format.stride(values.shape[1])), dtype=torch.uint8)
    encode_rows(values, format, rows, rows[:, HEADER_BYTES:], seed, first_row=first_row)
    return rows


def encode_rows(
    values: torch.Tensor,
    format: RowFormat,
    headers: torch.Tensor,
    codes: torch.Tensor,
    seed: int | None,
    first_row: int = 0,
    max_abs: float | None = None,
) -> None:
    """Puts scale and bias at the start of each row of `headers`, and fills the rows of `codes`.
    Both are uint8 and may be views; `codes` is a whole number of groups wide."""
    dtype = format_number("values", values)
    count, dim = values.shape
    tile = _WIDE if dim >= _WIDE[1] else _NARROW
    first_bad = new_report(values.device)
    _encode_rows(
        programs_for(count, tile[0]),
        in_groups(values),
        dtype,
        count,
        dim,
        *code_limits(format),
        max_abs_bits(max_abs),
        headers,
        headers.stride(0),
        codes,
        codes.stride(0),
        codes.shape[1] * 8 // format.bits // GROUP.value,
        first_row,
        *rounding_arguments(seed),
        first_bad,
        variant=(format.name, tile),
    )
    refuse_bad_row(first_bad, values, format, first_row)


def max_abs_bits(max_abs: float | None) -> int:
    bound = formats.FP32.largest if max_abs is None else max_abs
    return int.from_bytes(struct.pack("<f", bound), "little")


def refuse_bad_row(
    first_bad: torch.Tensor, values: torch.Tensor, format: RowFormat, first_row: int = 0
) -> None:
    row = int(first_bad)
    if row == NONE_BAD:
        return
    if values[row].isfinite().all():
        raise checks.out_of_range(first_row + row, format)
    raise checks.not_finite(first_row + row)


def _cast_rows(values: torch.Tensor, format: RowFormat, first_row: int) -> torch.Tensor:
    dtype = format_number("values", values)
    grouped = in_groups(values)
    count, pitch = grouped.shape
    rows = values.new_empty((count, format.code_bytes(pitch)), dtype=torch.uint8)
    groups = pitch // GROUP.value
    first_bad = new_report(values.device)
    programs = programs_for(count * groups, _CAST_GROUPS.value)
    overflow = _OVERFLOW_BITS[format.name]
    _cast(programs, grouped, dtype, count, groups, rows, format.number, overflow, first_bad)
    refuse_bad_row(first_bad, values, format, first_row)
    return rows[:, : format.stride(values.shape[1])].contiguous()


@kernel(4)
def _cast(
    source: Pointer,
    dtype: tl.int64,
    count: tl.int64,
    groups_per_row: tl.int64,
    out: Pointer,
    format: tl.int64,
    overflow_bits: tl.int64,
    first_bad: Pointer,
) -> None:
    rows, groups = places(tl.program_id(0), groups_per_row, _CAST_GROUPS)
    index = ((rows * groups_per_row + groups) * GROUP)[:, None] + tl.arange(0, GROUP)[None, :]
    live = (rows < count)[:, None]
    values = load_values(source, dtype, index, live)
    store_values(out, format, index, values, live, GROUP)
    report(first_bad, rows, tl.max(magnitude_bits(values), 1) >= overflow_bits.to(tl.int32))


@device_function
def _load_tile(
    source: tl.tensor,
    dtype: tl.tensor,
    dim: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    pitch = (dim + GROUP - 1) // GROUP * GROUP
    index = (rows * pitch)[:, None] + columns
    return load_values(source, dtype, index, live[:, None] & (columns < pitch))


@device_function
def _pack(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Joins neighbours until they fill a byte."""
    for doubling in tl.static_range(2):
        if BITS << doubling < 8:
            low, high = tl.split(tl.reshape(codes, [codes.shape[0], codes.shape[1] // 2, 2]))
            codes = low | (high << (BITS << doubling))
    return codes


@kernel(
    4,
    {
        (name, tile): (CODECS[name].fit, CODECS[name].encode, each.bits, *tile)
        for name, each in formats.FORMATS.items()
        for tile in (_NARROW, _WIDE)
        if each.kind != "plain"
    },
)
def _encode_rows(
    source: Pointer,
    dtype: tl.int64,
    count: tl.int64,
    dim: tl.int64,
    largest: tl.int64,
    fraction_bits: tl.int64,
    lowest_power: tl.int64,
    max_abs_bits: tl.int64,
    headers: Pointer,
    header_stride: tl.int64,
    out: Pointer,
    out_stride: tl.int64,
    out_groups: tl.int64,
    first_row: tl.int64,
    stochastic: tl.int64,
    key_low: tl.int64,
    key_high: tl.int64,
    first_bad: Pointer,
    FIT: tl.constexpr,
    ENCODE: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Two passes over a few rows: their range, then their codes. The second reads from cache."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < count
    limits = largest, fraction_bits, lowest_power
    tile_columns = tl.arange(0, COLUMNS)[None, :].to(tl.int64)

    lows = tl.full([ROWS, COLUMNS], float("inf"), tl.float32)
    highs = tl.full([ROWS, COLUMNS], float("-inf"), tl.float32)
    for tile in range((dim + COLUMNS - 1) // COLUMNS):
        columns = tile * COLUMNS + tile_columns
        values = _load_tile(source, dtype, dim, rows, live, columns)
        lows = tl.where(columns < dim, tl.minimum(lows, values), lows)
        highs = tl.where(columns < dim, tl.maximum(highs, values, tl.PropagateNan.ALL), highs)
    # A reduction would pass over NaN.
    highs = tl.where(highs == highs, highs, float("inf"))
    lowest, highest = tl.min(lows, 1, keep_dims=True), tl.max(highs, 1, keep_dims=True)

    grid = FIT(lowest, highest, max_abs_bits, limits)
    worst = tl.maximum(magnitude_bits(lowest), magnitude_bits(highest))
    worst = tl.maximum(worst, magnitude_bits(grid[0]))
    report(first_bad, rows[:, None], live[:, None] & (worst >= INFINITY_BITS))
    header = grid[1].to(tl.int32, bitcast=True).to(tl.int64) << 32
    header |= grid[0].to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(int64s(headers) + (rows * (header_stride // 8))[:, None], header, live[:, None])

    for tile in range((out_groups * GROUP + COLUMNS - 1) // COLUMNS):
        columns = tile * COLUMNS + tile_columns
        values = _load_tile(source, dtype, dim, rows, live, columns)
        elements = ((first_row + rows) * dim)[:, None] + columns
        codes = ENCODE(values, grid, limits, stochastic, elements, key_low, key_high)
        codes = _pack(tl.where(columns < dim, codes, 0), BITS)
        BYTES: tl.constexpr = COLUMNS * BITS // 8
        GROUP_BYTES: tl.constexpr = GROUP * BITS // 8
        within = tile * BYTES + tl.arange(0, BYTES)[None, :].to(tl.int64)
        targets = typed(out, (rows * out_stride)[:, None] + within, tl.int8, GROUP_BYTES)
        tl.store(targets, codes.to(tl.int8), live[:, None] & (within < out_groups * GROUP_BYTES))
