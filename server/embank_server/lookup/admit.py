"""Admission: which requests of a batch are answered now, refused, postponed or set aside."""

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_server.lookup.checks import check_request, has_too_many
from embank_server.lookup.protobuf.decode import put_back
from embank_server.lookup.raw_memory import now_ns
from embank_server.lookup.records import PlanRecord, Request, State, Work
from embank_server.transport.interface import REFUSED, Kind


@EntryPoint
def admit(work: Work) -> None:
    """Ends the turn where it is full. It needs the costs of all groups, and runs once a turn."""
    if work.is_admitted:
        return
    turn, work_bytes, reply_bytes, entries = work.turn, 0.0, 0.0, 0
    for request in work.requests[: work.request_count]:
        request.state = _state_on_arrival(work, request)
        if request.state == State.UNPLANNED and request.message.kind == Kind.BUNDLE:
            put_back(work, request.row + 1)  # The rest of its message is to wait with it.
            break
        if request.state != State.OK:
            continue
        costs, ids = work.groups[request.group].costs, request.ids.count
        own_reply = costs.fixed + request.batch_size * costs.per_sample + ids * costs.per_id
        own_work = own_reply + ids * costs.read_per_id + 4 * request.queries.count
        own_entries = ids + request.lengths.count + costs.features
        work_bytes, reply_bytes = work_bytes + own_work, reply_bytes + own_reply
        is_full = work_bytes > turn.work_bytes or reply_bytes > turn.reply_bytes
        if entries and (is_full or entries + own_entries > turn.entries):
            put_back(work, request.row)
            break
        entries, request.tensor_bytes = entries + own_entries, own_reply
        if not work.takes_heavy and (own_work > turn.work_bytes or own_entries > turn.entries):
            request.state = State.HEAVY
    work.is_admitted = True
    work.decode_ns = (now_ns() - work.started_ns) // max(work.request_count, 1)


@routine
def _state_on_arrival(work: Work, request: Request) -> State:
    if request.state != State.OK and request.state != State.UNUSUAL:
        return request.state
    if request.deadline_ns < work.started_ns:
        return State.EXPIRED
    queued_ns = request.message.queued_ns
    if work.started_ns - queued_ns > min(work.max_wait_ns, (request.deadline_ns - queued_ns) // 2):
        return State.SHED
    state = work.groups[request.group].state if request.state == State.OK else request.state
    return State.TOO_MANY if state == State.OK and has_too_many(request, work.max_ids) else state


@EntryPoint
def enlist(work: Work, plan: PlanRecord) -> None:
    """Makes the good requests of the group in hand its members, and gives each its tallies."""
    admit(work)
    work.moments.started = now_ns()
    work.member_count, width = 0, len(plan.features)
    for request in work.requests[: work.request_count]:
        if request.group == work.group and request.state == State.OK:
            first = work.member_count * width
            request.tallies, request.erased_at = work.tallies[first : first + width], work.erased_at
            if check_request(request, plan, work.max_ids):
                work.members[work.member_count] = request
                work.member_count += 1
    drop_failed(work)


@EntryPoint
def drop_failed(work: Work) -> bool:
    """Takes out the members that have failed or were refused their reply. True if any was."""
    members = work.members[: work.member_count]
    work.member_count = work.samples = 0
    for request in members:
        if request.reply.address == REFUSED:
            request.state = State.NO_ROOM
        if request.state == State.OK:
            work.members[work.member_count] = request
            work.member_count += 1
            work.samples += request.batch_size
        else:
            request.reply.size_bytes = 0
    return work.member_count < len(members)
