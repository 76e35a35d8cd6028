"""Checks and conversions of arguments that several ops take. None of them reads a tensor's data."""

import operator
from collections.abc import Collection
from typing import Any, Literal

import torch
from torch import Tensor

from embank_kernels.ops.dtypes import INDICES, VALUES, check_dtype

Rounding = Literal["nearest", "stochastic"]
_INTEGERS = (int, torch.SymInt)


def known(condition: bool | torch.SymBool) -> bool:
    """False for a condition on symbolic sizes: the op checks it when it runs, without a guard."""
    return condition is True


def check_choice(name: str, choice: str, choices: Collection[str]) -> None:
    if choice not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {choice!r}")


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device} and must be on {device}, like the rest")


def check_indices(name: str, indices: Tensor, device: torch.device) -> None:
    check_dtype(name, indices.dtype, INDICES)
    check_device(name, indices, device)
    if indices.ndim != 1:
        raise ValueError(f"{name} has shape {list(indices.shape)} and must have one axis")


def check_values(values: Tensor) -> None:
    check_dtype("values", values.dtype, VALUES)
    if values.ndim == 0 or values.shape[-1] == 0:
        raise ValueError(f"values has shape {list(values.shape)}; use [..., dim], dim at least 1")


def as_integer(number: int) -> int:
    """Takes NumPy's integers too, refuses floats, and leaves a traced size symbolic."""
    return number if isinstance(number, _INTEGERS) else operator.index(number)


def seed_arguments(rounding: Rounding, seed: int | None) -> tuple[int | None, Tensor | None]:
    """An op's `seed` and `drawn_seed`, of which stochastic rounding has one.

    A schema's integers are signed, so a given seed goes as its bit pattern. A fresh one is drawn by
    a torch op, so that a compiled or exported graph draws another on every call.
    """
    check_choice("rounding", rounding, ("nearest", "stochastic"))
    if seed is None:
        drawn = torch.randint(2**63 - 1, (), device="cpu") if rounding == "stochastic" else None
        return None, drawn
    if rounding == "nearest":
        raise ValueError("a seed applies only to rounding='stochastic'")
    seed = as_integer(seed)
    if not 0 <= seed < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, not {seed}")
    return seed - 2**64 if seed >= 2**63 else seed, None


def backend_seed(seed: int | None, drawn_seed: Tensor | None) -> int | None:
    if drawn_seed is not None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise ValueError("a CUDA graph would round with one seed on every replay; pass a seed")
        return int(drawn_seed)
    return None if seed is None else seed % 2**64


def size_from_data(given: int | None, way_out: str) -> Any:
    """For a fake implementation: a size that only the data can tell, unless the caller has."""
    if given is not None:
        return given
    try:
        context = torch.library.get_ctx()
    except RuntimeError:
        raise ValueError(f"meta tensors cannot tell the size of the result; {way_out}") from None
    return context.new_dynamic_size()
