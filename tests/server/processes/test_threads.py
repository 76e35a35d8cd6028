"""A server uses its cores, and no caller holds up its steps."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from embank.protobuf.wire import decode_tensor
from embank.v1 import lookup_pb2 as pb
from embank_server import Table, publish
from embank_server.engine.devices.host_limits import usable_cores
from harness.frames import Connection, prefixed, pump_until
from harness.raw import answers, bundle, connect, lookup_request
from harness.servers import serve, serve_tampered, wait_until

pytestmark = pytest.mark.usefixtures("on_each_transport")

INITIAL_WINDOW = 4  # The number of that setting.


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Row i of table t is [i]."""
    path = tmp_path_factory.mktemp("threads") / "store"
    publish(path, {"t": Table(np.arange(4.0)[:, None], format="fp32")})
    return path


def total(ids, name="t"):
    return lookup_request([{"name": name, "table": "t"}], ids, [len(ids)])


def value(response):
    return decode_tensor(response.pooled.values, "values").item()


def framed(request):
    return prefixed(request.SerializeToString())


@pytest.mark.parametrize(
    ("changes", "flags", "expected"),
    [
        ("", [], min(usable_cores(), 16)),
        ("", ["--threads=3"], 3),
        ("two_permits", ["--threads=4"], 2),
    ],
    ids=["default", "three threads", "two permits"],
)
def test_one_connection_with_many_calls_open_gets_every_permit(store, changes, flags, expected):
    with (
        serve_tampered(store, f"slow_steps {changes}", *flags) as server,
        Connection(server.address) as one,
    ):
        for count in 2, 12 * expected:  # The first show the server how long a step takes.
            calls = [one.start("Lookup", framed(total([n % 4]))) for n in range(count)]
            one.wait(lambda calls=calls: all(call.has_ended for call in calls))
    replies = [pb.LookupResponse.FromString(*call.replies) for call in calls]
    assert list(map(value, replies)) == [n % 4 for n in range(count)]
    assert max(map(int, re.findall(r"steps at once: (\d+)", server.log()))) == expected


def test_steps_that_run_at_once_mix_up_no_reply_and_lose_no_count(store):
    def send(seed):
        rng = np.random.default_rng(seed)
        bags = [rng.integers(0, 4, rng.choice([1, 50, 20_000])) for _ in range(60)]
        requests = [total(ids, f"feature {len(ids)}") for ids in bags]
        with connect(server.address) as stub:
            calls = list(map(stub.Lookup.future, requests[:30]))
            by_tag = answers(
                stub.LookupStream(bundle(requests[n], first_tag=n) for n in range(30, 60))
            )
            replies = [call.result() for call in calls] + [
                by_tag[n].response for n in range(30, 60)
            ]
        assert list(map(value, replies)) == [ids.sum() for ids in bags]
        return sum(map(len, bags))

    with serve(store, "--threads", 4) as server, ThreadPoolExecutor(6) as callers:
        assert sum(callers.map(send, range(6))) == server.metric("embank_ids_total")
        assert server.metric("embank_requests_total", code="OK") == 360
        wait_until(lambda: not server.metric("embank_queue_bytes"))


def test_lookups_are_answered_while_a_plan_compiles(store, tmp_path):
    features = [{"name": f"stuck {n}", "table": "t"} for n in range(2000)]
    long = lookup_request(features, [1] * 2000, [1] * 2000)
    broken = lookup_request([{"name": "absent"}], [], [0])
    flag = tmp_path / "flag"
    with (
        serve_tampered(store, "stuck_compiler", "--threads", 1, UNSTUCK_BY=flag) as server,
        connect(server.address) as stub,
    ):
        call = stub.Lookup.future(long)
        stream = stub.LookupStream(iter([bundle(total([3]), broken, long, total([2], "new"))]))
        wait_until(lambda: server.metric("embank_refusals_total", reason="TABLE_NOT_FOUND"))
        assert value(stub.Lookup(total([1, 2], "fresh"), timeout=30)) == 3
        assert not call.done()
        flag.touch()
        by_tag = answers(stream)
        assert by_tag[2].response == call.result()
    assert [value(by_tag[tag].response) for tag in (0, 3)] == [3, 2]
    assert "no table 'absent'" in by_tag[1].error.message


def test_at_the_default_queue_wait_a_flood_is_refused_and_another_connection_is_not(
    store, transport
):
    """The server answers 50 requests a second, so the limit of 500 ms has room for 25."""
    large = framed(total([1] * 10_000))
    with (
        serve_tampered(store, "slow_steps", "--threads", 1, EMBANK_MAX_QUEUE_WAIT_MS="") as server,
        Connection(server.address) as flood,
        Connection(server.address) as modest,
    ):
        assert flood.call("Lookup", large).outcome == "OK"
        widest, calls, windows = flood.settings.get(INITIAL_WINDOW), [], set()
        for _ in range(15):
            calls += [flood.start("Lookup", large) for _ in range(8)]
            flood.flush()
            own = modest.start("Lookup", framed(total([2])))
            pump_until([flood, modest], lambda own=own: own.has_ended)
            assert own.outcome == "OK"
            windows.add(flood.settings.get(INITIAL_WINDOW))
        flood.wait(lambda: all(call.has_ended for call in calls))
        assert {call.outcome for call in calls} == {"OK", "RESOURCE_EXHAUSTED"}
        for call in calls:
            if call.outcome == "OK":
                assert value(pb.LookupResponse.FromString(*call.replies)) == 10_000
            else:
                assert "--max-queue-wait-ms" in call.message
        if transport == "native":  # grpcio reads a message before it can be refused.
            assert min(windows) < len(large) and any(call.unsent for call in calls)
            flood.wait(lambda: flood.settings[INITIAL_WINDOW] == widest)
        wait_until(lambda: not server.metric("embank_queue_bytes"))
