"""Admission: which requests of a batch are answered now, refused, postponed or set aside."""

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.memory import load_int32
from embank_server.engine.tables.addressing import Matrix
from embank_server.lookup import workspace as ws
from embank_server.lookup.workspace import Reals
from embank_server.transport import interface

_EXPONENT = 0x7F800000  # All these bits of an fp32 are set in infinity and NaN.


@EntryPoint
def admit(
    messages: Matrix,
    requests: Matrix,
    rows: int,
    costs: Reals,
    now_ns: int,
    max_wait_ns: int,
    max_ids: int,
    turn_work: int,
    turn_entries: int,
    turn_reply_bytes: int,
    takes_heavy: bool,
) -> int:
    """Returns how many requests belong to this turn. The rest go back to their messages."""
    work, replies, entries = 0.0, 0.0, 0
    for row in range(rows):
        request = requests[row]
        state, queued_ns = (
            request[ws.STATE],
            messages[request[interface.MESSAGE], interface.QUEUED_NS],
        )
        if state > ws.UNUSUAL:
            continue
        if request[ws.DEADLINE_NS] < now_ns:
            state = ws.EXPIRED
        elif now_ns - queued_ns > min(max_wait_ns, (request[ws.DEADLINE_NS] - queued_ns) // 2):
            state = ws.SHED
        elif state == ws.OK:
            state = int(costs[request[ws.GROUP], ws.GROUP_STATE])
        for tensor in (ws.IDS, ws.LENGTHS, ws.WEIGHTS):
            if state == ws.OK and request[tensor + 1] > max_ids:
                state = ws.TOO_MANY
                request[ws.DETAIL], request[ws.DETAIL_2] = tensor, request[tensor + 1]
        if state == ws.OK:
            cost, ids = costs[request[ws.GROUP]], request[ws.ID_COUNT]
            reply_bytes = cost[ws.FIXED_BYTES] + request[ws.BATCH_SIZE] * cost[ws.SAMPLE_BYTES]
            reply_bytes += ids * cost[ws.ID_REPLY_BYTES]
            own_work = reply_bytes + ids * cost[ws.ID_READ_BYTES] + 4 * request[ws.QUERY_COUNT]
            own_entries = ids + request[ws.LENGTH_COUNT] + int(cost[ws.FEATURES]) + 1
            work, replies = work + own_work, replies + reply_bytes
            is_full = work > turn_work or replies > turn_reply_bytes
            if entries and (is_full or entries + own_entries > turn_entries):
                for later in range(rows - 1, row - 1, -1):
                    messages[requests[later, interface.MESSAGE], interface.NEXT] = requests[
                        later, ws.START
                    ]
                return row
            entries += own_entries
            if not takes_heavy and (own_work > turn_work or own_entries > turn_entries):
                state, request[ws.DETAIL] = ws.HEAVY, int(min(reply_bytes, 2.0**62))
            else:
                is_bad = request[ws.QUERY_COUNT] != request[ws.BATCH_SIZE] * int(cost[ws.QUERY_DIM])
                queries = request[ws.QUERIES]
                for i in range(request[ws.QUERY_COUNT]):
                    is_bad |= load_int32(queries + 4 * i) & _EXPONENT == _EXPONENT
                state = ws.BAD_QUERIES if is_bad else ws.OK
        request[ws.STATE] = state
    return rows
