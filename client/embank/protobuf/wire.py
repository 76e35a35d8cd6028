"""Tensor messages to NumPy arrays and back. Shared with the server; not a public interface."""

import math
from collections.abc import Collection
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from embank.v1 import tensor_pb2 as pb

DTYPES: dict[int, np.dtype[Any]] = {
    pb.D_TYPE_FP32: np.dtype(np.float32),
    pb.D_TYPE_FP16: np.dtype(np.float16),
    pb.D_TYPE_BF16: np.dtype(ml_dtypes.bfloat16),
    pb.D_TYPE_FP8_E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    pb.D_TYPE_FP8_E5M2: np.dtype(ml_dtypes.float8_e5m2),
    pb.D_TYPE_UINT8: np.dtype(np.uint8),
    pb.D_TYPE_INT32: np.dtype(np.int32),
    pb.D_TYPE_INT64: np.dtype(np.int64),
    pb.D_TYPE_UINT64: np.dtype(np.uint64),
    pb.D_TYPE_INT8: np.dtype(np.int8),
    pb.D_TYPE_INT16: np.dtype(np.int16),
    pb.D_TYPE_FP64: np.dtype(np.float64),
    pb.D_TYPE_BOOL: np.dtype(np.bool_),
}
DTYPE_NUMBERS: dict[np.dtype[Any], Any] = {dtype: number for number, dtype in DTYPES.items()}
MAX_AXES = 8

# Row formats by the names that people use: "uint8", "fp8_e4m3" and so on.
FORMAT_NUMBERS: dict[str, Any] = {
    name.removeprefix("ROW_FORMAT_").lower(): number
    for name, number in pb.RowFormat.items()
    if number != pb.ROW_FORMAT_UNSPECIFIED
}
FORMAT_NAMES: dict[int, str] = {number: name for name, number in FORMAT_NUMBERS.items()}


def dtype_number(dtype: np.dtype[Any]) -> Any:
    if dtype not in DTYPE_NUMBERS:
        raise ValueError(f"cannot send dtype {dtype}; use one of {_names(DTYPES)}")
    return DTYPE_NUMBERS[dtype]


def encode_tensor(array: NDArray[Any]) -> pb.Tensor:
    return pb.Tensor(dtype=dtype_number(array.dtype), shape=array.shape, data=array.tobytes())


def decode_tensor(
    tensor: pb.Tensor,
    what: str,
    dtypes: Collection[int] = DTYPES,
    data: bytes | memoryview | None = None,
) -> NDArray[Any]:
    """Returns the elements, possibly read-only; raises ValueError, naming `what`, if they do not
    fit the shape or are not of one of `dtypes`. An absent tensor is empty, of the first of them.
    `data` stands in for the tensor's own."""
    data, ints, floats = data or tensor.data, tensor.ints, tensor.floats
    if bool(data) + bool(ints) + bool(floats) > 1:
        raise ValueError(f"{what} sets more than one of data, ints and floats")
    if data and not tensor.dtype:
        raise ValueError(f"{what} has data but no dtype")
    default = pb.D_TYPE_INT64 if ints else pb.D_TYPE_FP32 if floats else next(iter(dtypes))
    number = tensor.dtype or default
    if number not in dtypes:
        raise ValueError(f"{what} has dtype {DTYPES.get(number, number)}; use {_names(dtypes)}")
    dtype = DTYPES[number]
    if ints or floats:
        elements = _typed_elements(tensor, dtype, what)
    elif len(data) % dtype.itemsize:
        raise ValueError(f"{what} has {len(data)} bytes, which is no whole number of {dtype}")
    else:
        elements = np.frombuffer(data, dtype)
    if not tensor.shape:
        return elements
    if len(tensor.shape) > MAX_AXES:
        raise ValueError(f"{what} has {len(tensor.shape)} axes; the most is {MAX_AXES}")
    shape = tensor.shape[:]
    if min(shape) < 0 or math.prod(shape) != elements.size:
        raise ValueError(f"{what} has shape {shape} but {elements.size} elements")
    if math.prod(filter(None, shape)) >= 2**48:
        raise ValueError(f"{what} has shape {shape}, which no memory could hold")
    return elements.reshape(shape)


def field_header(number: int, size: int) -> bytes:
    """What precedes `size` bytes of a nested message or a bytes field. With it, a large payload is
    joined into a message in one copy instead of being copied through protobuf's own objects."""
    return varint(number << 3 | 2) + varint(size)


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _typed_elements(tensor: pb.Tensor, dtype: np.dtype[Any], what: str) -> NDArray[Any]:
    if (dtype.kind in "iub") != bool(tensor.ints):
        raise ValueError(f"{what} has dtype {dtype} but sets {'ints' if tensor.ints else 'floats'}")
    given = np.array(tensor.ints, np.int64) if tensor.ints else np.array(tensor.floats, np.float32)
    with np.errstate(all="ignore"):
        elements = given.astype(dtype)
        if tensor.ints:
            lost = elements.astype(np.int64) != given
        else:
            lost = np.isfinite(given) & ~np.isfinite(elements)
    if lost.any():
        raise ValueError(f"{what} holds {given[lost][0]}, which does not fit {dtype}")
    return elements


def _names(dtypes: Collection[int]) -> str:
    return ", ".join(str(DTYPES[number]) for number in dtypes)
