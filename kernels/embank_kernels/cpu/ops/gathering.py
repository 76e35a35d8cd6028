"""Lookups without pooling: one result for each id, as values or as codes."""

import numpy as np

from embank_kernels import checks
from embank_kernels.backend import ZERO_ROW
from embank_kernels.cpu.arrays import DTYPES, Array, contiguous, output, plain_format
from embank_kernels.cpu.entry import Address, EntryPoint, Int64s
from embank_kernels.cpu.memory import load_float, load_int64, store_float
from embank_kernels.cpu.ops.blocks import Block, block_width, for_block
from embank_kernels.cpu.ops.prefetching import FAR, NEAR, prefetch_rows, skip_padding
from embank_kernels.cpu.ops.tiles import new_tile, store_tile, tile_vector, value_bytes
from embank_kernels.cpu.records import stack_ints
from embank_kernels.cpu.vectors.access import load, store
from embank_kernels.cpu.vectors.copying import clear_bytes, copy_bytes
from embank_kernels.cpu.vectors.flow import loop
from embank_kernels.cpu.vectors.values import I64, Int, Value, vectorized
from embank_kernels.formats import HEADER_BYTES, RowFormat

_STRETCH = 4  # Rows that share the cost of choosing their code. More would bunch up the prefetches.


def gather(addresses: Array, format: RowFormat, out: Array) -> None:
    (count, dim), dtype = out.shape, plain_format("out", out).number
    gather_into(addresses, count, format.number, format.stride(dim), dim, dtype, out)


def gather_codes(
    addresses: Array, format: RowFormat, codes: Array, scales: Array, biases: Array
) -> None:
    _split_into(addresses, len(codes), codes.shape[1], codes, scales, biases)


def dequantize_rows(
    rows: Array, format: RowFormat, dim: int, dtype: RowFormat, out: Array | None = None
) -> Array:
    checks.check_dequantize_rows(rows.shape, format, dim, dtype)
    rows = contiguous("rows", rows, "uint8")
    out = output(out, (len(rows), dim), DTYPES[dtype.name])
    start = rows.ctypes.data
    gather(np.arange(start, start + rows.size, rows.shape[1], dtype=np.int64), format, out)
    return out


@vectorized
def _decode_rows(
    addresses: Int, rows: Int, last_index: Int, number: Int, column: Int, width: Int, tile: Int
) -> None:
    """Writes one block of each row's values."""

    def decode_rows(block: Block) -> None:
        def decode_row(i: Value, _: list[Value]) -> list[Value]:
            row = load(addresses + i * 8, I64, lanes=0)
            ahead = load(addresses + (i + NEAR).min(last_index) * 8, I64, lanes=0)
            block.prefetch(row.where(ahead.equals(ZERO_ROW), ahead), level=1)
            for position, values in enumerate(block.values(row)):
                store(tile_vector(tile, i, position), values)
            return []

        loop(0, rows, [], decode_row)

    for_block(number, column, width, decode_rows)


@EntryPoint
def gather_rows(
    addresses: Address,
    bounds: Int64s,
    runs: int,
    targets: Int64s,
    format: int,
    row_bytes: int,
    dim: int,
    dtype: int,
) -> int:
    """Decodes the rows of addresses[bounds[i]:bounds[i + 1]], and writes them one after another
    from the address `targets[i]`, of any alignment. Returns what `store_tile` does."""
    i, total, out_bytes = bounds[0], bounds[runs], value_bytes(dtype)
    size, past_fp16 = dim * out_bytes, 0
    tile, far = new_tile(i), prefetch_rows(addresses, i, total, FAR, row_bytes)
    for run in range(runs):
        end, origin = bounds[run + 1], targets[run] - i * size
        while i < end:
            first, target, stop = i, origin + i * size, min(end, i + _STRETCH)
            while i < stop and load_int64(addresses + 8 * i) != ZERO_ROW:
                i += 1
            if i == first:
                i = skip_padding(addresses, i, end)
                clear_bytes(target, (i - first) * size)
                continue
            own, rows, column = addresses + 8 * first, i - first, 0
            far = prefetch_rows(addresses, far, total, rows, row_bytes)
            while column < dim:
                width = block_width(dim - column)
                _decode_rows(own, rows, total - first - 1, format, column, width, tile)
                own_target = target + column * out_bytes
                past_fp16 |= store_tile(tile, rows, width, dtype, 0, own_target, size)
                column += width
    return past_fp16


@EntryPoint
def split_rows(
    addresses: Address, bounds: Int64s, runs: int, targets: Int64s, code_bytes: int
) -> None:
    """Like `gather_rows`, but `targets` has three addresses for each run: for its codes, its
    scales and its biases. Biases whose address is 0 are not written."""
    size, total = code_bytes, bounds[runs]
    row_bytes = HEADER_BYTES + (size + 7 & -8)
    far = prefetch_rows(addresses, bounds[0], total, FAR, row_bytes)
    for run in range(runs):
        codes, scales, biases = targets[3 * run], targets[3 * run + 1], targets[3 * run + 2]
        start = bounds[run]
        for i in range(bounds[run + 1] - start):
            row = load_int64(addresses + 8 * (start + i))
            if row == ZERO_ROW:
                scale = bias = np.float32(0)
                clear_bytes(codes + i * size, size)
            else:
                far = prefetch_rows(addresses, far, total, 1, row_bytes)
                scale, bias = load_float(row), load_float(row + 4)
                copy_bytes(codes + i * size, row + HEADER_BYTES, size)
            store_float(scales + 4 * i, scale)
            if biases != 0:
                store_float(biases + 4 * i, bias)


@EntryPoint
def gather_into(
    addresses: Address, count: int, format: int, row_bytes: int, dim: int, dtype: int, out: Address
) -> None:
    run = stack_ints()
    run[0], run[1], run[2] = 0, count, out
    gather_rows(addresses, run, 1, run[2:], format, row_bytes, dim, dtype)


@EntryPoint
def _split_into(
    addresses: Address, count: int, size: int, codes: Address, scales: Address, biases: Address
) -> None:
    run = stack_ints()
    run[0], run[1], run[2], run[3], run[4] = 0, count, codes, scales, biases
    split_rows(addresses, run, 1, run[2:], size)
