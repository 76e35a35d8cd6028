"""The bytes of a reply, with gaps for its tensors and for the numbers that differ by request."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from embank.v1.tensor_pb2 import Tensor
from embank.wire import DTYPE_NUMBERS, varint
from embank_server.lookup import workspace as ws

# What a count is the number of, unless it is a feature's position, for a number of its tally.
ONE, SAMPLES = -1, -2

# The instructions of a program, whose rows are (instruction, a, b, feature, part, tally column).
LITERAL, COUNT, GAP, OPEN, CLOSE = range(5)


class Count(NamedTuple):
    """A number that differs by request, written as a varint."""

    source: int
    column: int


class Gap(NamedTuple):
    """A count times `unit_bytes`, for a kernel to fill. The feature's tally gets its address."""

    source: int
    unit_bytes: int
    feature: int
    part: int
    column: int


class Mark(NamedTuple):
    """The start or the end of a nested message."""

    instruction: int


Piece = bytes | Count | Gap | Mark


def nested(field: int, pieces: Iterable[Piece]) -> list[Piece]:
    return [varint(field << 3 | 2), Mark(OPEN), *pieces, Mark(CLOSE)]


def tensor(
    field: int,
    dtype: np.dtype[Any],
    source: int,
    axes: Sequence[int],
    feature: int,
    part: int,
    column: int = ws.KEPT,
) -> list[Piece]:
    """Of shape [count, *axes]."""
    unit_bytes = dtype.itemsize
    for axis in axes:
        unit_bytes *= axis
    shape = nested(Tensor.SHAPE_FIELD_NUMBER, [Count(source, column), b"".join(map(varint, axes))])
    data = nested(Tensor.DATA_FIELD_NUMBER, [Gap(source, unit_bytes, feature, part, column)])
    return nested(field, [Tensor(dtype=DTYPE_NUMBERS[dtype]).SerializeToString(), *shape, *data])


class Template:
    """A reply's pieces, compiled into a small program.

    Compiled for `frame.py`, which runs the program from the reply's end to its start.
    """

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.gaps = [piece for piece in pieces if isinstance(piece, Gap)]
        literals = bytearray()
        rows: list[list[int]] = []
        for piece in pieces:
            if isinstance(piece, bytes):
                if not rows or rows[-1][0] != LITERAL:
                    rows.append([LITERAL, len(literals), 0, 0, 0, 0])
                rows[-1][2] += len(piece)
                literals += piece
            elif isinstance(piece, Gap):
                rows.append([GAP, *piece])
            elif isinstance(piece, Count):
                rows.append([COUNT, piece.source, 0, 0, 0, piece.column])
            else:
                rows.append([piece.instruction, 0, 0, 0, 0, 0])
        self.literals = np.array(literals, np.uint8)
        self.program = np.array(rows[::-1], np.int64)
