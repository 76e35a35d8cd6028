"""Parses a request and leaves its tensors' bytes where they arrived.

Protobuf's parser copies a bytes field, and copies it again when it is read. So it gets an outline
of the request, in which the `data` of each Tensor only says where the real data lies.
"""

import struct
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank.protobuf.wire import DTYPES, decode_tensor
from embank.v1.tensor_pb2 import Tensor
from embank_kernels.cpu.entry import Address, EntryPoint, Int64s
from embank_kernels.cpu.jit import routine
from embank_server.lookup.protobuf.wire import (
    GROUP_START,
    MALFORMED,
    SIZED,
    read_field,
    read_varint,
)
from embank_server.lookup.raw_memory import copy, store_byte, store_int32
from embank_server.rpc.field_count import DEPTH, FIELD_NUMBERS, OTHER, TENSOR_DATA, field_kinds
from embank_server.transport.interface import Bytes

_OUTLINE_BYTES = 2**13  # Any length within it fits a varint of two bytes.
_PLACE = struct.Struct("<II")  # Where in the request a tensor's data starts and ends.
_PLACE_BYTES = _PLACE.size
_NO_OUTLINE = -1


class Request:
    """A parsed `message`, whose tensors must be read with `array`.

    `before_parsing` gets the bytes that protobuf is about to parse, and may refuse them. They are
    the whole request if that is malformed, or is long even without its tensors' data.
    """

    def __init__(
        self, body: Bytes, message_type: Any, before_parsing: Callable[[Bytes], object]
    ) -> None:
        outline, stack = np.empty(_OUTLINE_BYTES, np.uint8), np.empty(3 * DEPTH, np.int64)
        kinds = field_kinds(message_type.DESCRIPTOR)
        size = _write_outline(np.frombuffer(body, np.uint8), len(body), kinds, stack, outline)
        self._body = None if size == _NO_OUTLINE else memoryview(body)
        parsed = body if size == _NO_OUTLINE else outline[:size].tobytes()
        before_parsing(parsed)
        self.message = message_type.FromString(bytes(parsed))

    def array(self, tensor: Tensor, what: str, dtypes: Collection[int] = DTYPES) -> NDArray[Any]:
        """Read-only, and of any alignment. Raises ValueError as `decode_tensor` does."""
        data = None
        if self._body is not None and (place := tensor.data):
            start, end = _PLACE.unpack(place)
            data = self._body[start:end]
        return decode_tensor(tensor, what, dtypes, data)


@routine
def _store_length(at: int, length: int) -> None:
    store_byte(at, length & 0x7F | 0x80)
    store_byte(at + 1, length >> 7)


@EntryPoint
def _write_outline(body: Address, size: int, kinds: Int64s, stack: Int64s, out: Address) -> int:
    """Returns the outline's size, or _NO_OUTLINE."""
    at, end, row, depth, to = body + 0, body + size, 0, 0, out + 0
    while at < end or depth:
        if at == end:  # Of a nested message, whose new length is now known.
            depth -= 3
            end, row, start = stack[depth], stack[depth + 1], stack[depth + 2]
            _store_length(start - 2, to - start)
            continue
        key, length, after = read_field(at, end)
        if key == MALFORMED or key & 7 == GROUP_START:
            return _NO_OUTLINE
        kind = OTHER
        if key & 7 == SIZED and length and key >> 3 < FIELD_NUMBERS:
            kind = kinds[row * FIELD_NUMBERS + (key >> 3)]
        is_kept = kind < 0 and kind != TENSOR_DATA
        copied = (after if is_kept else read_varint(at, end)[1]) - at  # Or else just its key.
        if to + copied + 2 + _PLACE_BYTES > out + _OUTLINE_BYTES:
            return _NO_OUTLINE
        copy(to, at, copied)
        at, to = after, to + copied
        if kind == TENSOR_DATA:
            _store_length(to, _PLACE_BYTES)
            store_int32(to + 2, after - length - body)
            store_int32(to + 6, after - body)
            to += 2 + _PLACE_BYTES
        elif not is_kept:
            to += 2
            stack[depth], stack[depth + 1], stack[depth + 2] = end, row, to
            at, end, row, depth = after - length, after, kind, depth + 3
    return int(to - out)
