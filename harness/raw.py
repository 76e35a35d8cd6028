"""Calls as another language would make them: messages from the .proto files, and no SDK."""

import contextlib
from typing import NamedTuple

import grpc
import numpy as np
import pytest
from google.rpc import error_details_pb2, status_pb2

from embank.protobuf.wire import encode_tensor
from embank.v1 import lookup_pb2 as pb
from embank.v1.embeddings_pb2_grpc import EmbeddingsStub

OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]


@contextlib.contextmanager
def connect(address, options=()):
    with grpc.insecure_channel(address, [*OPTIONS, *options]) as channel:
        stub = EmbeddingsStub(channel)
        stub.channel = channel
        yield stub


def lookup_request(features, ids, lengths, batch_size=1, **fields):
    """`features` are dicts of Feature's fields."""
    return pb.LookupRequest(
        schema=pb.Schema(features=features),
        batch_size=batch_size,
        ids=encode_tensor(np.array(ids, np.int64)),
        lengths=encode_tensor(np.array(lengths, np.int64)),
        **fields,
    )


def bundle(*requests, first_tag=0, timeout_us=0):
    tagged = [
        pb.TaggedRequest(tag=tag, request=request, timeout_us=timeout_us)
        for tag, request in enumerate(requests, first_tag)
    ]
    return pb.LookupStreamRequest(requests=tagged)


def answers(stream):
    """Every TaggedResponse of a stream, by its tag."""
    tagged = [each for message in stream for each in message.responses]
    by_tag = {each.tag: each for each in tagged}
    assert len(by_tag) == len(tagged)
    return by_tag


class Failure(NamedTuple):
    code: str
    reason: str | None
    message: str
    metadata: dict


def failure_of(error):
    info = error_details_pb2.ErrorInfo()
    if details := dict(error.trailing_metadata()).get("grpc-status-details-bin"):
        status = status_pb2.Status.FromString(details)
        assert status.code == error.code().value[0]
        assert status.details[0].Unpack(info) and info.domain == "embank"
    return Failure(error.code().name, info.reason or None, error.details(), dict(info.metadata))


def failure(method, request, **options):
    with pytest.raises(grpc.RpcError) as raised:
        method(request, **{"timeout": 60} | options)
    return failure_of(raised.value)
