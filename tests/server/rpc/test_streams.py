import grpc
import pytest

from embank.v1 import error_pb2
from embank.v1 import lookup_pb2 as pb
from harness.raw import answers, bundle, failure_of, lookup_request
from tests.server.rpc.model import ROWS, TABLES


def row(id, **fields):
    return lookup_request([{"name": "fp32"}], [id], [1], **fields)


def test_every_request_of_every_message_gets_one_answer(stub):
    messages = [
        bundle(*(row(tag % ROWS) for tag in range(first, first + 1500)), first_tag=first)
        for first in (0, 1500)
    ]
    by_tag = answers(stub.LookupStream(iter([messages[0], bundle(), messages[1]])))
    assert sorted(by_tag) == list(range(3000))
    for tag, answer in by_tag.items():
        assert answer.response.pooled.values.data == TABLES["fp32"].rows[tag % ROWS].tobytes()


def test_a_tag_may_be_any_64_bit_number(stub):
    assert answers(stub.LookupStream(iter([bundle(row(1), first_tag=2**64 - 1)]))).keys() == {
        2**64 - 1
    }


def test_a_request_that_waits_holds_up_no_other_and_has_its_own_deadline(stub):
    messages = [bundle(row(1, min_version=99), timeout_us=1_000_000), bundle(row(2), first_tag=1)]
    by_tag = answers(stub.LookupStream(iter(messages)))
    assert list(by_tag) == [1, 0]
    assert by_tag[0].error.reason == error_pb2.ERROR_REASON_VERSION_NOT_REACHED
    assert by_tag[0].error.metadata["version"] == "1"


def test_an_expired_request_is_dropped_before_its_batch(server, stub):
    served = server.metric("embank_batch_requests_sum")
    [answer] = answers(stub.LookupStream(iter([bundle(row(1), timeout_us=1)]))).values()
    assert answer.error.code == grpc.StatusCode.DEADLINE_EXCEEDED.value[0]
    assert server.metric("embank_batch_requests_sum") == served


def test_bundled_answers_fit_a_client_with_default_limits(server):
    wide = lookup_request([{"name": "uint8"}], [], [0] * 2000, 2000)
    with grpc.insecure_channel(server.address) as channel:
        call = channel.stream_stream(
            "/embank.v1.Embeddings/LookupStream",
            pb.LookupStreamRequest.SerializeToString,
            pb.LookupStreamResponse.FromString,
        )
        assert len(answers(call(iter([bundle(*[wide] * 40)])))) == 40


def test_bytes_that_are_no_message_end_the_stream_after_earlier_answers(stub):
    call = stub.channel.stream_stream("/embank.v1.Embeddings/LookupStream")
    stream = call(iter([bundle(row(1)).SerializeToString(), b"\x0a\xff"]))
    assert pb.LookupStreamResponse.FromString(next(stream)).responses[0].response.version == 1
    with pytest.raises(grpc.RpcError) as raised:
        next(stream)
    assert failure_of(raised.value).reason == "INVALID_REQUEST"


def test_a_large_message_is_read_piece_by_piece_to_the_same_effect(stub):
    long_bag = lookup_request([{"name": "fp32", "max_length": 1}], [3] * 400_000, [400_000])
    message = bundle(row(1), long_bag, row(2)).SerializeToString()
    call = stub.channel.stream_stream(
        "/embank.v1.Embeddings/LookupStream", None, pb.LookupStreamResponse.FromString
    )
    by_tag = answers(call(iter([message])))
    for tag, id in enumerate([1, 3, 2]):
        assert by_tag[tag].response.pooled.values.data == TABLES["fp32"].rows[id].tobytes()
    for broken in message[:-1], message + b"\x0a", message + b"\x0f":
        with pytest.raises(grpc.RpcError) as raised:
            answers(call(iter([broken])))
        assert failure_of(raised.value).reason == "INVALID_REQUEST"
