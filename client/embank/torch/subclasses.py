"""Changes what a module's forward does, by giving the module a subclass of its class.

The module stays the same object, so every reference to it, its hooks and its attributes hold.
Hooks could not do this job: they miss a direct call of `forward`, and a KeyboardInterrupt skips
the one that would let go of the version.
"""

from functools import cache, wraps
from typing import Any

from torch import nn

from embank.torch.versions import one_version


def original_class(module: nn.Module) -> Any:
    cls = type(module)
    return vars(cls).get("_original_class", cls)


def change_class(module: nn.Module, mixin: type | None = None, base: type | None = None) -> None:
    """Makes the forward of `module` read one version, and puts `mixin` in front of `base`.

    A subclass of `base` thus keeps its own forward, whose `super().forward` reaches the mixin.
    """
    module.__class__ = _subclass(original_class(module), mixin, base)


def class_obstacle(module: nn.Module) -> str | None:
    """Why `change_class` would not hold for this module."""
    cls = original_class(module)
    if "forward" in vars(module):
        return "has a forward that is not its class's; offload before compiling or wrapping it"
    if cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__:
        return f"is a {cls.__name__}, which pickles in its own way; offload before tracing it"
    return None


@cache
def _subclass(cls: type, mixin: type | None, base: type | None) -> Any:
    parent: Any = cls
    if mixin and base:
        name = f"Offloaded{cls.__name__}"
        # Python lets an object change only to a class whose first base descends from its own.
        first = type(name, (cls,), {})
        parent = type(name, (first, type(name, (mixin, base), {})), {})
    inner = parent.forward

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with one_version():
            return inner(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_module, (cls, mixin, base), self.__getstate__()

    # torch.compile keeps only a few graphs for each code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace(co_name=f"{cls.__name__}_forward")
    members = {"forward": wraps(inner)(forward), "__reduce_ex__": reduce, "_original_class": cls}
    return type(parent.__name__, (parent,), members)


def _new_module(cls: type, mixin: type | None, base: type | None) -> Any:
    return object.__new__(_subclass(cls, mixin, base))
