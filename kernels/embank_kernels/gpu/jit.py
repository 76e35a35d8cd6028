"""Declares Triton kernels so that every binary that they can need is known in advance.

Triton compiles anew for each dtype and alignment of a tensor, and for an integer that is 1, a
multiple of 16 or over 2**31. Here every tensor is passed as a `Pointer` to bytes and every integer
as an int64, so a kernel has one binary for each of the variants that it lists, and no more.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
import triton
import triton.language as tl

Pointer: Any = tl.pointer_type(tl.int8)

# The CPU back end rounds after every operation and keeps subnormals, and the bytes must agree.
_EXACT_ARITHMETIC = {"enable_fp_fusion": False, "enable_reflect_ftz": False}

Variants = Mapping[Any, tuple[object, ...]]


class Kernel:
    """`variants` maps a key of the launcher's choice to the trailing constexpr arguments."""

    def __init__(self, body: Callable[..., None], warps: int, variants: Variants) -> None:
        parameters = inspect.signature(body).parameters.values()
        self._types = {p.name: p.annotation for p in parameters if p.annotation is not tl.constexpr}
        self._warps = warps
        self.function = triton.jit(body, do_not_specialize=list(self._types))
        self.variants = variants

    def __call__(
        self, programs: int, *arguments: torch.Tensor | int, variant: Hashable = None
    ) -> Any:
        """Queues `programs` programs, which may be none, and returns the compiled kernel."""
        return self.function[(programs,)](
            *arguments, *self.variants[variant], num_warps=self._warps, **_EXACT_ARITHMETIC
        )

    def load(self, variant: Hashable) -> Any:
        """Compiles a variant and loads it onto the current device, by launching no programs."""
        null = torch.empty(0, dtype=torch.int8)
        blanks = (null if each is Pointer else 0 for each in self._types.values())
        return self(0, *blanks, variant=variant)


KERNELS: list[Kernel] = []


def kernel(warps: int, variants: Variants | None = None) -> Callable[[Callable[..., None]], Kernel]:
    def declare(body: Callable[..., None]) -> Kernel:
        KERNELS.append(Kernel(body, warps, variants or {None: ()}))
        return KERNELS[-1]

    return declare


def device_function(body: Callable[..., Any]) -> Any:
    """Makes `body` callable from kernels, which inline it."""
    return triton.jit(body)


def programs_for(count: int, each: int) -> int:
    return -(-count // each)


def warm_up() -> None:
    for each in KERNELS:
        for variant in each.variants:
            each.load(variant)
