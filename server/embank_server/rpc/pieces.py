"""Encodes replies as lists of buffers, so that a tensor is copied once, when they are joined.

A message may be cut anywhere between its fields, so protobuf itself writes all but the payloads.
"""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from embank.v1.tensor_pb2 import QuantizedTensor, Tensor
from embank.wire import DTYPE_NUMBERS, FORMAT_NUMBERS, field_header

Payload = NDArray[Any]  # C-contiguous.
Pieces = list[Any]  # Of bytes and payloads.


def size_of(pieces: Pieces) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def nested(field: int, pieces: Pieces) -> Pieces:
    return [field_header(field, size_of(pieces)), *pieces]


def tensor(field: int, payload: Payload) -> Pieces:
    head = Tensor(dtype=DTYPE_NUMBERS[payload.dtype], shape=payload.shape).SerializeToString()
    return nested(field, [head, *nested(Tensor.DATA_FIELD_NUMBER, [payload])])


def quantized(field: int, format: str, dim: int, payloads: Sequence[Payload]) -> Pieces:
    """`payloads` are the codes, then the scales and biases that the format has."""
    fields = (
        QuantizedTensor.CODES_FIELD_NUMBER,
        QuantizedTensor.SCALES_FIELD_NUMBER,
        QuantizedTensor.BIASES_FIELD_NUMBER,
    )
    pieces = [QuantizedTensor(format=FORMAT_NUMBERS[format], dim=dim).SerializeToString()]
    for number, payload in zip(fields, payloads, strict=False):
        pieces += tensor(number, payload)
    return nested(field, pieces)
