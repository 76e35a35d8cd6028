"""The gRPC-over-HTTP/2 specification, frame by frame.

Where it leaves a choice, or grpcio departs from it, a case has an outcome for each transport.
"""

import gzip
import random
import zlib

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from embank.v1 import lookup_pb2 as pb
from harness import frames
from harness.frames import Connection, frame, prefixed
from harness.raw import bundle, connect, lookup_request
from harness.servers import serve, wait_until

REQUEST = lookup_request([{"name": "genres"}], [3], [1]).SerializeToString()
GOOD, EARLY = (
    prefixed(REQUEST),
    prefixed(REQUEST + pb.LookupRequest(min_version=1000).SerializeToString()),
)
GZIP, DEFLATE = {"grpc-encoding": "gzip"}, {"grpc-encoding": "deflate"}

# The bytes of a call, its headers, and its outcome; then grpcio's, if that differs: None if it
# never answers.
CALLS = {
    "plain": (GOOD, {}, "OK"),
    "a subtype": (GOOD, {"content-type": "application/grpc+proto"}, "OK"),
    "binary headers": (GOOD, {"a-bin": "AQ==", "b-bin": "AQ"}, "OK"),
    "a header that is not ASCII": (GOOD, {"a": "\N{SNOWMAN}"}, "OK"),
    "7 KB of headers": (GOOD, {"a": "a" * 7000}, "OK"),
    "the longest timeout": (GOOD, {"grpc-timeout": "99999999H"}, "OK"),
    "a path in another case": (GOOD, {":path": "/embank.v1.Embeddings/lookup"}, "UNIMPLEMENTED"),
    "a timeout without a unit": (GOOD, {"grpc-timeout": "5"}, "INTERNAL"),
    "gzip": (prefixed(gzip.compress(REQUEST), 1), GZIP, "OK"),
    "deflate": (prefixed(zlib.compress(REQUEST), 1), DEFLATE, "OK"),
    "an encoding that is not used": (GOOD, GZIP, "OK"),
    "gzip that is cut short": (prefixed(gzip.compress(REQUEST)[:-1], 1), GZIP, "INTERNAL"),
    "deflate that is cut short": (prefixed(zlib.compress(REQUEST)[:-1], 1), DEFLATE, "INTERNAL"),
    "the wrong encoding": (prefixed(gzip.compress(REQUEST), 1), DEFLATE, "INTERNAL"),
    "an unknown encoding": (
        prefixed(REQUEST, 1),
        {"grpc-encoding": "snappy"},
        "UNIMPLEMENTED",
        "INTERNAL",
    ),
    "compressed with nothing": (prefixed(REQUEST, 1), {}, "INTERNAL"),
    "a flag of 2": (prefixed(REQUEST, 2), {}, "INTERNAL", "INVALID_ARGUMENT"),
    "no message": (b"", {}, "UNIMPLEMENTED", None),
    "two messages": (GOOD * 2, {}, "UNIMPLEMENTED", "OK"),
    "half a prefix": (GOOD[:3], {}, "INTERNAL", None),
    "half a message": (GOOD[:-1], {}, "INTERNAL", None),
    "a length of 4 GiB": (b"\0\xff\xff\xff\xff", {}, "RESOURCE_EXHAUSTED"),
}

# Frames, and the error that ends their connection.
BROKEN = {
    "data on stream 0": (frame(frames.DATA, payload=b"a"), "PROTOCOL_ERROR"),
    "a short ping": (frame(frames.PING, payload=b"a"), "PROTOCOL_ERROR"),
    "half a setting": (frame(frames.SETTINGS, payload=b"abc"), "PROTOCOL_ERROR"),
    "a stray continuation": (frame(frames.CONTINUATION, 4, 1, b"\x82"), "PROTOCOL_ERROR"),
    "an unknown index": (frame(frames.HEADERS, 4, 1, b"\xff\x7f"), "PROTOCOL_ERROR"),
    "a window past 2 GiB": (frame(8, payload=b"\x7f\xff\xff\xff"), "FLOW_CONTROL_ERROR"),
    "a frame of 16 MiB": (b"\xff\xff\xff\0\0\0\0\0\1", "FRAME_SIZE_ERROR"),
    "headers without end": (
        frame(frames.HEADERS, 0, 1) + frame(frames.CONTINUATION, 0, 1, b"\0\1a\1a" * 3000) * 100,
        "ENHANCE_YOUR_CALM",
    ),
}

native_only = pytest.mark.parametrize("transport", ["native"], indirect=True)


@pytest.fixture
def connection(server):
    with Connection(server.address) as opened:
        yield opened
    wait_until(lambda: not server.metric("embank_queue_bytes"))
    assert "Traceback" not in server.log()


def is_right(call):
    return pb.LookupResponse.FromString(*call.replies).pooled.values.data == b"\0\0\xa0@\0\0\xe0@"


def test_calls_end_as_the_specification_says(connection, transport):
    expected, found = {}, {}
    for name, (data, headers, *outcomes) in CALLS.items():
        if outcome := outcomes[-1 if transport == "grpcio" else 0]:
            call = connection.call("Lookup", data, headers)
            expected[name], found[name] = outcome, call.outcome
            assert is_right(call) if call.outcome == "OK" else not call.data, name
    assert found == expected


def test_a_reply_is_headers_a_message_and_trailers_and_an_early_error_is_trailers_only(connection):
    headers, trailers = connection.call("Lookup", GOOD).blocks
    assert (headers[":status"], headers["content-type"]) == ("200", "application/grpc")
    assert {"gzip", "deflate"} <= set(headers["grpc-accept-encoding"].replace(" ", "").split(","))
    assert trailers["grpc-status"] == "0" and "grpc-status" not in headers

    early = connection.call("/no/such", closes=False)
    [block] = early.blocks
    assert (block[":status"], block["content-type"]) == ("200", "application/grpc")
    connection.wait(lambda: early.reset)
    assert (early.outcome, early.reset) == ("UNIMPLEMENTED", "NO_ERROR")


def test_frames_need_not_line_up_with_messages(connection):
    assert is_right(connection.call("Lookup", GOOD, frame_bytes=1))
    messages = [prefixed(bundle(pb.LookupRequest.FromString(REQUEST), first_tag=n)) for n in (0, 1)]
    for size in 1, 7, 1000:
        call = connection.call("LookupStream", b"".join(messages), frame_bytes=size)
        replies = pb.LookupStreamResponse.FromString(b"".join(call.replies)).responses
        assert call.outcome == "OK" and sorted(each.tag for each in replies) == [0, 1]


def test_the_server_ends_a_call_at_its_deadline_and_lets_go_of_a_cancelled_one(server, connection):
    late = connection.call("LookupStream", headers={"grpc-timeout": "50000u"}, closes=False)
    assert late.outcome in ("DEADLINE_EXCEEDED", "CANCEL")
    waiting = connection.start("Lookup", EARLY)
    connection.wait(lambda: server.metric("embank_queue_requests"))
    connection.cancel(waiting)
    connection.wait(lambda: not server.metric("embank_queue_requests"), 30)
    assert is_right(connection.call("Lookup", GOOD))


@native_only
def test_what_is_not_grpc_gets_an_http_error(connection):
    def status(headers):
        return connection.call("Lookup", GOOD, headers).blocks[0][":status"]

    for content_type in None, "application/json", "application/grpc-web":
        assert status({"content-type": content_type}) == "415"
    assert status({":method": "GET"}) == "405"
    assert status({"a": "a" * 20_000}) == "431"
    assert is_right(connection.call("Lookup", GOOD))


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_frame_ends_its_connection_and_no_other(server, connection, transport, name):
    data, error = BROKEN[name]
    with Connection(server.address) as broken:
        broken.output += data
        broken.ping()
        assert transport == "grpcio" or (broken.is_closed and broken.goaways == [error])
    assert is_right(connection.call("Lookup", GOOD))


def test_random_frames_harm_nothing(server, connection):
    rng = random.Random(0)
    for _ in range(100):
        with Connection(server.address) as noisy:
            noisy.start(rng.choice(["Lookup", "LookupStream"]), EARLY, closes=rng.random() < 0.5)
            noisy.ping()
            for _ in range(3):
                payload = rng.randbytes(rng.choice([0, 4, 4, 5, 6, 8, 30]))
                noisy.output += frame(
                    rng.randrange(11), rng.randrange(64), rng.randrange(4), payload
                )
            noisy.pump()
    assert is_right(connection.call("Lookup", GOOD))


@native_only
def test_a_stream_that_is_held_back_may_send_a_window_of_tiny_frames(server, connection):
    early = pb.LookupRequest(min_version=1000)
    held = connection.start("LookupStream", prefixed(bundle(*[early] * 1100)), closes=False)
    connection.wait(lambda: server.metric("embank_queue_requests") >= 1024)
    connection.output += frame(frames.DATA, 0, held.id, prefixed(b"")) * 100_000
    connection.ping()
    assert not connection.goaways and not held.has_ended


@native_only
def test_tokens_and_budgets_are_checked_before_a_body_is_read(store, tmp_path, transport):
    def refusal(size_bytes, headers):
        call = connection.call("Lookup", b"\0" + size_bytes.to_bytes(4), headers, closes=False)
        return call.outcome, call.message

    (tmp_path / "tokens").write_text("secret")
    known = {"authorization": "Bearer secret"}
    flags = "--read-tokens", tmp_path / "tokens", "--max-queued-bytes", 1 << 20
    with (
        serve(store, "--transport", transport, "--max-stream-stall-s", 200, *flags) as server,
        Connection(server.address) as connection,
    ):
        assert connection.call("Lookup", closes=False).outcome == "UNAUTHENTICATED"
        assert refusal(10, {"authorization": "Bearer wrong"})[0] == "UNAUTHENTICATED"
        assert "larger than max" in refusal(1 << 30, known)[1]
        connection.start("Lookup", b"\0" + (400_000).to_bytes(4), known, closes=False)
        connection.wait(lambda: server.metric("embank_queue_bytes") > 400_000)
        assert "--max-queued-bytes" in refusal(400_000, known)[1]


def test_health_is_watched_by_service(server):
    with connect(server.address) as stub:
        health = HealthStub(stub.channel)
        for service, status in ("embank.v1.Embeddings", "SERVING"), ("other", "SERVICE_UNKNOWN"):
            watch = health.Watch(HealthCheckRequest(service=service), timeout=60)
            assert next(watch) == HealthCheckResponse(status=status)
            assert watch.cancel()
        unknown = health.Check.future(HealthCheckRequest(service="other"))
        assert unknown.code() == grpc.StatusCode.NOT_FOUND
