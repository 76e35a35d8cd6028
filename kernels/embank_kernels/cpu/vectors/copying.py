"""Copies and fills for kernels, as vector loops.

The C library would use `rep movsb`. On Emerald Rapids that is up to twice as slow as these loops,
and on Zen 3 ten times as slow whenever the target starts just past the source, modulo a page.
"""

from collections.abc import Callable

from embank_kernels.cpu.memory import CACHE_LINE
from embank_kernels.cpu.vectors.access import load, prefetch_line, store
from embank_kernels.cpu.vectors.flow import branch, loop
from embank_kernels.cpu.vectors.values import I8, Int, Value, vectorized

_AHEAD_BYTES = 1024


@vectorized
def copy_bytes(target: Int, source: Int, size: Int) -> None:
    """The two ranges must not overlap."""
    _write(target, size, lambda offset, width: load(source + offset, I8, width))


@vectorized
def clear_bytes(target: Int, size: Int) -> None:
    _write(target, size, lambda _, width: target.constant(I8, [0] * width))


def _write(target: Value, size: Value, piece: Callable[[Value, int], Value]) -> None:
    """Covers any size with pieces of one width, of which the first and last overlap others."""

    def write(offset: Value, width: int) -> list[Value]:
        store(target + offset, piece(offset, width))
        return []

    def write_line(offset: Value) -> list[Value]:
        prefetch_line(target + offset + _AHEAD_BYTES, to_write=True)
        return write(offset, CACHE_LINE)

    def write_ends(width: int) -> list[Value]:
        return write(size * 0, width) + write(size - width, width)

    def write_short(width: int) -> list[Value]:
        if not width:
            return []
        return branch(size < width, lambda: write_short(width // 2), lambda: write_ends(width))

    def write_long() -> list[Value]:
        write(size * 0, CACHE_LINE)
        skip = (target * -1) & (CACHE_LINE - 1)
        lines = (size - skip) // CACHE_LINE
        loop(0, lines, [], lambda line, _: write_line(skip + line * CACHE_LINE))
        return write(size - CACHE_LINE, CACHE_LINE)

    branch(size > 2 * CACHE_LINE, write_long, lambda: write_short(CACHE_LINE))
