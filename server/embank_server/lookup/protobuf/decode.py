"""Decodes a batch of messages without a copy: it notes where each request and buffer is."""

from typing import Any

from embank.v1 import tensor_pb2
from embank.v1.lookup_pb2 import LookupRequest, LookupStreamRequest, TaggedRequest
from embank.v1.tensor_pb2 import Tensor
from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_server.engine.tables.addressing import Matrix, Vector
from embank_server.lookup import workspace as ws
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
from embank_server.transport import interface

MAX_BUNDLE_REQUESTS = 1 << 20
# Of a turn's distinct schemas, unless one is alone. Python may have to compile them all.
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
_TENSOR_DTYPE = key_of(Tensor, "dtype", VARINT)
_SHAPE, _DATA = key_of(Tensor, "shape", SIZED), key_of(Tensor, "data", SIZED)
_FP32, _INT32 = tensor_pb2.D_TYPE_FP32, tensor_pb2.D_TYPE_INT32
_INT64, _UINT64 = tensor_pb2.D_TYPE_INT64, tensor_pb2.D_TYPE_UINT64


@EntryPoint
def split_messages(messages: Matrix, count: int, requests: Matrix) -> int:
    """Gives each request a row while there are any, and moves its message's NEXT past it."""
    rows = 0
    for number in range(count):
        if rows == len(requests):
            break
        message = messages[number]
        start, size = message[interface.ADDRESS], message[interface.SIZE]
        at, end = start + message[interface.NEXT], start + size
        message[interface.NEXT] = interface.DONE
        state, detail = ws.GONE if message[interface.IS_GONE] else ws.OK, 0
        if message[interface.KIND] == interface.BUNDLE:
            if state == ws.GONE:
                continue
            if at == start:
                state, detail = _check_bundle(start, end)
        if message[interface.KIND] != interface.BUNDLE or state != ws.OK:
            request = requests[rows]
            _clear(request, number)
            request[ws.STATE], request[ws.DETAIL] = state, detail
            request[ws.BODY], request[ws.BODY_BYTES] = start, size
            request[ws.TAG] = message[interface.MESSAGE_TAG]
            request[ws.DEADLINE_NS] = message[interface.DEADLINE_NS]
            rows += 1
            continue
        while at < end and rows < len(requests):
            key, size, after = read_field(at, end)
            if key == _REQUESTS:
                request = requests[rows]
                _clear(request, number)
                request[ws.START] = at - start
                _read_tagged(request, after - size, after, message[interface.READ_NS])
                rows += 1
            at = after
        if at < end:
            message[interface.NEXT] = at - start
    return rows


@routine
def _clear(request: Any, message: int) -> None:
    for column in range(ws.REQUEST_COLUMNS):
        request[column] = 0
    request[interface.MESSAGE], request[ws.GROUP] = message, -1


@routine
def _check_bundle(start: int, end: int) -> tuple[int, int]:
    """Walks the whole message first, so that a broken one has no request answered."""
    at, inner_end, requests = start, start, 0
    for _ in range(4 * MAX_BUNDLE_REQUESTS + 1):
        if at == end:
            return ws.OK, 0
        is_inner = at < inner_end
        key, size, after = read_field(at, inner_end if is_inner else end)
        if key == MALFORMED or GROUP_START <= key & 7 <= GROUP_END:
            return ws.BROKEN_BUNDLE, at - start
        at = after
        if key == _REQUESTS and not is_inner:
            at, inner_end, requests = after - size, after, requests + 1
            if requests > MAX_BUNDLE_REQUESTS:
                break
    return ws.HUGE_BUNDLE, 0


@routine
def _read_tagged(request: Any, at: int, end: int, read_ns: int) -> None:
    timeout_us = 0
    while at < end:
        key, value, at = read_field(at, end)
        if key == _TAG:
            request[ws.TAG] = value
        elif key == _TIMEOUT_US:
            timeout_us = value
        elif key == _REQUEST:
            request[ws.STATE] = ws.TWO_REQUESTS if request[ws.BODY] else ws.OK
            request[ws.BODY], request[ws.BODY_BYTES] = at - value, value
    has_deadline = 0 < timeout_us < 1 << 50
    request[ws.DEADLINE_NS] = read_ns + 1000 * timeout_us if has_deadline else interface.NO_DEADLINE


@EntryPoint
def decode_requests(
    messages: Matrix, requests: Matrix, rows: int, leaders: Vector, newest: int
) -> tuple[int, int]:
    """Fills in each request's columns and its group. `leaders` gets the first row of each group.

    Returns how many requests and groups belong to this turn.
    """
    groups = schema_bytes = 0
    for row in range(rows):
        request = requests[row]
        if request[ws.STATE] != ws.OK:
            continue
        if not read_request(request):
            request[ws.STATE] = ws.UNUSUAL
            continue
        if request[ws.VERSION] == 0 and 0 <= request[ws.MIN_VERSION] <= newest:
            request[ws.MIN_VERSION] = 0
        group = 0
        while group < groups and not _are_alike(request, requests[leaders[group]]):
            group += 1
        if group == groups:
            schema_bytes += request[ws.SCHEMA_BYTES]
            if groups and schema_bytes > _TURN_SCHEMA_BYTES:
                put_back(messages, requests, row, rows)
                return row, groups
            leaders[group] = row
            groups += 1
        request[ws.GROUP] = group
    return rows, groups


@routine
def put_back(messages: Any, requests: Any, first: int, rows: int) -> None:
    """Leaves the requests from `first` on in their messages, for a later turn."""
    for row in range(rows - 1, first - 1, -1):
        messages[requests[row, interface.MESSAGE], interface.NEXT] = requests[row, ws.START]


@routine
def _are_alike(one: Any, other: Any) -> bool:
    for column in range(ws.SCHEMA_BYTES, ws.MIN_VERSION + 1):
        if one[column] != other[column]:
            return False
    return bool(compare(one[ws.SCHEMA], other[ws.SCHEMA], one[ws.SCHEMA_BYTES]) == 0)


@routine
def read_request(request: Any) -> bool:
    """Decodes one request. False unless it has only known fields, once each, and raw tensors."""
    at, end, seen = request[ws.BODY], request[ws.BODY] + request[ws.BODY_BYTES], 0
    while at < end:
        key, value, at = read_field(at, end)
        if key > _QUERIES or seen >> (key >> 3) & 1:
            return False
        seen |= 1 << (key >> 3)
        if key == _SCHEMA:
            request[ws.SCHEMA], request[ws.SCHEMA_BYTES] = at - value, value
        elif key in (_IDS, _LENGTHS, _WEIGHTS, _QUERIES):
            column = ws.IDS if key == _IDS else ws.LENGTHS if key == _LENGTHS else ws.WEIGHTS
            if not _read_tensor(request, ws.QUERIES if key == _QUERIES else column, at - value, at):
                return False
        elif key == _BATCH_SIZE and 0 <= value < 1 << 32:
            request[ws.BATCH_SIZE] = value
        elif key == _DTYPE and 0 <= value < 1 << 31:
            request[ws.DTYPE] = value
        elif key in (_VERSION, _MIN_VERSION):
            request[ws.VERSION if key == _VERSION else ws.MIN_VERSION] = value
        elif key == _REPORT_STAGE_TIMES:
            request[ws.WANTS_TIMES] = value != 0
        else:
            return False
    return True


@routine
def _read_tensor(request: Any, column: int, at: int, end: int) -> bool:
    dtype, data, size, shape, seen = 0, at, 0, -1, 0
    while at < end:
        key, value, at = read_field(at, end)
        if key > _DATA or seen >> (key >> 3) & 1:
            return False
        seen |= 1 << (key >> 3)
        if key == _TENSOR_DTYPE:
            dtype = value
        elif key == _DATA:
            data, size = at - value, value
        elif key == _SHAPE:
            shape, after = read_varint(at - value, at)
            if after != at or shape < 0:
                return False
        else:
            return False
    is_wide = dtype == _INT64 or (dtype == _UINT64 and column == ws.IDS)
    is_known = dtype == _FP32 if column >= ws.WEIGHTS else is_wide or dtype == _INT32
    count = size >> (3 if is_wide else 2)
    request[column], request[column + 1], request[column + 2] = data, count, 8 if is_wide else 4
    fits = size == count * request[column + 2] and (shape == -1 or shape == count)
    return bool(fits and (is_known or (dtype == 0 and size == 0)))
