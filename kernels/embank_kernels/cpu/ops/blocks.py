"""Reads a row in blocks of columns, with branch-free code for each format and width.

A lookup passes `for_block` or `for_columns` a function of a `Block`, and so works on every format.
"""

import functools
from collections.abc import Callable, Iterator

from embank_kernels.cpu.codecs import CODECS
from embank_kernels.cpu.codecs.base import Codec
from embank_kernels.cpu.memory import CACHE_LINE
from embank_kernels.cpu.processor import has_avx512
from embank_kernels.cpu.vectors.access import load, prefetch_line
from embank_kernels.cpu.vectors.flow import Result, branch, loop, switch
from embank_kernels.cpu.vectors.values import I64, LANES, Int, Value, joined, vectorized

BLOCK = 4 * LANES  # Its sums take half of AVX2's registers, which leaves room to decode.
WIDE_BLOCK = 8 * LANES  # For sums in AVX-512's registers.


class Block:
    """`width` columns, from `column` on, of the rows of one format. They take `vectors` vectors,
    and the lanes of the last one that lie beyond them hold anything."""

    def __init__(self, codec: Codec, column: Value, width: Value, vectors: int, full: bool) -> None:
        self.codec, self.column, self.vectors, self.full = codec, column, vectors, full
        format = codec.format
        self._start = column * format.bits // 8
        self._vector_bytes = format.code_bytes(LANES)
        if full:
            width = width.constant(I64, vectors * LANES)
        self._last_word = (width * format.bits - 1) // 64 * 8

    def codes(self, row: Value) -> Iterator[Value]:
        """The decoded codes, before `in_order`, the codec's factor and the row's scale and bias.

        Vectors come one by one, so that a caller can use up each before the next takes registers.
        """
        codec, size, done = self.codec, self._vector_bytes, 0
        start = row + (self._start + codec.format.header_bytes)
        whole = self.vectors if self.full or size <= 8 else self.vectors - 1
        while done < whole:
            count = min(codec.vectors_at_once, whole - done)
            yield from codec.decode(codec.load(start + done * size, count)).split()
            done += count
        if whole < self.vectors:
            # This repeats the row's last word rather than pass it: the next one may be on a cache
            # line that nobody asked for, or past the end of a mapped file.
            later = [self._last_word.min(done * size + word) for word in range(8, size, 8)]
            words = [start + done * size, *(start + word for word in later)]
            yield codec.decode(joined([load(word, I64, lanes=1) for word in words]))

    def values(self, row: Value) -> Iterator[Value]:
        """The row's values, bit for bit as `dequantize_rows` gives them."""
        scale, bias = self.codec.scale(row), self.codec.bias(row)
        for codes in map(self.codec.in_order, self.codes(row)):
            scaled = codes * self.codec.factor * scale if scale else codes
            yield scaled + bias if bias else scaled

    def prefetch(self, row: Value, level: int) -> None:
        """Prefetches every cache line of the block, and of the header if the block is the first."""
        header = self.codec.format.header_bytes
        start, last = row + self._start, self._last_word + header
        furthest = header + self.vectors * self._vector_bytes - 8
        for offset in range(0, furthest, CACHE_LINE):
            prefetch_line(start + last.min(offset) if offset else start, level)
        prefetch_last = functools.partial(prefetch_line, start + last, level)
        if self.full and not header:
            # Such blocks tend to start on a line, and then the last one has been asked for.
            branch((start & (CACHE_LINE - 1)) > 0, prefetch_last, lambda: None)
        else:
            prefetch_last()


@vectorized
def block_width(columns_left: Int) -> Int:
    narrow = columns_left.min(BLOCK)
    return narrow.where(columns_left < WIDE_BLOCK, WIDE_BLOCK) if has_avx512() else narrow


def for_block(
    number: Value, column: Value, width: Value, emit: Callable[[Block], Result]
) -> Result:
    """Runs the code that `emit` writes for a format's number and a width from `block_width`."""

    def case(codec: Codec, vectors: int, full: bool) -> Result:
        return emit(Block(codec, column, width, vectors, full))

    # A full block has constant offsets. In a narrower one, the last vector may end anywhere.
    shapes = {vectors - 1: (vectors, False) for vectors in range(1, BLOCK // LANES + 1)}
    for size in (BLOCK, WIDE_BLOCK) if has_avx512() else (BLOCK,):
        shapes[size // LANES] = size // LANES, True
    cases = {
        codec.format.number * LANES + key: functools.partial(case, codec, *shape)
        for codec in CODECS
        for key, shape in shapes.items()
    }
    return switch(number * LANES + (width - 1).where(width < BLOCK, width) // LANES, cases)


def for_columns(
    codec: Codec, first: Value, width: Value, widest: int, emit: Callable[[Block], None]
) -> None:
    """Covers `width` columns from `first` on: with blocks of `widest`, then of 16, then the rest.

    These loops compile in a fraction of the time that the many widths of `for_block` take.
    """

    def cover(start: Value, size: int) -> Value:
        def step(n: Value, _: list[Value]) -> list[Value]:
            emit(Block(codec, start + n * size, width, size // LANES, True))
            return []

        loop(0, count := (end - start) // size, [], step)
        return start + count * size

    end = first + width
    rest = cover(cover(first, widest) if widest > LANES else first, LANES)
    branch(rest < end, lambda: emit(Block(codec, rest, end - rest, 1, False)), lambda: None)
