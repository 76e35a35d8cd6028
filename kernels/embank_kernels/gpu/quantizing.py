"""Quantizing with a scale for each row, and the cast to plain rows."""

import struct
from typing import NamedTuple

import torch
import triton.language as tl

from embank_kernels import checks, formats
from embank_kernels.formats import HEADER_BYTES, RowFormat
from embank_kernels.gpu.codecs import CODECS, code_limits
from embank_kernels.gpu.codecs.scales import rounding_arguments
from embank_kernels.gpu.indexing import int64s, places
from embank_kernels.gpu.launching.calls import Call, mark
from embank_kernels.gpu.launching.jit import Pointer, device_function, kernel, programs_for
from embank_kernels.gpu.values import (
    GROUP,
    INFINITY_BITS,
    format_number,
    in_groups,
    load_values,
    magnitude_bits,
    store_values,
    trimmed,
    typed,
)

# The rows and columns that a program reads at once: one shape for embeddings, and one for
# activations, which have too few rows to fill a GPU with the first.
_NARROW, _WIDE = (16, 64), (2, 1024)
_CAST_GROUPS = tl.constexpr(512)
# The least magnitude that each plain format rounds to infinity, as fp32 bits.
_OVERFLOW_BITS = {"fp32": INFINITY_BITS.value, "fp16": 0x477FF000, "bf16": 0x7F7F8000}


BAD_VALUES = "a conversion got NaN, infinity or a value beyond the range of its format"


class Matrix(NamedTuple):
    """Rows of bytes on the device."""

    address: int
    stride: int
    row_bytes: int


def quantize_rows(
    values: torch.Tensor, format: RowFormat, seed: int | None = None, first_row: int = 0
) -> torch.Tensor:
    checks.check_quantize_rows(values.shape, format, seed, first_row)
    if format.kind == "plain":
        return _cast_rows(values, format, first_row)
    count, dim = values.shape
    stride = format.stride(dim)
    rows = values.new_empty((count, stride), dtype=torch.uint8)
    headers = Matrix(rows.data_ptr(), stride, HEADER_BYTES)
    codes = Matrix(headers.address + HEADER_BYTES, stride, stride - HEADER_BYTES)
    encode_rows(values, format, headers, codes, seed, first_row=first_row)
    return rows


def encode_rows(
    values: torch.Tensor,
    format: RowFormat,
    headers: Matrix,
    codes: Matrix,
    seed: int | None,
    first_row: int = 0,
    max_abs: float | None = None,
) -> None:
    """A row of `headers` gets the scale and, if it has room, the bias. A row of `codes` is a whole
    number of groups wide."""
    call, dtype, (count, dim) = Call(values), format_number("values", values), values.shape
    tile = _WIDE if dim >= _WIDE[1] else _NARROW
    call.launch(
        _encode_rows,
        programs_for(count, tile[0]),
        in_groups(values),
        dtype,
        count,
        dim,
        *code_limits(format),
        max_abs_bits(max_abs),
        headers.address,
        headers.stride,
        headers.row_bytes,
        codes.address,
        codes.stride,
        codes.row_bytes * 8 // format.bits // GROUP.value,
        first_row,
        *rounding_arguments(seed),
        call.report(BAD_VALUES),
        variant=(format.name, tile),
    )
    call.check(lambda: refuse_bad_row(values, format, first_row))


def max_abs_bits(max_abs: float | None) -> int:
    bound = formats.FP32.largest if max_abs is None else max_abs
    return int.from_bytes(struct.pack("<f", bound), "little")


def refuse_bad_row(values: torch.Tensor, format: RowFormat, first_row: int = 0) -> None:
    """Raises for the first row that `format` cannot hold."""
    ends = torch.stack(values.aminmax(dim=1), dim=1).float()
    is_finite = fits = ends.isfinite().all(1)
    if format.kind == "plain":
        fits = ends.to(getattr(torch, format.dtype)).isfinite().all(1)
    elif format.kind == "affine":
        fits = (ends[:, 1] - ends[:, 0]).isfinite()
    for (row,) in (~fits).nonzero()[:1].tolist():
        if is_finite[row]:
            raise checks.out_of_range(first_row + row, format)
        raise checks.not_finite(first_row + row)


def _cast_rows(values: torch.Tensor, format: RowFormat, first_row: int) -> torch.Tensor:
    call, dtype, grouped = Call(values), format_number("values", values), in_groups(values)
    count, pitch = grouped.shape
    rows = values.new_empty((count, format.code_bytes(pitch)), dtype=torch.uint8)
    groups, report = pitch // GROUP.value, call.report(BAD_VALUES)
    programs = programs_for(count * groups, _CAST_GROUPS.value)
    overflow = _OVERFLOW_BITS[format.name]
    call.launch(
        _cast, programs, grouped, dtype, count, groups, rows, format.number, overflow, report
    )
    call.check(lambda: refuse_bad_row(values, format, first_row))
    return trimmed(rows, format.stride(values.shape[1]))


@kernel(4)
def _cast(
    source: Pointer,
    value_format: tl.int64,
    count: tl.int64,
    groups_per_row: tl.int64,
    out: Pointer,
    format: tl.int64,
    overflow_bits: tl.int64,
    report: Pointer,
) -> None:
    rows, groups = places(tl.program_id(0), groups_per_row, _CAST_GROUPS)
    index = ((rows * groups_per_row + groups) * GROUP)[:, None] + tl.arange(0, GROUP)[None, :]
    live = (rows < count)[:, None]
    values = load_values(source, value_format, index, live)
    store_values(out, format, index, values, live, GROUP)
    mark(report, tl.max(magnitude_bits(values), 1) >= overflow_bits.to(tl.int32))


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
def widen(lows: tl.tensor, highs: tl.tensor, values: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """The least and the greatest value that each place of a tile has had so far."""
    lows = tl.where(inside, tl.minimum(lows, values), lows)
    return lows, tl.where(inside, tl.maximum(highs, values, tl.PropagateNan.ALL), highs)


@device_function
def fit_rows(
    lows: tl.tensor, highs: tl.tensor, max_abs_bits: tl.tensor, limits: tl.tuple, FIT: tl.constexpr
) -> tl.tuple:
    """The grid of each row of a tile, and whether the row has values that no code stands for."""
    highs = tl.where(highs == highs, highs, float("inf"))  # A reduction would pass over NaN.
    lowest, highest = tl.min(lows, 1, keep_dims=True), tl.max(highs, 1, keep_dims=True)
    grid = FIT(lowest, highest, max_abs_bits, limits)
    worst = tl.maximum(magnitude_bits(lowest), magnitude_bits(highest))
    return grid, tl.maximum(worst, magnitude_bits(grid[0])) >= INFINITY_BITS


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
    value_format: tl.int64,
    count: tl.int64,
    dim: tl.int64,
    largest: tl.int64,
    fraction_bits: tl.int64,
    lowest_power: tl.int64,
    max_abs_bits: tl.int64,
    headers: Pointer,
    header_stride: tl.int64,
    header_bytes: tl.int64,
    out: Pointer,
    out_stride: tl.int64,
    out_groups: tl.int64,
    first_row: tl.int64,
    stochastic: tl.int64,
    key_low: tl.int64,
    key_high: tl.int64,
    report: Pointer,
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
        values = _load_tile(source, value_format, dim, rows, live, columns)
        lows, highs = widen(lows, highs, values, columns < dim)
    grid, is_bad = fit_rows(lows, highs, max_abs_bits, limits, FIT)
    mark(report, live[:, None] & is_bad)
    scales = headers.to(tl.pointer_type(tl.float32)) + (rows * (header_stride // 4))[:, None]
    if header_bytes == 4:
        tl.store(scales, grid[0], live[:, None])
    else:
        header = grid[1].to(tl.int32, bitcast=True).to(tl.int64) << 32
        header |= grid[0].to(tl.uint32, bitcast=True).to(tl.int64)
        tl.store(int64s(scales), header, live[:, None])

    for tile in range((out_groups * GROUP + COLUMNS - 1) // COLUMNS):
        columns = tile * COLUMNS + tile_columns
        values = _load_tile(source, value_format, dim, rows, live, columns)
        elements = ((first_row + rows) * dim)[:, None] + columns
        codes = ENCODE(values, grid, limits, stochastic, elements, key_low, key_high)
        codes = _pack(tl.where(columns < dim, codes, 0), BITS)
        BYTES: tl.constexpr = COLUMNS * BITS // 8
        GROUP_BYTES: tl.constexpr = GROUP * BITS // 8
        within = tile * BYTES + tl.arange(0, BYTES)[None, :].to(tl.int64)
        targets = typed(out, (rows * out_stride)[:, None] + within, tl.int8, GROUP_BYTES)
        tl.store(targets, codes.to(tl.int8), live[:, None] & (within < out_groups * GROUP_BYTES))
