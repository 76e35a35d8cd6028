"""Writes all of a reply but its tensors, and notes where those go."""

from typing import Any

from embank.v1.lookup_pb2 import LookupResponse, LookupStreamResponse, StageTime, TaggedResponse
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.cpu.jit import routine
from embank_server.engine.tables.addressing import Matrix, Vector
from embank_server.lookup import workspace as ws
from embank_server.lookup.protobuf import template as tp
from embank_server.lookup.protobuf.wire import SIZED, VARINT, key_of, write_varint
from embank_server.lookup.raw_memory import copy, store_byte, store_double
from embank_server.transport import interface

_VERSION = key_of(LookupResponse, "version", VARINT)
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
def frame(
    messages: Matrix,
    requests: Matrix,
    members: Vector,
    count: int,
    features: int,
    tallies: Matrix,
    program: Matrix,
    literals: Address,
    version: int,
    max_reply_bytes: int,
    is_dry: bool,
) -> int:
    """Writes the members' replies. A dry run only sizes them, and returns how many are too large.

    Going from back to front, the size of a nested message is known when its header is due.
    """
    failed = 0
    for member in range(count):
        request, first = requests[members[member]], member * (features + 1)
        if request[ws.STATE] != ws.OK:
            continue
        at = end = 0 if is_dry else request[interface.REPLY] + request[interface.REPLY_BYTES]
        if request[ws.WANTS_TIMES]:
            at -= len(_TIMES)
            for index in range(0 if is_dry else len(_TIMES)):
                store_byte(at + index, _TIMES[index])
        missed = 0
        for own in range(first, first + features):
            missed |= tallies[own, ws.MISSED]
        if missed:
            counts_end = at
            for own in range(first + features - 1, first - 1, -1):
                at = write_varint(at, tallies[own, ws.MISSED], is_dry)
            at = write_field(at, _MISSING_COUNTS, counts_end - at, is_dry)
        at = write_field(at, _VERSION, version, is_dry)

        ends, depth = tallies[first + features][ws.PAYLOAD :], 0  # Of the messages being written.
        tensor_bytes, largest, largest_at = 0.0, 0, at
        for row in range(len(program)):
            instruction, a, b = program[row, 0], program[row, 1], program[row, 2]
            if instruction == tp.LITERAL:
                at -= b
                if not is_dry:
                    copy(at, literals + a, b)
            elif instruction == tp.CLOSE:
                ends[depth] = at
                depth += 1
            elif instruction == tp.OPEN:
                depth -= 1
                at = write_varint(at, ends[depth] - at, is_dry)
            else:
                number = 1 if a == tp.ONE else request[ws.BATCH_SIZE]
                number = tallies[first + a, program[row, 5]] if a >= 0 else number
                if instruction == tp.COUNT:
                    at = write_varint(at, number, is_dry)
                    continue
                tensor_bytes += float(number) * b  # A float cannot overflow.
                if tensor_bytes <= max_reply_bytes:
                    at -= number * b
                    tallies[first + program[row, 3], ws.PAYLOAD + program[row, 4]] = at
                    if number * b > largest:
                        largest, largest_at = number * b, at

        if messages[request[interface.MESSAGE], interface.KIND] != interface.UNARY:
            at = write_envelope(at, end, request[ws.TAG], is_dry)
        if tensor_bytes > max_reply_bytes:
            request[ws.STATE] = ws.REPLY_TOO_LARGE
            request[ws.DETAIL] = int(min(tensor_bytes, 2.0**62))
            failed += 1
        else:
            request[interface.REPLY_BYTES], request[interface.ALIGNED_AT] = (
                end - at,
                largest_at - at,
            )
    return failed


@routine
def write_envelope(at: int, end: int, tag: int, is_dry: bool) -> int:
    """Makes the reply between `at` and `end` a message of a stream."""
    at = write_field(write_field(at, _RESPONSE, end - at, is_dry), _TAG, tag, is_dry)
    return write_field(at, _RESPONSES, end - at, is_dry)


@routine
def write_field(at: int, key: int, value: int, is_dry: bool) -> int:
    return write_varint(write_varint(at, value, is_dry), key, is_dry)


@routine
def write_times(request: Any, decode: float, resolve: float, queue: float, lookup: float) -> None:
    end = request[interface.REPLY] + request[interface.REPLY_BYTES]
    store_double(end - _DECODE, decode)
    store_double(end - _RESOLVE, resolve)
    store_double(end - _QUEUE, queue)
    store_double(end - _LOOKUP, lookup)
