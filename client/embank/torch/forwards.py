"""The forward of a module that holds offloaded layers, and the way from a layer to the server.

No module changes its class, since libraries know models by their classes. It gets a `forward`
attribute instead. Hooks could not do this job: they miss a direct call of `forward`, and a
KeyboardInterrupt skips the one that would let go of the version.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, update_wrapper
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn

from embank.torch import prefetch
from embank.torch.connections import Connection
from embank.torch.graphs import traced_lookup
from embank.torch.reads import Read
from embank.torch.versions import Reading, fetch_pinned, pin, pinned, this_thread


def read(connection: Connection, reads: Sequence[Read]) -> list[Tensor]:
    """The result of each read, at the version of this forward."""
    if not torch.compiler.is_compiling() and _needs_no_operator(reads):
        if ahead := prefetch.current():
            return ahead.read(connection.name, reads)
        return fetch_pinned(connection.name, reads)[0]
    plain = [(tuple(plan), list(tensors), list(sizes)) for plan, tensors, sizes in reads]
    results: list[Tensor] = traced_lookup(connection.name, pinned(connection.address), plain)
    pin(connection.address, results[-1])
    return results[:-1]


def _needs_no_operator(reads: Sequence[Read]) -> bool:
    for _, tensors, _ in reads:
        for tensor in tensors:
            if type(tensor) is not Tensor or tensor.requires_grad:
                return False
    return prefetch.is_unobserved()


class Forward(partial[Any]):
    """A module's forward, which reads one version, in as few requests as it can.

    Args:
        replaced: One of the module's classes, whose forward is not to run. The module's
            `_stand_in.forward(module, ...)` runs in its place.
    """

    _arguments: tuple[nn.Module, type | None]

    def __new__(cls, module: nn.Module, replaced: type | None = None) -> Self:
        self = super().__new__(cls, *_call_of(module, replaced))
        update_wrapper(self, MethodType(type(module).forward, module), updated=())
        self._arguments = module, replaced
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, self._arguments


def give_forward(module: nn.Module, replaced: type | None = None) -> None:
    """Gives a `Forward` to the module, and one of its own to each copy of it."""
    vars(module)["forward"] = Forward(module, replaced)
    vars(module)["__reduce_ex__"] = partial(_reduce, module, replaced)


def _reduce(module: nn.Module, replaced: type | None, protocol: int) -> tuple[Any, ...]:
    """By itself, `copy.copy` would give the copy a forward that runs on the original."""
    usual: Any = object.__reduce_ex__(module, 2)
    return _blank, (*usual[:2], replaced), *usual[2:]


def _blank(make: Callable[..., nn.Module], arguments: Any, replaced: type | None) -> nn.Module:
    module = make(*arguments)

    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        forward = vars(module).get("forward")
        give_forward(module, replaced)
        if not isinstance(forward, Forward | None):  # Somebody has wrapped it since.
            vars(module)["forward"] = forward

    vars(module)["__setstate__"] = set_state
    return module


def forward_obstacle(module: nn.Module) -> str | None:
    """Why a `Forward` would not hold for this module."""
    cls = type(module)
    if "forward" in vars(module) and not isinstance(module.forward, Forward):
        return "has a forward that is not its class's; offload before wrapping it"
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return f"is a {cls.__name__}, which holds on to the weights; offload its .module"
    if cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__:
        return f"is a {cls.__name__}, which pickles in its own way; offload before tracing it"
    return None


def _call_of(module: nn.Module, replaced: Any) -> tuple[Any, ...]:
    """The function of a `Forward`, and its first arguments."""
    cls: Any = type(module)
    inner, receiver = cls.forward, module
    is_plain = replaced in (nn.Embedding, nn.EmbeddingBag)
    if replaced and inner is replaced.forward:
        if is_plain:  # It makes a single read.
            return _stand_in_forward, module
        inner = _stand_in_forward
    elif replaced:
        twin = object.__new__(_rerouted(cls, replaced))
        object.__setattr__(twin, "__dict__", vars(module))
        if is_plain:
            inner = partial(_plain_subclass_forward, twin)
        else:
            receiver = twin
    return _runner(cls), inner, receiver, prefetch.Habits()


@cache
def _runner(cls: type) -> Callable[..., Any]:
    def forward(inner: Any, module: Any, habits: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer = this_thread.reading
        try:
            if outer is None:
                this_thread.reading = Reading()
            if _is_outermost_eager():
                return habits.run(MethodType(inner, module), args, kwargs)
            return inner(module, *args, **kwargs)
        finally:
            if outer is None:
                this_thread.reading = None

    # torch.compile keeps only a few graphs for each code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace(co_name=f"{cls.__name__}_forward")
    return forward


def _is_outermost_eager() -> bool:
    return not torch.compiler.is_compiling() and prefetch.current() is None


def _stand_in_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module._stand_in.forward(module, *args, **kwargs)


def _plain_subclass_forward(twin: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's forward reaches the server through the weight, unless the ids are nested: such a
    tensor takes `F.embedding` for itself."""
    nested = any(isinstance(each, Tensor) and each.is_nested for each in (*args, *kwargs.values()))
    return type(module).forward(twin if nested else module, *args, **kwargs)


class _Unannounced:
    def __init_subclass__(cls) -> None:
        """Keeps a user's own `__init_subclass__` from running."""


@cache
def _rerouted(cls: type, replaced: type) -> Any:
    """A class in which the `super().forward` of `cls` reaches the stand-in.

    The module does not take this class. Its forward runs on a twin that has the same `__dict__`.
    """
    between = type("Offloaded", (replaced,), {"forward": _stand_in_forward})
    # Unlike a call of the metaclass, this runs none of its code.
    return type.__new__(type(cls), cls.__name__, (_Unannounced, cls, between), {})
