"""Protobuf fields read and written in place, for the messages of a lookup.

Through protobuf's own objects a tensor is copied twice on the way out and three times on the way
to a writable array. Here it is copied once each way, which halves the time to read a reply.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank.protobuf.wire import DTYPE_NUMBERS, DTYPES, field_header, varint
from embank.v1.tensor_pb2 import Tensor


def field_numbers(message: Any, *names: str) -> list[int]:
    """For constants: protobuf's own *_FIELD_NUMBER attributes are searched for at every use."""
    return [message.DESCRIPTOR.fields_by_name[name].number for name in names]


_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_DTYPE, _SHAPE, _DATA = field_numbers(Tensor, "dtype", "shape", "data")
# On AMD Zen 3, memcpy is ten times slower when the copy starts 1 to 31 bytes further into its page
# than the original. malloc puts it just there for a tensor of whole pages, unless it is shifted.
_GAP = bytearray(64)


def integer_field(number: int, value: int) -> bytes:
    return varint(number << 3) + varint(value)


def tensor_header(number: int, dtype: np.dtype[Any], size_bytes: int) -> bytes:
    """What precedes the bytes of an array with one axis, to make it the Tensor field `number`."""
    inner = integer_field(_DTYPE, DTYPE_NUMBERS[dtype]) + field_header(_DATA, size_bytes)
    return field_header(number, len(inner) + size_bytes) + inner


def read_fields(message: memoryview) -> dict[int, list[Any]]:
    """The values of each field by its number: integers, and views of whatever is not one."""
    fields: dict[int, list[Any]] = {}
    value: int | memoryview
    at, end = 0, len(message)
    while at < end:
        key, at = _read_varint(message, at)
        kind = key & 7
        if kind == _VARINT:
            value, at = _read_varint(message, at)
        else:
            size, at = _read_varint(message, at) if kind == _SIZED else (_FIXED_BYTES[kind], at)
            value = message[at : at + size]
            at += size
        fields.setdefault(key >> 3, []).append(value)
    return fields


def read_integers(values: Iterable[Any]) -> list[int]:
    """A repeated field, packed or not."""
    integers = []
    for value in values:
        if isinstance(value, int):
            integers.append(value)
            continue
        at = 0
        while at < len(value):
            integer, at = _read_varint(value, at)
            integers.append(integer)
    return integers


def read_tensor(message: memoryview) -> NDArray[Any]:
    """An aligned, writable copy of a Tensor."""
    fields = read_fields(message)
    dtype = DTYPES[fields[_DTYPE][-1]]
    data = fields[_DATA][-1] if _DATA in fields else b""
    shape = read_integers(fields[_SHAPE]) if _SHAPE in fields else len(data) // dtype.itemsize
    return np.ndarray(shape, dtype, _GAP + data, len(_GAP))


def _read_varint(message: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := message[at]) > 0x7F:
        value |= (byte & 0x7F) << shift
        shift += 7
        at += 1
    return value | byte << shift, at + 1
