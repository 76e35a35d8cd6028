"""Tiles: fp32 scratch space on a kernel's stack, for one block of columns of a few results.

Lookups write to a tile with code for their row format, and it is stored with code for the result's
dtype. So neither is compiled once for each of the other.
"""

from embank_kernels.cpu.codecs import for_codec
from embank_kernels.cpu.codecs.base import PlainCodec
from embank_kernels.cpu.entry import subroutine
from embank_kernels.cpu.ops.blocks import BLOCK, WIDE_BLOCK
from embank_kernels.cpu.vectors.access import load, scratch, store
from embank_kernels.cpu.vectors.flow import branch, loop
from embank_kernels.cpu.vectors.values import F32, I32, I64, LANES, Int, Value, vectorized
from embank_kernels.formats import FP32

TILE_ROWS = 16
_FP32 = FP32.number
_ROW_BYTES = 4 * WIDE_BLOCK
_MAGNITUDE, _PAST_FP16 = 0x7FFF_FFFF, 0x477F_F000  # Bits of an fp32. 65,520 rounds to infinity.


@vectorized
def new_tile(beside: Int) -> Int:
    return scratch(beside, TILE_ROWS * _ROW_BYTES)


@subroutine
def value_bytes(dtype: int) -> int:
    """Of the plain format with this number."""
    return 4 if dtype == _FP32 else 2


def tile_vector(tile: Value, row: Value, position: Value | int) -> Value:
    """The address of a row's first, second or later 16 columns."""
    return tile + row * _ROW_BYTES + position * (4 * LANES)


@vectorized
def store_tile(
    tile: Int, rows: Int, width: Int, dtype: Int, targets: Int, out: Int, stride: Int
) -> Int:
    """Row i goes to `out + i * stride` or, unless `targets` is 0, to `out + targets[i]`.

    Returns 1 if a value is too large for fp16, whatever the dtype, and else 0.
    """

    def store_rows(codec: PlainCodec) -> list[Value]:
        def store_row(row: Value, largest: list[Value]) -> list[Value]:
            def store_from(column: int, count: Value | None, largest: Value) -> Value:
                values = load(tile_vector(tile, row, column // LANES), F32, BLOCK)
                store(target + codec.format.code_bytes(column), codec.encode(values), count)
                return largest.max(values.view(I32) & _MAGNITUDE)

            target = out + branch(
                targets.equals(0), lambda: row * stride, lambda: load(targets + row * 8, I64, 0)
            )
            first = store_from(0, width, *largest)
            return [branch(width > BLOCK, lambda: store_from(BLOCK, None, first), lambda: first)]

        return loop(0, rows, [rows.constant(I32, [0] * BLOCK)], store_row)

    (largest,) = for_codec(dtype, PlainCodec, store_rows)
    is_stored = rows.constant(I32, list(range(BLOCK))) < width.to(I32)
    return (largest.where(is_stored, 0).reduce(Value.max) > _PAST_FP16 - 1).to(I64)
