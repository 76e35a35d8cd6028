"""Decodes a batch of messages without a copy: it notes where each request and buffer is."""

from embank.v1 import tensor_pb2
from embank.v1.lookup_pb2 import LookupRequest, LookupStreamRequest, TaggedRequest
from embank.v1.tensor_pb2 import Tensor
from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.records import zero
from embank_server.lookup.protobuf.wire import (
    GROUP_END,
    GROUP_START,
    MALFORMED,
    SIZED,
    VARINT,
    key_of,
    read_field,
    read_varint,
)
from embank_server.lookup.raw_memory import compare
from embank_server.lookup.records import NO_GROUP, Buffer, GroupKey, Request, State, Work
from embank_server.transport.interface import DONE, NO_DEADLINE, Arrival, Kind

MAX_BUNDLE_REQUESTS = 1 << 20
# Of a turn's distinct schemas, unless one is alone. Python copies and hashes each.
_TURN_SCHEMA_BYTES = 128 << 10

_REQUESTS = key_of(LookupStreamRequest, "requests", SIZED)
_TAG = key_of(TaggedRequest, "tag", VARINT)
_REQUEST = key_of(TaggedRequest, "request", SIZED)
_TIMEOUT_US = key_of(TaggedRequest, "timeout_us", VARINT)
_SCHEMA, _IDS, _LENGTHS, _WEIGHTS, _QUERIES = (
    key_of(LookupRequest, name, SIZED)
    for name in ("schema", "ids", "lengths", "weights", "queries")
)
_BATCH_SIZE, _DTYPE, _VERSION, _MIN_VERSION, _REPORT_STAGE_TIMES = (
    key_of(LookupRequest, name, VARINT)
    for name in ("batch_size", "dtype", "version", "min_version", "report_stage_times")
)
_ROUNDING_SEED = key_of(LookupRequest, "rounding_seed", VARINT)
_TENSOR_DTYPE = key_of(Tensor, "dtype", VARINT)
_SHAPE, _DATA = key_of(Tensor, "shape", SIZED), key_of(Tensor, "data", SIZED)
# Sets of dtypes, with a bit for each.
_WIDE_DTYPES = 1 << tensor_pb2.D_TYPE_INT64 | 1 << tensor_pb2.D_TYPE_UINT64
_ID_DTYPES = _WIDE_DTYPES | 1 << tensor_pb2.D_TYPE_INT32
_LENGTH_DTYPES = 1 << tensor_pb2.D_TYPE_INT32 | 1 << tensor_pb2.D_TYPE_INT64
_FP32_ONLY = 1 << tensor_pb2.D_TYPE_FP32


@EntryPoint
def decode(work: Work) -> int:
    """Starts a turn: finds the messages' requests, and returns the number of their groups."""
    split_messages(work)
    work.group_count = work.answered = work.answered_ids = schema_bytes = 0
    work.is_admitted = False
    for request in work.requests[: work.request_count]:
        if request.state != State.OK:
            continue
        if not read_request(request):
            request.state = State.UNUSUAL
            continue
        key, group = request.key, 0
        if key.version == 0 and 0 <= key.min_version <= work.newest_version:
            key.min_version = 0
        while group < work.group_count and not _are_alike(key, work.groups[group].key):
            group += 1
        if group == work.group_count:
            schema_bytes += key.schema.count
            if group and schema_bytes > _TURN_SCHEMA_BYTES:
                put_back(work, request.row)
                break
            work.groups[group].key, work.groups[group].state = key, State.OK
            work.group_count += 1
        request.group = group
    return work.group_count


@EntryPoint
def split_messages(work: Work) -> None:
    """Lists the requests while there is room, and moves each message's `next` past its own."""
    work.request_count, most = 0, min(work.most_requests, len(work.requests))
    for number, message in enumerate(work.messages[: work.message_count]):
        if work.request_count == most:
            break
        at, end = message.address + message.next, message.address + message.size_bytes
        message.next = DONE
        if message.kind != Kind.BUNDLE:
            _add_request(work, number).state = State.GONE if message.is_gone else State.OK
        elif not message.is_gone and (at > message.address or _is_sound(work, number)):
            while at < end and work.request_count < most:
                key, size, after = read_field(at, end)
                if key == _REQUESTS:
                    request = _add_request(work, number)
                    request.start = at - message.address
                    _read_tagged(request, after - size, after)
                at = after
            if at < end:
                message.next = at - message.address


@routine
def _add_request(work: Work, message_number: int) -> Request:
    """As if it were all of its message."""
    request, message = work.requests[work.request_count], work.messages[message_number]
    zero(request)
    request.row, request.group = work.request_count, NO_GROUP
    request.message, request.reply.message = message, message_number
    request.body.address, request.body.count = message.address, message.size_bytes
    request.is_tagged, request.tag = message.kind != Kind.UNARY, message.tag
    request.deadline_ns = message.deadline_ns
    work.request_count += 1
    return request


@routine
def _is_sound(work: Work, message_number: int) -> bool:
    """Walks a whole bundle first, so that a broken one has no request answered, but one refused."""
    state, position = _check_bundle(work.messages[message_number])
    if state != State.OK:
        request = _add_request(work, message_number)
        request.state, request.fault.position = state, position
    return state == State.OK


@routine
def _check_bundle(message: Arrival) -> tuple[State, int]:
    at = inner_end = message.address
    end, requests = at + message.size_bytes, 0
    for _ in range(4 * MAX_BUNDLE_REQUESTS + 1):
        if at == end:
            return State.OK, 0
        is_inner = at < inner_end
        key, size, after = read_field(at, inner_end if is_inner else end)
        if key == MALFORMED or GROUP_START <= key & 7 <= GROUP_END:
            return State.BROKEN_BUNDLE, at - message.address
        at = after
        if key == _REQUESTS and not is_inner:
            at, inner_end, requests = after - size, after, requests + 1
            if requests > MAX_BUNDLE_REQUESTS:
                break
    return State.HUGE_BUNDLE, 0


@routine
def _read_tagged(request: Request, at: int, end: int) -> None:
    request.tag = request.body.address = request.body.count = timeout_us = 0
    while at < end:
        key, value, at = read_field(at, end)
        if key == _TAG:
            request.tag = value
        elif key == _TIMEOUT_US:
            timeout_us = value
        elif key == _REQUEST:
            request.state = State.TWO_REQUESTS if request.body.address else State.OK
            request.body.address, request.body.count = at - value, value
    has_deadline = 0 < timeout_us < 1 << 50
    request.deadline_ns = (
        request.message.read_ns + 1000 * timeout_us if has_deadline else NO_DEADLINE
    )


@routine
def put_back(work: Work, first: int) -> None:
    """Leaves the requests from `first` on in their messages, for a later turn."""
    for row in range(work.request_count - 1, first - 1, -1):
        request = work.requests[row]
        request.message.next = request.start
    work.request_count = first


@routine
def _are_alike(one: GroupKey, other: GroupKey) -> bool:
    return (
        one.schema.count == other.schema.count
        and one.reply_dtype == other.reply_dtype
        and one.version == other.version
        and one.min_version == other.min_version
        and compare(one.schema.address, other.schema.address, one.schema.count) == 0
    )


@EntryPoint
def read_request(request: Request) -> bool:
    """Decodes its body. False unless that has only known fields, once each, and raw tensors."""
    at, end, seen = request.body.address, request.body.address + request.body.count, 0
    while at < end:
        key, value, at = read_field(at, end)
        if key > _ROUNDING_SEED or seen >> (key >> 3) & 1:
            return False
        seen |= 1 << (key >> 3)
        is_usual = True
        if key == _SCHEMA:
            request.key.schema.address, request.key.schema.count = at - value, value
        elif key == _IDS:
            is_usual = _read_tensor(request.ids, at - value, at, _ID_DTYPES)
        elif key == _LENGTHS:
            is_usual = _read_tensor(request.lengths, at - value, at, _LENGTH_DTYPES)
        elif key in (_WEIGHTS, _QUERIES):
            floats = request.weights if key == _WEIGHTS else request.queries
            is_usual = _read_tensor(floats, at - value, at, _FP32_ONLY)
        elif key == _BATCH_SIZE:
            request.batch_size, is_usual = value, 0 <= value < 1 << 32
        elif key == _DTYPE:
            request.key.reply_dtype, is_usual = value, 0 <= value < 1 << 31
        elif key == _ROUNDING_SEED:
            request.has_seed, request.seed = True, value
        elif key == _VERSION:
            request.key.version = value
        elif key == _MIN_VERSION:
            request.key.min_version = value
        else:
            request.wants_times, is_usual = value != 0, key == _REPORT_STAGE_TIMES
        if not is_usual:
            return False
    return True


@routine
def _read_tensor(buffer: Buffer, at: int, end: int, dtypes: int) -> bool:
    dtype, data, size, shape, seen = 0, at, 0, -1, 0
    while at < end:
        key, value, at = read_field(at, end)
        if key > _DATA or seen >> (key >> 3) & 1:
            return False
        seen |= 1 << (key >> 3)
        if key == _TENSOR_DTYPE and 0 <= value < 63:
            dtype = value
        elif key == _DATA:
            data, size = at - value, value
        elif key == _SHAPE:
            shape, after = read_varint(at - value, at)
            if after != at or shape < 0:
                return False
        else:
            return False
    buffer.address, buffer.item_bytes = data, 8 if _WIDE_DTYPES >> dtype & 1 else 4
    buffer.count = size // buffer.item_bytes
    fits = size == buffer.count * buffer.item_bytes and (shape == -1 or shape == buffer.count)
    return fits and (dtypes >> dtype & 1 == 1 or (dtype == 0 and size == 0))
