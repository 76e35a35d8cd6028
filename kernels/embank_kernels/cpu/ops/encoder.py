"""Quantizes to any format with a scale: as rows with a header, or as codes beside their scales."""

import math
from typing import NamedTuple

import numpy as np

from embank_kernels import checks
from embank_kernels.cpu.arrays import Array, plain_format
from embank_kernels.cpu.codecs import for_codec
from embank_kernels.cpu.codecs.base import ScaledCodec
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.cpu.ops.draws import SPARE_DRAWS, fill_draws
from embank_kernels.cpu.ops.groups import GROUP, as_fp32, load_filled, measure_rows, sweep
from embank_kernels.cpu.vectors.access import load, prefetch_line, scratch, store
from embank_kernels.cpu.vectors.flow import branch, loop
from embank_kernels.cpu.vectors.values import (
    F32,
    I16,
    I64,
    LANES,
    Flag,
    Float,
    Int,
    Value,
    vectorized,
)
from embank_kernels.formats import FP32, HEADER_BYTES, RowFormat
from embank_kernels.seeds import generator_key

ALL_ENCODED = -1  # What a kernel returns, or else the first row of a group that it refuses.


class Scales(NamedTuple):
    """The scales of FP8 codes that have no header."""

    array: Array | None
    row_stride: int  # In bytes; 0 if all rows share their scales.
    by_column: bool
    to_fit: bool  # Whether the encoder computes and stores a scale for each row, or reads them.
    max_abs: float


_IN_HEADERS = Scales(None, 0, by_column=False, to_fit=True, max_abs=FP32.largest)


def encode_rows(
    values: Array,
    format: RowFormat,
    seed: int | None,
    first_row: int,
    out: Array,
    scales: Scales = _IN_HEADERS,
) -> None:
    dtype, (count, dim) = plain_format("values", values), values.shape
    size = min(count, GROUP) * dim
    wide = None if dtype is FP32 else np.empty(size + LANES, np.float32)
    draws = None if seed is None else np.empty(size + SPARE_DRAWS, np.uint16)
    key = (0, 0) if seed is None else generator_key(int(seed))
    source = values, dtype.number, values.itemsize, count, dim, first_row, wide
    target = None, format.number, out, out.shape[1], out.shape[1]
    refused = encode_groups(*source, draws, key[0], key[1], *scales, *target)
    if refused != ALL_ENCODED:
        raise refusal(values, refused, format, first_row)


def refusal(values: Array, group: int, format: RowFormat, first_row: int) -> ValueError:
    """The error for the first bad row from `group` on."""
    with np.errstate(all="ignore"):
        rows = values[group : group + GROUP].astype(np.float32)
        finite = np.asarray(np.isfinite(rows).all(axis=1))
        fits = np.isfinite(np.ptp(rows, axis=1)) if format.kind == "affine" else finite
    row = 0 if format.kind == "plain" else int(np.argmin(finite & fits))
    number = first_row + group + row
    return checks.out_of_range(number, format) if finite[row] else checks.not_finite(number)


def load_scales(
    scales: Value, by_column: Value, column: Value, lanes: int, count: Value | None
) -> Value:
    """The scales of one row, from `column` on."""
    return branch(
        by_column,
        lambda: load_filled(scales + column * 4, lanes, count, 1),
        lambda: load(scales, F32, lanes=0).spread(lanes),
    )


@vectorized
def _encode_group(
    source: Int,
    rows: Int,
    dim: Int,
    upcoming: Int,
    value_bytes: Int,
    draws: Int,
    scales: Int,
    scale_stride: Int,
    by_column: Flag,
    to_fit: Flag,
    max_abs: Float,
    biases: Int,
    number: Int,
    out: Int,
    stride: Int,
    room: Int,
) -> Flag:
    """Returns whether the format can hold every row."""
    low, high, finite = measure_rows(source, rows, dim, upcoming, value_bytes)
    header = (scales * 0 + HEADER_BYTES).where(scales.equals(0), 0)

    def encode_group(codec: ScaledCodec) -> Value:
        fitted = codec.fit(low, high, max_abs)
        fields = [scratch(source, 4 * GROUP) for _ in fitted]
        for field, numbers in zip(fields, fitted, strict=True):
            store(field, numbers)

        def encode_row(row: Value, stochastic: bool) -> list[Value]:
            scale, bias, *rest = (load(field + row * 4, F32, lanes=0) for field in fields)
            target, own_scales = out + row * stride, scales + row * scale_stride

            def store_header() -> None:
                store(target + stride - 8, row.constant(I64, 0))  # The row's padding.
                store(target, scale)
                store(target + 4, bias)

            def step(column: Value, lanes: int, count: Value | None, _: list[Value]) -> list[Value]:
                i, at, grid = row * dim + column, header + column * bits // 8, [scale, bias, *rest]
                if codec.format.kind == "fp8":  # Its scales may be given.
                    grid[0] = branch(
                        to_fit,
                        lambda: scale.spread(lanes),
                        lambda: load_scales(own_scales, by_column, column, lanes, count),
                    )
                prefetch_line(target + at + stride * GROUP, to_write=True)
                values = load_filled(source + i * 4, lanes, count, bias)
                own_draws = load(draws + i * 2, I16, lanes) if stochastic else None
                store(target + at, codec.encode(values, grid, own_draws), count and room - at)
                return []

            def store_scale() -> None:
                branch(to_fit, lambda: store(own_scales, scale), lambda: None)
                if codec.format.kind == "affine":
                    store(biases + row * scale_stride, bias)

            branch(header > 0, store_header, store_scale)
            ahead = upcoming + ((row + GROUP) * dim * value_bytes >> 1)
            return sweep(dim, ahead, value_bytes, [], step)

        bits = codec.format.bits
        branch(
            draws.equals(0),
            lambda: loop(0, rows, [], lambda row, _: encode_row(row, stochastic=False)),
            lambda: loop(0, rows, [], lambda row, _: encode_row(row, stochastic=True)),
        )
        return (fitted[0] < math.inf).reduce(Value.__and__)

    return branch(finite, lambda: for_codec(number, ScaledCodec, encode_group), lambda: finite)


@EntryPoint
def encode_groups(
    values: Address,
    dtype: int,
    value_bytes: int,
    count: int,
    dim: int,
    first_row: int,
    wide: Address,
    draw_scratch: Address,
    key_low: int,
    key_high: int,
    scales: Address,
    scale_stride: int,
    by_column: bool,
    to_fit: bool,
    max_abs: float,
    biases: Address,
    format: int,
    out: Address,
    stride: int,
    room: int,
) -> int:
    """Without `scales`, each row gets a header. `biases` lie as `scales` do, and `room` is how many
    bytes of each row of `out` may be written."""
    draws = 0
    for group in range(0, count, GROUP):
        rows, start = min(count - group, GROUP), values + group * dim * value_bytes
        if draw_scratch != 0:
            element = (first_row + group) * dim
            draws = fill_draws(draw_scratch, element, rows * dim, key_low, key_high)
        upcoming = start + GROUP * dim * value_bytes
        source = as_fp32(start, dtype, rows * dim, wide), rows, dim, upcoming, value_bytes, draws
        scaled_by = scales + group * scale_stride, scale_stride, by_column, to_fit, max_abs
        target = biases + group * scale_stride, format, out + group * stride, stride, room
        if not _encode_group(*(source + scaled_by + target)):
            return group
    return ALL_ENCODED
