"""A workload's requests and replies, as Embank has them on the wire."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from benchmarks.serving.links import Message
from benchmarks.serving.stores import KeyOf, table_name
from benchmarks.serving.tables import Bags
from benchmarks.workloads import Workload
from embank.protobuf.wire import encode_tensor
from embank.v1 import lookup_pb2 as pb
from embank.v1 import tensor_pb2


def scattered(numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    """Distinct ids from the whole 64-bit range, as hashing gives."""
    mixed = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ mixed >> np.uint64(29)).view(np.int64)


def schema_of(workload: Workload) -> pb.Schema:
    padded = {"output": pb.OUTPUT_PADDED, "max_length": workload.longest_bag}
    options = padded if workload.output == "padded" else {"output": pb.OUTPUT_SUM}
    names = map(table_name, range(workload.tables))
    return pb.Schema(features=[pb.Feature(name=name, **options) for name in names])


class EmbankDialect:
    unary_method = "/embank.v1.Embeddings/Lookup"
    stream_method = "/embank.v1.Embeddings/LookupStream"

    def __init__(self, schema: pb.Schema, batch_size: int, key_of: KeyOf = np.asarray) -> None:
        self._key_of = key_of
        self._schema = schema
        self._batch_size = batch_size

    def request(self, bags: Bags) -> pb.LookupRequest:
        ids, lengths = bags
        return pb.LookupRequest(
            schema=self._schema,
            batch_size=self._batch_size,
            ids=encode_tensor(self._key_of(ids)),
            lengths=encode_tensor(lengths),
            dtype=tensor_pb2.D_TYPE_FP16,
        )

    def encode(self, bags: Bags) -> bytes:
        return self.request(bags).SerializeToString()

    def encode_tagged(self, bundle: Sequence[Bags], tags: Iterable[int]) -> Message:
        message = pb.LookupStreamRequest()
        for bags, tag in zip(bundle, tags, strict=False):
            message.requests.add(tag=tag, request=self.request(bags))
        return Message(message.SerializeToString(), [each.tag for each in message.requests])

    def parse(self, data: bytes) -> pb.LookupResponse:
        return pb.LookupResponse.FromString(data)

    def parse_tagged(self, data: bytes) -> list[tuple[int, pb.LookupResponse]]:
        answers = pb.LookupStreamResponse.FromString(data).responses
        for answer in answers:
            if answer.HasField("error"):
                raise RuntimeError(answer.error.message)
        return [(answer.tag, answer.response) for answer in answers]

    def values(self, reply: pb.LookupResponse) -> bytes:
        return b"".join([reply.pooled.values.data, *(each.values.data for each in reply.sequences)])


def dialect_of(workload: Workload, key_of: KeyOf = np.asarray) -> EmbankDialect:
    return EmbankDialect(schema_of(workload), workload.samples, key_of)
