"""Lookups without pooling: one result for each id, as values or as codes."""

import numpy as np

from embank_kernels import checks
from embank_kernels.backend import ZERO_ROW
from embank_kernels.cpu.arrays import DTYPES, Array, contiguous, output, plain_format
from embank_kernels.cpu.entry import Address, EntryPoint, subroutine
from embank_kernels.cpu.memory import load_float, load_int64, store_float
from embank_kernels.cpu.ops.blocks import Block, block_width, for_block
from embank_kernels.cpu.ops.prefetching import FAR, NEAR, prefetch_rows, skip_padding
from embank_kernels.cpu.ops.tiles import new_tile, store_tile, tile_vector
from embank_kernels.cpu.vectors.access import load, store
from embank_kernels.cpu.vectors.copying import clear_bytes, copy_bytes
from embank_kernels.cpu.vectors.flow import loop
from embank_kernels.cpu.vectors.values import I64, Int, Value, vectorized
from embank_kernels.formats import HEADER_BYTES, RowFormat

_STRETCH = 4  # Rows that share the cost of choosing their code. More would bunch up the prefetches.


def gather(addresses: Array, format: RowFormat, out: Array) -> None:
    (count, dim), dtype = out.shape, plain_format("out", out).number
    source = addresses, format.number, format.stride(dim), dim
    _gather_rows(*source, dtype, out.itemsize, 1, None, None, count, out)


def gather_to(
    addresses: Array, format: RowFormat, dim: int, dtype: RowFormat, bounds: Array, targets: Array
) -> None:
    """Like `gather`, but writes the rows of addresses[bounds[i]:bounds[i + 1]] one after another
    from the address `targets[i]`. bounds: int64 [runs + 1]. targets: int64 [runs]."""
    stride, size, runs = format.stride(dim), dtype.bits // 8, len(targets)
    _gather_rows(
        addresses, format.number, stride, dim, dtype.number, size, runs, bounds, targets, 0, None
    )


def gather_codes(
    addresses: Array, format: RowFormat, codes: Array, scales: Array, biases: Array
) -> None:
    _split_rows(addresses, codes.shape[1], 1, None, None, len(codes), codes, scales, biases)


def gather_codes_to(
    addresses: Array, format: RowFormat, dim: int, bounds: Array, targets: Array
) -> None:
    """Like `gather_to` for `gather_codes`. targets: int64 [runs, 3], where each run's codes, scales
    and biases go. Biases whose target is 0 are not written."""
    size = format.code_bytes(dim)
    _split_rows(addresses, size, len(targets), bounds, targets, 0, None, None, None)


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


@subroutine
def _bound(bounds: int, run: int, count: int) -> int:
    """Where a run starts. Without `bounds` there is one run, of `count` rows."""
    return int(load_int64(bounds + 8 * run)) if bounds != 0 else run * count


@EntryPoint
def _gather_rows(
    addresses: Address,
    format: int,
    row_bytes: int,
    dim: int,
    dtype: int,
    out_bytes: int,
    runs: int,
    bounds: Address,
    targets: Address,
    count: int,
    out: Address,
) -> None:
    """Decodes rows to `targets` by `bounds`, or else `count` rows to `out`."""
    i, total, size = _bound(bounds, 0, count), _bound(bounds, runs, count), dim * out_bytes
    tile, far = new_tile(i), prefetch_rows(addresses, i, total, FAR, row_bytes)
    for run in range(runs):
        end = _bound(bounds, run + 1, count)
        origin = (load_int64(targets + 8 * run) if targets != 0 else out + 0) - i * size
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
                store_tile(tile, rows, width, dtype, 0, target + column * out_bytes, size)
                column += width


@EntryPoint
def _split_rows(
    addresses: Address,
    size: int,
    runs: int,
    bounds: Address,
    targets: Address,
    count: int,
    all_codes: Address,
    all_scales: Address,
    all_biases: Address,
) -> None:
    """Splits rows to `targets` by `bounds`, or else `count` rows to the three arrays."""
    row_bytes = HEADER_BYTES + (size + 7 & -8)
    first, total = _bound(bounds, 0, count), _bound(bounds, runs, count)
    far = prefetch_rows(addresses, first, total, FAR, row_bytes)
    codes, scales, biases = all_codes + 0, all_scales + 0, all_biases + 0
    for run in range(runs):
        if targets != 0:
            own = targets + 24 * run
            codes, scales, biases = load_int64(own), load_int64(own + 8), load_int64(own + 16)
        start = _bound(bounds, run, count)
        for i in range(_bound(bounds, run + 1, count) - start):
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
