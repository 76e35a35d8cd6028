"""The request and the reply of a search, as a server and a router both read and write them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embank.protobuf.fields import tensor_header
from embank.v1 import lookup_pb2 as pb
from embank.v1 import tensor_pb2
from embank_server.errors import invalid
from embank_server.limits import Limits
from embank_server.lookup.errors import array_of, reply_too_large
from embank_server.lookup.plan import Plan
from embank_server.lookup.request import LoneRequest

Int64s = NDArray[np.int64]

RESULT_BYTES = 12  # An id and its score.


class Found(NamedTuple):
    """The best rows of some queries, one query after another."""

    lengths: NDArray[np.int32]
    ids: Int64s
    scores: NDArray[np.float32]


class SearchRequest(LoneRequest):
    """Its first feature's bags are the ids to exclude. A second one pools the queries."""

    def read(self, plan: Plan, limits: Limits) -> int:
        """Checks it, and returns the most bytes that its reply's tensors can have."""
        self.check(plan, limits)
        reply_bytes = self.batch_size * (4 + RESULT_BYTES * (plan.schema[0].top_k or 0))
        if reply_bytes > limits.max_reply_bytes:
            raise reply_too_large(reply_bytes, limits)
        self._ids = array_of(self.ids, "i").astype(np.int64, copy=False)
        self._lengths = array_of(self.lengths, "i").astype(np.int64, copy=False)
        self.exclusion_lengths = self._lengths[: self.batch_size]
        self.exclusions = self._ids[: self.tallies[0].ids.end]
        return reply_bytes

    def vectors(self, pooled: pb.LookupResponse | None) -> NDArray[np.float32]:
        """End to end. `pooled` is the answer to `pooling`, if the queries are bags."""
        if pooled is None:
            return array_of(self.queries, "f")
        values = np.frombuffer(pooled.pooled.values.data, np.float32)
        if not np.isfinite(values).all():
            raise invalid("the rows of a query add up to more than fp32 can hold")
        return values

    def pooling(self) -> bytes:
        """The lookup that makes the queries of their bags, without versions."""
        head = pb.LookupRequest(batch_size=self.batch_size).SerializeToString()
        tensors: dict[int, Any] = {
            pb.LookupRequest.IDS_FIELD_NUMBER: self._ids[len(self.exclusions) :],
            pb.LookupRequest.LENGTHS_FIELD_NUMBER: self._lengths[self.batch_size :],
            pb.LookupRequest.WEIGHTS_FIELD_NUMBER: array_of(self.weights, "f"),
        }
        return b"".join([_second_feature(self.schema()), head, *tensor_fields(tensors)])


def _second_feature(schema: bytes) -> bytes:
    features = pb.Schema.FromString(schema).features[1:]
    return pb.LookupRequest(schema=pb.Schema(features=features)).SerializeToString()


def tensor_fields(tensors: dict[int, Any]) -> list[bytes]:
    """Tensors of one axis, by the numbers of their fields."""
    return [
        piece
        for number, values in tensors.items()
        for piece in (tensor_header(number, values.dtype, values.nbytes), values.tobytes())
    ]


def write_reply(
    version: int,
    erased_at: int,
    parts: Sequence[Found],
    pooled: pb.LookupResponse | None,
    seconds: dict[str, float] | None,
) -> bytes:
    reply = pb.LookupResponse(version=version, erased_at=erased_at)
    _fill(reply.scores.lengths, tensor_pb2.D_TYPE_INT32, [part.lengths for part in parts])
    _fill(reply.scores.ids, tensor_pb2.D_TYPE_INT64, [part.ids for part in parts])
    _fill(reply.scores.values, tensor_pb2.D_TYPE_FP32, [part.scores for part in parts])
    if pooled is not None:
        reply.missing_counts.extend([0, *pooled.missing_counts] if pooled.missing_counts else [])
        reply.missing_ids.extend(pooled.missing_ids)
    for stage, each in (seconds or {}).items():
        reply.stage_times.add(stage=stage, seconds=each)
    return reply.SerializeToString()


def _fill(tensor: tensor_pb2.Tensor, dtype: Any, arrays: Sequence[Any]) -> None:
    tensor.dtype, tensor.data = dtype, b"".join(arrays)
    tensor.shape.append(sum(map(len, arrays)))
