from enum import IntEnum
from typing import Annotated

import numpy as np
import pytest
from numba.core.errors import NumbaError

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.records import stack_ints, zero
from embank_kernels.records import Float32, Inline, Record, Ref, Span


class Colour(IntEnum):
    RED, GREEN = range(2)


class Range(Record):
    start: int
    end: int


class Shelf(Record):
    colour: Colour
    is_full: bool
    total: float
    whole: Range
    parts: Span[Range]
    widest: Ref[Range]
    weights: Span[Float32]
    sizes: Annotated[Span[int], Inline(3)]


@EntryPoint
def width(part: Range, scale: int) -> int:
    return (part.end - part.start) * scale


@EntryPoint
def measure(shelf: Shelf) -> None:
    sizes = stack_ints()
    for number, part in enumerate(shelf.parts[1:]):
        sizes[number] = shelf.sizes[number] = width(scale=10, part=part)
        if number == 0 or sizes[number] > sizes[number - 1]:
            shelf.widest = part
    shelf.whole = shelf.parts[0]
    zero(shelf.parts[0])
    for weight in shelf.weights[:2]:
        shelf.total += weight
    shelf.is_full, shelf.colour = shelf.colour == Colour.RED, Colour.GREEN


def test_python_numpy_and_kernels_see_the_same_fields():
    parts = Span.of(Range, [Range(start=a, end=b) for a, b in [(1, 2), (0, 4), (5, 12), (3, 5)]])
    shelf = Shelf(parts=parts, weights=Span.of(Float32, [0.5, 2, 64]))
    measure(shelf)
    assert (shelf.colour, shelf.is_full, shelf.total) == (Colour.GREEN, True, 2.5)
    assert (list(shelf.sizes), shelf.widest.end, shelf.whole.end) == ([40, 70, 20], 12, 2)
    assert parts.array["end"].tolist() == [0, 4, 12, 5]
    seen = np.frombuffer(bytes(shelf), Shelf.dtype)[0]
    assert (seen["whole"]["start"], seen["parts"]["length"], seen["sizes"][1]) == (1, 4, 70)


def test_one_record_is_not_taken_for_another():
    with pytest.raises(TypeError, match=r"expected .*Shelf"):
        measure(Range())
    with pytest.raises(TypeError, match="has no field stop"):
        Range(stop=1)

    @EntryPoint
    def swapped(shelf: Shelf) -> int:
        return width(shelf, 1)

    try:
        with pytest.raises((NumbaError, NotImplementedError), match=r"Shelf to .*Range"):
            swapped(Shelf())
    finally:
        from embank_kernels.cpu import entry

        entry._declared.remove(swapped)
