"""Reading values to quantize, in groups of rows.

A group is 16 rows, so that one vector operation computes all their scales. It is read twice, to
measure and to encode, and each pass prefetches half of the next group.
"""

import functools
import math
from collections.abc import Callable

from embank_kernels.cpu.codecs import load_values
from embank_kernels.cpu.memory import CACHE_LINE
from embank_kernels.cpu.vectors.access import load, prefetch_line, scratch, store
from embank_kernels.cpu.vectors.flow import branch, loop
from embank_kernels.cpu.vectors.values import F32, I32, LANES, Int, Value, reduce_each, vectorized
from embank_kernels.formats import FP32

GROUP = LANES

_STRETCH = 4 * LANES

# Takes a column, a number of lanes, how many of those are in the row (None if all), and a state.
Step = Callable[[Value, int, Value | None, list[Value]], list[Value]]


def load_filled(address: Value, lanes: int, count: Value | None, fill: Value | float) -> Value:
    """fp32 values, with `fill` in the lanes from `count` on."""
    if count is None:
        return load(address, F32, lanes)
    inside = count.constant(I32, list(range(lanes))) < count.to(I32)
    return branch(
        count < lanes,
        lambda: load(address, F32, lanes, count).where(inside, fill),
        lambda: load(address, F32, lanes),
    )


def sweep(
    dim: Value, upcoming: Value, value_bytes: Value, state: list[Value], step: Step
) -> list[Value]:
    """Steps along a row, 64 columns at a time and then 16, and prefetches half as many values."""

    def advance(column: Value, lanes: int, count: Value | None, state: list[Value]) -> list[Value]:
        for offset in range(0, 4 * lanes // 2, CACHE_LINE):
            prefetch_line(upcoming + (column * value_bytes >> 1) + offset)
        return step(column, lanes, count, state)

    stretches = dim // _STRETCH
    state = loop(0, stretches, state, lambda n, s: advance(n * _STRETCH, _STRETCH, None, s))
    rest = stretches * (_STRETCH // LANES), (dim + (LANES - 1)) // LANES
    return loop(*rest, state, lambda n, s: advance(n * LANES, LANES, dim - n * LANES, s))


@vectorized
def as_fp32(values: Int, dtype: Int, count: Int, wide: Int) -> Int:
    """The address of `count` values in fp32: their own, or `wide` with a copy."""

    def widen(n: Value, state: list[Value]) -> list[Value]:
        source = values + n * (2 * LANES)
        store(wide + n * (4 * LANES), load_values(dtype, source, count - n * LANES))
        return state

    is_fp32 = dtype.equals(FP32.number)
    loop(0, (count * 0).where(is_fp32, (count + (LANES - 1)) // LANES), [], widen)
    return values.where(is_fp32, wide)


def measure_rows(
    source: Value, rows: Value, dim: Value, upcoming: Value, value_bytes: Value
) -> tuple[Value, Value, Value]:
    """The smallest and the largest value of each row, a lane each, and whether all are finite."""
    size = 4 * LANES
    lows, highs = scratch(source, GROUP * size), scratch(source, GROUP * size)

    def keep(row: Value, low: Value, high: Value) -> list[Value]:
        store(lows + row * size, low)
        store(highs + row * size, high)
        return []

    def measure(row: Value, probes: list[Value]) -> list[Value]:
        start = source + row * dim * 4
        first = load(start, F32, lanes=0).spread()

        def step(column: Value, lanes: int, count: Value | None, state: list[Value]) -> list[Value]:
            low, high, probe = state
            values = load_filled(start + column * 4, lanes, count, first)
            parts = values.split()
            # Minimum and maximum can drop a NaN, so one turns the probe into infinity.
            numbers = map(Value.is_number_with, parts[::2], parts[::-2])
            probe = probe.where(functools.reduce(Value.__and__, numbers), math.inf)
            lowest, highest = values.reduce(Value.min, LANES), values.reduce(Value.max, LANES)
            return [low.min(lowest), high.max(highest), probe]

        ahead = upcoming + (row * dim * value_bytes >> 1)
        low, high, probe = sweep(dim, ahead, value_bytes, [first, first, *probes], step)
        return [*keep(row, low, high), probe]

    zeros = source.constant(F32, [0] * LANES)
    (probe,) = loop(0, rows, [zeros], measure)
    loop(rows, rows.constant(rows.element, GROUP), [], lambda row, _: keep(row, zeros, zeros))
    low = reduce_each([load(lows + row * size, F32) for row in range(GROUP)], Value.min)
    high = reduce_each([load(highs + row * size, F32) for row in range(GROUP)], Value.max)
    finite = abs(low).max(abs(high)).max(probe) < math.inf
    return low, high, finite.reduce(Value.__and__)
