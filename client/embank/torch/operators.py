"""The lookup as a torch operator, so that torch.compile and torch.export can put it in a graph.

Each call is one request. Saved graphs hold the operator's arguments.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from embank.torch.reads import Plan, Read, features_of, fetch, result_shape, split_bags
from embank.torch.versions import fetch_pinned

# The first keeps a compiler from folding a lookup of constant ids, or repeating one to save memory.
_TAGS = (torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe)


def pack(reads: Sequence[Read]) -> tuple[str, list[Tensor], list[int] | None]:
    """The operator's `plans`, `tensors` and `sizes`. Those of two calls can be joined with `+`."""
    lines = [
        [plan._asdict() | {"dtype": str(plan.dtype).removeprefix("torch.")}, len(own), len(sizes)]
        for plan, own, sizes in reads
    ]
    return (
        "".join(f"{json.dumps(line)}\n" for line in lines),
        [tensor for read in reads for tensor in read.tensors],
        [size for read in reads for size in read.bags_per_key] or None,
    )


def _unpack(plans: str, tensors: Sequence[Any], sizes: Sequence[int] | None) -> list[Read]:
    return [Read(plan, tensors[own], sizes[at] if sizes else ()) for plan, own, at in _parse(plans)]


@lru_cache(maxsize=1024)
def _parse(plans: str) -> list[tuple[Plan, slice, slice]]:
    """Each plan, and where its tensors and its sizes are."""
    parsed, own, at = [], slice(0), slice(0)
    for fields, tensors, sizes in map(json.loads, plans.splitlines()):
        fields.update(dtype=getattr(torch, fields["dtype"]), keys=tuple(fields["keys"]))
        own, at = slice(own.stop, own.stop + tensors), slice(at.stop, at.stop + sizes)
        parsed.append((Plan(**fields), own, at))
    return parsed


@torch.library.custom_op("embank_client::lookup", mutates_args=(), tags=_TAGS)
def lookup(
    client: str, version: Tensor | None, plans: str, tensors: list[Tensor], sizes: list[int] | None
) -> list[Tensor]:
    """The result of each read, and then the version that they were read from.

    Args:
        client: The name of a `Connection`.
        version: Read exactly this one.
    """
    values, version = fetch_pinned(client, _unpack(plans, tensors, sizes), version=version)
    return [*values, version]


@lookup.register_fake
def _shapes(
    client: str, version: Tensor | None, plans: str, tensors: list[Tensor], sizes: list[int] | None
) -> list[Tensor]:
    values = [
        read.tensors[0].new_empty(result_shape(read), dtype=read.plan.dtype)
        for read in _unpack(plans, tensors, sizes)
    ]
    return [*values, torch.empty((), dtype=torch.int64, device="cpu")]


@torch.library.custom_op("embank_client::weights_gradient", mutates_args=(), tags=_TAGS[1:])
def _weights_gradient(
    client: str,
    version: Tensor,
    plans: str,
    tensors: list[Tensor],
    sizes: list[int] | None,
    gradient: Tensor,
) -> Tensor:
    """The gradient of the weights of one read, from the rows of the version that it read."""
    [read] = _unpack(plans, tensors, sizes)
    ids, bags = tensors[0].reshape(-1).cpu(), split_bags(read)
    features, dims = features_of(read.plan)
    reads = []
    for arguments, feature, own in zip(json.loads(read.plan.features), features, bags, strict=True):
        missing = "zero" if feature.missing == "skip" else feature.missing
        arguments.update(output="jagged", missing=missing, padding_id=feature.padding_id)
        reads.append(Read(Plan(json.dumps([arguments]), torch.float32), [ids[own.span]]))
    fetched, _ = fetch(client, int(version), reads)
    result = torch.zeros(len(ids), device="cpu")
    per_feature = gradient.cpu().float().split(dims, 1)
    for rows, per_bag, (span, lengths) in zip(fetched, per_feature, bags, strict=True):
        per_id = per_bag[: len(lengths)].repeat_interleave(torch.from_numpy(lengths), 0)
        result[span] += (rows * per_id).sum(1)
    return result.view(tensors[0].shape).to(tensors[0].device)


@_weights_gradient.register_fake
def _gradient_shape(client: str, version: Tensor, plans: str, tensors: Any, *rest: Any) -> Any:
    return tensors[0].new_empty(tensors[0].shape, dtype=torch.float32)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.client, _, ctx.plans, tensors, ctx.sizes = inputs
    ctx.save_for_backward(output[-1], *tensors)


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    version, *tensors = ctx.saved_tensors
    of_tensors: list[Tensor | None] = []
    reads = _unpack(ctx.plans, tensors, ctx.sizes)
    for read, gradient in zip(reads, gradients[:-1], strict=True):
        of_tensors += [None] * len(read.tensors)
        if read.tensors[-1].requires_grad:
            of_tensors[-1] = _weights_gradient(ctx.client, version, *pack([read]), gradient)
    return None, None, None, of_tensors, None


lookup.register_autograd(_backward, setup_context=_save_for_backward)
