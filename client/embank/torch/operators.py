"""Lookups as torch operators, so that torch.compile and torch.export can put them in a graph.

Each call is one request. Every operator takes `client`, the name of a `Connection`; `version`, to
read exactly that one; and `plan`, from `encode_plan`. Saved graphs hold these arguments.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from embank.arrays import as_array
from embank.batches import Batch
from embank.errors import FailedPrecondition, InvalidRequest
from embank.features import Feature
from embank.replies import Reply
from embank.torch.connections import client_named

# The first keeps a compiler from folding a lookup of constant ids, or repeating one to save memory.
_TAGS = (torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe)
_REPLY_DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def encode_plan(features: Iterable[dict[str, Any]]) -> str:
    """`features` are the arguments of each `Feature`, along with the `dim` of its table."""
    return json.dumps(list(features))


@lru_cache(maxsize=1024)
def _decode_plan(plan: str, weighted: bool = False) -> tuple[list[Feature], list[int]]:
    features = json.loads(plan)
    dims = [each.pop("dim") for each in features]
    return [Feature(**each, weighted=weighted) for each in features], dims


def rows(
    client: str, version: Tensor | None, plan: str, ids: list[Tensor], dtype: torch.dtype
) -> tuple[list[Tensor], Tensor]:
    """For each feature, the rows [..., dim] of its ids [...]; and the version that was read."""
    features, dims = _decode_plan(plan)
    flat = [as_array(each, "ids").reshape(-1) for each in ids]
    batch = Batch(np.concatenate(flat), [len(each) for each in flat])
    reply = _lookup(client, version, features, dims, batch, dtype)
    values = [
        _as_tensor(reply[feature.name].reshape(*own.shape, dim), dtype, own.device)
        for feature, dim, own in zip(features, dims, ids, strict=True)
    ]
    return values, _version_of(reply)


rows_operator = torch.library.custom_op("embank_client::rows", rows, mutates_args=(), tags=_TAGS)


@rows_operator.register_fake
def _rows_shapes(
    client: str, version: Tensor | None, plan: str, ids: list[Tensor], dtype: torch.dtype
) -> tuple[list[Tensor], Tensor]:
    dims = _decode_plan(plan)[1]
    values = [
        own.new_empty(*own.shape, dim, dtype=dtype) for own, dim in zip(ids, dims, strict=True)
    ]
    return values, torch.empty((), dtype=torch.int64, device="cpu")


def pool(
    client: str,
    version: Tensor | None,
    plan: str,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    bags_per_key: Sequence[int],
    keys: Sequence[int],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The pooled features side by side, [batch, total dim]; and the version that was read.

    Args:
        ids: The bags of several keys, one key after another, as in a KeyedJaggedTensor.
        offsets: Where each bag starts, and where the last one ends.
        keys: For each feature, the position of its key. If they differ in their numbers of bags,
            the batch is the largest, and the others are filled up with empty bags.
    """
    features, dims = _decode_plan(plan, weights is not None)
    lengths, spans = _split_bags(offsets, len(ids), bags_per_key, keys)
    batch = Batch(_join(ids, spans), lengths.reshape(-1))
    if weights is not None:
        batch.weights = _join(weights, spans)
    reply = _lookup(client, version, features, dims, batch, dtype)
    assert reply.pooled is not None
    return _as_tensor(reply.pooled, dtype, ids.device), _version_of(reply)


pool_operator = torch.library.custom_op("embank_client::pool", pool, mutates_args=(), tags=_TAGS)


@pool_operator.register_fake
def _pool_shapes(
    client: str,
    version: Tensor | None,
    plan: str,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    bags_per_key: Sequence[int],
    keys: Sequence[int],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    batch = bags_per_key[keys[0]]
    for key in keys[1:]:
        batch = torch.sym_max(batch, bags_per_key[key])
    pooled = ids.new_empty(batch, sum(_decode_plan(plan)[1]), dtype=dtype)
    return pooled, torch.empty((), dtype=torch.int64, device="cpu")


@torch.library.custom_op("embank_client::pool_backward", mutates_args=(), tags=_TAGS[1:])
def _pool_backward(
    client: str,
    version: Tensor,
    plan: str,
    ids: Tensor,
    offsets: Tensor,
    bags_per_key: Sequence[int],
    keys: Sequence[int],
    gradient: Tensor,
) -> Tensor:
    """The gradient of the weights of `pool`, from the rows of the version that it read."""
    pooled, dims = _decode_plan(plan)
    features = [
        replace(each, output="jagged", missing="zero" if each.missing == "skip" else each.missing)
        for each in pooled
    ]
    lengths, spans = _split_bags(offsets, len(ids), bags_per_key, keys)
    batch = Batch(_join(ids, spans), lengths.sum(1))
    reply = _lookup(client, version, features, dims, batch, torch.float32)
    result = torch.zeros(len(ids), device="cpu")
    per_feature = gradient.cpu().float().split(dims, 1)
    for feature, per_bag, sizes, span in zip(pooled, per_feature, lengths, spans, strict=True):
        per_id = per_bag.repeat_interleave(torch.from_numpy(sizes), 0)
        result[span] += (torch.from_numpy(reply[feature.name]) * per_id).sum(1)
    return result.to(ids.device)


@_pool_backward.register_fake
def _gradient_shape(client: str, version: Tensor, plan: str, ids: Tensor, *rest: Any) -> Tensor:
    return ids.new_empty(ids.shape, dtype=torch.float32)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.client, _, ctx.plan, ids, offsets, _, ctx.bags_per_key, ctx.keys, _ = inputs
    ctx.save_for_backward(output[1], ids, offsets)


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    version, ids, offsets = ctx.saved_tensors
    of_weights = _pool_backward(
        ctx.client, version, ctx.plan, ids, offsets, ctx.bags_per_key, ctx.keys, gradient
    )
    return None, None, None, None, None, of_weights, None, None, None


pool_operator.register_autograd(_backward, setup_context=_save_for_backward)


def is_plain_eager(*inputs: Tensor | None) -> bool:
    """Whether no tracer, mode or autograd has to see a lookup of these inputs.

    Then `rows` and `pool` can be called in place of their operators, and spare the dispatcher.
    """
    if torch.compiler.is_compiling():
        return False
    tensors = [each for each in inputs if each is not None]
    return all(type(each) is Tensor and not each.requires_grad for each in tensors) and not (
        torch.overrides.has_torch_function(tensors)
        or is_in_torch_dispatch_mode()
        or torch._C._is_tracing()
    )


def _split_bags(
    offsets: Tensor, id_count: int, bags_per_key: Sequence[int], keys: Sequence[int]
) -> tuple[NDArray[np.int64], list[slice]]:
    """The lengths [features, batch] of the features' bags, and where each feature's ids are."""
    bounds = as_array(offsets, "offsets")
    starts = [0, *accumulate(bags_per_key)]
    if bounds.dtype.kind != "i" or bounds.shape != (starts[-1] + 1,):
        raise InvalidRequest(f"the offsets must be {starts[-1] + 1} integers along one axis")
    sizes = np.subtract(bounds[1:], bounds[:-1], dtype=np.int64)
    if len(sizes) and (bounds[0] != 0 or bounds[-1] > id_count or sizes.min() < 0):
        raise InvalidRequest(f"the offsets must start at 0, and rise to at most the {id_count} ids")
    lengths = np.zeros((len(keys), max(bags_per_key[key] for key in keys)), np.int64)
    for own, key in zip(lengths, keys, strict=True):
        own[: bags_per_key[key]] = sizes[starts[key] : starts[key + 1]]
    first_ids = bounds[starts].tolist()
    return lengths, [slice(first_ids[key], first_ids[key + 1]) for key in keys]


def _join(values: Tensor, spans: list[slice]) -> NDArray[Any]:
    array = as_array(values, "the input")
    return np.concatenate([array[span] for span in spans])


def _lookup(
    client: str,
    version: Tensor | None,
    features: list[Feature],
    dims: list[int],
    batch: Batch,
    dtype: torch.dtype,
) -> Reply:
    pinned = None if version is None else int(version)
    try:
        reply = client_named(client).lookup(
            features, batch, dtype=_REPLY_DTYPES.get(dtype, "fp32"), version=pinned
        )
    except FailedPrecondition as error:
        message = f"the version that this forward began with has expired, so run it again: {error}"
        raise FailedPrecondition(message, error.code, error.reason, error.metadata) from None
    for feature, dim in zip(features, dims, strict=True):
        if (found := reply[feature.name].shape[1]) != dim:  # The table has been replaced.
            raise FailedPrecondition(
                f"table {feature.table!r} has dim {found} at version {reply.version}, "
                f"but the model needs {dim}"
            )
    return reply


def _as_tensor(array: NDArray[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype == torch.bfloat16:  # Which torch does not take from NumPy.
        return torch.from_numpy(array.view(np.int16)).view(dtype).to(device)
    return torch.from_numpy(array).to(device, dtype)


def _version_of(reply: Reply) -> Tensor:
    return torch.from_numpy(np.array(reply.version, np.int64))
