"""Protobuf's own parser is the oracle for what a request holds."""

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from embank.protobuf.wire import decode_tensor, encode_tensor
from embank.v1.transform_pb2 import ConvertRequest, PadRequest, RebatchRequest
from embank_server.rpc.in_place import Request

VALUES = np.arange(6000, dtype=np.float32).reshape(-1, 3)


def outcome(read):
    try:
        array = read()
    except (DecodeError, ValueError) as error:
        return type(error)
    return array.dtype, array.shape, array.tobytes()


def test_a_tensor_is_read_where_it_lies_and_protobuf_never_sees_its_bytes():
    body = ConvertRequest(quantize={"values": encode_tensor(VALUES), "seed": 7}).SerializeToString()
    parsed = []
    request = Request(body, ConvertRequest, parsed.append)
    values = request.array(request.message.quantize.values, "values")
    np.testing.assert_array_equal(values, VALUES)
    assert np.shares_memory(values, np.frombuffer(body, np.uint8))
    assert (request.message.quantize.seed, len(parsed[0]) < 50) == (7, True)


@pytest.mark.parametrize("requests", [*range(8150, 8200, 7), 100_000])
def test_a_request_reads_the_same_whether_or_not_its_outline_fits(requests):
    sent = RebatchRequest(values=encode_tensor(VALUES), batch_sizes=[1] * requests, broadcast=True)
    request = Request(sent.SerializeToString(), RebatchRequest, len)
    np.testing.assert_array_equal(request.array(request.message.values, "values"), VALUES)
    assert (len(request.message.batch_sizes), request.message.broadcast) == (requests, True)


def test_merged_and_damaged_requests_read_as_protobuf_reads_them():
    rng = np.random.default_rng(0)
    parts = [
        PadRequest(values=encode_tensor(VALUES[:2]), lengths={"ints": [2]}, max_length=3),
        PadRequest(values={"dtype": "D_TYPE_UINT8", "data": b"abcdef"}, pad_value={}),
        PadRequest(values={"data": b"12345678"}, lengths=encode_tensor(np.arange(2))),
    ]
    empty_data, group = b"\x0a\x02\x1a\x00", b"\x7b\x0a\x03\x1a\x01x\x7c"
    parts = [*(part.SerializeToString() for part in parts), empty_data, group]
    seen = set()
    for _ in range(3000):
        body = bytearray(
            b"".join(parts[n] for n in rng.integers(0, len(parts), rng.integers(1, 3)))
        )
        for at in rng.integers(0, len(body), rng.integers(0, 3)):
            body[at] = rng.integers(0, 256)

        def ours(body=bytes(body)):
            request = Request(body, PadRequest, len)
            return request.array(request.message.values, "values")

        def theirs(body=bytes(body)):
            return decode_tensor(PadRequest.FromString(body).values, "values")

        seen.add(expected := outcome(theirs))
        assert outcome(ours) == expected, body
    assert {DecodeError, ValueError} < seen
