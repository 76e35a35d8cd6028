"""Lookups that return each row by itself, as values or as codes."""

import numpy as np

from embank_kernels import checks
from embank_kernels.backend import ZERO_ROW
from embank_kernels.cpu.access import load
from embank_kernels.cpu.arrays import DTYPES, Array, contiguous, plain_format
from embank_kernels.cpu.blocks import BLOCK, FAR, NEAR, for_block, join_block, load_block
from embank_kernels.cpu.codes import decode_factor, store_values
from embank_kernels.cpu.copying import clear_bytes, copy_bytes
from embank_kernels.cpu.entry import Address, EntryPoint, Int64s, subroutine
from embank_kernels.cpu.memory import CACHE_LINE, load_float, load_int64, prefetch, store_float
from embank_kernels.cpu.vectors import F32, Int, Value, vectorized
from embank_kernels.formats import HEADER_BYTES, RowFormat

_PREFETCH_BYTES = 1024  # Further into a row, the CPU's own prefetcher has taken over.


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
    _gather_rows.compiled(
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
    _split_rows.compiled(addresses, size, len(targets), bounds, targets, 0, None, None, None)


def dequantize_rows(rows: Array, format: RowFormat, dim: int, dtype: RowFormat) -> Array:
    checks.check_dequantize_rows(rows.shape, format, dim, dtype)
    rows = contiguous("rows", rows, "uint8")
    out = np.empty((len(rows), dim), DTYPES[dtype.name])
    start = rows.ctypes.data
    gather(np.arange(start, start + rows.size, rows.shape[1], dtype=np.int64), format, out)
    return out


@subroutine
def _prefetch_rows(addresses: Int64s, count: int, cursor: int, rows: int, row_bytes: int) -> int:
    """Asks for the next `rows` real rows from `cursor` on, and returns the new cursor.

    Padding does not count, so the next bag's rows arrive while a run of zeros is written.
    """
    reach = min(row_bytes, _PREFETCH_BYTES) - 8
    while rows and cursor < count:
        row = addresses[cursor]
        cursor += 1
        if row != ZERO_ROW:
            rows -= 1
            prefetch(row)
            line = reach
            while line > 0:
                prefetch(row + line)
                line -= CACHE_LINE
    return cursor


@vectorized
def _convert_block(row: Int, number: Int, column: Int, width: Int, dtype: Int, out: Int) -> None:
    def dequantize(format: RowFormat, vectors: int) -> Value:
        values = list(load_block(format, vectors, row, column, width))
        if format.kind != "plain":
            values = [each * decode_factor(format) * load(row, F32, lanes=0) for each in values]
        if format.kind == "affine":
            values = [each + load(row + 4, F32, lanes=0) for each in values]
        return join_block(values)

    store_values(dtype, out, for_block(number, width, dequantize), width)


@subroutine
def _bound(bounds: int, run: int, count: int) -> int:
    """Where a run starts. Without `bounds` there is one run, of `count` rows."""
    return int(load_int64(bounds + 8 * run)) if bounds != 0 else run * count


@EntryPoint
def _gather_rows(
    addresses: Int64s,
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
    """Takes `bounds` and `targets`, or else `count` and `out`."""
    i, total, size = _bound(bounds, 0, count), _bound(bounds, runs, count), dim * out_bytes
    near = _prefetch_rows(addresses, total, i, NEAR, row_bytes)
    far = _prefetch_rows(addresses, total, near, FAR - NEAR, row_bytes)
    for run in range(runs):
        end = _bound(bounds, run + 1, count)
        origin = (load_int64(targets + 8 * run) if targets != 0 else out + 0) - i * size
        while i < end:
            row, target = addresses[i], origin + i * size
            i += 1
            if row == ZERO_ROW:
                while i < end and addresses[i] == ZERO_ROW:
                    i += 1
                clear_bytes(target, origin + i * size - target)
                continue
            far = _prefetch_rows(addresses, total, far, 1, row_bytes)
            near = _prefetch_rows(addresses, total, near, 1, row_bytes)
            for column in range(0, dim, BLOCK):
                width = min(dim - column, BLOCK)
                _convert_block(row, format, column, width, dtype, target + column * out_bytes)


@EntryPoint
def _split_rows(
    addresses: Int64s,
    size: int,
    runs: int,
    bounds: Address,
    targets: Address,
    count: int,
    all_codes: Address,
    all_scales: Address,
    all_biases: Address,
) -> None:
    """Takes `bounds` and `targets`, or else `count` and the three arrays."""
    row_bytes = HEADER_BYTES + (size + 7 & -8)
    first, total = _bound(bounds, 0, count), _bound(bounds, runs, count)
    near = _prefetch_rows(addresses, total, first, NEAR, row_bytes)
    far = _prefetch_rows(addresses, total, near, FAR - NEAR, row_bytes)
    codes, scales, biases = all_codes + 0, all_scales + 0, all_biases + 0
    for run in range(runs):
        if targets != 0:
            own = targets + 24 * run
            codes, scales, biases = load_int64(own), load_int64(own + 8), load_int64(own + 16)
        start = _bound(bounds, run, count)
        for i in range(_bound(bounds, run + 1, count) - start):
            row = addresses[start + i]
            if row == ZERO_ROW:
                scale = bias = np.float32(0)
                clear_bytes(codes + i * size, size)
            else:
                far = _prefetch_rows(addresses, total, far, 1, row_bytes)
                near = _prefetch_rows(addresses, total, near, 1, row_bytes)
                scale, bias = load_float(row), load_float(row + 4)
                copy_bytes(codes + i * size, row + HEADER_BYTES, size)
            store_float(scales + 4 * i, scale)
            if biases != 0:
                store_float(biases + 4 * i, bias)
