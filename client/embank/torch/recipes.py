"""Records how a forward makes ids from its inputs, so that the next one can make them in advance.

The recipe of `batch["tags"][:, 2] % 100` is

    Call(remainder, [Call(select, [Input(path to "tags"), 1, 2]), 100])

A recipe is only a guess: the model may branch, or get a number from elsewhere. Following one has no
side effect, and whoever uses its result compares it with the true ids first.
"""

import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

aten = torch.ops.aten
_MAX_DEPTH = 32  # Of a recipe.
_MAX_VISITS = 10_000  # In the search for tensors among the inputs.
_CHEAP = {aten._to_copy, aten._unsafe_view, aten.arange, aten.cat, aten.stack, aten.type_as}
_CHEAP |= {aten.bucketize, aten.full, aten.zeros, aten.ones_like, aten.zeros_like, aten.full_like}
_CHEAP |= {aten.cumsum, aten.scalar_tensor, aten.where}
_CHECKED = {"aten::_to_copy", "aten::_unique2", "aten::_unsafe_view"}
_CHECKED |= {"fbgemm::asynchronous_complete_cumsum"}

Path = tuple[Any, ...]  # The keys, positions and attributes that lead to a tensor in the inputs.


class Input(NamedTuple):
    path: Path


class Size(NamedTuple):
    """An input's size along one axis or, with None, its number of elements."""

    path: Path
    axis: int | None


class Given(NamedTuple):
    """A tensor that has no recipe. It turns up in the course of the forward, under this name."""

    name: Any


@dataclass(eq=False, slots=True)
class Call:
    """`args` are recipes, and so is any other value, which stands for itself."""

    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    depth: int = 1


_RECIPES = {Input, Size, Given, Call}


class NotYet(Exception):
    """The recipe needs a `Given` that has not turned up."""


def follow(recipe: Any, inputs: Any, made: dict[Any, Any]) -> Any:
    """The result of a recipe. `made` has each `Given` so far, and keeps the steps in between."""
    if (kind := type(recipe)) not in _RECIPES:
        return recipe
    if (result := made.get(recipe)) is not None:
        return result
    if kind is Call:
        args = [follow(arg, inputs, made) if type(arg) in _RECIPES else arg for arg in recipe.args]
        result = recipe.function(*args, **recipe.kwargs)
    elif kind is Given:
        raise NotYet
    else:
        result = inputs
        for step in recipe.path:
            result = _contents(result)[step]
        if kind is Size:
            result = result.numel() if recipe.axis is None else result.shape[recipe.axis]
    made[recipe] = result
    return result


def generalize(new: Call, sizes: dict[Size, int], old: Call, old_sizes: dict[Size, int]) -> bool:
    """Whether two recordings show one recipe. If so, `new` becomes right for both.

    They may differ in a number that was the size of an input each time, as in `view(batch, -1)`.
    """
    changes, seen, pairs = [], set(), [(new, old)]
    while pairs:
        ours, theirs = pair = pairs.pop()
        if pair in seen:
            continue
        seen.add(pair)
        if ours.function is not theirs.function or len(ours.args) != len(theirs.args):
            return False
        for at, (mine, other) in enumerate(zip(ours.args, theirs.args, strict=True)):
            if type(mine) is type(other) is Call:
                pairs.append((mine, other))
            elif {type(mine), type(other)} <= {int, Size} and mine != other:
                values = sizes.get(mine, mine), old_sizes.get(other, other)
                fits = [size for size in sizes if (sizes[size], old_sizes.get(size)) == values]
                if not fits:
                    return False
                changes.append((ours.args, at, other if other in fits else fits[0]))
            elif mine != other:
                return False
    for args, at, size in changes:
        args[at] = size
    return True


@cache
def is_pure(function: Any) -> bool:
    """Whether it is a built-in operator whose only effect is its result."""
    return _is_repeatable(function) and not function._schema.is_mutable


def _is_repeatable(function: Any) -> bool:
    is_built_in = getattr(function, "namespace", None) in ("aten", "prims", "fbgemm")
    return is_built_in and torch.Tag.nondeterministic_seeded not in getattr(function, "tags", ())


class Recorder(TorchDispatchMode):
    """Within this mode, notes a recipe for each tensor that is cheap and safe to make again.

    Attributes:
        sizes: Those of the inputs.
    """

    supports_higher_order_operators = True

    def __init__(self, inputs: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sizes: dict[Size, int] = {}
        self._recipes = WeakTensorKeyDictionary()  # None for a tensor that cannot have one.
        for path, tensor in islice(_walk(inputs), _MAX_VISITS):
            if type(tensor) is Tensor and not tensor.is_nested:
                self._recipes[tensor] = Input(path)
                self.sizes |= {Size(path, axis): size for axis, size in enumerate(tensor.shape)}
                self.sizes[Size(path, None)] = tensor.numel()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # A compiled part of the model stays compiled.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is aten.lift_fresh.default:  # It comes from a list or from NumPy.
            self._recipes[result] = None
            return result
        several = isinstance(result, list | tuple)
        outputs = result if several else [result]
        tensors = [each for each in outputs if isinstance(each, Tensor)]
        recipe = None
        if tensors and _is_worth_repeating(func, tensors) and _are_constants(kwargs):
            if is_pure(func):
                recipe = self.call(func, args, kwargs)
            elif _writes_first_only(func):
                recipe = self.call(_on_a_copy, [func, *args], kwargs)
        for at, output in enumerate(outputs):
            if not isinstance(output, Tensor):
                continue
            is_argument = bool(args) and output is args[0]
            if is_argument and (is_pure(func) or type(self._recipes.get(output)) is not Call):
                continue  # It is unchanged, or an input that will be changed in place again.
            own = recipe and several and Call(operator.getitem, [recipe, at], {}, recipe.depth + 1)
            self._recipes[output] = own or recipe
        return result

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
        """The recipe of this call, if all its tensors have one."""
        call = Call(function, list(args), kwargs)
        for at, arg in enumerate(args):
            if isinstance(arg, Tensor):
                if arg not in self._recipes:  # It is older than the forward, such as a buffer.
                    self._recipes[arg] = Call(operator.call, [_Same(arg)])
                recipe = self._recipes[arg]
            elif isinstance(arg, list | tuple):
                recipe = self.call(_as_list, arg, {})
            else:
                continue
            if recipe is None:
                return None
            call.args[at] = recipe
            call.depth = max(call.depth, getattr(recipe, "depth", 0) + 1)
        return call if call.depth <= _MAX_DEPTH else None

    def give(self, tensor: Tensor, name: Any) -> None:
        """Lets later recipes start from this tensor, if it has none itself."""
        if self._recipes.get(tensor) is None:
            self._recipes[tensor] = Given(name)


class _Same(weakref.ref[Tensor]):
    """Refers to one tensor, without keeping it alive or comparing its values."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self() is other()

    def __ne__(self, other: object) -> bool:
        return not self == other


def _is_worth_repeating(func: Any, outputs: list[Tensor]) -> bool:
    """Not the model's arithmetic; and on a GPU no indexing, where a bad index ends the process."""
    if not _is_repeatable(func) or not _checks_its_arguments(func):
        return False
    if func.is_view or torch.Tag.pointwise in func.tags or func.overloadpacket in _CHEAP:
        return True
    return all(each.is_cpu and not each.is_floating_point() for each in outputs)


def _checks_its_arguments(func: Any) -> bool:
    """A recipe gives an operator the sizes of an earlier batch. FBGEMM's operators and torch's
    private ones take sizes on trust, and would write past their memory."""
    name = func._schema.name
    return name in _CHECKED or (func.namespace == "aten" and not name.startswith("aten::_"))


def _are_constants(kwargs: dict[str, Any]) -> bool:
    return not any(isinstance(each, Tensor | list | tuple) for each in kwargs.values())


def _writes_first_only(func: Any) -> bool:
    return [at for at, each in enumerate(func._schema.arguments) if each.is_write] == [0]


def _on_a_copy(func: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return func(tensor.clone(), *args, **kwargs)


def _as_list(*items: Any) -> list[Any]:
    return list(items)


def _contents(value: Any) -> Any:
    """What an input holds, as a plain container, whose reading runs none of the user's code."""
    if type(value) in (dict, list, tuple):
        return value
    if isinstance(value, dict):
        return dict(dict.items(value))
    if isinstance(value, list | tuple):
        return tuple(value)
    return {} if isinstance(value, Tensor | nn.Module | ModuleType | type) else _attributes(value)


def _attributes(value: Any) -> dict[str, Any]:
    slots = [name for name in getattr(type(value), "__slots__", ()) if hasattr(value, name)]
    return getattr(value, "__dict__", None) or {name: getattr(value, name) for name in slots}


def _walk(inputs: Any) -> Iterator[tuple[Path, Any]]:
    """Everything in the inputs, the outermost first."""
    waiting: deque[tuple[Path, Any]] = deque([((), inputs)])
    seen = set()
    while waiting:
        path, value = waiting.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            yield path, value
            contents = _contents(value)
            items = contents.items() if isinstance(contents, dict) else enumerate(contents)
            for key, item in islice(items, _MAX_VISITS // 10):
                if not isinstance(item, int | float | str):
                    waiting.append(((*path, key), item))
