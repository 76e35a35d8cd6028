"""The error messages of lookups. A router gives the same ones as a server."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank.inputs.arrays import PAST_FP16
from embank_server.errors import Refusal, invalid, no_room, quoted, too_large
from embank_server.limits import Limits
from embank_server.lookup.plan import Plan
from embank_server.lookup.protobuf.decode import MAX_BUNDLE_REQUESTS
from embank_server.lookup.records import Buffer, Fault, Request, State


def explain(request: Request, plan: Plan | None, limits: Limits) -> Refusal | None:
    """Puts a request's state into words. None if its caller has gone."""
    match request.state:
        case State.GONE:
            return None
        case State.EXPIRED:
            return Refusal("DEADLINE_PASSED", "the deadline passed in the queue")
        case State.SHED:
            return no_room("backlog")
        case State.NO_ROOM:
            return no_room("bytes")
        case State.TOO_MANY:
            counts = {name: getattr(request, name).count for name in ("ids", "lengths", "weights")}
            name = next(name for name, count in counts.items() if count > limits.max_ids)
            return too_large(f"{name} has {{}} entries", counts[name], "max_ids", limits.max_ids)
        case State.REPLY_TOO_LARGE:
            return reply_too_large(request.tensor_bytes, limits)
        case State.PAST_FP16:
            return invalid(PAST_FP16)
        case State.TWO_REQUESTS:
            return invalid("a TaggedRequest sets `request` more than once")
        case State.BROKEN_BUNDLE:
            return invalid(f"the stream's message is not valid at byte {request.fault.position}")
        case State.HUGE_BUNDLE:
            message = f"a stream's message has over {MAX_BUNDLE_REQUESTS:,} requests; split it"
            return Refusal("TOO_LARGE", message, limit="bundle_requests")
    assert plan is not None
    return _BY_PLAN[request.state](request, plan)


def reply_too_large(size_bytes: float, limits: Limits) -> Refusal:
    what, shown = "the reply would have {} bytes", int(min(size_bytes, 2**62))
    return too_large(what, shown, "max_reply_bytes", limits.max_reply_bytes)


def array_of(buffer: Buffer, kind: str) -> NDArray[Any]:
    """A copy, of the NumPy `kind` "i" or "f"."""
    data = ctypes.string_at(buffer.address, buffer.count * buffer.item_bytes)
    return np.frombuffer(data, f"{kind}{buffer.item_bytes or 4}")


def _whose(plan: Plan, position: int) -> str:
    return f"feature {quoted(plan.schema[position].name)}"


def _needless_seed(request: Request, plan: Plan) -> Refusal:
    return invalid(f"rounding_seed applies to the dtypes of 8 bits, not to {plan.value_dtype}")


def _no_code(request: Request, plan: Plan) -> Refusal:
    whose = _whose(plan, request.fault.feature)
    return invalid(f"{whose}: its values, or their range, overflow fp32 and have no 8-bit codes")


def _bad_query_count(request: Request, plan: Plan) -> Refusal:
    dim, batch_size = plan.query_dim, request.batch_size
    given = f"queries has {request.queries.count} values"
    if not dim:
        cause = "a feature gives the queries" if plan.has_scores else "no feature has output scores"
        return invalid(f"{given}, but {cause}")
    table = f"table {quoted(plan.schema[0].table)} has dim {dim}"
    return invalid(f"{given} and needs {batch_size * dim}: {table}, batch_size is {batch_size}")


def _bad_query(request: Request, plan: Plan) -> Refusal:
    value = array_of(request.queries, "f")[request.fault.position]
    query, column = divmod(request.fault.position, plan.query_dim)
    return invalid(f"value {column} of query {query} is {value}, not a finite number")


def _bad_bag_count(request: Request, plan: Plan) -> Refusal:
    per_sample, batch_size = plan.per_sample_features, request.batch_size
    shared = len(plan.schema) - per_sample
    needed = per_sample * batch_size + shared
    return invalid(
        f"lengths has {request.lengths.count} entries and needs {needed}: batch_size {batch_size} "
        f"for each of {per_sample} features, and 1 for each of {shared} shared ones"
    )


def _bad_lengths(request: Request, plan: Plan) -> Refusal:
    lengths, ids = array_of(request.lengths, "i").astype(np.int64), request.ids.count
    ends: NDArray[Any] = np.cumsum(np.clip(lengths, 0, ids + 1))
    negative = np.flatnonzero(lengths < 0)
    bad = negative if len(negative) else np.flatnonzero(ends > ids)
    if not len(bad):
        return invalid(f"lengths add up to {lengths.sum()}, but there are {ids} ids")
    bag_ends = np.cumsum([1 if feature.shared else request.batch_size for feature in plan.schema])
    whose = _whose(plan, int(np.searchsorted(bag_ends, bad[0], side="right")))
    cause = "is negative" if len(negative) else f"runs past the end of the {ids} ids"
    return invalid(f"{whose}: lengths[{bad[0]}] is {lengths[bad[0]]}, which {cause}")


def _bad_weight_count(request: Request, plan: Plan) -> Refusal:
    names = [quoted(feature.name) for feature in plan.schema if feature.weighted]
    weighted = ", ".join(names[:5] + ["..."] * (len(names) > 5))
    cause = f"the weighted features ({weighted}) have {request.fault.count} ids"
    given = f"weights has {request.weights.count} entries"
    return invalid(f"{given}, but {cause if names else 'no feature is weighted'}")


def _bad_weight(request: Request, plan: Plan) -> Refusal:
    at, whose = request.fault.position, _whose(plan, request.fault.feature)
    weight = array_of(request.weights, "f")[at]
    return invalid(f"{whose}: weights[{at}] is {weight}, not a finite number")


def _wrong_shard(request: Request, plan: Plan) -> Refusal:
    position, id = request.fault.feature, request.fault.id
    feature, share = plan.schema[position], plan.shares[position]
    message = (
        f"{_whose(plan, position)}: id {id} belongs to another shard's share of the "
        f"{share.partitions} partitions of table {quoted(feature.table)}; ask a router that has "
        "all of the shards"
    )
    where = {"partitions": share.partitions, "keyed": int(share.is_keyed)}
    return Refusal(
        "WRONG_SHARD", message, feature=feature.name, table=feature.table, id=id, **where
    )


def _unknown_fallback(request: Request, plan: Plan) -> Refusal:
    return _not_found(request.fault, plan, "fallback_id", "")


def _unknown_id(request: Request, plan: Plan) -> Refusal:
    advice = "; set missing to zero, skip or fallback to allow that"
    return _not_found(request.fault, plan, "id", advice)


def _not_found(fault: Fault, plan: Plan, what: str, advice: str) -> Refusal:
    feature, id = plan.schema[fault.feature], fault.id
    shown = f"{id} ({id + 2**64} as uint64)" if id < 0 else str(id)
    absent = f"{what} {shown} is not in table {quoted(feature.table)}"
    message = f"{_whose(plan, fault.feature)}: {absent}{advice}"
    return Refusal("ID_NOT_FOUND", message, feature=feature.name, table=feature.table, id=id)


_BY_PLAN = {
    State.NEEDLESS_SEED: _needless_seed,
    State.NO_CODE: _no_code,
    State.BAD_QUERY_COUNT: _bad_query_count,
    State.BAD_QUERY: _bad_query,
    State.BAD_BAG_COUNT: _bad_bag_count,
    State.BAD_LENGTHS: _bad_lengths,
    State.BAD_WEIGHT_COUNT: _bad_weight_count,
    State.BAD_WEIGHT: _bad_weight,
    State.WRONG_SHARD: _wrong_shard,
    State.UNKNOWN_FALLBACK: _unknown_fallback,
    State.UNKNOWN_ID: _unknown_id,
}
