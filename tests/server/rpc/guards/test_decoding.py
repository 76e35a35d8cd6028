"""What is past a limit is refused before work that costs far more than its bytes."""

import tracemalloc

import pytest

from embank.v1.lookup_pb2 import LookupRequest
from embank_server.errors import Refusal
from embank_server.limits import Limits
from embank_server.rpc.decoding import parse_lookup, schema_bytes, usual_form

COUNT = 100_000
OVERSIZED = {
    "ids has 100,000 entries": (
        usual_form,
        LookupRequest(ids={"ints": [0] * COUNT}).SerializeToString(),
    ),
    "lengths has 100,000": (
        usual_form,
        LookupRequest(lengths={"ints": [0] * COUNT}).SerializeToString(),
    ),
    "100,000 pieces": (schema_bytes, LookupRequest(schema={}).SerializeToString() * COUNT),
}


@pytest.mark.parametrize("cause", OVERSIZED)
def test_a_refusal_takes_less_memory_than_the_request(cause):
    decode, data = OVERSIZED[cause]
    request = parse_lookup(data)
    tracemalloc.start()
    try:
        with pytest.raises(Refusal, match=cause):
            decode(request, Limits(max_ids=10))
        assert tracemalloc.get_traced_memory()[1] < len(data)
    finally:
        tracemalloc.stop()


def test_a_schema_may_come_in_pieces():
    pieces = [LookupRequest(schema={"features": [{"name": name}]}) for name in "ab"]
    data = b"".join(piece.SerializeToString() for piece in pieces)
    whole = LookupRequest.FromString(data).schema.SerializeToString()
    assert schema_bytes(parse_lookup(data), Limits(max_features=2)) == whole
