"""Messages as pieces, headers and tensors by turns, so that no tensor passes through protobuf's own
objects, each of which would copy it. Shared with the server; not a public interface.

A message may be cut anywhere between its fields, so protobuf itself writes all but the payloads.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from embank.protobuf.fields import field_numbers
from embank.protobuf.wire import FORMAT_NUMBERS, dtype_number, field_header
from embank.v1.tensor_pb2 import QuantizedTensor, Tensor

_QUANTIZED_PARTS = field_numbers(QuantizedTensor, "codes", "scales", "biases")


class Payload(Protocol):
    """A C-contiguous array, or the description of one that is yet to be made."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def nbytes(self) -> int: ...


Pieces = tuple[Any, ...]  # Of bytes and payloads.


def size_of(pieces: Pieces) -> int:
    return sum([len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces])


def nested(field: int, *pieces: bytes | Payload) -> Pieces:
    return field_header(field, size_of(pieces)), *pieces


def tensor(field: int, payload: Payload) -> Pieces:
    head = Tensor(dtype=dtype_number(payload.dtype), shape=payload.shape).SerializeToString()
    return nested(field, head, *nested(Tensor.DATA_FIELD_NUMBER, payload))


def quantized(field: int, format: str, dim: int, parts: Sequence[Payload | None]) -> Pieces:
    """`parts` are the codes, then the scales and biases that the format has."""
    pieces: Pieces = (QuantizedTensor(format=FORMAT_NUMBERS[format], dim=dim).SerializeToString(),)
    for number, part in zip(_QUANTIZED_PARTS, parts, strict=False):
        pieces += () if part is None else tensor(number, part)
    return nested(field, *pieces)
