"""Every way in which a request can be wrong, in the order in which it is found out.

`check_request` needs no table, so a router runs it too. `judge` comes after the ids have been
looked up, on either device. `errors.py` has the words.
"""

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.memory import load_int32
from embank_kernels.records import Span
from embank_server.engine.tables.descriptors import Counter, Descriptor, add_to_counter
from embank_server.lookup.records import Buffer, PlanRecord, Policy, Request, State, Work
from embank_server.lookup.rules import integer_at, size, sought_end, sought_id
from embank_server.store.tables.partitions import partition_of

_EXPONENT = 0x7F800000  # All these bits of an fp32 are set in infinity and NaN.


@routine
def has_too_many(request: Request, max_ids: int) -> bool:
    return max(request.ids.count, request.lengths.count, request.weights.count) > max_ids


@EntryPoint
def check_request(request: Request, plan: PlanRecord, max_ids: int) -> bool:
    """Sets its state, and notes in its tallies where each feature lies in its buffers."""
    state = State.TOO_MANY if has_too_many(request, max_ids) else State.OK
    if state == State.OK and request.has_seed and not plan.is_coded:
        state = State.NEEDLESS_SEED
    if state == State.OK:
        state = _check_queries(request, plan)
    if state == State.OK:
        state = _check_lengths(request, plan)
    if state == State.OK:
        state = _check_weights(request, plan)
    if state == State.OK and len(plan.shares):
        state = _check_shares(request, plan)
    request.state = state
    return state == State.OK


@routine
def _first_not_finite(floats: Buffer) -> int:
    """Or -1. The first pass has no branch, and so is vectorized."""
    address, is_any = floats.address, False
    for i in range(floats.count):
        is_any |= load_int32(address + 4 * i) & _EXPONENT == _EXPONENT
    for i in range(floats.count if is_any else 0):
        if load_int32(address + 4 * i) & _EXPONENT == _EXPONENT:
            return i
    return -1


@routine
def _check_queries(request: Request, plan: PlanRecord) -> State:
    if request.queries.count != request.batch_size * plan.query_dim:
        return State.BAD_QUERY_COUNT
    request.fault.position = _first_not_finite(request.queries)
    return State.OK if request.fault.position < 0 else State.BAD_QUERY


@routine
def _check_lengths(request: Request, plan: PlanRecord) -> State:
    per_sample, tallies = plan.per_sample_features, request.tallies
    if request.lengths.count != per_sample * request.batch_size + len(plan.features) - per_sample:
        return State.BAD_BAG_COUNT
    bag = id = weight = 0
    for position, feature in enumerate(plan.features):
        end, total, bits = bag + (1 if feature.is_shared else request.batch_size), 0, 0
        for index in range(bag, end):
            length = integer_at(request.lengths, index)
            total += length & 0xFFFFFFFF
            bits |= length
        if bits >> 31:  # One is negative, or more than a message can hold.
            return State.BAD_LENGTHS
        tally = tallies[position]
        tally.bags.start, tally.bags.end = bag, end
        tally.ids.start, tally.ids.end = id, id + total
        tally.first_weight = weight
        bag, id, weight = end, id + total, weight + total * feature.is_weighted
    request.fault.count = weight
    if id != request.ids.count:
        return State.BAD_LENGTHS
    return State.OK if weight == request.weights.count else State.BAD_WEIGHT_COUNT


@routine
def _check_weights(request: Request, plan: PlanRecord) -> State:
    at = request.fault.position = _first_not_finite(request.weights)
    if at < 0:
        return State.OK
    for position, feature in enumerate(plan.features):
        if feature.is_weighted and request.tallies[position].first_weight <= at:
            request.fault.feature = position
    return State.BAD_WEIGHT


@routine
def _check_shares(request: Request, plan: PlanRecord) -> State:
    """An id whose partition is on another shard is not missing."""
    for position, share in enumerate(plan.shares):
        feature, tally = plan.features[position], request.tallies[position]
        if size(share.held) == share.partitions:
            continue
        for at in range(tally.ids.start, sought_end(feature, tally)):
            id, is_needed = sought_id(request, feature, tally, at)
            partition = partition_of(id, share.partitions, share.is_keyed)
            if is_needed and not share.held.start <= partition < share.held.end:
                request.fault.feature, request.fault.id = position, id
                return State.WRONG_SHARD
    return State.OK


@EntryPoint
def judge(work: Work, plan: PlanRecord, tables: Span[Descriptor]) -> None:
    """Fails each member at the first feature whose findings forbid an answer. Counts the ids."""
    for position, feature in enumerate(plan.features):
        sent = missed = truncated = 0
        for request in work.members[: work.member_count]:
            if request.state != State.OK:
                continue
            tally = request.tallies[position]
            found, fault = tally.found, request.fault
            sent, missed = sent + size(tally.ids), missed + found.missed
            if found.lacks_fallback:
                request.state = State.UNKNOWN_FALLBACK
                fault.feature, fault.id = position, feature.fallback_id
            elif found.has_unknown and feature.missing == Policy.ERROR:
                request.state = State.UNKNOWN_ID
                fault.feature, fault.id = position, found.first_unknown_id
            else:
                truncated += found.truncated
        if not work.is_counted:
            table = tables[feature.table]
            add_to_counter(table, Counter.IDS, sent)
            add_to_counter(table, Counter.MISSING_IDS, missed)
            add_to_counter(table, Counter.TRUNCATED_IDS, truncated)
    work.is_counted = True
