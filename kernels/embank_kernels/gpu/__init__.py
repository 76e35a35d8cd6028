"""The Triton back end: `Backend` over torch tensors, for sm_80 and later.

Kernels run on the current stream of the current CUDA device, or on CPU tensors under
TRITON_INTERPRET=1. Row addresses must be multiples of 8. The four lookups only queue their work;
the other functions wait for the stream where they check their data.
"""

from embank_kernels.gpu.fp8 import from_fp8, to_fp8
from embank_kernels.gpu.gathering import dequantize_rows, gather, gather_codes
from embank_kernels.gpu.jagged import pad, rebatch, unpad
from embank_kernels.gpu.jit import warm_up
from embank_kernels.gpu.offsets import lengths_to_offsets, row_addresses
from embank_kernels.gpu.pooling import pool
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
    "quantize_rows",
    "rebatch",
    "row_addresses",
    "score",
    "to_fp8",
    "unpad",
    "warm_up",
]
