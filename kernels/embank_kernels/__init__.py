"""Torch ops for quantized embedding rows and jagged batches, on the CPU or CUDA.

The ops load on first use, so that a CPU server can import the kernels beneath them without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from embank_kernels.ops import (
        EmbeddingBags,
        check_cuda_graphs,
        dequantize_rows,
        from_fp8,
        lengths_to_offsets,
        pad,
        quantize_rows,
        rebatch,
        to_fp8,
        unpad,
    )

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


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module("embank_kernels.ops"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
