"""A schema dealt out to shards, so that a request is split with no Python loop over features."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embank.fields import tensor_header
from embank.v1.lookup_pb2 import LookupRequest, Schema
from embank_server.lookup import features as columns
from embank_server.lookup.errors import Bags, bad_bag_count, bad_lengths, bad_weight_count
from embank_server.lookup.plan import Plan
from embank_server.router.directory import TableMap
from embank_server.router.shard import Shard

_IDS = LookupRequest.IDS_FIELD_NUMBER
_LENGTHS = LookupRequest.LENGTHS_FIELD_NUMBER
_WEIGHTS = LookupRequest.WEIGHTS_FIELD_NUMBER

Integers = NDArray[np.int64]


class Part(NamedTuple):
    """The features that one shard answers."""

    shard: Shard
    features: list[int]  # Their positions in the whole schema.
    schema_field: bytes
    runs: Integers  # [2, n]: the first feature of each run of neighbours, and the one after it.


class Starts(NamedTuple):
    """Where each feature begins in the flat buffers, and where the last one ends."""

    bags: Integers
    ids: Integers
    weights: Integers | None


class Route:
    def __init__(self, schema: bytes, plan: Plan, tables: TableMap) -> None:
        self.plan = plan
        owners = _owners([feature.table for feature in plan.features], tables)
        features = Schema.FromString(schema).features
        self.parts = [_part(shard, owners, features) for shard in dict.fromkeys(owners)]
        options = plan.options
        self._shared_before = _starts(options[:, columns.SHARED])
        self._others_before = _starts(1 - options[:, columns.SHARED])
        self.may_shrink = bool((options[plan.id_bytes > 0, columns.POLICY] == columns.SKIP).any())

    def check(self, bags: Bags) -> Starts:
        """Refuses what a server would refuse before it looks at an id."""
        plan, lengths, ids = self.plan, bags.lengths, len(bags.ids)
        if refusal := bad_bag_count(plan, bags):
            raise refusal
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        if offsets[-1] != ids or lengths.view(np.uint64).max(initial=0) > ids:  # Or negative.
            raise bad_lengths(plan, bags)
        first_bags = self._others_before * bags.batch_size + self._shared_before
        first_ids, first_weights = offsets[first_bags], None
        if plan.weighted:
            first_weights = _starts(np.diff(first_ids) * plan.options[:, columns.WEIGHTED])
        if (weights := 0 if first_weights is None else first_weights[-1]) != len(bags.weights):
            raise bad_weight_count(plan, bags, weights)
        return Starts(first_bags, first_ids, first_weights)

    def reply_bytes(self, bags: Bags, starts: Starts) -> int:
        """The bytes of the reply's tensors. With `may_shrink`, the most that they can be."""
        size = self.plan.sample_bytes * bags.batch_size + self.plan.fixed_bytes
        if self.plan.has_jagged:
            counts = np.diff(starts.bags)
            most = np.repeat(self.plan.options[:, columns.MAX_LENGTH], counts)
            rows = np.where(most, np.minimum(bags.lengths, most), bags.lengths)
            size += int(rows @ np.repeat(self.plan.id_bytes, counts))
        return size

    def split(self, bags: Bags, starts: Starts) -> list[list[Any]]:
        """For each part, the pieces of its schema, ids, lengths and weights."""
        buffers: list[tuple[int, NDArray[Any], Integers]] = [
            (_IDS, bags.ids, starts.ids),
            (_LENGTHS, bags.lengths.astype(np.int32), starts.bags),
        ]
        if starts.weights is not None:
            buffers.append((_WEIGHTS, bags.weights, starts.weights))
        requests: list[list[Any]] = [[part.schema_field] for part in self.parts]
        for field, array, firsts in buffers:
            take = array.data.__getitem__
            for pieces, part in zip(requests, self.parts, strict=True):
                begins, ends = firsts[part.runs].tolist()
                size = (sum(ends) - sum(begins)) * array.itemsize
                pieces.append(tensor_header(field, array.dtype, size))
                pieces += map(take, map(slice, begins, ends))
        return requests


def _starts(counts: Integers) -> Integers:
    return np.concatenate([[0], np.cumsum(counts)])


def _owners(names: Sequence[str], tables: TableMap) -> list[Shard]:
    """A table that several shards hold goes to one that is asked anyway, or else to the one that
    holds the most."""
    holders = {name: tables.holders[name] for name in names}
    held = Counter(shard for shards in holders.values() for shard in shards)
    needed = {shards[0] for shards in holders.values() if len(shards) == 1}
    return [max(holders[name], key=lambda each: (each in needed, held[each])) for name in names]


def _part(shard: Shard, owners: Sequence[Shard], features: Sequence[Any]) -> Part:
    own = [False, *(owner is shard for owner in owners), False]
    borders = [at for at, (before, here) in enumerate(pairwise(own)) if before != here]
    positions = [at for at, owner in enumerate(owners) if owner is shard]
    request = LookupRequest(schema=Schema(features=[features[at] for at in positions]))
    return Part(shard, positions, request.SerializeToString(), np.reshape(borders, (-1, 2)).T)
