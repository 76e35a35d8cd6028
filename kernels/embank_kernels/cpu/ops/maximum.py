"""Max pooling. A bag's largest values stay in a register, 16 columns at a time."""

import math

from embank_kernels.backend import ZERO_ROW
from embank_kernels.cpu.codecs import for_codec
from embank_kernels.cpu.codecs.base import Codec
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.cpu.memory import load_int64
from embank_kernels.cpu.ops.blocks import BLOCK, Block, for_columns
from embank_kernels.cpu.ops.prefetching import FAR, FAR_LEVEL
from embank_kernels.cpu.ops.tiles import new_tile, store_tile, value_bytes
from embank_kernels.cpu.vectors.access import load, store
from embank_kernels.cpu.vectors.flow import branch, loop
from embank_kernels.cpu.vectors.values import F32, I64, LANES, Int, Value, vectorized
from embank_kernels.pooling import PoolColumns


@vectorized
def _find_maxima(
    addresses: Int, start: Int, end: Int, final: Int, number: Int, first: Int, width: Int, tile: Int
) -> None:
    """Of `width` columns from `first` on. `final` is the last index of the whole batch."""
    zeros = start.constant(F32, [0] * LANES)
    lowest = zeros.where(start.equals(end), -math.inf)

    def find(block: Block) -> None:
        def visit(i: Value, state: list[Value]) -> list[Value]:
            block.prefetch(load(addresses + (i + FAR).min(final) * 8, I64, lanes=0), FAR_LEVEL)
            row = load(addresses + i * 8, I64, lanes=0)
            values = branch(row.equals(ZERO_ROW), lambda: zeros, lambda: next(block.values(row)))
            return [values.max(state[0])]

        store(tile + (block.column - first) * 4, *loop(start, end, [lowest], visit))

    for_codec(number, Codec, lambda codec: for_columns(codec, first, width, LANES, find))


@EntryPoint
def pool_maxima(
    addresses: Address,
    bounds: Address,
    feature: PoolColumns,
    batch: int,
    final: int,
    dtype: int,
    targets: Address,
    out: Address,
    stride: int,
) -> int:
    """Sample i goes to `out + targets[i]` or, without `targets`, to `out + i * stride`. Returns
    what `store_tile` does."""
    tile, past_fp16 = new_tile(batch), 0
    for sample in range(batch):
        start, end = load_int64(bounds + 8 * sample), load_int64(bounds + 8 * sample + 8)
        row = out + (load_int64(targets + 8 * sample) if targets != 0 else sample * stride)
        for column in range(0, feature.dim, BLOCK):
            width = min(feature.dim - column, BLOCK)
            _find_maxima(addresses, start, end, final, feature.format, column, width, tile)
            past_fp16 |= store_tile(tile, 1, width, dtype, 0, row + column * value_bytes(dtype), 0)
    return past_fp16
