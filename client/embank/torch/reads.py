"""What a layer wants from the server, and how any number of such reads travel in one request."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from embank.errors import EmbankError, FailedPrecondition, InvalidRequest, Overloaded
from embank.inputs import features as sdk
from embank.inputs.batches import Batch
from embank.results.quantized import Quantized
from embank.results.replies import Reply
from embank.torch import connections

# Bags of different batch sizes share a request by being filled up with empty ones. Past this many,
# a request for each size is cheaper.
_MAX_EMPTY_BAGS = 10_000
_MAX_SHORT_IDS = 1024  # Past this, copying rows out of a pooled tensor costs more than it saves.


class Plan(NamedTuple):
    """The part of a read that is the same for every batch.

    Attributes:
        features: JSON: the arguments of each `Feature`, along with the `dim` of its table.
        dtype: Of the result.
        form: What the read's tensors are, and what it gives.
            "ids":     ids [...]                    -> rows [..., dim]
            "matrix":  ids [bags, width]            -> the pooled features, [bags, total dim]
            "starts":  ids [n], offsets [bags]      -> the same
            "bounds":  ids [n], offsets [bags + 1]  -> the same
        weighted: One more tensor has an fp32 weight for each id.
        pooling, padding_id: For the features that do not name their own.
        keys, key_count: The bags are those of `key_count` keys, one key after another, as in a
            KeyedJaggedTensor. Feature i pools those of key `keys[i]`.
    """

    features: str
    dtype: torch.dtype
    form: str = "ids"
    weighted: bool = False
    pooling: str = "sum"
    padding_id: int | None = None
    keys: tuple[int, ...] = (0,)
    key_count: int = 1


class Read(NamedTuple):
    """One tensor that a layer needs.

    Attributes:
        bags_per_key: Only if the keys differ in that. The result has the most that any feature
            has, and the others are filled up with empty bags.
    """

    plan: Plan
    tensors: Sequence[Tensor]
    bags_per_key: Sequence[int] = ()


class Bags(NamedTuple):
    """The input of one feature. `span` is its place among the flattened ids of its read."""

    span: slice
    lengths: NDArray[Any]


@lru_cache(maxsize=4096)
def features_of(plan: Plan) -> tuple[list[sdk.Feature], list[int]]:
    """The features, and the dim of each."""
    arguments = json.loads(plan.features)
    dims = [each.pop("dim") for each in arguments]
    usual: dict[str, Any] = {"output": plan.pooling, "padding_id": plan.padding_id}
    if plan.form == "ids":
        usual = {"output": "jagged"}
        if arguments[0].get("missing") == "skip":
            raise InvalidRequest(f"{arguments[0]['name']} has missing='skip', which is for bags")
    return [sdk.Feature(**usual | each, weighted=plan.weighted) for each in arguments], dims


def result_shape(read: Read) -> tuple[int, ...]:
    plan, tensors, bags_per_key = read
    dim = sum(features_of(plan)[1])
    if plan.form == "ids":
        return *tensors[0].shape, dim
    if not bags_per_key:
        return _bag_count(read) // plan.key_count, dim
    most: Any = bags_per_key[plan.keys[0]]
    for key in plan.keys[1:]:
        most = torch.sym_max(most, bags_per_key[key])
    return most, dim


def _bag_count(read: Read) -> int:
    form = read.plan.form
    return read.tensors[form != "matrix"].shape[0] - int(form == "bounds")


def split_bags(read: Read) -> list[Bags]:
    """The bags of each feature of a pooled read."""
    plan, tensors, bags_per_key = read
    ids, count = tensors[0], _bag_count(read)
    if ids.dim() != 1 + (plan.form == "matrix"):
        raise InvalidRequest(f"the ids of these bags cannot have shape {list(ids.shape)}")
    if plan.weighted and tensors[-1].shape != ids.shape:
        shapes = list(tensors[-1].shape), list(ids.shape)
        raise InvalidRequest("the weights have shape {}, and the ids {}".format(*shapes))
    if plan.form == "matrix":
        return [Bags(slice(None), np.full(count, ids.shape[1]))]
    bounds = tensors[1].numpy(force=True)
    starts = [0, *accumulate(bags_per_key or [count // plan.key_count] * plan.key_count)]
    if bounds.dtype.kind != "i" or bounds.ndim != 1 or count != starts[-1] or count < 0:
        raise InvalidRequest(f"the offsets must be integers, for {max(starts[-1], 0)} bags")
    if plan.form == "starts":
        bounds = np.append(bounds, len(ids))
    lengths = np.subtract(bounds[1:], bounds[:-1], dtype=np.int64)
    if count and (bounds[0] != 0 or bounds[-1] > len(ids) or lengths.min() < 0):
        raise InvalidRequest(f"the offsets must start at 0, and rise to at most the {len(ids)} ids")
    first_ids = bounds[starts].tolist()
    return [
        Bags(slice(first_ids[key], first_ids[key + 1]), lengths[starts[key] : starts[key + 1]])
        for key in plan.keys
    ]


def fetch(
    client: str, version: int | None, reads: Sequence[Read], guesses: Sequence[Read] = ()
) -> tuple[list[Any], int]:
    """The results of `reads` and then of `guesses`, and the one version that they were read from.

    An unknown id does not fail a guess. Its result is None instead.
    """
    every = [*reads, *guesses]
    bags = [None if read.plan.form == "ids" else split_bags(read) for read in every]
    sizes = [max(len(each.lengths) for each in own) if own else 1 for own in bags]
    batched = [size for size in sizes if size != 1]
    parts: Sequence[int] = sizes
    if max(batched, default=0) * len(batched) - sum(batched) <= _MAX_EMPTY_BAGS:
        try:
            return _Request(every, bags, sizes, len(reads)).send(client, version)
        except EmbankError as error:
            too_large = error.code == Overloaded.code and not isinstance(error, Overloaded)
            if not too_large or len(every) == 1:
                raise
        parts = [number < len(every) // 2 for number in range(len(every))]
    results: dict[int, Any] = {}
    for part in dict.fromkeys(parts):
        numbers = [number for number, own in enumerate(parts) if own == part]
        needed = [every[number] for number in numbers if number < len(reads)]
        values, version = fetch(client, version, needed, [every[n] for n in numbers[len(needed) :]])
        results.update(zip(numbers, values, strict=True))
    assert version is not None
    return [results[number] for number in range(len(every))], version


class _Place(IntEnum):
    """Where in the reply a read's result is."""

    POOLED = 0  # It has a bag for each sample of the request.
    SHARED_POOLED = 1  # It has a single bag.
    SEQUENCE = 2  # Its ids are one shared bag, so their number need not be the batch size.


class _Request:
    """Several reads as one lookup.

    A reply with many short sequences is slow to take apart. So a read of as many rows as there are
    samples asks for the maximum of bags with one id each, which is each row exactly.
    """

    def __init__(
        self, reads: list[Read], bags: list[list[Bags] | None], sizes: list[int], needed: int
    ) -> None:
        """`sizes` are the pooled reads' numbers of bags. The first `needed` are no guesses."""
        self._reads, self._bags, self._sizes = reads, bags, sizes
        self._ids = [read.tensors[0].numpy(force=True) for read in reads]
        counts = tuple(
            [None if own else ids.size for ids, own in zip(self._ids, bags, strict=True)]
        )
        self._batch_size, places = _lay_out(counts, tuple(sizes))
        self._schema = _schema(tuple([read.plan for read in reads]), places, needed)

    def send(self, client: str, version: int | None) -> tuple[list[Any], int]:
        schema = self._schema
        reply = connections.lookup(client, schema.features, self._batch(), schema.dtype, version)
        results: list[Any] = self._results(reply)
        if any(reply.missing_counts.values()):
            for name, number in schema.lenient.items():
                if reply.missing_counts[name]:
                    results[number] = None
        return results, reply.version

    def _batch(self) -> Batch:
        ids, weights, at = [], [], 0
        schema, batch_size = self._schema, self._batch_size
        batched = schema.batched_features
        lengths = np.ones(batched * batch_size + len(schema.features) - batched, np.int32)
        reads = zip(self._reads, self._ids, self._bags, schema.places, strict=True)
        for read, own_ids, bags, place in reads:
            if own_ids.dtype.kind not in "iu":
                name = features_of(read.plan)[0][0].name
                raise InvalidRequest(f"the ids of {name} must be integers, not {own_ids.dtype}")
            room = batch_size if place is _Place.POOLED else 1
            if bags is None:
                ids.append(own_ids)
                if place is _Place.SEQUENCE:
                    lengths[at] = own_ids.size
                at += room
                continue
            for span, own_lengths in bags:
                ids.append(own_ids[span])
                lengths[at : at + len(own_lengths)] = own_lengths
                if len(own_lengths) < room:
                    lengths[at + len(own_lengths) : at + room] = 0
                at += room
            if read.plan.weighted:
                own_weights = read.tensors[-1].numpy(force=True)
                weights += [own_weights[each.span] for each in bags]
        flat_weights = np.concatenate(weights, axis=None) if weights else None
        return Batch(np.concatenate(ids, axis=None, dtype=np.int64), lengths, flat_weights)

    def _results(self, reply: Reply) -> list[Tensor]:
        """Each is contiguous, and has memory of its own."""
        schema = self._schema
        self._check_dims(reply)
        device = self._reads[0].tensors[0].device
        waiting = [
            _split(reply.pooled, schema.widths[_Place.POOLED], device),
            _split(reply.shared_pooled, schema.widths[_Place.SHARED_POOLED], device),
            (connections.decoded(reply[name], device) for name in schema.sequences),
        ]
        results = []
        reads = zip(self._reads, self._ids, self._bags, self._sizes, schema.places, strict=True)
        for (plan, tensors, _), ids, bags, size, place in reads:
            values = next(waiting[place])
            if bags and size < len(values):
                values = values[:size].clone()
            elif not bags and ids.ndim != 1:
                values = values.resize_(*ids.shape, values.shape[1])  # Autograd restricts views.
            if values.dtype is not plan.dtype or not (tensors[0].is_cpu and values.is_cpu):
                values = values.to(tensors[0].device, plan.dtype)
            results.append(values)
        return results

    def _check_dims(self, reply: Reply) -> None:
        """A table may have been replaced since the model was offloaded."""
        columns = reply.columns
        for feature, dim in zip(self._schema.features, self._schema.dims, strict=True):
            own = columns.get(feature.name)
            if (found := own.stop - own.start if own else _dim(reply[feature.name])) != dim:
                raise FailedPrecondition(
                    f"table {feature.table!r} has dim {found} at version {reply.version}, "
                    f"but the model needs {dim}"
                )


@lru_cache(maxsize=1024)
def _lay_out(
    counts: tuple[int | None, ...], sizes: tuple[int, ...]
) -> tuple[int, tuple[_Place, ...]]:
    """The batch size and each read's place, from its number of ids or, if None, of bags."""
    of_rows = [count for count in counts if count is not None]
    short = [count for count in of_rows if 0 < count <= _MAX_SHORT_IDS and len(of_rows) > 1]
    batch_size = max((size for size in sizes if size != 1), default=mode(short or [1]))
    places = []
    for count, size in zip(counts, sizes, strict=True):
        if count is not None and not (count in (1, batch_size) and count in short):
            places.append(_Place.SEQUENCE)
        elif (size if count is None else count) == 1:
            places.append(_Place.SHARED_POOLED)
        else:
            places.append(_Place.POOLED)
    return batch_size, tuple(places)


def _dim(rows: Any) -> int:
    return int(rows.dim if isinstance(rows, Quantized) else rows.shape[1])


def _split(pooled: Any, widths: list[int], device: torch.device) -> Iterator[Tensor]:
    if len(widths) > 1:
        whole = connections.decoded(pooled, device)
        parts: list[Tensor] = torch.ops.aten.split_with_sizes_copy.default(whole, widths, 1)
        return iter(parts)
    return iter([connections.decoded(pooled, device)] if widths else [])


@dataclass
class _Schema:
    """What the requests for the same plans have in common.

    Attributes:
        places: Of each read.
        dims: Of each feature.
        widths: For each place, the total dim of each read that is there.
        sequences: The names of the features that are not pooled.
        lenient: The features of guesses that allow unknown ids though their layers do not, and the
            position of each one's read.
    """

    places: tuple[_Place, ...]
    dtype: torch.dtype
    features: list[sdk.Feature] = field(default_factory=list)
    dims: list[int] = field(default_factory=list)
    widths: dict[_Place, list[int]] = field(default_factory=lambda: defaultdict(list))
    sequences: list[str] = field(default_factory=list)
    lenient: dict[str, int] = field(default_factory=dict)
    batched_features: int = 0


@lru_cache(maxsize=1024)
def _schema(plans: tuple[Plan, ...], places: tuple[_Place, ...], needed: int) -> _Schema:
    dtypes = {plan.dtype for plan in plans}
    schema = _Schema(places, dtypes.pop() if len(dtypes) == 1 else torch.float32)
    names = set()
    for number, (plan, place) in enumerate(zip(plans, places, strict=True)):
        features, dims = features_of(plan)
        schema.dims += dims
        schema.widths[place].append(sum(dims))
        for feature in features:
            name, output, missing = feature.name, feature.output, feature.missing
            while name in names:  # A layer may be read several times.
                name += f" #{number}"
            names.add(name)
            if place is _Place.SEQUENCE:
                schema.sequences.append(name)
            elif plan.form == "ids":
                output = "max"
            if number >= needed and missing == "error":
                missing, schema.lenient[name] = "zero", number
            shared = place is not _Place.POOLED
            schema.batched_features += not shared
            own = replace(feature, name=name, output=output, missing=missing, shared=shared)
            schema.features.append(own)
    return schema
