"""Random good and bad requests get the same bytes and statuses from every transport."""

import importlib.util
import random
import shutil
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf.message import DecodeError

from embank.transport.calls import WRITES
from embank.v1 import lookup_pb2 as pb
from embank.v1.transform_pb2 import ConvertRequest
from embank_server.rpc.hosting.methods import SERVICE
from harness.raw import connect
from harness.servers import serve_tampered
from harness.tools import missing
from tests.server.fuzz import seeds
from tests.server.fuzz.mutants import mutant
from tests.server.fuzz.test_requests import UNPARSED_BUNDLE

KINDS = ["--transport=grpcio"], ["--transport=native"], ["--transport=native", "--io-threads=3"]
SEEDS = dict.fromkeys(seeds.UNARY, 8) | {"Lookup": 50, "Score": 15, "Convert": 20}
COMPRESSIONS = None, None, grpc.Compression.Gzip, grpc.Compression.Deflate


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    if not importlib.util.find_spec("embank_server.transport._native"):
        missing("the native transport")
    folder = tmp_path_factory.mktemp("transports")
    seeds.publish_tables(folder / "store")
    flags = "--allow-writes", "--max-reply-bytes", 1 << 20
    with ExitStack() as stack:
        running = []
        for number, kind in enumerate(KINDS):
            store = shutil.copytree(folder / "store", folder / str(number))
            running.append(stack.enter_context(serve_tampered(store, "short_waits", *flags, *kind)))
        yield running


@pytest.fixture(scope="module")
def channels(servers):
    """Three for each server, so that each I/O thread has one."""
    with ExitStack() as stack:
        yield [
            [stack.enter_context(connect(server.address)).channel for _ in range(3)]
            for server in servers
        ]


def method_of(kind):
    return "Lookup" if kind in ("Score", "Search") else kind


def status_of(call):
    return call.code(), call.details() or "", sorted(map(tuple, call.trailing_metadata()))


def is_repeatable(rpc, data):
    """False if the answer is meant to depend on time or on chance."""
    try:
        if rpc == "LookupStream":
            tagged = UNPARSED_BUNDLE.FromString(data).requests
            return all(not t.timeout_us and is_repeatable("Lookup", t.request) for t in tagged)
        if rpc == "Convert":
            quantize = ConvertRequest.FromString(data).quantize
            return quantize.HasField("seed") or not quantize.rounding
        return (
            method_of(rpc) != "Lookup" or not pb.LookupRequest.FromString(data).report_stage_times
        )
    except DecodeError:
        return True


def requests_of(rpc, make, count):
    """Lists of mutants, each with its original, and the way to compress them."""
    values, choices = np.random.default_rng(1), random.Random(1)
    for _ in range(count):
        good = make(values)
        requests = [*(mutant(good, choices) for _ in range(5)), good.SerializeToString()]
        yield [each for each in requests if is_repeatable(rpc, each)], choices.choice(COMPRESSIONS)


def test_streams_agree(channels):
    def outcome(channel, message, compression):
        method = channel.stream_stream(f"/{SERVICE}/LookupStream")
        call, responses = method(iter([message]), timeout=60, compression=compression), []
        try:
            for reply in call:
                responses += pb.LookupStreamResponse.FromString(reply).responses
        except grpc.RpcError as error:
            assert error is call
        return status_of(call), sorted(r.SerializeToString(deterministic=True) for r in responses)

    codes = Counter()
    for messages, compression in requests_of("LookupStream", seeds.stream_message, 15):
        for number, message in enumerate(messages):
            first, *others = (outcome(own[number % 3], message, compression) for own in channels)
            assert others == [first, first], message.hex()
            codes[first[0][0].name] += 1
    assert codes.keys() == {"OK", "INVALID_ARGUMENT"}


@pytest.mark.parametrize("rpc", SEEDS)
def test_calls_agree(channels, rpc):
    def outcomes(own, requests, compression):
        calls = []
        for number, request in enumerate(requests):
            method = own[number % 3].unary_unary(f"/{SERVICE}/{method_of(rpc)}")
            calls.append(method.future(request, timeout=60, compression=compression))
            if rpc in WRITES:  # Those that come together would share a version.
                calls[-1].exception()
        return [(status_of(call), None if call.exception() else call.result()) for call in calls]

    codes = Counter()
    for requests, compression in requests_of(rpc, seeds.UNARY[rpc], SEEDS[rpc]):
        by_server = [outcomes(own, requests, compression) for own in channels]
        for request, first, *others in zip(requests, *by_server, strict=True):
            assert others == [first, first], request.hex()
            codes[first[0][0].name] += 1
    assert 0.15 < codes["OK"] / codes.total() < 0.9, codes


def test_io_threads_are_as_many_as_asked_for(servers):
    def count(server):
        names = Path(f"/proc/{server.process.pid}/task").glob("*/comm")
        return [name.read_text() for name in names].count("embank-io\n")

    assert list(map(count, servers)) == [0, 0, 3]
