"""Tries a model's offloading on example inputs, while it can still be taken back."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from embank.torch.tables import ModelTable
from embank.torch.weights import needs_rows


@contextmanager
def restored_on_error(model: nn.Module) -> Iterator[None]:
    """Keeps every module's attributes, and so its weights, until the block has ended well."""
    saved: list[tuple[Any, Any]] = []
    for module in model.modules():
        registries = module._parameters, module._buffers, module._modules
        for holder in vars(module), *registries, module._non_persistent_buffers_set:
            saved.append((holder, holder.copy()))
    try:
        yield
    except BaseException:
        for holder, contents in saved:
            holder.clear()
            holder.update(contents)
        raise


def memory_of(tensor: Tensor) -> int:
    """The same number for a tensor and its views."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (is_plain and tensor.untyped_storage().data_ptr()) or id(tensor)


def try_forward(model: nn.Module, inputs: Any, freed: Mapping[int, ModelTable]) -> None:
    """Runs the offloaded model as in serving: once to check it, and once for it to learn its reads.

    Args:
        freed: The tables by the `memory_of` their old weights, which the model may still refer to.
    """
    args, kwargs = _arguments(model, inputs)
    modes = [(module, module.training) for module in model.modules()]
    for module, _ in modes:
        vars(module)["training"] = False  # So that no statistics are updated.
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        with _Watch(freed):
            model(*args, **kwargs)
        model(*args, **kwargs)
    for module, training in modes:
        vars(module)["training"] = training


def _arguments(model: nn.Module, inputs: Any) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """A tuple has the positional arguments, and a dict the named ones if the forward has those."""
    if type(inputs) is tuple:
        return inputs, {}
    if isinstance(inputs, Mapping):
        with suppress(TypeError):
            inspect.signature(getattr(model, "_orig_mod", model).forward).bind(**inputs)
            return (), inputs
    return (inputs,), {}


class _Watch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, freed: Mapping[int, ModelTable]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._freed = freed

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in tree_leaves((args, kwargs)):
            if isinstance(each, Tensor) and (table := self._freed.get(memory_of(each))):
                raise needs_rows(table, "through a reference of its own")
        return func(*args, **(kwargs or {}))
