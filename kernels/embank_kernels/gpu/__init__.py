"""The Triton back end: `Backend` over torch tensors, for sm_80 and later.

Kernels run on the current stream of the current CUDA device. Row addresses must be multiples of 8.
A function hands the driver its launches as one list, and waits once if it checks its data.
"""

from embank_kernels.gpu.fp8 import from_fp8, to_fp8
from embank_kernels.gpu.gathering import dequantize_rows, gather, gather_codes
from embank_kernels.gpu.jagged import pad, rebatch, unpad
from embank_kernels.gpu.launching.driver import warm_up
from embank_kernels.gpu.offsets import lengths_to_offsets
from embank_kernels.gpu.pooling import pool, pool_ids
from embank_kernels.gpu.quantizing import quantize_rows
from embank_kernels.gpu.scoring import score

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
    "score",
    "to_fp8",
    "unpad",
    "warm_up",
]
