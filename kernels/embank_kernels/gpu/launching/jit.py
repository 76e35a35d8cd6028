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

from embank_kernels.gpu.launching.commands import MAX_PARAMETERS, SCRATCH_PARAMETERS, Launch
from embank_kernels.records import Record

Pointer: Any = tl.pointer_type(tl.int8)

# The CPU back end rounds after every operation and keeps subnormals, and the bytes must agree.
_EXACT_ARITHMETIC = {"enable_fp_fusion": False, "enable_reflect_ftz": False}

Variants = Mapping[Any, tuple[object, ...]]


class Kernel:
    """`variants` maps a key of the launcher's choice to the trailing constexpr arguments.

    `command` is the record that launches it, with a field for each parameter.
    """

    def __init__(self, body: Callable[..., None], warps: int, variants: Variants) -> None:
        parameters = inspect.signature(body).parameters.values()
        self.types = {p.name: p.annotation for p in parameters if p.annotation is not tl.constexpr}
        self.warps, self.variants = warps, variants
        self.function = triton.jit(body, do_not_specialize=list(self.types))
        assert len(self.types) + len(SCRATCH_PARAMETERS) <= MAX_PARAMETERS
        fields = {"launch": Launch} | dict.fromkeys([*self.types, *SCRATCH_PARAMETERS], int)
        declare: Any = type(Record)
        self.command: Any = declare(body.__name__, (Record,), {"__annotations__": fields})

    def load(self, variant: Hashable) -> Any:
        """Compiles a variant and loads it onto the current device, by launching no programs."""
        null = torch.empty(0, dtype=torch.int8)
        blanks = (null if each is Pointer else 0 for each in self.types.values())
        return self.function[(0,)](
            *blanks, *self.variants[variant], num_warps=self.warps, **_EXACT_ARITHMETIC
        )


KERNELS: list[Kernel] = []
SERVED: list[Kernel] = []  # Those that a server launches, and so compiles before it is ready.


def kernel(
    warps: int, variants: Variants | None = None, is_served: bool = False
) -> Callable[[Callable[..., None]], Kernel]:
    def declare(body: Callable[..., None]) -> Kernel:
        KERNELS.append(Kernel(body, warps, variants or {None: ()}))
        if is_served:
            SERVED.append(KERNELS[-1])
        return KERNELS[-1]

    return declare


def device_function(body: Callable[..., Any]) -> Any:
    """Makes `body` callable from kernels, which inline it."""
    return triton.jit(body)


def programs_for(count: int, each: int) -> int:
    return -(-count // each)
