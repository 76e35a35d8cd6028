"""The Numba back end. This module satisfies `Backend` over NumPy arrays.

Other kernels call its lookups' entry points, which write to raw addresses of any alignment.
"""

from embank_kernels.cpu.entry import warm_up
from embank_kernels.cpu.ops.bags import lengths_to_offsets, row_addresses
from embank_kernels.cpu.ops.fp8 import from_fp8, to_fp8
from embank_kernels.cpu.ops.gathering import (
    dequantize_rows,
    gather,
    gather_codes,
)
from embank_kernels.cpu.ops.jagged import pad, rebatch, unpad
from embank_kernels.cpu.ops.pooling import pool, pool_ids
from embank_kernels.cpu.ops.quantizing import quantize_rows
from embank_kernels.cpu.ops.scoring import score

__all__ = [
    "dequantize_rows",
    "from_fp8",
    "gather",
    "gather_codes",
    "lengths_to_offsets",
    "pad",
    "pool",
    "pool_ids",
    "quantize_rows",
    "rebatch",
    "row_addresses",
    "score",
    "to_fp8",
    "unpad",
    "warm_up",
]
