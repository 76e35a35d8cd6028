"""Cuts out of a lookup the request for each shard's features."""

from typing import Any

import numpy as np

from embank.v1 import tensor_pb2
from embank.v1.lookup_pb2 import LookupRequest
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.cpu.jit import routine
from embank_server.engine.tables.addressing import Matrix, Vector
from embank_server.lookup import workspace as ws
from embank_server.lookup.protobuf.frame import write_field
from embank_server.lookup.protobuf.wire import SIZED, VARINT, key_of
from embank_server.lookup.raw_memory import copy
from embank_server.router.fan_out import Question
from embank_server.router.request import Request
from embank_server.router.route import Route

_IDS, _LENGTHS, _WEIGHTS, _QUERIES = (
    key_of(LookupRequest, name, SIZED) for name in ("ids", "lengths", "weights", "queries")
)
_BATCH_SIZE, _DTYPE, _REPORT_STAGE_TIMES = (
    key_of(LookupRequest, name, VARINT) for name in ("batch_size", "dtype", "report_stage_times")
)
_TENSOR_DTYPE = key_of(tensor_pb2.Tensor, "dtype", VARINT)
_DATA = key_of(tensor_pb2.Tensor, "data", SIZED)
_FP32, _INT32, _INT64 = tensor_pb2.D_TYPE_FP32, tensor_pb2.D_TYPE_INT32, tensor_pb2.D_TYPE_INT64
_HEADER_BYTES = 128  # More than a part has besides its schema and its tensors' data.


def split(request: Request, route: Route) -> list[Question]:
    """`request` has been checked. Only a route of one part may have queries."""
    end = len(request.body) + _HEADER_BYTES * len(route.parts)
    buffer, questions = np.empty(end, np.uint8), []
    for part in route.parts:
        start = _write_part(request.row, request.tallies, part.runs, buffer, end)
        questions.append(Question(part.shard, [part.schema_field, buffer[start:end]]))
        end = start
    return questions


@EntryPoint
def _write_part(request: Vector, tallies: Matrix, runs: Matrix, buffer: Address, end: int) -> int:
    """Writes all but the schema and the versions up to `end`, and returns where that starts."""
    at = buffer + end
    for key, column, tally in (
        (_IDS, ws.IDS, ws.ID),
        (_LENGTHS, ws.LENGTHS, ws.BAG),
        (_WEIGHTS, ws.WEIGHTS, ws.WEIGHT),
    ):
        data_end, size = at, request[column + 2]
        for run in range(len(runs) - 1, -1, -1):
            first, after = tallies[runs[run, 0], tally], tallies[runs[run, 1], tally]
            at -= (after - first) * size
            copy(at, request[column] + first * size, (after - first) * size)
        dtype = _FP32 if key == _WEIGHTS else _INT64 if size == 8 else _INT32
        at = _write_tensor_header(at, data_end, key, dtype)
    size = 4 * request[ws.QUERY_COUNT]
    copy(at - size, request[ws.QUERIES], size)
    at = _write_tensor_header(at - size, at, _QUERIES, _FP32)
    at = write_field(at, _REPORT_STAGE_TIMES, request[ws.WANTS_TIMES], False)
    at = write_field(at, _DTYPE, request[ws.DTYPE], False)
    return int(write_field(at, _BATCH_SIZE, request[ws.BATCH_SIZE], False) - buffer)


@routine
def _write_tensor_header(at: Any, end: int, key: int, dtype: int) -> Any:
    if at == end:
        return at
    at = write_field(write_field(at, _DATA, end - at, False), _TENSOR_DTYPE, dtype, False)
    return write_field(at, key, end - at, False)
