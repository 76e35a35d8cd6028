"""Packed rows."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from embank_kernels.formats import row_format
from embank_kernels.reference.affine import to_affine
from embank_kernels.reference.fp8 import to_fp8


def quantize_rows(
    values: Tensor, format: str, seed: int | None = None, first_row: int = 0
) -> Tensor:
    """[n, dim] to uint8 [n, stride]. A seed of None rounds to nearest."""
    layout, dim = row_format(format), values.shape[1]
    if layout.kind == "plain":
        parts = [values.to(getattr(torch, layout.dtype))]
    elif layout.kind == "fp8":
        codes, scale = to_fp8(values, format, seed=seed, first_row=first_row)
        parts = [scale, torch.zeros_like(scale), codes]
    else:
        codes, scale, bias = to_affine(values.float(), layout.largest, seed, first_row)
        shifts = _shifts(layout.bits)
        shared = pad(codes, (0, -dim % len(shifts))).unflatten(1, (-1, len(shifts)))
        parts = [scale, bias, (shared << shifts).sum(dim=2, dtype=torch.uint8)]
    rows = torch.cat([_cast_bytes(part, torch.uint8) for part in parts], dim=1)
    return pad(rows, (0, layout.stride(dim) - rows.shape[1]))


def split_rows(rows: Tensor, format: str, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rows with a header to their code bytes, scales [n] and biases [n]."""
    layout = row_format(format)
    scales, biases = _cast_bytes(rows[:, : layout.header_bytes], torch.float32).unbind(1)
    return rows[:, layout.header_bytes :][:, : layout.code_bytes(dim)], scales, biases


def dequantize_rows(
    rows: Tensor, format: str, dim: int, dtype: torch.dtype = torch.float32
) -> Tensor:
    layout = row_format(format)
    code_dtype = getattr(torch, layout.dtype)
    if layout.kind == "plain":
        return _cast_bytes(rows, code_dtype)[:, :dim].to(dtype)
    codes, scales, biases = split_rows(rows, format, dim)
    apart = codes[:, :, None].bitwise_right_shift(_shifts(layout.bits)) & (1 << layout.bits) - 1
    codes = apart.flatten(1)[:, :dim]
    values = codes.view(code_dtype).float() * scales[:, None]
    return (values if layout.kind == "fp8" else values + biases[:, None]).to(dtype)


def _shifts(bits: int) -> Tensor:
    """Where in a byte each of its codes starts."""
    return torch.arange(0, 8, bits, dtype=torch.uint8)


def _cast_bytes(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    return matrix.clone(memory_format=torch.contiguous_format).view(dtype)
