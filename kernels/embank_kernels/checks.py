"""Argument checks and error wording that every back end shares. Nothing here touches an array.

A `check_` function looks at shapes and options and raises. The others build the error for a fault
that a kernel found in the data.
"""

from collections.abc import Sequence
from typing import get_args

from embank_kernels.backend import Keep, Scaling, Side
from embank_kernels.formats import FORMATS, FP32, RowFormat

Shape = Sequence[int]

VALUE_DTYPES = tuple(each.dtype for each in FORMATS.values() if each.kind == "plain")
FP8_DTYPES = tuple(each.dtype for each in FORMATS.values() if each.kind == "fp8")
INDEX_DTYPES = ("int32", "int64")

_SCALINGS, _KEEPS, _SIDES = get_args(Scaling), get_args(Keep), get_args(Side)
_SMALLEST_FP32 = 2.0**-149


class BadRow(ValueError):
    """A row that cannot be quantized. An importer turns its number into a place in a file."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = row, problem

    def __str__(self) -> str:
        return f"row {self.row} {self.problem}"


def check_quantize_rows(shape: Shape, format: RowFormat, seed: int | None, first_row: int) -> None:
    _check_matrix("values", shape)
    _check_seed(seed)
    if seed is not None and format.kind == "plain":
        raise rounds_only_to_nearest(format)
    if not 0 <= first_row * shape[1] < 2**63 - shape[0] * shape[1]:
        raise ValueError(f"first_row is {first_row}; it must be at least 0 and within the table")


def check_dequantize_rows(shape: Shape, format: RowFormat, dim: int, dtype: RowFormat) -> None:
    _check_output(dtype)
    if dim < 1:
        raise ValueError(f"dim must be at least 1, not {dim}")
    if len(shape) != 2 or shape[1] != format.stride(dim):
        raise ValueError(
            f"{format.name} rows of dim {dim} have shape [n, {format.stride(dim)}], "
            f"not {list(shape)}"
        )


def check_to_fp8(
    shape: Shape,
    format: RowFormat,
    scaling: Scaling,
    scale_shape: Shape | None,
    max_abs: float | None,
    seed: int | None,
) -> tuple[int, int]:
    """Returns the shape of the scales."""
    _check_matrix("values", shape)
    _check_seed(seed)
    _check_choice("scaling", scaling, _SCALINGS)
    if format.kind != "fp8":
        raise ValueError(f"format must be fp8_e4m3 or fp8_e5m2, not {format.name}")
    if max_abs is not None and scale_shape is not None:
        raise ValueError("max_abs bounds a computed scale; give either max_abs or scale")
    if max_abs is not None and not _SMALLEST_FP32 <= max_abs <= FP32.largest:
        raise ValueError(f"max_abs must be positive and finite in fp32, not {max_abs}")
    expected = shape[0] if scaling == "row" else 1, shape[1] if scaling == "column" else 1
    if scale_shape is not None and tuple(scale_shape) != expected:
        raise ValueError(
            f"{scaling} scaling of {list(shape)} values takes a scale of shape {list(expected)}, "
            f"not {list(scale_shape)}"
        )
    return expected


def check_from_fp8(shape: Shape, scale_shape: Shape, dtype: RowFormat) -> None:
    _check_matrix("codes", shape)
    _check_output(dtype)
    rows, dim = shape
    if tuple(scale_shape) not in ((rows, 1), (1, dim), (1, 1)):
        raise ValueError(
            f"the scale of {list(shape)} codes has shape [{rows}, 1], [1, {dim}] or [1, 1], "
            f"not {list(scale_shape)}"
        )


def check_bags(ids_shape: Shape, lengths_shape: Shape, features: int) -> int:
    """Returns the batch size."""
    if len(ids_shape) != 1:
        raise ValueError(f"ids must have one axis, not shape {list(ids_shape)}")
    check_lengths(lengths_shape)
    return _divide_bags(lengths_shape[0], features, "features")


def check_rebatch(
    shape: Shape, lengths_shape: Shape, batch_sizes: Sequence[int], broadcast: bool
) -> int:
    """Returns the number of features."""
    _check_jagged(shape, lengths_shape)
    if len(batch_sizes) and min(batch_sizes) < 0:
        raise ValueError(f"batch sizes cannot be negative, but one is {min(batch_sizes)}")
    if broadcast:
        return _divide_bags(lengths_shape[0], len(batch_sizes), "requests")
    return _divide_bags(lengths_shape[0], sum(batch_sizes), "samples")


def check_pad(shape: Shape, lengths_shape: Shape, max_length: int, keep: Keep, side: Side) -> None:
    _check_jagged(shape, lengths_shape)
    _check_choice("keep", keep, _KEEPS)
    _check_choice("side", side, _SIDES)
    if max_length < 0:
        raise ValueError(f"max_length must be at least 0, not {max_length}")


def check_unpad(shape: Shape, lengths_shape: Shape, side: Side) -> None:
    check_lengths(lengths_shape)
    _check_choice("side", side, _SIDES)
    if len(shape) < 2 or shape[0] != lengths_shape[0]:
        raise ValueError(
            f"{lengths_shape[0]} lengths call for padded values of shape "
            f"[{lengths_shape[0]}, max_length, ...], not {list(shape)}"
        )


def check_lengths(shape: Shape) -> None:
    if len(shape) != 1:
        raise ValueError(f"lengths must have one axis, not shape {list(shape)}")


def check_total_length(total_length: int | None, actual: int) -> None:
    if total_length is not None and total_length != actual:
        raise ValueError(f"total_length is {total_length}, but the result has {actual} entries")


def unsupported_dtype(name: str, dtype: object, supported: Sequence[str]) -> ValueError:
    return ValueError(f"the dtype of {name} must be one of {', '.join(supported)}, not {dtype}")


def rounds_only_to_nearest(format: RowFormat) -> ValueError:
    return ValueError(
        f"stochastic rounding is for FP8, uint8, uint4 and uint2, not for {format.name}"
    )


def not_finite(row: int) -> BadRow:
    return BadRow(row, "holds NaN or infinity; only finite values can be quantized")


def out_of_range(row: int, format: RowFormat) -> BadRow:
    """For finite values that overflow a plain format, or whose range overflows an affine one."""
    if format.kind == "affine":
        return BadRow(
            row,
            "has a range beyond fp32: its largest value minus its smallest is over "
            f"{FP32.largest:.4g}; scale it down, or use an FP8 or fp32 format",
        )
    return BadRow(
        row,
        f"holds a value beyond the range of {format.name}, ±{format.largest:.6g}; "
        "scale it down, or use fp32",
    )


def bad_scale(value: float) -> ValueError:
    return ValueError(f"scale must be positive and finite, but holds {value}")


def negative_length(bag: int, length: int) -> ValueError:
    return ValueError(f"lengths cannot be negative, but lengths[{bag}] is {length}")


def lengths_overflow() -> ValueError:
    return ValueError("lengths add up to more than 2**63 - 1")


def wrong_total(total: int, count: int, name: str) -> ValueError:
    """`name` is "ids" or "values"."""
    return ValueError(f"lengths add up to {total}, but there are {count} {name}")


def length_over_max(bag: int, length: int, max_length: int) -> ValueError:
    return ValueError(f"lengths[{bag}] is {length}, but the values are padded to {max_length}")


def id_out_of_range(feature: int, id: int, rows: int) -> ValueError:
    return ValueError(f"feature {feature}: id {id} is out of range for a table of {rows} rows")


def _check_matrix(name: str, shape: Shape) -> None:
    if len(shape) != 2 or shape[1] < 1:
        raise ValueError(f"{name} must have shape [n, dim] with dim at least 1, not {list(shape)}")


def _check_jagged(shape: Shape, lengths_shape: Shape) -> None:
    if not shape:
        raise ValueError("values must have at least one axis")
    check_lengths(lengths_shape)


def _check_output(dtype: RowFormat) -> None:
    if dtype.kind != "plain":
        raise unsupported_dtype("the result", dtype.name, VALUE_DTYPES)


def _check_seed(seed: int | None) -> None:
    if seed is not None and not 0 <= seed < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, not {seed}")


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _divide_bags(bags: int, parts: int, name: str) -> int:
    each = bags // parts if parts else 0
    if each * parts != bags:
        raise ValueError(f"{bags} lengths cannot be divided evenly among {parts} {name}")
    return each
