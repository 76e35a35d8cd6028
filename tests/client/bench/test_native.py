"""The native sender against real servers, whose own counts say what it should have counted."""

import os
import signal
import socket
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from embank import Feature
from embank.bench import generator
from embank.bench.generator import Load
from embank.bench.native import NativeSender, obstacle
from embank.bench.sender import Target
from embank.inputs.batches import Buffers
from embank.inputs.features import schema_of
from embank.methods.table_calls import encode_lookup
from harness.servers import serve
from harness.tools import missing
from tests.client.tables import WIDE

CALLERS = Load(concurrency=3, duration_s=0.3)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["unary", "stream"])


def lookup(table, ids):
    bag = Buffers(np.array(ids, np.int64), np.array([len(ids)], np.int32), None)
    return encode_lookup(schema_of([Feature(table, output="jagged")]), bag, "fp32")


GOOD, BAD = lookup("dense", [1]), lookup("dense", [10**6])


@pytest.fixture(autouse=True)
def built():
    if not find_spec("embank.bench._sender"):
        missing("the native sender")


@pytest.fixture(scope="module")
def restless(store, tmp_path_factory):
    """A server on a Unix socket, whose connections end soon."""
    address = f"unix:{tmp_path_factory.mktemp('u') / 's'}"
    with serve(store, "--listen", address, "--max-connection-age-s", "1"):
        yield address


@both_ways
@pytest.mark.parametrize("load", [CALLERS, Load(rate=300, duration_s=0.3)], ids=str)
def test_answers_and_failures_are_counted_as_the_server_counts_them(server, stream, load):
    large = lookup(WIDE, [1] * 5000)  # Its reply comes in many frames.
    before = server.metric("embank_ids_total", table=WIDE)
    tally = NativeSender(Target(server.address, stream=stream), [large, BAD]).run(load)
    assert server.metric("embank_ids_total", table=WIDE) - before == len(tally.latency) * 5000
    assert list(tally.errors) == ["NOT_FOUND (ID_NOT_FOUND)"]
    assert len(tally.latency) - tally.errors.total() in (0, 1)
    assert tally.answered <= len(tally.latency)
    assert tally.stages
    assert 0 < tally.busy <= 1.01


def test_an_open_loop_counts_what_falls_due_after_the_warm_up(server):
    load = Load(rate=2000, warmup_s=0.3, duration_s=0.3)
    tally = NativeSender(Target(server.address), [GOOD]).run(load)
    assert len(tally.lateness) == len(tally.latency) + tally.errors.total()
    assert len(tally.lateness) == pytest.approx(600, rel=0.15)


def test_an_impossible_rate_still_ends(server, monkeypatch):
    monkeypatch.setattr(generator, "MAX_IN_FLIGHT", 4)
    tally = NativeSender(Target(server.address), [GOOD]).run(Load(rate=1e12, duration_s=0.1))
    assert tally.errors["NOT_SENT"] == pytest.approx(1e11, rel=0.001)


@both_ways
def test_tls_with_a_certificate_and_a_token(guarded, stream):
    target = Target(guarded.address, guarded.tls, guarded.token, stream=stream)
    tally = NativeSender(target, [GOOD]).run(CALLERS)
    assert len(tally.latency) and not tally.errors
    refused = NativeSender(replace(target, token="another"), [GOOD]).run(CALLERS)
    assert (len(refused.latency), list(refused.errors)) == (0, ["UNAUTHENTICATED (BAD_TOKEN)"])


def test_a_certificate_for_another_name_is_not_trusted(guarded):
    tls = replace(guarded.tls, server_name="another.test")
    assert "certificate" in obstacle(Target(guarded.address, tls))


def test_an_address_that_is_down_is_passed_over(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"127.0.0.1:{closed.getsockname()[1]}"
        tally = NativeSender(Target(f"ipv4:{down},{server.address}"), [GOOD]).run(CALLERS)
        assert len(tally.latency) and not tally.errors
        assert "refused" in obstacle(Target(down))
        assert list(NativeSender(Target(down), [GOOD]).run(CALLERS).errors) == ["UNAVAILABLE"]


def test_no_call_fails_when_connections_grow_old(restless):
    tally = NativeSender(Target(restless), [GOOD]).run(replace(CALLERS, duration_s=1.5))
    assert len(tally.latency) and not tally.errors


@both_ways
def test_a_server_that_stands_still_costs_deadlines_and_bounded_memory(server, stream, monkeypatch):
    monkeypatch.setattr(generator, "MAX_IN_FLIGHT", 5)
    sender = NativeSender(Target(server.address, timeout_s=0.2, stream=stream), [GOOD])

    def freeze(tally):
        if len(tally.lateness):  # It has connected.
            os.kill(server.process.pid, signal.SIGSTOP)

    try:
        tally = sender.run(Load(rate=200, duration_s=1), report=freeze)
    finally:
        os.kill(server.process.pid, signal.SIGCONT)
    assert set(tally.errors) == {"DEADLINE_EXCEEDED", "NOT_SENT"}
