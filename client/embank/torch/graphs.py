"""Merges the lookups of a graph while it is traced, for torch.compile and torch.export alike.

A new lookup joins the earliest one that its ids do not depend on, and the nodes that compute those
ids move up with it:

    a = lookup(x)                  i = y % 100
    b = a.mean(1)          ->      a, c = lookup(x, i)
    i = y % 100                    b = a.mean(1)
    c = lookup(i)
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import get_plain_tensors, is_fake
from torch.fx import Node, map_arg
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from embank.torch import operators
from embank.torch.reads import Plan, Read
from embank.torch.recipes import is_pure

_LOOKUP = torch.ops.embank_client.lookup.default


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def traced_lookup(client: str, version: Tensor | None, reads: Sequence[Any]) -> list[Tensor]:
    """`operators.lookup`. Dynamo does not look inside, so this runs as the ATen graph is made.

    `reads` and their plans are plain tuples, since that is what Dynamo's graph can hold.
    """
    packed = operators.pack([Read(Plan(*plan), *rest) for plan, *rest in reads])
    results: list[Tensor] = operators.lookup(client, version, *packed)
    if (mode := get_proxy_mode()) and is_fake(results[0]):
        *earlier, new = mode.tracer.graph.find_nodes(op="call_function", target=_LOOKUP)
        for target in earlier:
            if _reads_same_version(new, target) and (moved := _to_move(new, target)) is not None:
                _merge(new, target, moved)
                break
    return results


def _reads_same_version(new: Node, target: Node) -> bool:
    version = new.args[1]
    from_target = isinstance(version, Node) and target in version.all_input_nodes
    return bool(new.args[0] == target.args[0]) and (from_target or version is target.args[1])


def _to_move(new: Node, target: Node) -> list[Node] | None:
    """The nodes after `target` that the inputs of `new` come from, if they can all go before it."""
    needed = set(_nodes(new.args[3:]))
    moved, passed = [], []
    node = new.prev
    while node is not target:
        if node not in needed:
            passed.append(node)
        elif _is_plumbing(node) or is_pure(node.target):
            moved.append(node)
            needed.update(node.all_input_nodes)
        else:
            return None
        node = node.prev
    if target in needed or any(_may_change(node, needed) for node in passed):
        return None
    return moved[::-1]


def _may_change(node: Node, needed: set[Node]) -> bool:
    """Exported graphs keep the operations that work in place. Inputs that were apart in the trace
    may be one tensor in a later call."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return not _is_plumbing(node)
    given = dict(zip([each.name for each in schema.arguments], node.args, strict=False))
    given.update(node.kwargs)
    written = _nodes([given.get(each.name) for each in schema.arguments if each.is_write])
    if not written:
        return False
    inputs = node.graph.find_nodes(op="placeholder")
    return not _storages(written).isdisjoint(_storages([*needed, *inputs]))


def _is_plumbing(node: Node) -> bool:
    """It fetches a constant, picks one of several results, or computes with sizes."""
    is_size = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | torch.SymFloat)
    return is_size or node.op == "get_attr" or node.target is operator.getitem


def _merge(new: Node, target: Node, moved: list[Node]) -> None:
    for node in moved:
        target.prepend(node)
    ours: Any = target.args
    theirs: Any = new.args
    sizes = [*(ours[4] or ()), *(theirs[4] or ())]
    target.args = *ours[:2], ours[2] + theirs[2], [*ours[3], *theirs[3]], sizes or None
    if "eager_input_vals" in target.meta:  # Inductor lays the inputs out as they are here.
        target.meta["eager_input_vals"] = map_arg(target.args, lambda node: node.meta["val"]), {}
    shift = len(target.meta["val"]) - 1
    target.meta["val"] = [*target.meta["val"][:-1], *new.meta["val"]]
    for result in list(target.users):
        if result.args[1] == shift:  # The version stays the last.
            result.args = target, len(target.meta["val"]) - 1
    for result in list(new.users):
        position: Any = result.args[1]
        result.args = target, position + shift
    new.graph.erase_node(new)


def _nodes(arguments: Any) -> list[Node]:
    return [each for each in tree_leaves(arguments) if isinstance(each, Node)]


def _storages(nodes: Iterable[Node]) -> set[StorageWeakRef]:
    """Fake tensors share a storage wherever the real ones will."""
    values = tree_leaves([node.meta.get("val") for node in nodes])
    tensors = [value for value in values if isinstance(value, Tensor)]
    inner = [part for tensor in tensors for part in get_plain_tensors(tensor, out=[])]
    return {
        StorageWeakRef(part.untyped_storage())
        for part in inner
        if isinstance(part, Tensor) and part.layout == torch.strided
    }
