"""FP8 tensors with their scales beside them: one for each row, each column or the whole tensor."""

import numpy as np
import torch
import triton.language as tl

from embank_kernels import checks
from embank_kernels.backend import Scaling
from embank_kernels.formats import FORMATS, RowFormat
from embank_kernels.gpu.codecs import READERS, code_limits
from embank_kernels.gpu.codecs.fp8 import encode, fit
from embank_kernels.gpu.codecs.scales import rounding_arguments
from embank_kernels.gpu.indexing import places
from embank_kernels.gpu.launching.calls import Call, mark
from embank_kernels.gpu.launching.jit import Pointer, device_function, kernel, programs_for
from embank_kernels.gpu.quantizing import (
    BAD_VALUES,
    Matrix,
    encode_rows,
    max_abs_bits,
    refuse_bad_row,
)
from embank_kernels.gpu.values import (
    GROUP,
    INFINITY_BITS,
    check_dtype,
    format_number,
    in_groups,
    load_values,
    magnitude_bits,
    store_values,
    trimmed,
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
    count, dim = values.shape
    pitch = programs_for(dim, GROUP.value) * GROUP.value
    codes = values.new_empty((count, pitch), dtype=getattr(torch, format.dtype))
    # Scales by column are read in groups.
    width = 1 if scale_shape[1] == 1 else pitch
    used = values.new_empty((scale_shape[0], width), dtype=torch.float32)
    if scale is None and scaling == "row":
        headers, rows = Matrix(used.data_ptr(), 4, 4), Matrix(codes.data_ptr(), pitch, pitch)
        encode_rows(values, format, headers, rows, seed, max_abs=max_abs)
        return trimmed(codes, dim), used

    call, grouped = Call(values), in_groups(values)
    report = call.report(BAD_VALUES if scale is None else f"{BAD_VALUES}, or a bad scale")
    if scale is None:
        _fit(call, grouped, format, max_abs, used)
    else:
        check_dtype("scale", scale, ("float32",))
        programs = programs_for(scale.numel(), _SCALES.value)
        call.launch(_copy_scales, programs, scale, scale.numel(), used, report)
    call.launch(
        _encode,
        programs_for(codes.numel(), GROUP.value * _GROUPS.value),
        grouped,
        format_number("values", values),
        count,
        dim,
        used,
        int(scale_shape[0] != 1),
        int(width != 1),
        *code_limits(format),
        codes,
        *rounding_arguments(seed),
        report,
    )
    call.check(lambda: _refuse(values, format, scale))
    return trimmed(codes, dim), trimmed(used, scale_shape[1])


def from_fp8(codes: torch.Tensor, scale: torch.Tensor, dtype: RowFormat) -> torch.Tensor:
    checks.check_from_fp8(codes.shape, scale.shape, dtype)
    check_dtype("codes", codes, checks.FP8_DTYPES)
    check_dtype("scale", scale, ("float32",))
    call, (count, dim), grouped = Call(codes), codes.shape, in_groups(codes.view(torch.uint8))
    out = codes.new_empty(grouped.shape, dtype=getattr(torch, dtype.dtype))
    by_column = scale.shape[1] != 1
    call.launch(
        _decode,
        programs_for(grouped.numel(), GROUP.value * _GROUPS.value),
        grouped,
        count,
        dim,
        in_groups(scale) if by_column else scale,
        int(scale.shape[0] != 1),
        int(by_column),
        out,
        dtype.number,
        variant=str(codes.dtype),
    )
    call.run()
    return trimmed(out, dim)


def _refuse(values: torch.Tensor, format: RowFormat, scale: torch.Tensor | None) -> None:
    if scale is not None:
        for bad in scale[~((scale > 0) & scale.isfinite())][:1].tolist():
            raise checks.bad_scale(bad)
    refuse_bad_row(values, format)


def _fit(
    call: Call, grouped: torch.Tensor, format: RowFormat, max_abs: float | None, out: torch.Tensor
) -> None:
    """Finds the scale of each column, or the one scale of all values."""
    size, scales, dtype = grouped.numel(), out.numel(), format_number("values", grouped)
    pitch = max(scales, GROUP.value)
    width = pitch * max(1, _STRIP.value // pitch)
    strips = programs_for(width, _STRIP.value)
    steps = programs_for(size, width * _ROWS_IN_FLIGHT.value)
    rounds = max(1, programs_for(strips * steps, _MAX_PEAK_PROGRAMS))
    call.upload(np.zeros(scales, np.float32), out.data_ptr())
    programs = strips * programs_for(steps, rounds)
    call.launch(_find_peaks, programs, grouped, dtype, size, pitch, width, rounds, scales, out)
    programs = programs_for(scales, _SCALES.value)
    call.launch(_peaks_to_scales, programs, out, scales, int(format.largest), max_abs_bits(max_abs))


@kernel(4)
def _find_peaks(
    source: Pointer,
    value_format: tl.int64,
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
        found = tl.maximum(found, magnitude_bits(load_values(source, value_format, index, inside)))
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


@kernel(4)
def _copy_scales(scales: Pointer, count: tl.int64, out: Pointer, report: Pointer) -> None:
    """Marks the report unless they are positive and finite."""
    index = tl.program_id(0).to(tl.int64) * _SCALES + tl.arange(0, _SCALES)
    bits = tl.load(scales.to(tl.pointer_type(tl.int32)) + index, index < count, other=1)
    tl.store(out.to(tl.pointer_type(tl.int32)) + index, bits, index < count)
    mark(report, (bits <= 0) | (bits >= INFINITY_BITS))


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
    value_format: tl.int64,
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
    report: Pointer,
) -> None:
    rows, columns, index, live, scale = _scaled_tile(count, dim, scales, by_row, by_column)
    values = load_values(source, value_format, index, live)
    elements = (rows * dim)[:, None] + columns
    limits = largest, fraction_bits, lowest_power
    codes = encode(values, (scale,), limits, stochastic, elements, key_low, key_high)
    tl.store(typed(out, index, tl.int8, GROUP), codes.to(tl.int8), live)
    mark(report, tl.max(magnitude_bits(values), 1) >= INFINITY_BITS)


@kernel(4, {f"torch.{f.dtype}": READERS[f.name][:2] for f in FORMATS.values() if f.kind == "fp8"})
def _decode(
    source: Pointer,
    count: tl.int64,
    dim: tl.int64,
    scales: Pointer,
    by_row: tl.int64,
    by_column: tl.int64,
    out: Pointer,
    value_format: tl.int64,
    DECODE: tl.constexpr,
    FACTOR: tl.constexpr,
) -> None:
    _, _, index, live, scale = _scaled_tile(count, dim, scales, by_row, by_column)
    codes = tl.load(typed(source, index, tl.int8, GROUP), live, other=0).to(tl.int32)
    values = DECODE(codes, tl.full(codes.shape, 0, tl.int32), BITS=8, KEEP_NAN=True) * FACTOR
    store_values(out, value_format, index, values * scale, live, GROUP)
