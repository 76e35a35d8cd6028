"""Scores of rows against a query, straight from their codes.

A row becomes one vector of partial sums. Sixteen rows then add up their lanes together, which
takes a fifth of the instructions of doing so for each row.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial, reduce

import numpy as np

from embank_kernels.backend import COSINE, DOT, L2, METRICS, ZERO_ROW, Metric
from embank_kernels.cpu.arrays import Array
from embank_kernels.cpu.codecs import for_codec
from embank_kernels.cpu.codecs.base import Codec
from embank_kernels.cpu.entry import Address, EntryPoint, Int64s
from embank_kernels.cpu.memory import load_float
from embank_kernels.cpu.ops.blocks import BLOCK, Block, for_columns
from embank_kernels.cpu.ops.prefetching import FAR, FAR_LEVEL, NEAR, prefetch_rows
from embank_kernels.cpu.vectors.access import load, scratch, store
from embank_kernels.cpu.vectors.flow import branch, loop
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
from embank_kernels.norms import LARGE_BOOST, LARGE_NORM, SMALL_BOOST, SMALL_NORM

_VECTOR_BYTES = 4 * LANES


def score(
    addresses: Array, offsets: Array, queries: Array, format: RowFormat, metric: Metric, out: Array
) -> None:
    bags, dim = queries.shape
    starts = queries.ctypes.data + 4 * dim * np.arange(bags, dtype=np.int64)
    kind = format.number, format.stride(dim), dim, METRICS.index(metric)
    score_bags(addresses, offsets, starts, bags, *kind, out)


class _Group:
    """Emits the code that adds one block of up to 16 rows to their partial sums."""

    def __init__(self, addresses: Value, last_index: Value, query: Value, dim: Value) -> None:
        self._addresses, self._last_index, self._query = addresses, last_index, query
        self.boosts = scratch(dim, _VECTOR_BYTES)  # For each row; see `_boosts_for`.
        rest = dim & (LANES - 1)
        self._query_end = load(query + (dim - rest) * 4, F32, LANES, rest)
        self._inside = dim.constant(I32, list(range(LANES))) < rest.to(I32)
        self._zeros = dim.constant(F32, [0] * LANES)
        self.products, self.squares = (scratch(dim, LANES * _VECTOR_BYTES) for _ in range(2))

    def start(self, first: Value, count: Value) -> None:
        self._first, self.count = first, count

    def clear(self, sums: Value) -> None:
        for row in range(LANES):
            store(sums + row * _VECTOR_BYTES, self._zeros)

    def add_products(self, block: Block) -> None:
        """query . (codes * scale + bias) is (query . codes) * scale + sum(query) * bias."""
        codec, query = block.codec, self._query_vectors(block)
        query_sum = reduce(Value.__add__, query)

        def add(row: Value, place: Value) -> None:
            codes = (self._masked(block, codec.in_order(each)) for each in block.codes(row))
            terms, total = zip(codes, query, strict=True), load(self.products + place, F32)
            own = Value.__mul__(*next(terms))
            for each, factors in terms:
                own = each.multiply_add(factors, own)
            scale, bias = codec.scale(row), codec.bias(row)
            total = own.multiply_add(scale * codec.factor, total) if scale else own + total
            store(self.products + place, query_sum.multiply_add(bias, total) if bias else total)

        self._for_rows(block, add, lambda place: None)

    def add_squares(self, is_distance: Value, query_boost: Value, block: Block) -> None:
        """Adds squared distances to the query or, for a cosine, the row's squares and products."""
        query = self._query_vectors(block)
        origins = [each.where(is_distance, 0) for each in query]
        query = [each * query_boost for each in query]

        def add(vectors: Iterable[Value], place: Value) -> None:
            products, squares = load(self.products + place, F32), load(self.squares + place, F32)
            boost = load(self.boosts + place // LANES, F32, lanes=0)
            for values, factors, origin in zip(vectors, query, origins, strict=True):
                values = (self._masked(block, values) - origin) * boost
                products = values.multiply_add(factors, products)
                squares = values.multiply_add(values, squares)
            store(self.products + place, products)
            store(self.squares + place, squares)

        add_zeros = partial(add, [self._zeros] * block.vectors)
        self._for_rows(block, lambda row, place: add(block.values(row), place), add_zeros)

    def _for_rows(
        self, block: Block, add: Callable[[Value, Value], None], add_zeros: Callable[[Value], None]
    ) -> None:
        def visit(lane: Value, _: list[Value]) -> list[Value]:
            def ahead(rows: int) -> Value:
                return load(self._addresses + (i + rows).min(self._last_index) * 8, I64, lanes=0)

            i, place = self._first + lane, lane * _VECTOR_BYTES
            block.prefetch(ahead(FAR), FAR_LEVEL)
            block.prefetch(ahead(NEAR), level=1)
            row = load(self._addresses + i * 8, I64, lanes=0)
            branch(row.equals(ZERO_ROW), lambda: add_zeros(place), lambda: add(row, place))
            return []

        loop(0, self.count, [], visit)

    def _query_vectors(self, block: Block) -> list[Value]:
        if not block.full:
            return [self._query_end]
        start = self._query + block.column * 4
        return [load(start + n * _VECTOR_BYTES, F32) for n in range(block.vectors)]

    def _masked(self, block: Block, vector: Value) -> Value:
        return vector if block.full else vector.where(self._inside, 0)


def _add_lanes(vectors: Value) -> Value:
    loaded = [load(vectors + row * _VECTOR_BYTES, F32) for row in range(LANES)]
    return reduce_each(loaded, Value.__add__)


def _boosts_for(norms: Value) -> Value:
    small = norms.constant(F32, SMALL_BOOST).where(norms < SMALL_NORM, 1)
    return small.where(norms < LARGE_NORM, LARGE_BOOST)


def _cosines(dots: Value, norms: Value, query_norm: Value) -> Value:
    cosines, one = dots / norms / query_norm, dots.constant(F32, 1)
    return (one * -1).max(one.min(cosines)).where((norms > 0) & (query_norm > 0), norms * 0)


@vectorized
def _score_bag(
    addresses: Int,
    start: Int,
    end: Int,
    last_index: Int,
    query: Int,
    query_boost: Float,
    query_norm: Float,
    number: Int,
    dim: Int,
    metric: Int,
    scores: Int,
) -> None:
    """Scores the rows from `start` to `end` against one query."""
    group = _Group(addresses, last_index, query, dim)

    def add_up(add: Callable[[Block], None]) -> Value:
        group.clear(group.products)
        for_codec(number, Codec, lambda codec: for_columns(codec, dim * 0, dim, BLOCK, add))
        return _add_lanes(group.products)

    def by_norms() -> Value:
        def add_boosted(boosts: Value) -> list[Value]:
            store(group.boosts, boosts)
            group.clear(group.squares)
            dots = add_up(partial(group.add_squares, metric.equals(L2), query_boost))
            return [dots, _add_lanes(group.squares).sqrt(), boosts]

        def attempt(n: Value, last: list[Value]) -> list[Value]:
            """The second is made only if the squares of some row have left fp32's range."""
            is_row = n.constant(I32, list(range(LANES))) < group.count.to(I32)
            boosts = _boosts_for(last[1]).where(is_row, 1)
            is_needed = n.equals(0) | (abs(boosts - 1).reduce(Value.max) > 0)
            return branch(is_needed, partial(add_boosted, boosts), lambda: last)

        ones = dim.constant(F32, [1] * LANES)
        dots, norms, boosts = loop(0, dim.constant(I64, 2), [ones, ones, ones], attempt)
        return branch(
            metric.equals(L2), lambda: norms / boosts, lambda: _cosines(dots, norms, query_norm)
        )

    def score_group(n: Value, _: list[Value]) -> list[Value]:
        first = start + n * LANES
        group.start(first, count := (end - first).min(LANES))
        values = branch(metric.equals(DOT), lambda: add_up(group.add_products), by_norms)
        store(scores + first * 4, values, count)
        return []

    loop(0, (end - start + (LANES - 1)) // LANES, [], score_group)


@EntryPoint
def score_bags(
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
    """`queries` has the address of each bag's. `bounds` may start anywhere in `addresses`, and the
    fp32 `scores` are indexed like those."""
    last_index = bounds[bags] - 1
    prefetch_rows(addresses, bounds[0], last_index + 1, FAR, row_bytes)
    for bag in range(bags):
        query, squares = queries[bag], 0.0  # In fp64, where no square of an fp32 is lost.
        for column in range(dim if metric == COSINE else 0):
            value = np.float64(load_float(query + 4 * column))
            squares += value * value
        start, end, norm = bounds[bag], bounds[bag + 1], math.sqrt(squares)
        boost = SMALL_BOOST if 0 < norm < SMALL_NORM else LARGE_BOOST if norm > LARGE_NORM else 1.0
        boosted = np.float32(boost), np.float32(norm * boost)
        _score_bag(addresses, start, end, last_index, query, *boosted, format, dim, metric, scores)
