"""Assigns a schema's features to shards, so that a request is split with no loop in Python."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embank.v1.lookup_pb2 import LookupRequest, Schema
from embank_server.lookup import features as columns
from embank_server.lookup.plan import Plan
from embank_server.router.shards.shard import Shard
from embank_server.router.shards.table_map import TableMap


class Part(NamedTuple):
    """The features that one shard answers."""

    shard: Shard
    features: list[int]  # Their positions in the whole schema.
    schema_field: bytes
    runs: NDArray[
        np.int64
    ]  # [n, 2]: the first feature of each run of neighbours, and the next one.


class Route:
    def __init__(self, schema: bytes, plan: Plan, tables: TableMap) -> None:
        self.plan = plan
        owners = _owners([feature.table for feature in plan.features], tables)
        features = Schema.FromString(schema).features
        self.parts = [_part(shard, owners, features) for shard in dict.fromkeys(owners)]
        policies = plan.options[plan.id_bytes > 0, columns.POLICY]
        cuts = plan.options[:, [columns.REPORT_MISSING, columns.TOP_K]]
        self.may_shrink = bool((policies == columns.SKIP).any() or cuts.any())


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
    runs = np.array(borders, np.int64).reshape(-1, 2)
    return Part(shard, positions, request.SerializeToString(), runs)
