"""Turns codes into values with torch, on the device that the values are wanted on."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from embank.results.quantized import PACKED_BITS

if TYPE_CHECKING:
    from embank.results.quantized import Quantized


def as_tensor(array: "NDArray[Any] | torch.Tensor") -> torch.Tensor:
    """Shares the array's memory. torch cannot take bf16 or FP8 from NumPy but as integers."""
    if isinstance(array, torch.Tensor):
        return array
    if array.dtype.name.startswith(("bfloat16", "float8")):
        bits = array.view(np.dtype(f"i{array.itemsize}"))
        return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def decode(quantized: "Quantized", device: Any, dtype: torch.dtype | None) -> torch.Tensor:
    """See `Quantized.to_torch`."""
    codes = as_tensor(quantized.codes)
    if device is None:
        device = "cuda" if torch.cuda.is_available() and not codes.is_cuda else codes.device
    codes = codes.to(device)
    if bits := PACKED_BITS.get(quantized.format):
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=device)
        codes = (codes[..., None] >> shifts & 2**bits - 1).flatten(-2)[..., : quantized.dim]
    values = codes.to(torch.float32, copy=True)
    for numbers, apply in (quantized.scales, values.mul_), (quantized.biases, values.add_):
        if numbers is not None:
            apply(_for_each_column(as_tensor(numbers).to(device), quantized))
    return values.to(dtype or torch.float32)


def _for_each_column(numbers: torch.Tensor, quantized: "Quantized") -> torch.Tensor:
    if quantized.widths is None:
        return numbers
    widths = torch.tensor(quantized.widths, device=numbers.device)
    return numbers.repeat_interleave(widths, dim=-1, output_size=quantized.dim)
