"""Conversion between jagged bags and bags of one length."""

import math

import numpy as np
import torch
from torch import Tensor

from embank_kernels.backend import Keep, Side
from embank_kernels.ops.arguments import (
    check_choice,
    check_indices,
    known,
    size_from_data,
)
from embank_kernels.ops.dtypes import ELEMENTS, check_dtype
from embank_kernels.ops.library import define
from embank_kernels.ops.targets import target_for


def pad(
    values: Tensor,
    lengths: Tensor,
    max_length: int,
    pad_value: float = 0,
    keep: Keep = "first",
    side: Side = "right",
) -> Tensor:
    """Jagged [n, ...] of any dtype to [bags, max_length, ...].

    A longer bag is cut to its "first" or "last" entries. A shorter one is filled up with
    `pad_value`, on its "right" or "left".
    """
    dense: Tensor = _pad(values, lengths, max_length, pad_value, keep, side)
    return dense


def unpad(
    dense: Tensor, lengths: Tensor, total_length: int | None = None, side: Side = "right"
) -> Tensor:
    """[bags, max_length, ...] of any dtype, padded on `side`, to jagged [sum of lengths, ...].

    `total_length`, that sum, is needed for meta tensors and checked for others. A length above
    `max_length` is refused, so clamp the lengths after a `pad` that cut bags.
    """
    values: Tensor = _unpad(dense, lengths, total_length, side)
    return values


def lengths_to_offsets(lengths: Tensor) -> Tensor:
    """int32 or int64 [bags] to int64 [bags + 1]: where each bag starts, then the total."""
    offsets: Tensor = _lengths_to_offsets(lengths)
    return offsets


def check_jagged(values: Tensor, lengths: Tensor) -> None:
    check_dtype("values", values.dtype, ELEMENTS)
    check_indices("lengths", lengths, values.device)
    if values.ndim == 0:
        raise ValueError("values has no axes; its entries go along the first")


def gradient_by_source(grad: Tensor, sources: Tensor, shape: torch.Size) -> Tensor:
    """The gradient of an op that copies entry `sources[i]` of `shape`, or padding if that is
    `shape[0]`, to its entry i."""
    entries = grad.flatten(0, sources.ndim - 1)
    sums = grad.new_zeros(shape[0] + 1, *shape[1:]).index_add(0, sources.flatten(), entries)
    return sums[:-1]


def _pad_bytes(pad_value: float, dtype: torch.dtype) -> bytes:
    """Refuses a value that `dtype` would change by more than the rounding of a float."""
    if isinstance(pad_value, int) and pad_value == 0:  # The default, at no cost. Never -0.0.
        return bytes(dtype.itemsize)
    if dtype.is_floating_point or dtype.is_complex:
        size = abs(pad_value)
        element = torch.tensor([pad_value], dtype=torch.float64, device="cpu").to(dtype)
        if size <= torch.finfo(dtype).max or math.isnan(size) or element.item() == pad_value:
            return bytes(element.view(torch.uint8).tolist())
    elif math.isfinite(pad_value):
        packed = np.array(int(pad_value) % 2**64, np.uint64).astype(ELEMENTS[dtype])
        if packed.item() == pad_value:
            return packed.tobytes()
    raise ValueError(f"pad_value {pad_value} does not fit {dtype}")


def _check_pad(values: Tensor, lengths: Tensor, max_length: int, keep: str, side: str) -> None:
    check_jagged(values, lengths)
    check_choice("keep", keep, ("first", "last"))
    check_choice("side", side, ("right", "left"))
    if known(max_length < 0):
        raise ValueError(f"max_length must be at least 0, not {max_length}")


def _launch_pad(
    values: Tensor, lengths: Tensor, max_length: int, pad_value: float, keep: Keep, side: Side
) -> Tensor:
    _check_pad(values, lengths, max_length, keep, side)
    filler = _pad_bytes(pad_value, values.dtype)
    backend, array, tensor, _ = target_for(values.device)
    return tensor(backend.pad(array(values), array(lengths), max_length, filler, keep, side))


def _fake_pad(
    values: Tensor, lengths: Tensor, max_length: int, pad_value: float, keep: Keep, side: Side
) -> Tensor:
    _check_pad(values, lengths, max_length, keep, side)
    return values.new_empty(lengths.shape[0], max_length, *values.shape[1:])


def _pad_gradient(
    grad: Tensor,
    shape: torch.Size,
    lengths: Tensor,
    max_length: int,
    pad_value: float,
    keep: Keep,
    side: Side,
) -> Tensor:
    numbers = torch.arange(shape[0], device=grad.device)
    sources = pad(numbers, lengths, max_length, -1, keep, side)
    return gradient_by_source(grad, sources.where(sources >= 0, shape[0]), shape)


def _check_unpad(dense: Tensor, lengths: Tensor, side: str) -> None:
    check_dtype("dense", dense.dtype, ELEMENTS)
    check_indices("lengths", lengths, dense.device)
    check_choice("side", side, ("right", "left"))
    bags = lengths.shape[0]
    if dense.ndim < 2 or known(dense.shape[0] != bags):
        raise ValueError(f"dense has shape {list(dense.shape)}; use [{bags}, max_length, ...]")


def _launch_unpad(dense: Tensor, lengths: Tensor, total_length: int | None, side: Side) -> Tensor:
    _check_unpad(dense, lengths, side)
    backend, array, tensor, _ = target_for(dense.device)
    return tensor(backend.unpad(array(dense), array(lengths), side, total_length))


def _fake_unpad(dense: Tensor, lengths: Tensor, total_length: int | None, side: Side) -> Tensor:
    _check_unpad(dense, lengths, side)
    return dense.new_empty(size_from_data(total_length, "pass total_length"), *dense.shape[2:])


def _unpad_gradient(
    grad: Tensor, shape: torch.Size, lengths: Tensor, total_length: int | None, side: Side
) -> Tensor:
    return pad(grad, lengths, shape[1], side=side)


def _launch_offsets(lengths: Tensor) -> Tensor:
    check_indices("lengths", lengths, lengths.device)
    backend, array, tensor, _ = target_for(lengths.device)
    return tensor(backend.lengths_to_offsets(array(lengths)))


def _fake_offsets(lengths: Tensor) -> Tensor:
    check_indices("lengths", lengths, lengths.device)
    return lengths.new_empty(lengths.shape[0] + 1, dtype=torch.int64)


_pad = define(
    "pad(Tensor values, Tensor lengths, SymInt max_length, Scalar pad_value, str keep, str side)"
    " -> Tensor",
    _launch_pad,
    _fake_pad,
    _pad_gradient,
)
_unpad = define(
    "unpad(Tensor dense, Tensor lengths, SymInt? total_length, str side) -> Tensor",
    _launch_unpad,
    _fake_unpad,
    _unpad_gradient,
)
_lengths_to_offsets = define(
    "lengths_to_offsets(Tensor lengths) -> Tensor", _launch_offsets, _fake_offsets
)
