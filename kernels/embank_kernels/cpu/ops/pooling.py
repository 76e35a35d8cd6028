"""Pooled lookups. A bag's sums stay in vector registers, one block of columns at a time."""

from embank_kernels.backend import ZERO_ROW
from embank_kernels.cpu.arrays import Array, plain_format
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.cpu.memory import CACHE_LINE, load_int64
from embank_kernels.cpu.ops.bags import row_addresses
from embank_kernels.cpu.ops.blocks import Block, block_width, for_block
from embank_kernels.cpu.ops.coding import Coder, code_rows
from embank_kernels.cpu.ops.maximum import pool_maxima
from embank_kernels.cpu.ops.prefetching import FAR, FAR_LEVEL, NEAR, prefetch_rows
from embank_kernels.cpu.ops.tiles import TILE_ROWS, new_tile, store_tile, tile_vector, value_bytes
from embank_kernels.cpu.vectors.access import load, prefetch_line, scratch, store
from embank_kernels.cpu.vectors.flow import branch, loop
from embank_kernels.cpu.vectors.values import F32, I64, LANES, Int, Value, vectorized
from embank_kernels.formats import FP32
from embank_kernels.pooling import PoolColumns, PoolLayout
from embank_kernels.records import Span

NO_CODER = Coder()
_FP32 = FP32.number

# Bags are pooled in runs, so that short ones share the cost of choosing their code. A run's rows
# stay in the first-level cache from one block to the next.
_RUN_IDS = 64


def pool(
    addresses: Array, offsets: Array, weights: Array | None, layout: PoolLayout, out: Array
) -> None:
    dtype = plain_format("out", out).number
    pool_bags(addresses, offsets, weights, layout.columns, len(out), dtype, None, out, NO_CODER)


def pool_ids(
    ids: Array, lengths: Array, weights: Array | None, tables: Array, layout: PoolLayout, out: Array
) -> None:
    addresses, offsets = row_addresses(ids, lengths, tables)
    pool(addresses, offsets, weights, layout, out)


@vectorized
def _new_one(beside: Int) -> Int:
    """The address of the weight of every id of an unweighted feature."""
    one = scratch(beside, 4)
    store(one, beside.constant(F32, 1))
    return one


@vectorized
def _sum_bags(
    addresses: Int,
    offsets: Int,
    bags: Int,
    last_index: Int,
    weights: Int,
    weight_step: Int,
    number: Int,
    column: Int,
    width: Int,
    tile: Int,
) -> None:
    """Writes one block of each bag's sums."""

    def sum_bags(block: Block) -> None:
        codec = block.codec

        def add_row(row: Value, weight: Value, biases: Value, *sums: Value) -> list[Value]:
            """Adds a row to the sums. Its bias is the same in every column, so is summed apart."""
            scale, bias = codec.scale(row), codec.bias(row)
            factor = ((weight * scale if scale else weight) * codec.factor).spread()
            terms = zip(block.codes(row), sums, strict=True)
            return [
                weight.multiply_add(bias, biases) if bias else biases,
                *(codes.multiply_add(factor, total) for codes, total in terms),
            ]

        def visit(i: Value, state: list[Value]) -> list[Value]:
            def ahead(rows: int) -> Value:
                return load(addresses + (i + rows).min(last_index) * 8, I64, lanes=0)

            prefetch_line(addresses + (i + 4 * FAR) * 8)  # Or a miss here holds up all the rest.
            block.prefetch(ahead(FAR), FAR_LEVEL)
            block.prefetch(ahead(NEAR), level=1)
            row = load(addresses + i * 8, I64, lanes=0)
            weight = load(weights + i * weight_step, F32, lanes=0)
            return branch(row.equals(ZERO_ROW), lambda: state, lambda: add_row(row, weight, *state))

        def sum_bag(bag: Value, _: list[Value]) -> list[Value]:
            zero = bag.constant(F32, 0)
            zeros = [zero] + [zero.spread()] * block.vectors
            biases, *sums = loop(*_bounds(offsets, bag), zeros, visit)
            for position, each in enumerate(map(codec.in_order, sums)):
                total = each + biases if codec.format.kind == "affine" else each
                store(tile_vector(tile, bag, position), total)
            return []

        loop(0, bags, [], sum_bag)

    for_block(number, column, width, sum_bags)


@vectorized
def _average(tile: Int, offsets: Int, bags: Int, width: Int) -> None:
    def divide(bag: Value, position: Value) -> list[Value]:
        (start, end), sums = _bounds(offsets, bag), tile_vector(tile, bag, position)
        store(sums, load(sums, F32) / (end - start).max(1).to(F32))
        return []

    vectors = (width + (LANES - 1)) // LANES
    loop(0, bags, [], lambda bag, _: loop(0, vectors, [], lambda n, _: divide(bag, n)))


def _bounds(offsets: Value, bag: Value) -> tuple[Value, Value]:
    return load(offsets + bag * 8, I64, lanes=0), load(offsets + bag * 8 + 8, I64, lanes=0)


@EntryPoint
def pool_bags(
    addresses: Address,
    offsets: Address,
    weights: Address,
    features: Span[PoolColumns],
    batch: int,
    dtype: int,
    targets: Address,
    out: Address,
    coder: Coder,
) -> int:
    """Writes sample i's values to the address `targets[i]`, of any alignment, or else to `out`. If
    the coder has sinks, the samples go to those instead, one sink after another. Returns what
    `store_tile` does."""
    first, last_index = load_int64(offsets), load_int64(offsets + 8 * len(features) * batch) - 1
    prefetch_rows(addresses, first, last_index + 1, FAR, 2 * CACHE_LINE)
    is_coded, tile, one = coder.sink_count != 0, new_tile(batch), _new_one(batch)
    stored_as, past_fp16 = _FP32 if is_coded else dtype, 0
    out_bytes, last = value_bytes(stored_as), features[len(features) - 1]
    for number, feature in enumerate(features):
        bounds, format, dim = offsets + 8 * number * batch, feature.format, feature.dim
        factors, step = (weights + 0, 4) if feature.is_weighted else (one, 0)
        stride = (dim if is_coded else last.first_column + last.dim) * out_bytes
        ids = load_int64(bounds + 8 * batch) - load_int64(bounds)
        bags_a_run = max(1, min(TILE_ROWS, _RUN_IDS * batch // (ids + 1)))
        bag = sink = row = 0  # `row` is the bag's place in its sink.
        while bag < batch:
            run, bags = bounds + 8 * bag, min(bags_a_run, batch - bag)
            own_targets, own_out = 0, out + feature.first_column * out_bytes
            if is_coded:
                while row == coder.sinks[sink].rows:
                    sink, row = sink + 1, 0
                bags, own_out = min(bags, coder.sinks[sink].rows - row), coder.values.address
            elif targets != 0:
                own_targets = targets + 8 * bag
            else:
                own_out += bag * stride

            column = dim if feature.is_maximum else 0
            if feature.is_maximum:
                past_fp16 |= pool_maxima(
                    addresses,
                    run,
                    feature,
                    bags,
                    last_index,
                    stored_as,
                    own_targets,
                    own_out,
                    stride,
                )
            while column < dim:
                width = block_width(dim - column)
                _sum_bags(
                    addresses, run, bags, last_index, factors, step, format, column, width, tile
                )
                if feature.is_mean:
                    _average(tile, run, bags, width)
                target = own_out + column * out_bytes
                past_fp16 |= store_tile(tile, bags, width, stored_as, own_targets, target, stride)
                column += width
            if is_coded:
                coder.feature, coder.first_column, coder.dim = number, feature.first_column, dim
                code_rows(coder, coder.sinks[sink], row, bags)
            bag, row = bag + bags, row + bags
    return past_fp16
