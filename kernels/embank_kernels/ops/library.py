"""Registration with torch's dispatcher, and a way around it for plain eager calls.

The dispatcher and Python's autograd layer cost as much as a small kernel. So a call goes straight
to the kernels unless something in torch has to see it: a tracer, a mode, a profiler or autograd.
Torch has no public way to ask about a dispatch mode, a transform or a profiler, which is why
pyproject.toml bounds its version.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_OPTION_TYPES = {type(None), bool, int, float, str, tuple, torch.dtype}
_LIBRARY = torch.library.Library("embank", "DEF")
# In a CUDA graph an op cannot raise for bad data, so torch.compile must not put it in one unasked.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)


def define(
    schema: str,
    launch: Callable[..., Any],
    fake: Callable[..., Any],
    gradient: Callable[..., Tensor] | None = None,
) -> Callable[..., Any]:
    """Registers an op whose first argument is a tensor, and returns a function that calls it.

    `gradient(grad, shape, *other arguments)` takes the gradient of the first result and gives that
    of the first argument, which has `shape`. Without it, results never require a gradient.
    """

    def launch_on_gpu(first: Tensor, *others: Any) -> Any:
        with torch.cuda.device_of(first):
            return launch(first, *others)

    name = _LIBRARY.define(schema, tags=_TAGS)
    op: Callable[..., Any] = getattr(torch.ops.embank, name).default
    _LIBRARY.impl(name, launch, "CPU")
    _LIBRARY.impl(name, launch_on_gpu, "CUDA")
    torch.library.register_fake(f"embank::{name}", fake, lib=_LIBRARY)
    if gradient is None:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        _register_gradient(name, gradient)

    def call(*arguments: Any) -> Any:
        if not torch.compiler.is_compiling() and _is_plain_call(arguments):
            if arguments[0].is_cpu:
                return launch(*arguments)
            if arguments[0].is_cuda:
                return launch_on_gpu(*arguments)
        return op(*arguments)

    return call


def _is_plain_call(arguments: tuple[Any, ...]) -> bool:
    for each in arguments:
        if type(each) is Tensor:
            if each.requires_grad or each.is_conj() or each.is_neg():
                return False
        elif type(each) not in _OPTION_TYPES:
            return False
    return type(arguments[0]) is Tensor and not (
        torch.overrides.has_torch_function_unary(arguments[0])
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch._C._autograd._profiler_enabled()
    )


def _register_gradient(name: str, gradient: Callable[..., Tensor]) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        first, *others = inputs
        ctx.shape = first.shape
        # Saved this way, lengths that are overwritten before the backward pass raise there.
        ctx.save_for_backward(*(each for each in others if isinstance(each, Tensor)))
        ctx.options = [each for each in others if not isinstance(each, Tensor)]

    def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        others = [*ctx.saved_tensors, *ctx.options]  # Schemas put their tensors first.
        return gradient(grad, ctx.shape, *others), *(None for _ in others)

    torch.library.register_autograd(f"embank::{name}", backward, setup_context=save, lib=_LIBRARY)
