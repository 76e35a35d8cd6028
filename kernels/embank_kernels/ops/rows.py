"""Conversion between values and packed rows."""

import torch
from torch import Tensor

from embank_kernels.checks import rounds_only_to_nearest
from embank_kernels.formats import ROW_ALIGNMENT, RowFormat, row_format
from embank_kernels.ops.arguments import Rounding, backend_seed, check_values, seed_arguments
from embank_kernels.ops.dtypes import BYTES, VALUES, check_dtype
from embank_kernels.ops.library import define
from embank_kernels.ops.targets import target_for


def quantize_rows(
    values: Tensor, format: str, rounding: Rounding = "nearest", seed: int | None = None
) -> Tensor:
    """Packs fp32, fp16 or bf16 [..., dim] into rows of `format`, uint8 [..., stride].

    Stochastic rounding is for the FP8 and integer formats. A seed, from 0 to 2**64 - 1, gives the
    same bytes on every device; without one, each call draws its own from torch's generator.
    """
    if rounding == "stochastic" and row_format(format).kind == "plain":
        raise rounds_only_to_nearest(row_format(format))
    rows: Tensor = _quantize_rows(values, format, *seed_arguments(rounding, seed))
    return rows


def dequantize_rows(
    rows: Tensor, format: str, dim: int, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Unpacks uint8 [..., stride] into [..., dim] of fp32, fp16 or bf16.

    As in torch, a value that is too large for fp16 becomes an infinity.
    """
    check_dtype("the result", dtype, VALUES)
    values: Tensor = _dequantize_rows(rows, format, dim, dtype)
    return values


def check_rows(name: str, rows: Tensor, format: RowFormat, dim: int) -> None:
    check_dtype(name, rows.dtype, BYTES)
    if dim < 1:
        raise ValueError(f"{name}: dim is {dim} and must be at least 1")
    if rows.ndim == 0 or rows.shape[-1] != format.stride(dim):
        raise ValueError(
            f"{name} has shape {list(rows.shape)}, "
            f"but a {format.name} row of dim {dim} has {format.stride(dim)} bytes"
        )


def _launch_quantize(
    values: Tensor, format: str, seed: int | None, drawn_seed: Tensor | None
) -> Tensor:
    check_values(values)
    backend, array, tensor, _ = target_for(values.device)
    flat = array(values).reshape(-1, values.shape[-1])
    rows = backend.quantize_rows(flat, row_format(format), backend_seed(seed, drawn_seed))
    return tensor(rows.reshape(*values.shape[:-1], rows.shape[1]))


def _fake_quantize(
    values: Tensor, format: str, seed: int | None, drawn_seed: Tensor | None
) -> Tensor:
    check_values(values)
    stride = row_format(format).stride(values.shape[-1])
    return values.new_empty((*values.shape[:-1], stride), dtype=torch.uint8)


def _launch_dequantize(rows: Tensor, format: str, dim: int, dtype: torch.dtype) -> Tensor:
    check_rows("rows", rows, row_format(format), dim)
    backend, array, tensor, _ = target_for(rows.device)
    flat = array(aligned(rows)).reshape(-1, rows.shape[-1])
    values = backend.dequantize_rows(flat, row_format(format), dim, VALUES[dtype])
    return tensor(values.reshape(*rows.shape[:-1], dim))


def _fake_dequantize(rows: Tensor, format: str, dim: int, dtype: torch.dtype) -> Tensor:
    check_rows("rows", rows, row_format(format), dim)
    return rows.new_empty((*rows.shape[:-1], dim), dtype=dtype)


def is_aligned(rows: Tensor) -> bool:
    """Whether kernels can read the rows a word at a time."""
    return rows.is_contiguous() and rows.data_ptr() % ROW_ALIGNMENT == 0


def aligned(rows: Tensor) -> Tensor:
    return rows if is_aligned(rows) else rows.clone(memory_format=torch.contiguous_format)


_quantize_rows = define(
    "quantize_rows(Tensor values, str format, SymInt? seed, Tensor? drawn_seed) -> Tensor",
    _launch_quantize,
    _fake_quantize,
)
_dequantize_rows = define(
    "dequantize_rows(Tensor rows, str format, SymInt dim, ScalarType dtype) -> Tensor",
    _launch_dequantize,
    _fake_dequantize,
)
