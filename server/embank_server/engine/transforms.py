"""Convert, Rebatch and Pad. Each describes its results first, and then writes them in place.

They run on the host's kernels on a GPU server too: the data arrives and leaves in host memory, and
the bytes are the same.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from embank.inputs.arrays import check_fits
from embank_kernels import checks, cpu
from embank_kernels.backend import Keep, Scaling, Side
from embank_kernels.cpu.arrays import DTYPES, Array
from embank_kernels.cpu.ops.bags import offsets_into
from embank_kernels.formats import FORMATS, RowFormat

_FP32 = DTYPES["fp32"]
_PLAIN = {DTYPES[name]: each for name, each in FORMATS.items() if each.kind == "plain"}
# Kernels take rows with their headers, and messages hold the parts apart. Rows change form this
# many bytes at a time, so that they are still in the cache.
_BLOCK_BYTES = 2**18


class Result(NamedTuple):
    """An array that is yet to be made."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int


class Transform(NamedTuple):
    """One operation with its inputs. `write` takes an array for each result, and fills them.

    Making one, or writing it, raises ValueError for inputs that do not fit together.
    """

    results: tuple[Result, ...]
    write: Callable[..., object]


def quantize(values: Array, format: RowFormat, seed: int | None) -> Transform:
    """To the codes of any format but FP8, and the scales and biases that it has."""
    rows, axes, dim = _as_rows(values)
    dtype, code_bytes = DTYPES[format.name], format.code_bytes(dim)

    def write(codes: Array, *header: Array) -> None:
        codes = codes.view(np.uint8).reshape(-1, code_bytes)
        for block in _blocks(len(rows), format.stride(dim)):
            packed = cpu.quantize_rows(rows[block], format, seed, block.start)
            codes[block] = packed[:, format.header_bytes : format.header_bytes + code_bytes]
            for position, column in enumerate(header):
                column.reshape(-1)[block] = packed.view(_FP32)[:, position]

    codes, column = (
        _result((*axes, code_bytes // dtype.itemsize), dtype),
        _result((*axes, 1), _FP32),
    )
    return Transform((codes, *[column] * format.header_values), write)


def to_fp8(
    values: Array,
    format: RowFormat,
    scaling: Scaling,
    scale: Array | None,
    max_abs: float | None,
    seed: int | None,
) -> Transform:
    """A given `scale` decides the scaling."""
    rows, axes, dim = _as_rows(values)
    if scale is not None:
        scaling, scale = _as_row_scale(scale, axes, dim, "scale")
    ones = (1,) * len(axes)
    scale_shape = {"row": (*axes, 1), "column": (*ones, dim), "tensor": (*ones, 1)}[scaling]

    def write(codes: Array, scales: Array) -> None:
        out = codes.reshape(-1, dim), scales.reshape(-1, scale_shape[-1])
        cpu.to_fp8(rows, format, scaling, scale, max_abs, seed, out)

    codes = _result(values.shape, DTYPES[format.name])
    return Transform((codes, _result(scale_shape, _FP32)), write)


def dequantize(
    format: RowFormat, dim: int, codes: Array, header: Sequence[Array], dtype: np.dtype[Any]
) -> Transform:
    """`header` has the scales and biases that the format has."""
    rows, axes, width = _as_rows(codes, "codes")
    if dim < 1 or width * codes.itemsize != format.code_bytes(dim):
        raise ValueError(
            f"codes has shape {list(codes.shape)}, which is not {format.name} of dim {dim}"
        )
    columns = []
    for name, given in zip(["scales", "biases"], header, strict=False):
        scaling, column = _as_row_scale(given, axes, dim, name)
        if scaling == "column" and format.kind != "fp8":
            raise ValueError(f"{name} has one for each column, which only FP8 allows")
        if np.count_nonzero(finite := np.isfinite(column)) < column.size:  # Quicker than `all`.
            raise ValueError(f"{name} holds {column[~finite][0]}")
        columns.append(column)

    def write(values: Array) -> None:
        values = values.reshape(-1, dim)
        if format.kind == "fp8":
            cpu.from_fp8(rows, columns[0], _PLAIN[dtype], values)
            check_fits(values)
            return
        for block in _blocks(len(rows), format.stride(dim)):
            codes = rows[block].view(np.uint8)
            packed = np.zeros((len(codes), format.stride(dim)), np.uint8)
            packed[:, format.header_bytes : format.header_bytes + codes.shape[1]] = codes
            for position, column in enumerate(columns):
                packed.view(_FP32)[:, position] = (
                    column[block, 0] if len(column) > 1 else column[:, 0]
                )
            cpu.dequantize_rows(packed, format, dim, _PLAIN[dtype], values[block])
            check_fits(values[block])

    return Transform((_result((*axes, dim), dtype),), write)


def rebatch(values: Array, lengths: Array, batch_sizes: list[int], broadcast: bool) -> Transform:
    features = checks.check_rebatch(values.shape, lengths.shape, batch_sizes, broadcast)
    entries = len(values)
    if broadcast and features:
        own_entries = np.diff(offsets_into("values", values, lengths)[::features])
        # Floats cannot wrap, and are exact far beyond the largest reply.
        entries = int(own_entries.astype(np.float64) @ np.array(batch_sizes, np.float64))

    def write(moved: Array, new_lengths: Array) -> None:
        cpu.rebatch(values, lengths, batch_sizes, broadcast, out=(moved, new_lengths))

    moved = _result((entries, *values.shape[1:]), values.dtype)
    return Transform((moved, _result((features * sum(batch_sizes),), lengths.dtype)), write)


def pad(
    values: Array, lengths: Array, max_length: int, pad_bytes: bytes, keep: Keep, side: Side
) -> Transform:
    checks.check_pad(values.shape, lengths.shape, max_length, keep, side)

    def write(padded: Array) -> None:
        cpu.pad(values, lengths, max_length, pad_bytes, keep, side, padded)

    return Transform((_result((len(lengths), max_length, *values.shape[1:]), values.dtype),), write)


def _result(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Result:
    return Result(shape, dtype, math.prod(shape) * dtype.itemsize)


def _blocks(rows: int, stride: int) -> Iterator[slice]:
    """At least one, so that the kernel checks its options even without rows."""
    step = max(_BLOCK_BYTES // stride, 1)
    return (slice(start, start + step) for start in range(0, rows or 1, step))


def _as_rows(values: Array, what: str = "values") -> tuple[Array, tuple[int, ...], int]:
    *axes, dim = values.shape
    if dim < 1:
        raise ValueError(f"{what} has shape {list(values.shape)}; its last axis must be at least 1")
    return values.reshape(-1, dim), tuple(axes), dim


def _as_row_scale(
    scale: Array, axes: tuple[int, ...], dim: int, what: str
) -> tuple[Scaling, Array]:
    """What a scale for values [*axes, dim] is per, and the scale for those values as [n, dim]."""
    if scale.size == 1:
        return "tensor", scale.reshape(1, 1)
    if scale.shape == (*axes, 1):
        return "row", scale.reshape(-1, 1)
    if scale.shape == (*[1] * len(axes), dim):
        return "column", scale.reshape(1, dim)
    raise ValueError(
        f"{what} has shape {list(scale.shape)}; it needs one element, or shape {[*axes, 1]} "
        f"for one per row, or {[*[1] * len(axes), dim]} for one per column"
    )
