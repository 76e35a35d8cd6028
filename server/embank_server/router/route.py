"""Assigns a schema's features to shards, so that a request is split with no loop in Python."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from embank.v1.lookup_pb2 import LookupRequest, Schema
from embank_kernels.records import Span
from embank_server.lookup.plan import Plan
from embank_server.lookup.records import Range
from embank_server.router.shards.shard import Shard
from embank_server.router.shards.table_map import TableMap


class Part(NamedTuple):
    """The features that one shard answers."""

    shard: Shard
    features: list[int]  # Their positions in the whole schema.
    schema_field: bytes
    runs: Span[Range]  # Of those that are neighbours.


class Route:
    def __init__(self, schema: bytes, plan: Plan, tables: TableMap) -> None:
        self.plan, self.catalog = plan, tables.catalog
        owners = _owners([feature.table for feature in plan.schema], tables)
        features = Schema.FromString(schema).features
        for sent, feature in zip(features, plan.schema, strict=True):
            sent.real_table = tables.real_table(feature.table)
        self.parts = [_part(shard, owners, features) for shard in dict.fromkeys(owners)]
        # Whether a reply can be smaller than its forecast.
        self.may_shrink = any(
            each.report_missing or each.top_k or (each.missing == "skip" and not each.is_pooled)
            for each in plan.schema
        )


def _owners(names: Sequence[str], tables: TableMap) -> list[Shard]:
    """A table that several shards hold goes to one that is asked anyway, or else to the one that
    holds the most."""
    holders = {name: tables.whole_holders(name) for name in names}
    held = Counter(shard for shards in holders.values() for shard in shards)
    needed = {shards[0] for shards in holders.values() if len(shards) == 1}
    return [max(holders[name], key=lambda each: (each in needed, held[each])) for name in names]


def _part(shard: Shard, owners: Sequence[Shard], features: Sequence[Any]) -> Part:
    own = [False, *(owner is shard for owner in owners), False]
    borders = [at for at, (before, here) in enumerate(pairwise(own)) if before != here]
    positions = [at for at, owner in enumerate(owners) if owner is shard]
    request = LookupRequest(schema=Schema(features=[features[at] for at in positions]))
    runs = [Range(start=start, end=end) for start, end in pairwise(borders)][::2]
    return Part(shard, positions, request.SerializeToString(), Span.of(Range, runs))
