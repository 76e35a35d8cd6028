"""Convert, Rebatch and Pad on a device. Each says how large its result is before making it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embank_kernels import cpu
from embank_kernels.backend import Keep, Scaling, Side
from embank_kernels.formats import FORMATS, RowFormat
from embank_server.engine.devices.device import Device, Kernels

Array = NDArray[Any]


class Transform(NamedTuple):
    """One operation with its inputs, and the size that its result will have.

    Making one, or running it, raises ValueError for inputs that do not fit together.
    """

    result_bytes: int
    run: Callable[[Device], Sequence[Array]]


def quantize(values: Array, format: RowFormat, seed: int | None) -> Transform:
    """To the codes of any format but FP8, and the scales and biases that it has."""
    rows, axes, dim = _as_rows(values)

    def run(device: Device) -> list[Array]:
        [packed] = device.apply(lambda kernels, x: [kernels.quantize_rows(x, format, seed)], rows)
        codes = packed[:, format.header_bytes : format.header_bytes + format.code_bytes(dim)]
        parts = [np.ascontiguousarray(codes).view(format.dtype)]
        parts += [
            packed[:, 4 * i : 4 * i + 4].copy().view("f4") for i in range(format.header_values)
        ]
        return [part.reshape(*axes, part.shape[1]) for part in parts]

    return Transform(len(rows) * format.stride(dim), run)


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

    def call(kernels: Kernels, x: Any, given: Any) -> Sequence[Any]:
        return kernels.to_fp8(x, format, scaling, given, max_abs, seed)

    def run(device: Device) -> list[Array]:
        codes, scales = device.apply(call, rows, scale)
        return [codes.reshape(values.shape), scales.reshape(scale_shape)]

    return Transform(values.size + 4 * math.prod(scale_shape), run)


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
        if not np.isfinite(column).all():
            raise ValueError(f"{name} holds {column[~np.isfinite(column)][0]}")
        columns.append(column)
    [plain] = [each for each in FORMATS.values() if each.dtype == dtype.name]

    def run(device: Device) -> list[Array]:
        if format.kind == "fp8":
            [values] = device.apply(lambda k, *x: [k.from_fp8(*x, plain)], rows, *columns)
        else:
            packed = np.zeros((len(rows), format.stride(dim)), np.uint8)
            for i, column in enumerate(columns):
                packed[:, 4 * i : 4 * i + 4] = column.view(np.uint8)
            packed[:, format.header_bytes :][:, : format.code_bytes(dim)] = rows.view(np.uint8)
            [values] = device.apply(lambda k, x: [k.dequantize_rows(x, format, dim, plain)], packed)
        return [values.reshape(*axes, dim)]

    return Transform(len(rows) * dim * dtype.itemsize, run)


def rebatch(values: Array, lengths: Array, batch_sizes: list[int], broadcast: bool) -> Transform:
    result_bytes = values.nbytes + lengths.nbytes
    offsets = _checked_offsets(values, lengths)
    if broadcast and len(lengths) and batch_sizes and len(lengths) % len(batch_sizes) == 0:
        features = len(lengths) // len(batch_sizes)
        entries = np.diff(offsets[::features]).astype(np.float64)
        request_bytes = entries * _entry_bytes(values) + features * lengths.itemsize
        result_bytes = int(request_bytes @ np.array(batch_sizes, np.float64))

    def call(kernels: Kernels, *arrays: Any) -> Sequence[Any]:
        return kernels.rebatch(arrays[0], arrays[1], batch_sizes, broadcast)

    return Transform(result_bytes, lambda device: device.apply(call, values, lengths))


def pad(
    values: Array, lengths: Array, max_length: int, pad_bytes: bytes, keep: Keep, side: Side
) -> Transform:
    _checked_offsets(values, lengths)

    def call(kernels: Kernels, *arrays: Any) -> Sequence[Any]:
        return [kernels.pad(arrays[0], arrays[1], max_length, pad_bytes, keep, side)]

    result_bytes = len(lengths) * max_length * _entry_bytes(values)
    return Transform(result_bytes, lambda device: device.apply(call, values, lengths))


def _checked_offsets(values: Array, lengths: Array) -> Array:
    offsets = cpu.lengths_to_offsets(lengths)
    if offsets[-1] != len(values):
        raise ValueError(f"lengths add up to {offsets[-1]}, but values has {len(values)} entries")
    return offsets


def _entry_bytes(values: Array) -> int:
    return math.prod(values.shape[1:]) * values.itemsize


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
