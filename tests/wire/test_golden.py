"""Bytes that a caller built today sends and expects. Every later release must honour them."""

import json
from pathlib import Path

import pytest

from harness.raw import connect
from harness.servers import launch
from tests.wire.exchanges import EXCHANGES

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_bytes())


def without_what_may_change(reply):
    """Wording and memory use are no part of the contract."""
    for response in getattr(reply, "responses", ()):
        if response.HasField("error"):
            response.error.ClearField("message")
    for table in getattr(reply, "tables", ()):
        table.ClearField("size_bytes")
    return reply


@pytest.mark.parametrize("name", GOLDEN)
def test_the_bytes_mean_what_they_always_did(name):
    _, request, reply = EXCHANGES[name]
    assert request.FromString(bytes.fromhex(GOLDEN[name]["request"])) == request
    assert reply.FromString(bytes.fromhex(GOLDEN[name]["reply"])) == reply


def test_a_router_and_a_server_answer_them(server, transport):
    def check(address, names):
        with connect(address) as stub:
            for name in names:
                rpc, _, expected = EXCHANGES[name]
                method = stub.channel.stream_stream(f"/embank.v1.Embeddings/{rpc}")
                [reply] = method(iter([bytes.fromhex(GOLDEN[name]["request"])]), timeout=60)
                assert without_what_may_change(expected.FromString(reply)) == expected, name

    with launch("route", "--shard", server.address, env={"EMBANK_TRANSPORT": transport}) as router:
        check(router.address, [name for name in EXCHANGES if name != "upsert"])
    check(server.address, EXCHANGES)
