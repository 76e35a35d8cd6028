"""A real server, on each transport, called through gRPC libraries that share no code with it."""

import subprocess
from contextlib import ExitStack, closing

import numpy as np
import pytest

from embank.protobuf.wire import decode_tensor
from embank.v1 import lookup_pb2 as pb
from embank_server import Table, publish, upsert
from harness.raw import answers, bundle, lookup_request
from harness.servers import serve, wait_until
from tests.wire import builds
from tests.wire.callers import LIBRARIES

GENRES = np.float32([[0, 0], [1, 2], [3, 4], [5, 7]])
FAR_VERSION = 1000
# With 8 bytes to an id and to a row, this passes gRPC's default limit of 4 MiB both ways.
MANY_IDS = np.random.default_rng(0).integers(0, len(GENRES), 600_000)


def rows_request(ids, table="genres", **fields):
    return lookup_request([{"name": table, "output": pb.OUTPUT_JAGGED}], ids, [len(ids)], **fields)


def rows_in(reply):
    return decode_tensor(reply.sequences[0].values, "values")


# A first build of the Go or the Java caller takes minutes.
BUILT = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=BUILT * name.startswith("grpc-")) for name in LIBRARIES],
)
def library(request):
    return request.param


@pytest.fixture(scope="module")
def caller(server, library):
    with closing(LIBRARIES[library](server.address)) as opened:
        yield opened


def test_large_messages_pass_both_ways(caller):
    unary = caller.start("Lookup", rows_request(MANY_IDS)).result()
    streamed = caller.start("LookupStream", bundle(rows_request(MANY_IDS))).result()
    assert (unary.code, streamed.code) == ("OK", "OK")
    for reply in *unary.replies, answers(streamed.replies)[0].response:
        assert np.array_equal(rows_in(reply), GENRES[MANY_IDS])


@pytest.mark.not_for(library="grpcurl")  # grpcurl cannot compress.
def test_a_compressed_request_is_read(caller):
    ids = MANY_IDS[:20_000]
    [reply] = caller.start("Lookup", rows_request(ids), compression="gzip").result().replies
    assert np.array_equal(rows_in(reply), GENRES[ids])


def test_an_error_keeps_its_details_and_every_character_of_its_message(caller):
    table = "100% of 映画 +é"
    code, message, info, replies = caller.start("Lookup", rows_request([1], table)).result()
    assert (code, info.reason, info.domain) == ("NOT_FOUND", "TABLE_NOT_FOUND", "embank")
    assert (dict(info.metadata), replies) == ({"table": table}, [])
    assert table in message


def test_the_server_reads_the_deadline_and_says_why_it_will_pass(caller):
    """Each library writes grpc-timeout in its own units. The refusal comes a little before the
    deadline, which on a busy machine may yet overtake it."""
    request = rows_request([1], min_version=FAR_VERSION)

    def refused_in_time():
        outcome = caller.start("Lookup", request, timeout_s=0.6).result()
        assert outcome.code in ("UNAVAILABLE", "DEADLINE_EXCEEDED")
        return outcome.info.reason == "VERSION_NOT_REACHED"

    wait_until(refused_in_time)


def test_a_stream_answers_every_request_though_some_fail(caller):
    messages = [bundle(*(rows_request([n]) for n in range(5)), first_tag=5 * m) for m in range(20)]
    late = bundle(rows_request([1], min_version=FAR_VERSION), first_tag=100, timeout_us=50_000)
    outcome = caller.start("LookupStream", late, *messages).result()
    by_tag = answers(outcome.replies)
    assert (outcome.code, sorted(by_tag)) == ("OK", list(range(101)))
    assert by_tag.pop(100).error.code in (4, 14)  # DEADLINE_EXCEEDED or UNAVAILABLE.
    for tag, answer in by_tag.items():
        if tag % 5 < len(GENRES):
            assert np.array_equal(rows_in(answer.response), GENRES[[tag % 5]])
        else:
            assert (answer.error.code, answer.error.metadata["id"]) == (5, "4")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_graceful_restart_loses_no_call(tmp_path, transport):
    """One restart serves all the libraries."""
    store, env = tmp_path / "store", {"EMBANK_TRANSPORT": transport}
    publish(store, {"genres": Table(GENRES)})
    request = rows_request([0], min_version=2)
    with ExitStack() as stack:
        old = stack.enter_context(serve(store, env=env))
        callers = {
            name: stack.enter_context(closing(connect(old.address)))
            for name, connect in LIBRARIES.items()
        }
        calls = {name: each.start("Lookup", request) for name, each in callers.items()}
        streams = {
            name: each.start("LookupStream", bundle(request), hold=True)
            for name, each in callers.items()
        }
        # A stream's message counts beside its request for a moment, so the streams count too.
        expected = {"embank_queue_requests": 2 * len(callers), "embank_streams": len(callers)}
        wait_until(lambda: all(old.metric(name) == n for name, n in expected.items()), 50)
        old.process.terminate()
        wait_until(lambda: "draining" in old.log())
        upsert(store, {"genres": ([0], np.float32([[8, 9]]))})
        for name in callers:
            call, stream = calls[name].result(), streams[name].result()
            assert call.code == "OK", name
            assert stream.code == "UNAVAILABLE" or (name, stream.code) == ("grpcurl", "OK"), name
            for reply in *call.replies, answers(stream.replies)[0].response:
                assert rows_in(reply).tolist() == [[8, 9]], name
        assert old.process.wait(30) == 0

        stack.enter_context(serve(store, "--listen", old.address, env=env))
        for each in callers.values():
            [reply] = wait_until(lambda each=each: each.start("Lookup", request).result().replies)
            assert rows_in(reply).tolist() == [[8, 9]]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("build", "history", "genres"),
    [
        (builds.go, "[1 3 2] [0 255 255 0 0 0]", "[2 2] [1 2 4 5.5]"),
        (
            builds.java,
            "[1, 3, 2] [0.0, 255.0, 255.0, 0.0, 0.0, 0.0]",
            "[2, 2] [1.0, 2.0, 4.0, 5.5]",
        ),
    ],
    ids=["go", "java"],
)
def test_the_examples_read_tensors_and_errors(server, store, build, history, genres):
    def call():
        return subprocess.run([*build().example, server.address], capture_output=True, text=True)

    def serve_next(version):
        wait_until(lambda: server.metric("embank_store_version") == version)
        return version

    version = serve_next(upsert(store, {"movies": ([31], np.float32([[0, 255]]))}))
    expected = [f"version {version}", f"history {history}", f"genres {genres}"]
    assert call().stdout.splitlines() == expected
    serve_next(upsert(store, {}, delete={"movies": [31]}))
    failed = call()
    assert failed.returncode == 1
    assert failed.stderr.startswith("ID_NOT_FOUND: feature 'history': id 31 ")
