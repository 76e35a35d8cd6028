"""The Numba back end. This module satisfies `Backend` over NumPy arrays.

Its lookups also come in a form, `*_to`, that writes to raw addresses of any alignment.
"""

from embank_kernels.cpu.entry import warm_up
from embank_kernels.cpu.ops.bags import lengths_to_offsets, row_addresses
from embank_kernels.cpu.ops.fp8 import from_fp8, to_fp8
from embank_kernels.cpu.ops.gathering import (
    dequantize_rows,
    gather,
    gather_codes,
    gather_codes_to,
    gather_to,
)
from embank_kernels.cpu.ops.jagged import pad, rebatch, unpad
from embank_kernels.cpu.ops.pooling import pool, pool_ids, pool_to
from embank_kernels.cpu.ops.quantizing import quantize_rows
from embank_kernels.cpu.ops.scoring import score, score_to

__all__ = [
    "dequantize_rows",
    "from_fp8",
    "gather",
    "gather_codes",
    "gather_codes_to",
    "gather_to",
    "lengths_to_offsets",
    "pad",
    "pool",
    "pool_ids",
    "pool_to",
    "quantize_rows",
    "rebatch",
    "row_addresses",
    "score",
    "score_to",
    "to_fp8",
    "unpad",
    "warm_up",
]
