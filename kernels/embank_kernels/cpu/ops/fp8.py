"""FP8 codes, with a scale for each row, each column or the whole tensor."""

import numpy as np

from embank_kernels import checks
from embank_kernels.backend import Scaling
from embank_kernels.cpu.arrays import DTYPES, Array, contiguous, fp8_format, output, plain_format
from embank_kernels.cpu.codecs import for_codec, load_values, store_values
from embank_kernels.cpu.codecs.fp8 import Fp8Codec
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.cpu.ops.encoder import Scales, encode_rows, load_scales
from embank_kernels.cpu.vectors.access import load, store
from embank_kernels.cpu.vectors.values import F32, I8, LANES, Flag, Float, Int, Value, vectorized
from embank_kernels.formats import FP32, RowFormat


def to_fp8(
    values: Array,
    format: RowFormat,
    scaling: Scaling,
    scale: Array | None = None,
    max_abs: float | None = None,
    seed: int | None = None,
    out: tuple[Array | None, Array | None] = (None, None),
) -> tuple[Array, Array]:
    given_shape = None if scale is None else scale.shape
    shape = checks.check_to_fp8(values.shape, format, scaling, given_shape, max_abs, seed)
    dtype, values = plain_format("values", values), np.ascontiguousarray(values)
    bound = FP32.largest if max_abs is None else max_abs
    codes = output(out[0], values.shape, DTYPES[format.name])
    scales = output(out[1], shape, np.float32)
    if scale is not None:
        scales[:] = contiguous("scale", scale, "float32")
        if not (usable := np.isfinite(scales) & (scales > 0)).all():
            raise checks.bad_scale(float(scales.flat[np.argmin(usable)]))
    elif scaling != "row":
        width = shape[1]
        source = values, dtype.number, values.itemsize, values.size
        peaks = np.zeros(width + LANES, np.float32)
        _fit_columns(*source, width, bound, format.number, peaks, scales)

    by_row = scaling == "row"
    scaled_by = Scales(scales, 4 * by_row, scaling == "column", by_row and scale is None, bound)
    encode_rows(values, format, seed, 0, codes, scaled_by)
    return codes, scales


def from_fp8(codes: Array, scale: Array, dtype: RowFormat, out: Array | None = None) -> Array:
    checks.check_from_fp8(codes.shape, scale.shape, dtype)
    format = fp8_format(codes)
    scaled_by = contiguous("scale", scale, "float32"), 4 * (len(scale) > 1), scale.shape[1] > 1
    out = output(out, codes.shape, DTYPES[dtype.name])
    source = np.ascontiguousarray(codes), format.number, len(codes), codes.shape[1]
    _decode_rows(*source, *scaled_by, out, dtype.number, out.itemsize)
    return out


@vectorized
def _raise_peaks(peaks: Int, dtype: Int, source: Int, count: Int) -> None:
    store(peaks, load(peaks, F32).max(abs(load_values(dtype, source, count))))


@vectorized
def _store_scales(peaks: Int, width: Int, bound: Float, number: Int, out: Int, n: Int) -> None:
    magnitudes = load(peaks, F32)
    magnitudes = magnitudes.where(width > 1, magnitudes.reduce(Value.max))
    scales = for_codec(number, Fp8Codec, lambda codec: codec.fit(magnitudes, magnitudes, bound)[0])
    store(out, scales, n)


@EntryPoint
def _fit_columns(
    values: Address,
    dtype: int,
    value_bytes: int,
    size: int,
    width: int,
    bound: float,
    format: int,
    peaks: Address,
    scales: Address,
) -> None:
    """Fits `width` scales: one for each column, or one for all values. `peaks` starts at zero."""
    step = width if width > 1 else LANES
    for start in range(0, size, step):
        end = min(start + step, size)
        for i in range(start, end, LANES):
            _raise_peaks(peaks + 4 * (i - start), dtype, values + i * value_bytes, end - i)
    for column in range(0, width, LANES):
        at = 4 * column
        _store_scales(peaks + at, width, bound, format, scales + at, width - column)


@vectorized
def _decode_vector(
    source: Int,
    number: Int,
    count: Int,
    scales: Int,
    by_column: Flag,
    column: Int,
    dtype: Int,
    out: Int,
) -> None:
    packed = load(source, I8, LANES, count)
    values = for_codec(number, Fp8Codec, lambda codec: codec.decode(packed) * codec.factor)
    scale = load_scales(scales, by_column, column, LANES, count)
    store_values(dtype, out, values * scale, count)


@EntryPoint
def _decode_rows(
    codes: Address,
    format: int,
    count: int,
    dim: int,
    scales: Address,
    scale_stride: int,
    by_column: bool,
    out: Address,
    dtype: int,
    out_bytes: int,
) -> None:
    for row in range(count):
        scale = scales + row * scale_stride
        for column in range(0, dim, LANES):
            i = row * dim + column
            target = out + i * out_bytes
            _decode_vector(codes + i, format, dim - column, scale, by_column, column, dtype, target)
