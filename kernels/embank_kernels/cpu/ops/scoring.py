"""Scores of rows against a query, straight from their codes.

A row becomes one vector of partial sums. Sixteen rows then add up their lanes together, which
takes a fifth of the instructions of doing so for each row.
"""

import math
from functools import partial

import numpy as np

from embank_kernels.backend import COSINE, DOT, L2, METRICS, ZERO_ROW, Metric
from embank_kernels.cpu.arrays import Array
from embank_kernels.cpu.codecs import CODECS
from embank_kernels.cpu.codecs.base import Codec
from embank_kernels.cpu.entry import Address, EntryPoint, Int64s
from embank_kernels.cpu.memory import CACHE_LINE, load_float
from embank_kernels.cpu.ops.blocks import Block, for_vectors
from embank_kernels.cpu.ops.prefetching import FAR, FAR_LEVEL, NEAR, request_rows
from embank_kernels.cpu.vectors.access import load, request_line, scratch, store
from embank_kernels.cpu.vectors.flow import branch, loop, switch
from embank_kernels.cpu.vectors.values import (
    F32,
    I32,
    I64,
    LANES,
    Float,
    Int,
    Value,
    reduce_each,
    vectorized,
)
from embank_kernels.formats import RowFormat

_VECTOR_BYTES = 4 * LANES


def score(
    addresses: Array, offsets: Array, queries: Array, format: RowFormat, metric: Metric, out: Array
) -> None:
    bags, dim = queries.shape
    starts = queries.ctypes.data + 4 * dim * np.arange(bags, dtype=np.int64)
    score_to(addresses, format, dim, metric, offsets, starts, out)


def score_to(
    addresses: Array,
    format: RowFormat,
    dim: int,
    metric: Metric,
    bounds: Array,
    queries: Array,
    scores: Array,
) -> None:
    """Like `score`, but `queries` (int64 [bags]) are the addresses of the queries, and `bounds`
    may start anywhere in `addresses`. The fp32 `scores` are indexed like `addresses`."""
    kind = format.number, format.stride(dim), dim, METRICS.index(metric)
    _score(addresses, bounds, queries, len(queries), *kind, scores)


class _Query:
    """Emits the code that compares one row with a query.

    `summary` is the sum of the query's values for a dot product, and its norm for the others.
    """

    def __init__(self, address: Value, dim: Value, summary: Value) -> None:
        self._address, self._dim, self._summary = address, dim, summary
        rest = dim & (LANES - 1)
        self._last = load(address + (dim - rest) * 4, F32, LANES, rest)
        self._inside = dim.constant(I32, list(range(LANES))) < rest.to(I32)
        self._zeros = dim.constant(F32, [0] * LANES)

    def sums(self, codec: Codec, metric: int, row: Value) -> list[Value]:
        """The partial sums of the score, and for a cosine those of the row's squares."""

        def add(block: Block, state: list[Value]) -> list[Value]:
            total, squares = state
            values = codec.in_order(*block.codes(row)) if metric == DOT else next(block.values(row))
            if block.full:
                query = load(self._address + block.column * 4, F32)
            else:
                query, values = self._last, values.where(self._inside, 0)
            if metric == L2:
                values = query = values - query
            if metric == COSINE:
                squares = values.multiply_add(values, squares)
            return [values.multiply_add(query, total), squares]

        first = row.constant(I64, 0)
        total, squares = for_vectors(codec, first, self._dim, [self._zeros] * 2, add)
        # query . (codes * scale + bias) = (query . codes) * scale + sum(query) * bias
        if metric == DOT and (scale := codec.scale(row)):
            total *= scale * codec.factor
        if metric == DOT and (bias := codec.bias(row)):
            total = (self._summary / LANES).spread().multiply_add(bias, total)
        return [total, squares]

    def sums_of_zeros(self, metric: Value) -> list[Value]:
        total = (self._summary * self._summary / LANES).where(metric.equals(L2), 0)
        return [total.spread(), self._zeros]


def _request(row: Value, row_bytes: Value, level: int) -> None:
    def request_inner(line: Value, _: list[Value]) -> list[Value]:
        request_line(row + line * CACHE_LINE, level)
        return []

    request_line(row, level)
    loop(1, ((row_bytes + (CACHE_LINE - 9)) // CACHE_LINE).min(16), [], request_inner)
    request_line(row + row_bytes - 8, level)


def _add_lanes(vectors: Value) -> Value:
    loaded = [load(vectors + row * _VECTOR_BYTES, F32) for row in range(LANES)]
    return reduce_each(loaded, Value.__add__)


def _cosines(dots: Value, squares: Value, query_norm: Value) -> Value:
    norms = squares.sqrt().where(squares < math.inf, math.nan)  # Or overflow would score 0.
    cosines, one = dots / norms / query_norm, dots.constant(F32, 1)
    return (one * -1).max(one.min(cosines)).where((norms > 0) & (query_norm > 0), norms * 0)


@vectorized
def _score_bag(
    addresses: Int,
    start: Int,
    end: Int,
    final: Int,
    query_address: Int,
    summary: Float,
    number: Int,
    row_bytes: Int,
    dim: Int,
    metric: Int,
    scores: Int,
) -> None:
    """`final` is the last index of the whole batch."""
    query = _Query(query_address, dim, summary)
    totals, squares = (scratch(start, LANES * _VECTOR_BYTES) for _ in range(2))

    def score_group(group: Value, _: list[Value]) -> list[Value]:
        def sum_row(lane: Value, _: list[Value]) -> list[Value]:
            i = first + lane
            _request(load(addresses + (i + FAR).min(final) * 8, I64, 0), row_bytes, FAR_LEVEL)
            _request(load(addresses + (i + NEAR).min(final) * 8, I64, 0), row_bytes, level=1)
            row = load(addresses + i * 8, I64, lanes=0)
            cases = {
                codec.format.number * len(METRICS) + each: partial(query.sums, codec, each, row)
                for codec in CODECS
                for each in range(len(METRICS))
            }
            sums = branch(
                row.equals(ZERO_ROW),
                lambda: query.sums_of_zeros(metric),
                lambda: switch(number * len(METRICS) + metric, cases),
            )
            for vectors, vector in zip((totals, squares), sums, strict=True):
                store(vectors + lane * _VECTOR_BYTES, vector)
            return []

        first = start + group * LANES
        count = (end - first).min(LANES)
        loop(0, count, [], sum_row)
        total = _add_lanes(totals)
        cases = {
            DOT: lambda: total,
            COSINE: lambda: _cosines(total, _add_lanes(squares), summary),
            L2: total.sqrt,
        }
        store(scores + first * 4, switch(metric, cases), count)
        return []

    loop(0, (end - start + (LANES - 1)) // LANES, [], score_group)


@EntryPoint
def _score(
    addresses: Address,
    bounds: Int64s,
    queries: Int64s,
    bags: int,
    format: int,
    row_bytes: int,
    dim: int,
    metric: int,
    scores: Address,
) -> None:
    final = bounds[bags] - 1
    request_rows(addresses, bounds[0], final + 1, FAR, row_bytes)
    for bag in range(bags):
        query, total = queries[bag], 0.0  # In fp64, where no square of an fp32 is lost.
        for column in range(dim):
            value = np.float64(load_float(query + 4 * column))
            total += value if metric == DOT else value * value
        summary = np.float32(total if metric == DOT else math.sqrt(total))
        start, end = bounds[bag], bounds[bag + 1]
        _score_bag(
            addresses, start, end, final, query, summary, format, row_bytes, dim, metric, scores
        )
