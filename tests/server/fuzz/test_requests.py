"""Mutated requests, sent to a server in which a stray access is a crash or an INTERNAL."""

import random
import signal
from collections import Counter
from dataclasses import replace

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from embank import Client
from embank.v1 import embeddings_pb2, error_pb2, tensor_pb2
from embank.v1 import lookup_pb2 as pb
from embank_server.rpc.hosting.methods import SERVICE
from harness.raw import connect, failure_of, lookup_request
from harness.servers import serve, wait_until
from tests.server.fuzz import seeds
from tests.server.fuzz.mutants import mutant
from tests.server.rpc.model import ROWS, expected, random_bags, random_features

METHODS = embeddings_pb2.DESCRIPTOR.services_by_name["Embeddings"].methods_by_name
MUTANTS_PER_SEED = 10  # Sent together, so that some share a batch.
SEEDS = {"Lookup": 150, "Convert": 150, "Rebatch": 100, "Pad": 100, "ListTables": 15, "Upsert": 50}
SEEDS |= {"Score": 60, "Search": 40, "Erase": 10, "ListSources": 20}
HANG_S = 60
FAIR_OUTCOMES = {
    "OK",
    "INVALID_REQUEST",
    "TABLE_NOT_FOUND",
    "ID_NOT_FOUND",
    "TOO_LARGE",
    "VERSION_EXPIRED",
    "VERSION_NOT_REACHED",
    "GENERATION_MISMATCH",
    "ALIAS_MOVED",
}


def _unparsed_bundle_class():
    """Leaves each LookupRequest as bytes, since one that is damaged fails by itself."""
    files = [
        descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for module in (tensor_pb2, error_pb2, pb)
    ]
    [tagged] = [each for each in files[-1].message_type if each.name == "TaggedRequest"]
    tagged.field[1].type = tagged.field[1].TYPE_BYTES
    tagged.field[1].ClearField("type_name")
    classes = message_factory.GetMessages(files, descriptor_pool.DescriptorPool())
    return classes["embank.v1.LookupStreamRequest"]


UNPARSED_BUNDLE = _unparsed_bundle_class()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "store"
    seeds.publish_tables(path)
    return path


def serve_guarded(store, **env):
    # Nothing is shed, so that every mutant is looked at however busy the machine is.
    flags = "--allow-writes", "--max-reply-bytes", 1 << 20, "--max-queue-wait-ms", 1000 * HANG_S
    return serve(store, *flags, env=env, module="tests.server.fuzz.guarded_server")


@pytest.fixture(scope="module")
def server(store):
    # With grpcio the messages and replies are Python's, and so lie against guard pages.
    with serve_guarded(store, EMBANK_TRANSPORT="grpcio") as running:
        yield running
    assert running.process.returncode == 0, running.log()


def outcomes_of(server, channel, rpc, requests):
    method = channel.unary_unary(f"/{SERVICE}/{rpc}")
    calls = [method.future(request, timeout=HANG_S) for request in requests]
    outcomes = []
    for request, call in zip(requests, calls, strict=True):
        if error := call.exception():
            failure = failure_of(error)
            assert failure.reason in FAIR_OUTCOMES, f"{failure}\n{request.hex()}\n{server.log()}"
            outcomes.append(failure.reason)
        else:
            message_factory.GetMessageClass(METHODS[rpc].output_type).FromString(call.result())
            outcomes.append("OK")
    return outcomes


def stream_outcomes_of(server, channel, messages):
    """Every request before the first bytes that are no message must be answered, once."""
    tags, later_tags, ending = Counter(), Counter(), None
    for message in messages:
        try:
            parsed = UNPARSED_BUNDLE.FromString(message).requests
            (later_tags if ending else tags).update(each.tag for each in parsed)
        except DecodeError:
            ending = "INVALID_REQUEST"
    method = channel.stream_stream(f"/{SERVICE}/LookupStream")
    responses, ended = [], None
    try:
        for reply in method(iter(messages), timeout=HANG_S):
            responses += pb.LookupStreamResponse.FromString(reply).responses
    except grpc.RpcError as error:
        ended = failure_of(error).reason or error.code()
    reasons = [error_pb2.ErrorReason.Name(each.error.reason) for each in responses]
    outcomes = [each.removeprefix("ERROR_REASON_").replace("UNSPECIFIED", "OK") for each in reasons]
    context = f"{[message.hex() for message in messages]}\n{server.log()}"
    too_little_time = {"DEADLINE_PASSED", "OVERLOADED_RETRY"}  # A mutant may allow a microsecond.
    assert set(outcomes) <= FAIR_OUTCOMES | too_little_time, context
    answered = Counter(each.tag for each in responses)
    assert ended == ending and tags <= answered <= tags + later_tags, context
    return outcomes


def check_unharmed(server):
    wait_until(lambda: server.metric("embank_queue_requests") == 0)
    assert server.metric("embank_queue_bytes") == 0
    assert "Traceback" not in server.log()
    rng = np.random.default_rng(1)
    with Client(server.address, timeout_s=HANG_S, max_retries=0) as client:
        for _ in range(10):
            features = [replace(each, quantized=False) for each in random_features(rng)]
            bags, weights = random_bags(rng, features)
            reply = client.lookup(features, bags, weights=weights)
            for each in features:
                values, _, _ = expected(each, bags[each.name], (weights or {}).get(each.name))
                np.testing.assert_allclose(reply[each.name], values, rtol=1e-5, atol=1e-5)


def test_every_rpc_is_fuzzed():
    assert {*SEEDS, "LookupStream"} == {*seeds.UNARY, "LookupStream"} == set(METHODS)


@pytest.mark.parametrize("rpc", SEEDS)
def test_a_mutant_is_answered_or_refused_and_harms_nothing(server, rpc):
    values, choices, outcomes = np.random.default_rng(0), random.Random(0), Counter()
    with connect(server.address) as stub:
        for _ in range(SEEDS[rpc]):
            good = seeds.UNARY[rpc](values)
            mutants = [mutant(good, choices) for _ in range(MUTANTS_PER_SEED)]
            *others, last = outcomes_of(
                server, stub.channel, rpc, [*mutants, good.SerializeToString()]
            )
            assert last == "OK", good
            outcomes.update(others)
            if rpc in ("Upsert", "Erase"):  # What a mutant wrote must be safe to read.
                reading = seeds.lookup(values, prefix=seeds.WRITTEN).SerializeToString()
                outcomes_of(server, stub.channel, "Lookup", [reading])
    assert 0.2 < outcomes["OK"] / outcomes.total() < 0.9, outcomes
    check_unharmed(server)


def test_a_stream_answers_each_of_its_mutants_once(server):
    values, choices, outcomes = np.random.default_rng(0), random.Random(0), Counter()
    with connect(server.address) as stub:
        for _ in range(100):
            good = seeds.stream_message(values)
            messages = [mutant(good, choices) for _ in range(MUTANTS_PER_SEED)]
            outcomes.update(stream_outcomes_of(server, stub.channel, messages))
    assert outcomes["OK"] > 500 and outcomes.total() - outcomes["OK"] > 200, outcomes
    check_unharmed(server)
    wait_until(lambda: server.metric("embank_streams") == 0)


def test_the_guards_catch_a_server_that_trusts_its_requests(store):
    def send(ids, lengths, batch_size):
        request = lookup_request([{"name": "fp32"}], ids, lengths, batch_size)
        return outcomes_of(server, stub.channel, "Lookup", [request.SerializeToString()])

    with serve_guarded(store, CARELESS="1") as server, connect(server.address) as stub:
        assert send([ROWS - 1], [1], 1) == ["OK"]
        with pytest.raises(AssertionError, match=r"INTERNAL.*IndexError"):
            send([1], [1, 0], 2)
        with pytest.raises(AssertionError, match="UNAVAILABLE"):
            send([ROWS], [1], 1)
        assert server.process.wait(HANG_S) == -signal.SIGSEGV
