"""Cuts out of a lookup the request for each shard's features."""

import numpy as np

from embank.v1 import tensor_pb2
from embank.v1.lookup_pb2 import LookupRequest
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.records import Span
from embank_server.lookup.protobuf.wire import SIZED, VARINT, key_of, write_field
from embank_server.lookup.raw_memory import copy
from embank_server.lookup.records import Buffer, Range, Request
from embank_server.router.fan_out import Question
from embank_server.router.route import Route

_IDS, _LENGTHS, _WEIGHTS, _QUERIES = (
    key_of(LookupRequest, name, SIZED) for name in ("ids", "lengths", "weights", "queries")
)
_BATCH_SIZE, _DTYPE, _REPORT_STAGE_TIMES = (
    key_of(LookupRequest, name, VARINT) for name in ("batch_size", "dtype", "report_stage_times")
)
_SEED = key_of(LookupRequest, "rounding_seed", VARINT)
_TENSOR_DTYPE = key_of(tensor_pb2.Tensor, "dtype", VARINT)
_DATA = key_of(tensor_pb2.Tensor, "data", SIZED)
_FP32, _INT32, _INT64 = tensor_pb2.D_TYPE_FP32, tensor_pb2.D_TYPE_INT32, tensor_pb2.D_TYPE_INT64
_HEADER_BYTES = 128  # More than a part has besides its schema and its tensors' data.


def split(request: Request, route: Route) -> list[Question]:
    """`request` has been checked. Only a route of one part may have queries."""
    end = request.body.count + _HEADER_BYTES * len(route.parts)
    buffer, questions = np.empty(end, np.uint8), []
    for part in route.parts:
        start = _write_part(request, part.runs, buffer, end)
        questions.append(Question(part.shard, [part.schema_field, buffer[start:end]]))
        end = start
    return questions


@EntryPoint
def _write_part(request: Request, runs: Span[Range], buffer: Address, end: int) -> int:
    """Writes all but the schema and the versions up to `end`, and returns where that starts."""
    at = buffer + end
    for key, tensor in (
        (_IDS, request.ids),
        (_LENGTHS, request.lengths),
        (_WEIGHTS, request.weights),
    ):
        data_end = at
        for number in range(len(runs) - 1, -1, -1):
            first = _first_item(request, key, tensor, runs[number].start)
            after = _first_item(request, key, tensor, runs[number].end)
            at = _write_items(at, tensor, first, after)
        dtype = _FP32 if key == _WEIGHTS else _INT64 if tensor.item_bytes == 8 else _INT32
        at = _write_tensor_header(at, data_end, key, dtype)
    start = _write_items(at, request.queries, 0, request.queries.count)
    at = _write_tensor_header(start, at, _QUERIES, _FP32)
    at = write_field(at, _REPORT_STAGE_TIMES, int(request.wants_times), False)
    if request.has_seed:
        at = write_field(at, _SEED, request.seed, False)
    at = write_field(at, _DTYPE, request.key.reply_dtype, False)
    return int(write_field(at, _BATCH_SIZE, request.batch_size, False) - buffer)


@routine
def _first_item(request: Request, key: int, tensor: Buffer, position: int) -> int:
    """Where a feature starts in the tensor of that key. After the last feature, the tensor ends."""
    if position == len(request.tallies):
        return tensor.count
    tally = request.tallies[position]
    if key == _WEIGHTS:
        return tally.first_weight
    return tally.ids.start if key == _IDS else tally.bags.start


@routine
def _write_items(at: int, tensor: Buffer, first: int, end: int) -> int:
    size_bytes = (end - first) * tensor.item_bytes
    copy(at - size_bytes, tensor.address + first * tensor.item_bytes, size_bytes)
    return at - size_bytes


@routine
def _write_tensor_header(at: int, end: int, key: int, dtype: int) -> int:
    if at == end:
        return at
    at = write_field(write_field(at, _DATA, end - at, False), _TENSOR_DTYPE, dtype, False)
    return write_field(at, key, end - at, False)
