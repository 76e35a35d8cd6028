import asyncio
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
from grpc import StatusCode

import embank
from embank.transport.bundles import MAX_BUNDLE_BYTES, Bundles
from embank.v1 import lookup_pb2
from tests.client.fakes import Echo, fail, serving


def test_concurrent_requests_share_one_message():
    async def gather(address):
        async with embank.AsyncClient(address, stream=True, timeout_s=100) as client:
            return await asyncio.gather(*(client.rows("t", [n]) for n in range(40)))

    with serving(echo := Echo()) as address:
        rows = asyncio.run(gather(address))
    assert [each.item() for each in rows] == list(range(40))
    [bundle] = echo.bundles
    assert all(0 < request.timeout_us <= 100e6 for request in bundle)
    assert not echo.requests


def test_every_thread_gets_its_own_answer(connect):
    with (
        serving(echo := Echo()) as address,
        connect(address, stream=True) as client,
        ThreadPoolExecutor(16) as threads,
    ):
        rows = list(threads.map(lambda n: client.rows("t", [n]).item(), range(300)))
    assert rows == list(range(300))
    assert sum(map(len, echo.bundles)) == 300


def test_a_request_times_out_alone_and_its_late_answer_is_dropped(connect):
    class Late(Echo):
        def answer_bundle(self, requests, context):
            if b"slow" not in requests[0].SerializeToString():
                yield from super().answer_bundle([r for b in self.bundles for r in b], context)

    with (
        serving(echo := Late()) as address,
        connect(address, stream=True, connections=1) as client,
    ):
        client.rows("t", [0])
        with pytest.raises(embank.DeadlineExceeded):
            client.rows("slow", [1], timeout_s=0.05)
        assert client.rows("t", [2]).item() == 2
    assert len(echo.headers) == 1


@pytest.mark.parametrize("code", [StatusCode.UNAVAILABLE, StatusCode.RESOURCE_EXHAUSTED])
def test_a_broken_stream_loses_no_request_and_is_replaced(connect, code):
    class Breaking(Echo):
        def answer_bundle(self, requests, context):
            if len(self.bundles) == 1:
                fail(context, code)
            yield from super().answer_bundle(requests, context)

    with (
        serving(echo := Breaking()) as address,
        connect(address, stream=True, connections=1, max_retries=0) as client,
    ):
        assert [client.rows("t", [n]).item() for n in range(3)] == [0, 1, 2]
    assert (len(echo.requests), len(echo.bundles)) == (1, 3)


def test_a_request_with_headers_or_of_great_size_goes_by_itself(connect):
    ids = np.arange(MAX_BUNDLE_BYTES // 4)  # They travel as int32.
    with serving(echo := Echo()) as address, connect(address, stream=True, token="s") as client:
        client.rows("t", [1], headers={"TraceParent": "00-a-b-01"})
        assert np.array_equal(client.rows("t", ids)[:, 0], ids)
        client.rows("t", [1])
    assert (len(echo.requests), len(echo.bundles)) == (2, 1)
    assert [each.get("traceparent") for each in echo.headers] == ["00-a-b-01", None, None]
    assert [each["authorization"] for each in echo.headers] == ["Bearer s"] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_calls_go_round_all_connections(connect, stream):
    with (
        serving(echo := Echo()) as address,
        connect(address, stream=stream, connections=3) as client,
    ):
        for _ in range(12):
            client.rows("t", [1])
    assert len(echo.peers) == 3


def test_messages_are_bounded_and_leave_out_abandoned_requests():
    bundles = Bundles()
    request = lookup_pb2.LookupRequest(ids={"data": bytes(MAX_BUNDLE_BYTES // 2)})
    tags = [bundles.add(request.SerializeToString(), time.monotonic(), Future()) for _ in range(4)]
    bundles.forget(tags[1])
    messages = map(lookup_pb2.LookupStreamRequest.FromString, iter(bundles.next_message, b""))
    sent = [[(each.tag, each.request) for each in message.requests] for message in messages]
    assert sent == [[(tags[0], request), (tags[2], request)], [(tags[3], request)]]


def test_calls_go_round_all_addresses_of_a_name():
    with (
        serving(first := Echo()) as one,
        serving(second := Echo()) as other,
        embank.Client(f"ipv4:{one},{other}", connections=1) as client,  # As DNS would answer.
    ):
        while min(len(first.requests), len(second.requests)) < 3:
            client.rows("t", [1])
            assert len(first.requests) + len(second.requests) < 5000
