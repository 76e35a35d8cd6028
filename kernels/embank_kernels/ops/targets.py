"""Picks the back end for a device, and hands it tensors without a copy."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from embank_kernels.backend import Backend
from embank_kernels.ops.dtypes import ELEMENTS

_CPU = torch.device("cpu")
_BITS = {1: torch.int8, 2: torch.int16}
_TORCH_DTYPES = {twin: dtype for dtype, twin in ELEMENTS.items()}


class Target(NamedTuple):
    backend: Backend[Any]
    array: Callable[[Tensor], Any]  # Shares the tensor's memory if that is contiguous.
    tensor: Callable[[Any], Tensor]
    empty: Callable[[Tensor, tuple[int, ...], torch.dtype], Any]  # An array beside the tensor.


def target_for(device: torch.device) -> Target:
    return numba_target() if device == _CPU else triton_target()


@functools.cache
def numba_target() -> Target:
    return Target(
        import_module("embank_kernels.cpu"),
        _as_numpy,
        _from_numpy,
        lambda _, shape, dtype: np.empty(shape, ELEMENTS[dtype]),
    )


@functools.cache
def triton_target() -> Target:
    return Target(
        import_module("embank_kernels.gpu"),
        Tensor.contiguous,
        lambda tensor: tensor,
        lambda beside, shape, dtype: beside.new_empty(shape, dtype=dtype),
    )


def check_cuda_graphs() -> None:
    """Waits for the current CUDA stream. Raises ValueError if an op in a captured CUDA graph has
    met bad data since the last call, which the op itself could not do."""
    import_module("embank_kernels.gpu.launching.calls").check_graphs()


@dataclass(slots=True)  # No tuple, which NumPy 1 would unpack into arguments.
class _Exported:
    """Skips the checks of `Tensor.__dlpack__`, which are in Python and which the ops have made."""

    tensor: Tensor

    def __dlpack__(self, **options: object) -> Any:
        return to_dlpack(self.tensor)


def _as_numpy(tensor: Tensor) -> np.ndarray[Any, Any]:
    # Tensor.numpy() refuses bf16 and FP8, and forbids its owner ever to resize the tensor again.
    dtype = ELEMENTS[tensor.dtype]
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    if dtype.isbuiltin == 1:
        return np.from_dlpack(_Exported(tensor.contiguous()))
    return np.from_dlpack(_Exported(tensor.contiguous().view(_BITS[dtype.itemsize]))).view(dtype)


def _from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    dtype = _TORCH_DTYPES[array.dtype]
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
