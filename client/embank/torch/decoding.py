"""Turns codes into values with torch, on the device that the values are wanted on."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def as_tensor(array: "NDArray[Any] | torch.Tensor") -> torch.Tensor:
    """Shares the array's memory. torch cannot take bf16 or FP8 from NumPy but as integers."""
    if isinstance(array, torch.Tensor):
        return array
    if array.dtype.name.startswith(("bfloat16", "float8")):
        bits = array.view(np.dtype(f"i{array.itemsize}"))
        return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def decode(
    codes: NDArray[Any],
    *,
    dim: int,
    packed_bits: int | None,
    scales: NDArray[np.float32] | None,
    biases: NDArray[np.float32] | None,
    widths: tuple[int, ...] | None,
    device: Any,
) -> torch.Tensor:
    """The fp32 values of a `Quantized`, from its fields."""
    held = as_tensor(codes)
    if device is None:
        device = "cuda" if torch.cuda.is_available() and not held.is_cuda else held.device
    held = held.to(device)
    if packed_bits:
        shifts = torch.arange(0, 8, packed_bits, dtype=torch.uint8, device=device)
        held = (held[..., None] >> shifts & 2**packed_bits - 1).flatten(-2)[..., :dim]
    values = held.to(torch.float32, copy=True)
    for numbers, apply in (scales, values.mul_), (biases, values.add_):
        if numbers is not None:
            apply(_for_each_column(as_tensor(numbers).to(device), widths))
    return values


def _for_each_column(numbers: torch.Tensor, widths: tuple[int, ...] | None) -> torch.Tensor:
    if widths is None:
        return numbers
    repeats = torch.tensor(widths, device=numbers.device)
    return numbers.repeat_interleave(repeats, dim=-1, output_size=sum(widths))
