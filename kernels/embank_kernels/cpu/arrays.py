"""The NumPy dtypes that the kernels read and write."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from embank_kernels import checks
from embank_kernels.formats import FORMATS, RowFormat

Array = NDArray[Any]

DTYPES = {
    each.name: np.dtype(getattr(ml_dtypes, each.dtype, each.dtype)) for each in FORMATS.values()
}

_PLAIN = {DTYPES[each.name]: each for each in FORMATS.values() if each.kind == "plain"}
_FP8 = {DTYPES[each.name]: each for each in FORMATS.values() if each.kind == "fp8"}
_INDEX_BYTES = {np.dtype(name): np.dtype(name).itemsize for name in checks.INDEX_DTYPES}


def plain_format(name: str, values: Array) -> RowFormat:
    if format := _PLAIN.get(values.dtype):
        return format
    raise checks.unsupported_dtype(name, values.dtype, checks.VALUE_DTYPES)


def fp8_format(codes: Array) -> RowFormat:
    if format := _FP8.get(codes.dtype):
        return format
    raise checks.unsupported_dtype("codes", codes.dtype, checks.FP8_DTYPES)


def index_bytes(name: str, indices: Array) -> int:
    if size := _INDEX_BYTES.get(indices.dtype):
        return size
    raise checks.unsupported_dtype(name, indices.dtype, checks.INDEX_DTYPES)


def output(out: Array | None, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """A new array, or `out` if a kernel can write such a result to it. Any alignment will do."""
    if out is None:
        return np.empty(shape, dtype)
    if (
        out.shape != shape
        or out.dtype != dtype
        or not (out.flags.c_contiguous and out.flags.writeable)
    ):
        raise ValueError(f"out must be a writable, contiguous {np.dtype(dtype)} {list(shape)}")
    return out


def contiguous(name: str, array: Array, dtype: str) -> Array:
    if array.dtype != dtype:
        raise checks.unsupported_dtype(name, array.dtype, [dtype])
    return np.ascontiguousarray(array)
