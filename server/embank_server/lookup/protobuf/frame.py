"""A reply's encoding: writes all of it but its tensors, and reads where a shard has put those."""

from embank.v1.lookup_pb2 import LookupResponse, LookupStreamResponse, StageTime, TaggedResponse
from embank_kernels.cpu.entry import EntryPoint, subroutine
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.records import stack_ints, zero
from embank_server.lookup.protobuf.wire import (
    SIZED,
    VARINT,
    key_of,
    read_field,
    read_varint,
    write_field,
    write_varint,
)
from embank_server.lookup.raw_memory import compare, copy, load_double, store_byte, store_double
from embank_server.lookup.records import (
    Counted,
    Op,
    OutputKind,
    Piece,
    PlanRecord,
    Request,
    State,
    Work,
)
from embank_server.lookup.rules import length_at, returned_length, size

_VERSION = key_of(LookupResponse, "version", VARINT)
_ERASED_AT = key_of(LookupResponse, "erased_at", VARINT)
_MISSING_COUNTS = key_of(LookupResponse, "missing_counts", SIZED)
_RESPONSES = key_of(LookupStreamResponse, "responses", SIZED)
_TAG, _RESPONSE = key_of(TaggedResponse, "tag", VARINT), key_of(TaggedResponse, "response", SIZED)

# A reply that reports its stages ends in these bytes, and each stage ends in its seconds.
_STAGES = [
    LookupResponse(stage_times=[StageTime(stage=stage, seconds=1)]).SerializeToString()
    for stage in ("decode", "resolve", "queue", "lookup")
]
_TIMES = tuple(b"".join(_STAGES))
_DECODE, _RESOLVE, _QUEUE, _LOOKUP = (8 + len(b"".join(_STAGES[at + 1 :])) for at in range(4))


@EntryPoint
def size_replies(work: Work, plan: PlanRecord) -> None:
    """Asks for the memory of each member's reply, or fails it as too large."""
    for request in work.members[: work.member_count]:
        if request.state == State.OK:
            frame(request, plan, work.version, is_dry=True)
            if request.tensor_bytes > work.max_reply_bytes:
                request.state = State.REPLY_TOO_LARGE


@EntryPoint
def frame_replies(work: Work, plan: PlanRecord) -> None:
    for request in work.members[: work.member_count]:
        frame(request, plan, work.version, is_dry=False)


@EntryPoint
def forecast(request: Request, plan: PlanRecord, version: int) -> None:
    """Sizes the reply of a checked request before its ids are looked up, as large as it can be: no
    id is left out, and all that would be listed as missing are."""
    for position, feature in enumerate(plan.features):
        tally = request.tallies[position]
        found = tally.found
        zero(found)
        found.returned, found.missed = size(tally.ids), size(tally.ids) * feature.reports_missing
        if feature.kind != OutputKind.POOLED and (feature.max_length or feature.top_k):
            found.returned = 0
            for bag in range(tally.bags.start, tally.bags.end):
                found.returned += returned_length(feature, length_at(request, bag))
    frame(request, plan, version, is_dry=True)


@subroutine
def count_of(request: Request, piece: Piece) -> int:
    """The first axis of the tensor that a COUNT or a GAP belongs to."""
    if piece.counted == Counted.ONE:
        return 1
    if piece.counted == Counted.SAMPLES:
        return request.batch_size
    found = request.tallies[piece.feature].found
    return found.returned if piece.counted == Counted.RETURNED else found.missed


@EntryPoint
def frame(request: Request, plan: PlanRecord, version: int, is_dry: bool) -> None:
    """Writes a reply around its gaps, and notes their addresses in the tallies. A dry run only
    sizes the reply, as if it ended at address 0.

    Going from back to front, the size of a nested message is known when its header is due.
    """
    reply = request.reply
    end = 0 if is_dry else reply.address + reply.size_bytes
    at = _write_tail(request, version, end, is_dry)
    ends, depth = stack_ints(), 0  # Of the messages being written.
    tensor_bytes, largest, largest_at = 0.0, 0, at
    for index in range(len(plan.pieces) - 1, -1, -1):
        piece = plan.pieces[index]
        if piece.op == Op.LITERAL:
            at -= size(piece.literal)
            if not is_dry:
                copy(at, plan.literals.address + piece.literal.start, size(piece.literal))
        elif piece.op == Op.CLOSE:
            ends[depth] = at
            depth += 1
        elif piece.op == Op.OPEN:
            depth -= 1
            at = write_varint(at, ends[depth] - at, is_dry)
        elif piece.op == Op.COUNT:
            at = write_varint(at, count_of(request, piece), is_dry)
        else:
            count = count_of(request, piece)
            tensor_bytes += float(count) * piece.unit_bytes
            size_bytes = count * piece.unit_bytes if tensor_bytes < 2.0**62 else 0
            at = request.tallies[piece.feature].parts[piece.part] = at - size_bytes
            if size_bytes > largest:
                largest, largest_at = size_bytes, at
    if request.is_tagged:
        at = write_field(write_field(at, _RESPONSE, end - at, is_dry), _TAG, request.tag, is_dry)
        at = write_field(at, _RESPONSES, end - at, is_dry)
    request.tensor_bytes, reply.size_bytes, reply.aligned_at = (
        tensor_bytes,
        end - at,
        largest_at - at,
    )


@routine
def _write_tail(request: Request, version: int, at: int, is_dry: bool) -> int:
    """All that follows the outputs: the versions, the missing counts, and room for the times."""
    if request.wants_times:
        at -= len(_TIMES)
        for index in range(0 if is_dry else len(_TIMES)):
            store_byte(at + index, _TIMES[index])
    tallies, missed = request.tallies, 0
    for tally in tallies:
        missed |= tally.found.missed
    if missed:
        counts_end = at
        for position in range(len(tallies) - 1, -1, -1):
            at = write_varint(at, tallies[position].found.missed, is_dry)
        at = write_field(at, _MISSING_COUNTS, counts_end - at, is_dry)
    if request.erased_at:
        at = write_field(at, _ERASED_AT, request.erased_at, is_dry)
    return write_field(at, _VERSION, version, is_dry)


@routine
def write_times(request: Request) -> None:
    end, seconds = request.reply.address + request.reply.size_bytes, request.seconds
    store_double(end - _DECODE, seconds.decode)
    store_double(end - _RESOLVE, seconds.resolve)
    store_double(end - _QUEUE, seconds.queue)
    store_double(end - _LOOKUP, seconds.lookup)


@EntryPoint
def unframe(request: Request, plan: PlanRecord) -> bool:
    """The reverse of `frame`, for a reply that is not tagged: fills in the request's findings,
    parts and seconds. False unless the reply has the very form of this plan's."""
    at, ends, depth = request.reply.address, stack_ints(), 0
    ends[0] = at + request.reply.size_bytes
    for tally in request.tallies:
        zero(tally.found)
        tally.found.returned = tally.found.missed = -1  # Not yet read.
    for piece in plan.pieces:
        end = ends[depth]
        if piece.op == Op.LITERAL:
            source, count = plan.literals.address + piece.literal.start, size(piece.literal)
            fits = count <= end - at and compare(at, source, count) == 0
            at += count
        elif piece.op == Op.OPEN:
            count, at = read_varint(at, end)
            fits, depth = 0 <= count <= end - at, depth + 1
            ends[depth] = at + count
        elif piece.op == Op.CLOSE:
            fits, depth = at == end, depth - 1
        elif piece.op == Op.COUNT:
            count, at = read_varint(at, end)
            fits = at <= end and _agrees(request, piece, count)
        else:
            request.tallies[piece.feature].parts[piece.part] = at
            count, rest = divmod(end - at, piece.unit_bytes)
            fits, at = rest == 0 and _agrees(request, piece, count), end
        if not fits:
            return False
    return _read_tail(request, at, ends[0])


@routine
def _agrees(request: Request, piece: Piece, count: int) -> bool:
    """Whether a count is what it has been so far, which it becomes if it is the first."""
    found = request.tallies[piece.feature].found
    if piece.counted == Counted.RETURNED and found.returned < 0:
        found.returned = count
    elif piece.counted == Counted.MISSED and found.missed < 0:
        found.missed = count
    return count >= 0 and count == count_of(request, piece)


@routine
def _read_tail(request: Request, at: int, end: int) -> bool:
    key, _, at = read_field(at, end)
    fits = key == _VERSION
    key, size_bytes, after = read_field(at, end)
    if key == _ERASED_AT:
        at = after
        key, size_bytes, after = read_field(at, end)
    counts_end = at
    if key == _MISSING_COUNTS:
        at, counts_end = after - size_bytes, after
    for tally in request.tallies:
        missed = 0
        if at < counts_end:
            missed, at = read_varint(at, counts_end)
        fits &= missed >= 0 and (tally.found.missed < 0 or tally.found.missed == missed)
        tally.found.missed = missed
    if not fits or at != counts_end or end - at != len(_TIMES) * request.wants_times:
        return False
    if request.wants_times:
        seconds = request.seconds
        seconds.decode, seconds.resolve = load_double(end - _DECODE), load_double(end - _RESOLVE)
        seconds.queue, seconds.lookup = load_double(end - _QUEUE), load_double(end - _LOOKUP)
    return True
