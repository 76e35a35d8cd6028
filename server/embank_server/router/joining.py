"""The shards' replies, joined into the very bytes that one server would send.

As in `frame.py`, the reply is written from back to front, after a dry run for its size.
Each tensor is copied once, straight to its place.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from embank.fields import read_fields
from embank.v1.lookup_pb2 import LookupResponse, Pooled, StageTime
from embank.v1.tensor_pb2 import Tensor
from embank.wire import DTYPE_NUMBERS
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.cpu.jit import routine
from embank_server.engine.tables.addressing import Matrix
from embank_server.errors import Refusal
from embank_server.lookup.outputs import pooled
from embank_server.lookup.plan import KINDS
from embank_server.lookup.protobuf.frame import write_envelope, write_field
from embank_server.lookup.protobuf.wire import (
    SIZED,
    VARINT,
    key_of,
    read_varint,
    write_varint,
)
from embank_server.lookup.raw_memory import copy
from embank_server.router.fan_out import Answer
from embank_server.router.replies import find_field
from embank_server.router.request import Request
from embank_server.router.route import Route
from embank_server.transport.inbox import address_of, new_bytes

_POOLED, _SHARED_POOLED, _SEQUENCES, _MISSING_IDS, _MISSING_COUNTS = (
    key_of(LookupResponse, name, SIZED)
    for name in ("pooled", "shared_pooled", "sequences", "missing_ids", "missing_counts")
)
_VERSION = key_of(LookupResponse, "version", VARINT)
_VALUES, _COLUMN_OFFSETS = (key_of(Pooled, name, SIZED) for name in ("values", "column_offsets"))
_SHAPE, _DATA = (key_of(Tensor, name, SIZED) for name in ("shape", "data"))
_DTYPE = key_of(Tensor, "dtype", VARINT)

# The columns of `features`. The first three are known beforehand, and the rest come from replies.
(
    _PART,
    _OUTPUT_KEY,  # Of the field that has its output.
    _MISSING_KEY,  # Of the field that lists its missing ids, or 0.
    _OUTPUT,  # The address and the bytes of a sequence, or of a pooled feature's first row.
    _OUTPUT_BYTES,
    _ROW_BYTES,  # From that row to the next.
    _MISSING,  # The address and the bytes of its missing ids.
    _MISSING_BYTES,
    _MISSING_COUNT,
) = range(9)
_COLUMNS = 9


class Joiner:
    """Joins the replies of one route's shards. May be used from any thread."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self._dtype = DTYPE_NUMBERS[route.plan.dtype], route.plan.dtype.itemsize
        self._features = np.zeros((len(route.plan.features), _COLUMNS), np.int64)
        for number, part in enumerate(route.parts):
            for at in part.features:
                feature, key = route.plan.features[at], _SEQUENCES
                if KINDS[feature.output] is pooled.Pooled:
                    key = _SHARED_POOLED if feature.shared else _POOLED
                self._features[at, :_OUTPUT] = number, key, _MISSING_IDS * feature.report_missing

    def join(self, answers: Sequence[Answer], request: Request, tag: int | None) -> bytes:
        """The whole message for the caller. `answers` are in the order of the route's parts.

        Widths come from the replies: a table may have been replaced since it was listed.
        """
        features, (dtype, itemsize) = self._features.copy(), self._dtype
        for part, answer in enumerate(answers):
            if not _read(
                answer.address, len(answer.reply), part, features, request.batch_size, itemsize
            ):
                shard = self.route.parts[part].shard.address
                raise Refusal("SERVER_FAULT", f"shard {shard} sent a reply that lacks a feature")
        times = _slowest_stages(answers) if request.wants_times else None
        reply = (
            *(features, answers[0].version, request.batch_size, dtype, itemsize),
            *(times, 0 if times is None else len(times), tag is not None, tag or 0),
        )
        message = new_bytes(None, size_bytes := -_write(0, True, *reply))
        _write(address_of(message) + size_bytes, False, *reply)
        return cast(bytes, message)


def _slowest_stages(answers: Sequence[Answer]) -> Any:
    """Shards work side by side, so the longest time of each stage is the one that counts."""
    seconds: dict[str, float] = {}
    for answer in answers:
        for message in read_fields(answer.reply).get(LookupResponse.STAGE_TIMES_FIELD_NUMBER, ()):
            time = StageTime.FromString(bytes(message))
            seconds[time.stage] = max(seconds.get(time.stage, 0.0), time.seconds)
    times = [StageTime(stage=stage, seconds=longest) for stage, longest in seconds.items()]
    return np.frombuffer(LookupResponse(stage_times=times).SerializeToString(), np.uint8)


@EntryPoint
def _read(
    reply: int, size_bytes: int, part: int, features: Matrix, bags: int, itemsize: int
) -> bool:
    """Notes where the reply has each of its part's features. False unless it has them all."""
    for key, column in (_SEQUENCES, _OUTPUT), (_MISSING_IDS, _MISSING):
        at, end = reply, reply + size_bytes
        for number in range(len(features)):
            feature = features[number]
            if feature[_PART] == part and key in (feature[_OUTPUT_KEY], feature[_MISSING_KEY]):
                start, size = find_field(at, end - at, key)
                if not start:
                    return False
                feature[column], feature[column + 1], at = start, size, start + size
    at, size = find_field(reply, size_bytes, _MISSING_COUNTS)
    end = at + size
    for number in range(len(features)):
        if features[number, _PART] == part and at < end:
            features[number, _MISSING_COUNT], at = read_varint(at, end)
    has_pooled = _read_pooled(reply, size_bytes, part, features, _POOLED, bags, itemsize)
    return has_pooled and _read_pooled(
        reply, size_bytes, part, features, _SHARED_POOLED, 1, itemsize
    )


@routine
def _read_pooled(
    reply: int, size_bytes: int, part: int, features: Any, key: int, bags: int, itemsize: int
) -> bool:
    start, size = find_field(reply, size_bytes, key)
    values, values_bytes = find_field(start, size, _VALUES)
    data, data_bytes = find_field(values, values_bytes, _DATA)
    at, size = find_field(start, size, _COLUMN_OFFSETS)
    end, row_bytes = at + size, 0
    at = read_varint(at, end)[1]
    for number in range(len(features)):
        feature = features[number]
        if feature[_PART] == part and feature[_OUTPUT_KEY] == key:
            offset, at = read_varint(at, end)
            if at > end or not row_bytes < offset * itemsize < 1 << 31:
                return False
            feature[_OUTPUT], feature[_OUTPUT_BYTES] = (
                data + row_bytes,
                offset * itemsize - row_bytes,
            )
            row_bytes = offset * itemsize
    for number in range(len(features)):
        if features[number, _PART] == part and features[number, _OUTPUT_KEY] == key:
            features[number, _ROW_BYTES] = row_bytes
    return data_bytes == bags * row_bytes


@EntryPoint
def _write(
    end: int,
    is_dry: bool,
    features: Matrix,
    version: int,
    bags: int,
    dtype: int,
    itemsize: int,
    times: Address,
    times_bytes: int,
    is_tagged: bool,
    tag: int,
) -> int:
    """Returns where the message starts."""
    at = counts_end = _write_bytes(end, times + 0, times_bytes, is_dry)
    missed = 0
    for number in range(len(features)):
        missed |= features[number, _MISSING_COUNT]
    if missed:
        for number in range(len(features) - 1, -1, -1):
            at = write_varint(at, features[number, _MISSING_COUNT], is_dry)
        at = write_field(at, _MISSING_COUNTS, counts_end - at, is_dry)
    at = write_field(at, _VERSION, version, is_dry)
    for key, column in (_MISSING_IDS, _MISSING), (_SEQUENCES, _OUTPUT):
        for number in range(len(features) - 1, -1, -1):
            feature = features[number]
            if key in (feature[_OUTPUT_KEY], feature[_MISSING_KEY]):
                at = _write_bytes(at, feature[column], feature[column + 1], is_dry)
                at = write_field(at, key, feature[column + 1], is_dry)
    at = _write_pooled(at, is_dry, features, _SHARED_POOLED, 1, dtype, itemsize)
    at = _write_pooled(at, is_dry, features, _POOLED, bags, dtype, itemsize)
    return write_envelope(at, end, tag, is_dry) if is_tagged else at


@routine
def _write_bytes(end: int, source: int, size_bytes: int, is_dry: bool) -> int:
    if not is_dry:
        copy(end - size_bytes, source, size_bytes)
    return end - size_bytes


@routine
def _write_pooled(
    end: int, is_dry: bool, features: Any, key: int, bags: int, dtype: int, itemsize: int
) -> int:
    row_bytes = 0
    for number in range(len(features)):
        row_bytes += features[number, _OUTPUT_BYTES] * (features[number, _OUTPUT_KEY] == key)
    if not row_bytes:
        return end
    at = end - bags * row_bytes
    if not is_dry:
        _copy_columns(at, features, key, bags, row_bytes)
    at = shape_end = write_field(at, _DATA, bags * row_bytes, is_dry)
    at = write_varint(write_varint(at, row_bytes // itemsize, is_dry), bags, is_dry)
    at = write_field(write_field(at, _SHAPE, shape_end - at, is_dry), _DTYPE, dtype, is_dry)
    at = offsets_end = write_field(at, _VALUES, end - at, is_dry)
    for number in range(len(features) - 1, -1, -1):
        if features[number, _OUTPUT_KEY] == key:
            at = write_varint(at, row_bytes // itemsize, is_dry)
            row_bytes -= features[number, _OUTPUT_BYTES]
    at = write_varint(at, 0, is_dry)
    at = write_field(at, _COLUMN_OFFSETS, offsets_end - at, is_dry)
    return write_field(at, key, end - at, is_dry)


@routine
def _copy_columns(target: int, features: Any, key: int, bags: int, row_bytes: int) -> None:
    """Neighbours that come from one shard are copied together."""
    first = 0
    while first < len(features):
        feature, after = features[first], first + 1
        if feature[_OUTPUT_KEY] == key:
            size = feature[_OUTPUT_BYTES]
            while after < len(features) and features[after, _PART] == feature[_PART]:
                size += features[after, _OUTPUT_BYTES] * (features[after, _OUTPUT_KEY] == key)
                after += 1
            for bag in range(bags):
                copy(target + bag * row_bytes, feature[_OUTPUT] + bag * feature[_ROW_BYTES], size)
            target += size
        first = after
