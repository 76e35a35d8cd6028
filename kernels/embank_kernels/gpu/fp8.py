"""FP8 tensors with their scales beside them: one for each row, each column or the whole tensor."""

import torch
import triton.language as tl

from embank_kernels import checks
from embank_kernels.backend import Scaling
from embank_kernels.formats import FORMATS, HEADER_BYTES, RowFormat
from embank_kernels.gpu.codecs import READERS, code_limits
from embank_kernels.gpu.codecs.fp8 import encode, fit
from embank_kernels.gpu.codecs.scales import rounding_arguments
from embank_kernels.gpu.indexing import new_report, places, report
from embank_kernels.gpu.jit import Pointer, device_function, kernel, programs_for
from embank_kernels.gpu.quantizing import encode_rows, max_abs_bits, refuse_bad_row
from embank_kernels.gpu.values import (
    GROUP,
    INFINITY_BITS,
    check_dtype,
    format_number,
    in_groups,
    load_values,
    magnitude_bits,
    store_values,
    typed,
)

_GROUPS = tl.constexpr(512)
_SCALES = tl.constexpr(128)
# In the search for the largest magnitudes, a thread has four groups on their way: 64 bytes of fp32.
_STRIP, _ROWS_IN_FLIGHT = tl.constexpr(512), tl.constexpr(4)
_MAX_PEAK_PROGRAMS = 2048  # Each ends in atomic operations, on the same few addresses.


def to_fp8(
    values: torch.Tensor,
    format: RowFormat,
    scaling: Scaling,
    scale: torch.Tensor | None = None,
    max_abs: float | None = None,
    seed: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    given_shape = None if scale is None else scale.shape
    scale_shape = checks.check_to_fp8(values.shape, format, scaling, given_shape, max_abs, seed)
    dtype = format_number("values", values)
    count, dim = values.shape
    groups = programs_for(dim, GROUP.value)
    codes = values.new_empty((count, groups * GROUP.value), dtype=torch.uint8)
    if scale is None and scaling == "row":
        headers = codes.new_empty((count, HEADER_BYTES))
        encode_rows(values, format, headers, codes, seed, max_abs=max_abs)
        scale = headers.view(torch.float32)[:, :1].clone(memory_format=torch.contiguous_format)
    else:
        grouped = in_groups(values)
        scale = _fit(grouped, format, scale_shape, max_abs) if scale is None else _checked(scale)
        first_bad = new_report(values.device)
        _encode(
            programs_for(count * groups, _GROUPS.value),
            grouped,
            dtype,
            count,
            dim,
            *_scale_arguments(scale),
            *code_limits(format),
            codes,
            *rounding_arguments(seed),
            first_bad,
        )
        refuse_bad_row(first_bad, values, format)
    return _trimmed(codes, dim).view(getattr(torch, format.dtype)), scale


def from_fp8(codes: torch.Tensor, scale: torch.Tensor, dtype: RowFormat) -> torch.Tensor:
    checks.check_from_fp8(codes.shape, scale.shape, dtype)
    check_dtype("codes", codes, checks.FP8_DTYPES)
    check_dtype("scale", scale, ("float32",))
    count, dim = codes.shape
    grouped = in_groups(codes.view(torch.uint8))
    out = codes.new_empty(grouped.shape, dtype=getattr(torch, dtype.dtype))
    programs = programs_for(grouped.numel(), GROUP.value * _GROUPS.value)
    source = grouped, count, dim, *_scale_arguments(scale)
    _decode(programs, *source, out, format_number("out", out), variant=str(codes.dtype))
    return _trimmed(out, dim)


def _trimmed(matrix: torch.Tensor, dim: int) -> torch.Tensor:
    if matrix.shape[1] == dim:
        return matrix
    return matrix[:, :dim].clone(memory_format=torch.contiguous_format)


def _checked(scale: torch.Tensor) -> torch.Tensor:
    check_dtype("scale", scale, ("float32",))
    bad = scale[~((scale > 0) & scale.isfinite())]
    if len(bad):
        raise checks.bad_scale(float(bad[0]))
    return scale.clone()


def _fit(
    grouped: torch.Tensor, format: RowFormat, shape: tuple[int, int], max_abs: float | None
) -> torch.Tensor:
    """The scale of each column, or the one scale of all values."""
    scale, size = grouped.new_zeros(shape, dtype=torch.float32), grouped.numel()
    pitch = GROUP.value if shape[1] == 1 else grouped.shape[1]
    width = pitch * max(1, _STRIP.value // pitch)
    strips, steps = (
        programs_for(width, _STRIP.value),
        programs_for(size, width * _ROWS_IN_FLIGHT.value),
    )
    rounds = max(1, programs_for(strips * steps, _MAX_PEAK_PROGRAMS))
    source = grouped, format_number("values", grouped), size, pitch, width
    _find_peaks(strips * programs_for(steps, rounds), *source, rounds, shape[1], scale)
    programs = programs_for(shape[1], _SCALES.value)
    _peaks_to_scales(programs, scale, shape[1], int(format.largest), max_abs_bits(max_abs))
    return scale


def _scale_arguments(scale: torch.Tensor) -> tuple[torch.Tensor, int, int]:
    """A kernel's `scales`, `by_row` and `by_column`."""
    by_column = scale.shape[1] != 1
    return in_groups(scale) if by_column else scale, int(scale.shape[0] != 1), int(by_column)


@kernel(4)
def _find_peaks(
    source: Pointer,
    dtype: tl.int64,
    size: tl.int64,
    pitch: tl.int64,
    width: tl.int64,
    rounds: tl.int64,
    scales: tl.int64,
    peaks: Pointer,
) -> None:
    """Raises `scales` peaks, one a column or one in all, to the bits of the largest magnitudes.

    The values are read as rows `width` wide, a multiple of their own `pitch`, so that a thread
    stays in its columns and meets no other thread until the end.
    """
    strips = (width + _STRIP - 1) // _STRIP
    columns = tl.program_id(0) % strips * _STRIP + tl.arange(0, _STRIP)[None, :]
    first = tl.program_id(0) // strips * rounds * _ROWS_IN_FLIGHT
    found = tl.full([_ROWS_IN_FLIGHT, _STRIP], 0, tl.int32)
    for round in range(rounds):
        rows = first + round * _ROWS_IN_FLIGHT + tl.arange(0, _ROWS_IN_FLIGHT)[:, None]
        index = rows * (width // GROUP * GROUP) + columns
        inside = (columns < width // GROUP * GROUP) & (index < size // GROUP * GROUP)
        found = tl.maximum(found, magnitude_bits(load_values(source, dtype, index, inside)))
    targets = peaks.to(tl.pointer_type(tl.int32))
    if scales == 1:
        tl.atomic_max(targets, tl.max(found), sem="relaxed")
    else:
        own = columns % pitch
        tl.atomic_max(targets + own, tl.max(found, 0, keep_dims=True), own < scales, sem="relaxed")


@kernel(4)
def _peaks_to_scales(
    scales: Pointer, count: tl.int64, largest: tl.int64, max_abs_bits: tl.int64
) -> None:
    index = tl.program_id(0).to(tl.int64) * _SCALES + tl.arange(0, _SCALES)
    pointers = scales.to(tl.pointer_type(tl.float32)) + index
    peaks = tl.load(pointers, index < count, other=0.0)
    tl.store(pointers, fit(peaks, peaks, max_abs_bits, (largest,))[0], index < count)


@device_function
def _scaled_tile(
    count: tl.tensor, dim: tl.tensor, scales: tl.tensor, by_row: tl.tensor, by_column: tl.tensor
) -> tl.tuple:
    """This program's groups: their rows, columns and place in memory, their mask and scales."""
    groups_per_row = (dim + GROUP - 1) // GROUP
    rows, groups = places(tl.program_id(0), groups_per_row, _GROUPS)
    columns = (groups * GROUP)[:, None] + tl.arange(0, GROUP)[None, :]
    live = (rows < count)[:, None]
    if by_column != 0:
        scale = tl.load(typed(scales, columns, tl.float32, GROUP))
    else:
        pointers = scales.to(tl.pointer_type(tl.float32)) + rows * by_row
        scale = tl.broadcast_to(tl.load(pointers, rows < count, other=1.0)[:, None], columns.shape)
    return rows, columns, (rows * groups_per_row * GROUP)[:, None] + columns, live, scale


@kernel(4)
def _encode(
    source: Pointer,
    dtype: tl.int64,
    count: tl.int64,
    dim: tl.int64,
    scales: Pointer,
    by_row: tl.int64,
    by_column: tl.int64,
    largest: tl.int64,
    fraction_bits: tl.int64,
    lowest_power: tl.int64,
    out: Pointer,
    stochastic: tl.int64,
    key_low: tl.int64,
    key_high: tl.int64,
    first_bad: Pointer,
) -> None:
    rows, columns, index, live, scale = _scaled_tile(count, dim, scales, by_row, by_column)
    values = load_values(source, dtype, index, live)
    elements = (rows * dim)[:, None] + columns
    limits = largest, fraction_bits, lowest_power
    codes = encode(values, (scale,), limits, stochastic, elements, key_low, key_high)
    tl.store(typed(out, index, tl.int8, GROUP), codes.to(tl.int8), live)
    report(first_bad, rows, tl.max(magnitude_bits(values), 1) >= INFINITY_BITS)


@kernel(4, {f"torch.{f.dtype}": READERS[f.name][:2] for f in FORMATS.values() if f.kind == "fp8"})
def _decode(
    source: Pointer,
    count: tl.int64,
    dim: tl.int64,
    scales: Pointer,
    by_row: tl.int64,
    by_column: tl.int64,
    out: Pointer,
    dtype: tl.int64,
    DECODE: tl.constexpr,
    FACTOR: tl.constexpr,
) -> None:
    _, _, index, live, scale = _scaled_tile(count, dim, scales, by_row, by_column)
    codes = tl.load(typed(source, index, tl.int8, GROUP), live, other=0).to(tl.int32)
    values = DECODE(codes, tl.full(codes.shape, 0, tl.int32), BITS=8, KEEP_NAN=True) * FACTOR
    store_values(out, dtype, index, values * scale, live, GROUP)
