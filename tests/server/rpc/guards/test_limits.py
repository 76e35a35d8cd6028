import contextlib
import queue

import grpc
import numpy as np
import pytest

from embank import Bag, EmbankError
from embank.v1 import lookup_pb2 as pb
from embank.v1.table_pb2 import ListTablesRequest, UpsertRequest
from harness.raw import answers, bundle, connect, failure, failure_of, lookup_request
from harness.servers import serve, wait_until

MIB = 1 << 20
LIMITS = {
    "max-request-bytes": 100_000,
    "max-reply-bytes": 2 * MIB,
    "max-ids": 300,
    "max-features": 3,
    "max-queued-requests": 40,
    "max-streams": 2,
    "max-stream-bytes": 4 * MIB,
    "max-stream-stall-s": 2,
}


def ones(count, **fields):
    return lookup_request([{"name": "fp32"}], [1] * count, [count], **fields)


def padded(max_length, bags=1):
    """Each slot is 256 bytes of reply."""
    feature = {"name": "uint8", "output": pb.OUTPUT_PADDED, "max_length": max_length}
    return lookup_request([feature], [], [0] * bags, bags)


@pytest.fixture(scope="module")
def server(store, transport):
    flags = (f"--{flag}={value}" for flag, value in LIMITS.items())
    with serve(store, "--transport", transport, *flags) as running:
        yield running


@pytest.fixture(autouse=True)
def nothing_stays_charged(server):
    yield
    gauges = "embank_queue_requests", "embank_queue_bytes", "embank_streams"
    wait_until(lambda: not any(map(server.metric, gauges)))


@contextlib.contextmanager
def open_stream(stub):
    messages = queue.SimpleQueue()
    stream = stub.LookupStream(iter(messages.get, None))
    try:
        yield messages, stream
    finally:
        stream.cancel()
        messages.put(None)


def features(count):
    return lookup_request(
        [{"name": f"f{n}", "table": "fp32"} for n in range(count)], [], [0] * count
    )


@pytest.mark.parametrize(
    ("limit", "within", "past"),
    [
        ("max_ids", ones(300), ones(301)),
        ("max_ids", padded(1, bags=300), padded(1, bags=301)),
        ("max_features", features(3), features(4)),
        ("max_reply_bytes", padded(8191), padded(8192)),
        ("max_reply_bytes", padded(2**32 - 1, bags=0), padded(2**32 - 1, bags=300)),
    ],
    ids=["ids", "bags", "features", "reply", "huge reply"],
)
def test_a_request_past_a_limit_is_refused_by_name(stub, limit, within, past):
    assert stub.Lookup(within).version == 1
    refused = failure(stub.Lookup, past)
    assert (refused.code, refused.reason) == ("RESOURCE_EXHAUSTED", "TOO_LARGE")
    assert refused.metadata == {"limit": limit}
    assert f"--{limit.replace('_', '-')}" in refused.message


@pytest.mark.parametrize(
    "arguments",
    [
        lambda n: {"candidates": [1] * n, "query": np.ones(4), "top_k": 1},
        lambda n: {"candidates": [1] * 100, "query": Bag("fp32", [1] * (n - 100))},
        lambda n: {"candidates": np.ones((n, 0), int), "query": np.ones((n, 4))},
    ],
    ids=["candidates", "query ids", "queries"],
)
def test_a_score_has_the_limits_of_a_lookup(client, arguments):
    assert client.score("fp32", **arguments(300)).version == 1
    with pytest.raises(EmbankError, match="--max-ids") as raised:
        client.score("fp32", **arguments(301))
    assert (raised.value.reason, raised.value.metadata) == ("TOO_LARGE", {"limit": "max_ids"})


def test_a_message_past_its_limit_is_not_read(stub):
    refused = failure(stub.Lookup, ones(20_000))
    assert refused.code == "RESOURCE_EXHAUSTED"
    assert "100000" in refused.message


def test_sampled_ids_count_toward_the_limit(stub):
    assert failure(stub.ListTables, ListTablesRequest(sample_ids=2**32 - 1)).reason == "TOO_LARGE"


def test_writes_are_off_by_default(stub):
    refused = failure(stub.Upsert, UpsertRequest())
    assert refused.code == "PERMISSION_DENIED"
    assert "--allow-writes" in refused.message


def test_a_connection_past_its_share_of_waits_is_told_to_retry_and_others_can_wait(server, stub):
    early = ones(1, min_version=2)
    with connect(server.address) as greedy:
        waiting = [greedy.Lookup.future(early) for _ in range(7)]  # Half of a third of 40.
        wait_until(lambda: server.metric("embank_queue_requests") == 7)
        refused = failure(greedy.Lookup, early)
        assert (refused.code, refused.reason) == ("RESOURCE_EXHAUSTED", "OVERLOADED_RETRY")
        assert refused.metadata == {"limit": "max_queued_requests"}
        assert "waiting for a version" in refused.message
        waiting.append(stub.Lookup.future(early))
        wait_until(lambda: server.metric("embank_queue_requests") == 8)
        assert stub.Lookup(ones(1)).version == greedy.Lookup(ones(1)).version == 1
        assert all(call.cancel() for call in waiting)
        cancelled = {"code": "CANCELLED", "rpc": "Lookup"}
        wait_until(lambda: server.metric("embank_requests_total", **cancelled) == 8)


def test_one_stream_too_many_says_retry(server, stub):
    with connect(server.address) as other, open_stream(stub), open_stream(other):
        wait_until(lambda: server.metric("embank_streams") == 2)
        with open_stream(stub) as (_, third), pytest.raises(grpc.RpcError) as raised:
            next(third)
    assert failure_of(raised.value).metadata == {"limit": "max_streams"}


def test_a_client_that_never_reads_holds_little_and_is_cut_off(server, stub):
    most_bytes = 0

    def cut_off():
        nonlocal most_bytes
        most_bytes = max(most_bytes, server.metric("embank_queue_bytes"))
        assert stub.Lookup(ones(1)).version == 1
        return most_bytes and not server.metric("embank_streams")

    with connect(server.address) as deaf, open_stream(deaf) as (messages, _):
        messages.put(bundle(*[padded(4096)] * 1000))
        wait_until(cut_off)
    assert 4 * MIB <= most_bytes < 9 * MIB  # The limit, and the replies of one more turn.
    assert server.metric("embank_requests_total", rpc="LookupStream", code="OK") < 100


def test_a_stream_that_runs_ahead_is_slowed_down_and_not_refused(store, transport):
    flags = "--transport", transport, f"--max-queued-bytes={8 * MIB}"
    with serve(store, *flags) as small, connect(small.address) as stub:
        assert stub.Lookup(padded(100_000)).version == 1  # Alone, a request always fits.
        wait_until(lambda: not small.metric("embank_queue_requests"))
        by_tag = answers(stub.LookupStream(iter([bundle(*[padded(4000)] * 50)])))
        assert [each.response.version for each in by_tag.values()] == [1] * 50

        waiting = stub.Lookup.future(ones(1, min_version=2))
        wait_until(lambda: small.metric("embank_queue_requests") == 1)
        assert failure(stub.Lookup, padded(20_000)).metadata == {"limit": "max_queued_bytes"}
        waiting.cancel()


def test_lookups_that_would_wait_too_long_are_shed_and_the_rest_are_answered(store, transport):
    heavy = lookup_request([{"name": "keyed/uint4"}], [0] * 300_000, [300_000])
    limits = set()

    def some_of_each():
        calls = [stub.Lookup.future(heavy) for _ in range(60)]
        errors = [call.exception() for call in calls]
        limits.update(each and failure_of(each).metadata["limit"] for each in errors)
        return len(limits) > 1

    flags = "--transport", transport, "--max-queue-wait-ms=2"
    with serve(store, *flags) as hasty, connect(hasty.address) as stub:
        wait_until(some_of_each)
    assert limits == {None, "max_queue_wait_ms"}
