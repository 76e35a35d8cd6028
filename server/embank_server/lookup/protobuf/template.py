"""The bytes of a reply, with gaps for its tensors and for the numbers that differ by request."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from embank.protobuf.wire import DTYPE_NUMBERS, varint
from embank.v1.tensor_pb2 import Tensor
from embank_kernels.records import Byte, Span
from embank_server.lookup.records import Counted, Op, Part, Piece, Range


class Count(NamedTuple):
    """A number that differs by request, written as a varint."""

    counted: Counted
    feature: int


class Gap(NamedTuple):
    """A count times `unit_bytes`, for a kernel to fill. The feature's tally gets its address."""

    counted: Counted
    feature: int
    part: Part
    unit_bytes: int
    # If several features lie side by side in each unit: the position and the bytes of each.
    columns: Sequence[tuple[int, int]] = ()
    dtype: Any = None  # Of a tensor, ...
    axes: Sequence[int] = ()  # ... with its shape after the count.

    def piece(self) -> Piece:
        tensor = {"counted": self.counted, "feature": self.feature, "part": self.part}
        return Piece(op=Op.GAP, unit_bytes=self.unit_bytes, **tensor)


Stretch = bytes | Count | Gap | Op  # The last is the OPEN or the CLOSE of a nested message.


class Slot(NamedTuple):
    """Which tensor of a reply is meant, and what its first axis counts."""

    counted: Counted
    feature: int
    part: Part


def nested(field: int, stretches: Iterable[Stretch]) -> list[Stretch]:
    return [varint(field << 3 | 2), Op.OPEN, *stretches, Op.CLOSE]


def tensor(
    field: int,
    dtype: np.dtype[Any],
    slot: Slot,
    axes: Sequence[int] = (),
    widths: Sequence[tuple[int, int]] = (),
) -> list[Stretch]:
    """Of shape [count, *axes]. `widths` are a Gap's `columns`, in elements."""
    columns = [(feature, width * dtype.itemsize) for feature, width in widths]
    gap = Gap(*slot, dtype.itemsize * math.prod(axes), columns, dtype, axes)
    shape: list[Stretch] = [Count(slot.counted, slot.feature), b"".join(map(varint, axes))]
    fields = nested(Tensor.SHAPE_FIELD_NUMBER, shape) + nested(Tensor.DATA_FIELD_NUMBER, [gap])
    return nested(field, [Tensor(dtype=DTYPE_NUMBERS[dtype]).SerializeToString(), *fields])


def compile_template(stretches: Sequence[Stretch]) -> tuple[Span[Piece], Span[Byte]]:
    """The `pieces` and the `literals` of a plan."""
    literals = bytearray()
    pieces: list[Piece] = []
    before: Stretch = Op.OPEN
    for each in stretches:
        if isinstance(each, bytes):
            if not isinstance(before, bytes):
                pieces.append(Piece(op=Op.LITERAL, literal=Range(start=len(literals))))
            literals += each
            pieces[-1].literal.end = len(literals)
        elif isinstance(each, Op):
            pieces.append(_MARKS[each])
        elif isinstance(each, Count):
            pieces.append(Piece(op=Op.COUNT, counted=each.counted, feature=each.feature))
        else:
            pieces.append(each.piece())
        before = each
    return Span.of(Piece, pieces), Span(np.array(literals, np.uint8))


_MARKS = {op: Piece(op=op) for op in (Op.OPEN, Op.CLOSE)}
