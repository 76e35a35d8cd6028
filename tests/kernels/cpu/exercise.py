"""Calls every function of the back end in every format, for tests that change the conditions.

`python -m tests.kernels.cpu.exercise` prints a digest of the results.
"""

import hashlib
import itertools

import numpy as np

from embank_kernels import cpu
from embank_kernels.backend import METRICS, ZERO_ROW
from embank_kernels.cpu.arrays import DTYPES
from embank_kernels.formats import BF16, FORMATS, FP8_E4M3, FP8_E5M2, FP16, FP32
from embank_kernels.pooling import PooledFeature, PoolLayout

DIMS = (1, 3, 16, 17, 33, 50, 63, 64, 65, 113, 130)
ROWS = 19
LENGTHS = np.array([3, 0, 15, 1], np.int32)


def exercise(place=np.copy, dims=DIMS):
    """Returns every result. `place` copies an input to where the kernels are to find it."""
    rng = np.random.default_rng(0)
    results = []
    for dim, dtype in itertools.product(dims, (FP32, FP16, BF16)):
        values = place(rng.standard_normal((ROWS, dim)).astype(DTYPES[dtype.name]))
        for format in FORMATS.values():
            rows = cpu.quantize_rows(values, format)
            results += [rows, *_look_up(place, place(rows), format, dim, dtype)]
            if format.kind != "plain":
                results.append(cpu.quantize_rows(values, format, seed=7, first_row=1))
        for format, scaling in itertools.product((FP8_E4M3, FP8_E5M2), ("row", "column", "tensor")):
            codes, scale = cpu.to_fp8(values, format, scaling)
            results += [codes, scale, cpu.from_fp8(place(codes), place(scale), dtype)]
            results += cpu.to_fp8(values, format, scaling, place(scale), seed=7)
        results += _move(place, values)
    return results


def digest(results):
    return hashlib.sha256(b"".join(each.tobytes() for each in results)).hexdigest()


def _look_up(place, rows, format, dim, dtype):
    tables = np.array([[rows.ctypes.data, *rows.shape]] * 2)
    addresses, offsets = cpu.row_addresses(place(np.arange(ROWS)), place(LENGTHS), place(tables))
    addresses[4] = ZERO_ROW
    addresses, weights = place(addresses), place(np.linspace(-1, 2, ROWS, dtype=np.float32))

    layout = PoolLayout([PooledFeature(format, dim, each, each) for each in (False, True)])
    pooled = np.empty((2, 2 * dim), DTYPES[dtype.name])
    cpu.pool(addresses, place(offsets), weights, layout, pooled)
    gathered = np.empty((ROWS, dim), DTYPES[dtype.name])
    cpu.gather(addresses, format, gathered)
    results = [pooled, gathered, cpu.dequantize_rows(rows, format, dim, dtype)]
    maxima = PoolLayout([PooledFeature(format, dim, False, False, maximum=True)] * 2)
    results.append(np.empty_like(pooled))
    cpu.pool(addresses, place(offsets), None, maxima, results[-1])
    queries = place(np.linspace(-1, 2, 4 * dim, dtype=np.float32).reshape(4, dim))
    for metric in METRICS:
        results.append(np.empty(ROWS, np.float32))
        cpu.score(addresses, place(offsets), queries, format, metric, results[-1])
    if format.header_bytes:
        codes = np.empty((ROWS, format.code_bytes(dim)), np.uint8)
        parts = [codes, np.empty(ROWS, np.float32), np.empty(ROWS, np.float32)]
        cpu.gather_codes(addresses, format, *parts)
        results += parts
    return results


def _move(place, values):
    lengths, pad_bytes = place(LENGTHS), values[0, :1].tobytes()
    results = [cpu.lengths_to_offsets(place(LENGTHS.astype(np.int64)))]
    results += cpu.rebatch(values, lengths, [1, 1])
    results += cpu.rebatch(values, lengths, [2, 3], broadcast=True)
    for keep, side in (("first", "right"), ("last", "left")):
        dense = cpu.pad(values, lengths, 15, bytes(len(pad_bytes)), keep, side)
        results += [dense, cpu.unpad(place(dense), lengths, side)]
        results.append(cpu.pad(values, lengths, 4, pad_bytes, keep, side))
    return results


if __name__ == "__main__":
    print(digest(exercise()))
