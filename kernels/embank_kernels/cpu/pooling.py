"""Pooled lookups. A bag's sums stay in vector registers, one block of columns at a time."""

import numpy as np

from embank_kernels.backend import ZERO_ROW
from embank_kernels.cpu.access import load, scratch, store
from embank_kernels.cpu.arrays import Array, plain_format
from embank_kernels.cpu.blocks import (
    BLOCK,
    NEAR,
    WIDE_BLOCK,
    for_block,
    load_block,
    request_ahead,
)
from embank_kernels.cpu.codes import decode_factor, store_values
from embank_kernels.cpu.entry import Address, EntryPoint, Int64s
from embank_kernels.cpu.flow import branch, loop
from embank_kernels.cpu.memory import CACHE_LINE, load_int64, prefetch
from embank_kernels.cpu.processor import has_avx512
from embank_kernels.cpu.vectors import F32, I64, LANES, Int, Value, vectorized
from embank_kernels.formats import RowFormat
from embank_kernels.pooling import COLUMN, DIM, FIELDS, FORMAT, MEAN, WEIGHTED, PoolLayout

_ONE = np.ones(1, np.float32)  # The weight of every id of an unweighted feature.

# Bags are pooled in runs, so that short ones share the cost of choosing their code. A run's rows
# stay in the first-level cache from one block to the next.
_RUN_BAGS, _RUN_IDS = 16, 64
_SUMS_BYTES = 4 * WIDE_BLOCK


def pool(
    addresses: Array, offsets: Array, weights: Array | None, layout: PoolLayout, out: Array
) -> None:
    table, dtype = layout.table, plain_format("out", out).number
    bags = addresses, offsets, weights, _ONE
    _pool(*bags, table, len(table), len(out), None, out, layout.total_dim, dtype, out.itemsize)


def pool_to(
    addresses: Array,
    offsets: Array,
    weights: Array | None,
    layout: PoolLayout,
    dtype: RowFormat,
    targets: Array,
) -> None:
    """Like `pool`, but writes sample i's values to the address `targets[i]` (int64 [batch])."""
    table, batch, number, size = layout.table, len(targets), dtype.number, dtype.bits // 8
    _pool.compiled(
        addresses, offsets, weights, _ONE, table, len(table), batch, targets, None, 0, number, size
    )


@vectorized
def _block_width(columns_left: Int) -> Int:
    narrow = columns_left.min(BLOCK)
    if not has_avx512():
        return narrow
    return columns_left.min(WIDE_BLOCK).where(columns_left > WIDE_BLOCK - LANES, narrow)


@vectorized
def _room_for_sums(beside: Int) -> Int:
    return scratch(beside, _RUN_BAGS * _SUMS_BYTES)


@vectorized
def _sum_bags(
    addresses: Int,
    offsets: Int,
    bags: Int,
    final: Int,
    weights: Int,
    weight_step: Int,
    number: Int,
    column: Int,
    width: Int,
    out: Int,
) -> None:
    """Writes one block of each bag's sums in fp32. `final` is the last index of the whole batch."""

    def sum_bags(format: RowFormat, vectors: int) -> None:
        def add_row(row: Value, weight: Value, biases: Value, *sums: Value) -> list[Value]:
            """A row's bias is the same in every column, so the biases are summed by themselves."""
            scale = weight * load(row, F32, lanes=0) if format.header_bytes else weight
            scale = scale.spread() * decode_factor(format)
            if format.kind == "affine":
                biases = weight.multiply_add(load(row + 4, F32, lanes=0), biases)
            codes = load_block(format, vectors, row, column, width)
            return [biases, *(c.multiply_add(scale, s) for c, s in zip(codes, sums, strict=True))]

        def visit(i: Value, state: list[Value]) -> list[Value]:
            def ahead(rows: int) -> Value:
                return load(addresses + (i + rows).min(final) * 8, I64, lanes=0)

            request_ahead(format, vectors, ahead, column, width)
            row = load(addresses + i * 8, I64, lanes=0)
            weight = load(weights + i * weight_step, F32, lanes=0)
            return branch(row.equals(ZERO_ROW), lambda: state, lambda: add_row(row, weight, *state))

        def sum_bag(bag: Value, _: list[Value]) -> list[Value]:
            zero = bag.constant(F32, 0)
            biases, *sums = loop(*_bounds(offsets, bag), [zero] + [zero.spread()] * vectors, visit)
            for position, each in enumerate(sums):
                total = each + biases if format.kind == "affine" else each
                store(out + bag * _SUMS_BYTES + position * 4 * LANES, total)
            return []

        loop(0, bags, [], sum_bag)

    for_block(number, width, sum_bags, wide=has_avx512())


@vectorized
def _store_bags(
    sums: Int,
    offsets: Int,
    bags: Int,
    mean: Int,
    width: Int,
    dtype: Int,
    targets: Int,
    out: Int,
    stride: Int,
) -> None:
    """Takes up to BLOCK columns of what `_sum_bags` wrote. With `targets`, `out` is an offset."""

    def store_bag(bag: Value, _: list[Value]) -> list[Value]:
        def average() -> Value:
            start, end = _bounds(offsets, bag)
            return total / (end - start).max(1).to(F32)

        total = load(sums + bag * _SUMS_BYTES, F32, BLOCK)
        row = branch(
            targets.equals(0), lambda: bag * stride, lambda: load(targets + bag * 8, I64, lanes=0)
        )
        store_values(dtype, out + row, branch(mean > 0, average, lambda: total), width)
        return []

    loop(0, bags, [], store_bag)


def _bounds(offsets: Value, bag: Value) -> tuple[Value, Value]:
    return load(offsets + bag * 8, I64, lanes=0), load(offsets + bag * 8 + 8, I64, lanes=0)


@EntryPoint
def _pool(
    addresses: Address,
    offsets: Address,
    weights: Address,
    one: Address,
    table: Int64s,
    features: int,
    batch: int,
    targets: Address,
    out: Address,
    total_dim: int,
    dtype: int,
    out_bytes: int,
) -> None:
    first, final = load_int64(offsets), load_int64(offsets + 8 * features * batch) - 1
    for i in range(first, min(first + NEAR, final + 1)):
        prefetch(load_int64(addresses + 8 * i))
        prefetch(load_int64(addresses + 8 * i) + CACHE_LINE)
    sums, stride = _room_for_sums(batch), total_dim * out_bytes
    for feature in range(features):
        own, bounds = feature * FIELDS, offsets + 8 * feature * batch
        format, dim, mean = table[own + FORMAT], table[own + DIM], table[own + MEAN]
        factors, step = (weights + 0, 4) if table[own + WEIGHTED] else (one + 0, 0)
        ids = load_int64(bounds + 8 * batch) - load_int64(bounds)
        bags_a_run = max(1, min(_RUN_BAGS, _RUN_IDS * batch // (ids + 1)))
        bag = 0
        while bag < batch:
            run = bounds + 8 * bag, min(bags_a_run, batch - bag)
            target = out + bag * stride + table[own + COLUMN] * out_bytes
            own_targets, column = targets + 8 * bag if targets != 0 else 0, 0
            while column < dim:
                width = _block_width(dim - column)
                _sum_bags(addresses, *run, final, factors, step, format, column, width, sums)
                for part in range(0, width, BLOCK):
                    place = own_targets, target + (column + part) * out_bytes, stride
                    _store_bags(sums + 4 * part, *run, mean, width - part, dtype, *place)
                column += width
            bag += bags_a_run
