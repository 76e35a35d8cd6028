"""The error messages of lookups. A router gives the same ones as a server."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embank_server.errors import Refusal, invalid, no_room, quoted, too_large
from embank_server.limits import Limits
from embank_server.lookup import workspace as ws
from embank_server.lookup.plan import Plan
from embank_server.lookup.protobuf.decode import MAX_BUNDLE_REQUESTS

_TENSORS = {ws.IDS: "ids", ws.LENGTHS: "lengths", ws.WEIGHTS: "weights"}


class Bags(NamedTuple):
    """A request's flat buffers."""

    batch_size: int
    ids: NDArray[np.int64]
    lengths: NDArray[np.int64]
    weights: NDArray[np.float32]


def explain(request: Sequence[int], plan: Plan | None, limits: Limits) -> Refusal | None:
    """Puts the state of a request's row into words. None if its caller has gone."""
    state, first, second = request[ws.STATE : ws.DETAIL_2 + 1]
    match state:
        case ws.GONE:
            return None
        case ws.EXPIRED:
            return Refusal("DEADLINE_PASSED", "the deadline passed in the queue")
        case ws.SHED:
            return no_room("backlog")
        case ws.NO_ROOM:
            return no_room("bytes")
        case ws.TOO_MANY:
            return too_large(
                f"{_TENSORS[first]} has {{}} entries", second, "max_ids", limits.max_ids
            )
        case ws.REPLY_TOO_LARGE:
            return reply_too_large(first, limits)
        case ws.TWO_REQUESTS:
            return invalid("a TaggedRequest sets `request` more than once")
        case ws.BROKEN_BUNDLE:
            return invalid(f"the stream's message is not valid at byte {first}")
        case ws.HUGE_BUNDLE:
            message = f"a stream's message has over {MAX_BUNDLE_REQUESTS:,} requests; split it"
            return Refusal("TOO_LARGE", message, limit="bundle_requests")
    assert plan is not None
    if state == ws.WRONG_SHARD:
        return _wrong_shard(plan, first, second)
    if state in (ws.UNKNOWN_ID, ws.UNKNOWN_FALLBACK):
        return _unknown_id(plan, first, second, is_fallback=state == ws.UNKNOWN_FALLBACK)
    if state == ws.BAD_QUERIES:
        return bad_queries(plan, request[ws.BATCH_SIZE], _tensor(request, ws.QUERIES, "f"))
    ids, lengths = (_tensor(request, at, "i").astype(np.int64) for at in (ws.IDS, ws.LENGTHS))
    bags = Bags(request[ws.BATCH_SIZE], ids, lengths, _tensor(request, ws.WEIGHTS, "f"))
    if state == ws.BAD_LENGTHS:
        return bad_bag_count(plan, bags) or bad_lengths(plan, bags)
    if state == ws.BAD_WEIGHT_COUNT:
        return bad_weight_count(plan, bags, first)
    return bad_weight(plan, bags, first, second)


def _tensor(request: Sequence[int], column: int, kind: str) -> NDArray[Any]:
    address, count, size = request[column : column + 3]
    return np.frombuffer(ctypes.string_at(address, count * size), f"{kind}{size or 4}")


def _unknown_id(plan: Plan, position: int, id: int, is_fallback: bool) -> Refusal:
    feature = plan.features[position]
    whose = f"feature {quoted(feature.name)}"
    shown = f"{id} ({id + 2**64} as uint64)" if id < 0 else str(id)
    absent = f"{shown} is not in table {quoted(feature.table)}"
    message = f"{whose}: id {absent}; set missing to zero, skip or fallback to allow that"
    if is_fallback:
        message = f"{whose}: fallback_id {absent}"
    return Refusal("ID_NOT_FOUND", message, feature=feature.name, table=feature.table, id=id)


def _wrong_shard(plan: Plan, position: int, id: int) -> Refusal:
    assert plan.shares is not None
    name, table = plan.features[position].name, plan.features[position].table
    count, keyed = plan.shares[position, :2].tolist()
    message = (
        f"feature {quoted(name)}: id {id} belongs to another shard's share of the {count} "
        f"partitions of table {quoted(table)}; ask a router that has all of the shards"
    )
    details = {"feature": name, "table": table, "id": id, "partitions": count, "keyed": keyed}
    return Refusal("WRONG_SHARD", message, **details)


def reply_too_large(size_bytes: int, limits: Limits) -> Refusal:
    what = "the reply would have {} bytes"
    return too_large(what, min(size_bytes, 2**62), "max_reply_bytes", limits.max_reply_bytes)


def bad_bag_count(plan: Plan, bags: Bags) -> Refusal | None:
    count = plan.sample_features * bags.batch_size + plan.shared_features
    if len(bags.lengths) == count:
        return None
    return invalid(
        f"lengths has {len(bags.lengths)} entries and needs {count}: batch_size "
        f"{bags.batch_size} for each of {plan.sample_features} features, and 1 for each of "
        f"{plan.shared_features} shared ones"
    )


def bad_lengths(plan: Plan, bags: Bags) -> Refusal:
    lengths, ids = bags.lengths, len(bags.ids)
    ends: NDArray[Any] = np.cumsum(np.clip(lengths, 0, ids + 1))
    negative = np.flatnonzero(lengths < 0)
    bad = negative if len(negative) else np.flatnonzero(ends > ids)
    if not len(bad):
        return invalid(f"lengths add up to {lengths.sum()}, but there are {ids} ids")
    bag_ends = np.cumsum([1 if feature.shared else bags.batch_size for feature in plan.features])
    whose = f"feature {quoted(plan.features[np.searchsorted(bag_ends, bad[0], side='right')].name)}"
    cause = "is negative" if len(negative) else f"runs past the end of the {ids} ids"
    return invalid(f"{whose}: lengths[{bad[0]}] is {lengths[bad[0]]}, which {cause}")


def bad_queries(plan: Plan, batch_size: int, queries: NDArray[np.float32]) -> Refusal | None:
    dim, given = plan.query_dim, f"queries has {len(queries)} values"
    if len(queries) and not dim:
        cause = "a feature gives the queries" if plan.has_scores else "no feature has output scores"
        return invalid(f"{given}, but {cause}")
    if len(queries) != batch_size * dim:
        table = f"table {quoted(plan.features[0].table)} has dim {dim}"
        return invalid(f"{given} and needs {batch_size * dim}: {table}, batch_size is {batch_size}")
    for at in np.flatnonzero(~np.isfinite(queries))[:1].tolist():
        return invalid(
            f"value {at % dim} of query {at // dim} is {queries[at]}, not a finite number"
        )
    return None


def bad_weight_count(plan: Plan, bags: Bags, expected: int) -> Refusal:
    names = [quoted(feature.name) for feature in plan.features if feature.weighted]
    weighted = ", ".join(names[:5] + ["..."] * (len(names) > 5))
    cause = f"the weighted features ({weighted}) have {expected} ids"
    given = f"weights has {len(bags.weights)} entries"
    return invalid(f"{given}, but {cause if names else 'no feature is weighted'}")


def bad_weight(plan: Plan, bags: Bags, feature: int, position: int) -> Refusal:
    whose = f"feature {quoted(plan.features[feature].name)}"
    return invalid(f"{whose}: weights[{position}] is {bags.weights[position]}, not a finite number")
