"""Every kernel in plain torch: the specification that the back ends are tested against.

These functions are slow, take CPU tensors, trust their arguments, and never serve. Conversions
define the bytes: each arithmetic step in them is one fp32 operation, rounded to nearest even.
"""

from embank_kernels.reference.fp8 import from_fp8, to_fp8
from embank_kernels.reference.jagged import lengths_to_offsets, pad, rebatch, unpad
from embank_kernels.reference.pooling import embedding_bags
from embank_kernels.reference.rows import dequantize_rows, quantize_rows, split_rows
from embank_kernels.reference.scoring import score

__all__ = [
    "dequantize_rows",
    "embedding_bags",
    "from_fp8",
    "lengths_to_offsets",
    "pad",
    "quantize_rows",
    "rebatch",
    "score",
    "split_rows",
    "to_fp8",
    "unpad",
]
