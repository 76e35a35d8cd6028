"""The public ops. Importing this package registers them under `torch.ops.embank`.

Each is a function that takes Python options, over a `torch.library` op with two implementations:
one launches a back end's kernels, and a fake one gives the shapes alone. Both make the same checks.
"""

from embank_kernels.ops.bags import EmbeddingBags
from embank_kernels.ops.fp8 import from_fp8, to_fp8
from embank_kernels.ops.jagged import lengths_to_offsets, pad, unpad
from embank_kernels.ops.rebatching import rebatch
from embank_kernels.ops.rows import dequantize_rows, quantize_rows
from embank_kernels.ops.targets import check_cuda_graphs

__all__ = [
    "EmbeddingBags",
    "check_cuda_graphs",
    "dequantize_rows",
    "from_fp8",
    "lengths_to_offsets",
    "pad",
    "quantize_rows",
    "rebatch",
    "to_fp8",
    "unpad",
]
