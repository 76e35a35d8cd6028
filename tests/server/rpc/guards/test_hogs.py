"""Whatever one client does, the others are served, memory is bounded, and all is given back."""

from functools import partial

import pytest

from embank_server import publish
from harness import hogs
from harness.meters import peak_mib, reset_peak
from harness.servers import launch, serve, wait_until

MIB = 1 << 20
LIMIT_MIB = 32
REFUSED, EXPIRED = "RESOURCE_EXHAUSTED", {"DEADLINE_EXCEEDED", "CANCEL"}

# Each with the outcomes that it must have, and those that it may have too.
CASES = {
    "upserts": (hogs.upserts_that_time_out_behind_the_lock, set(), {REFUSED, *EXPIRED}),
    "large requests": (hogs.eighty_large_requests, set(), {"OK", REFUSED}),
    "deaf streams": (hogs.streams_that_never_read, {"ENHANCE_YOUR_CALM"}, {REFUSED}),
    "unread replies": (hogs.four_unread_replies, {"open", REFUSED}, set()),
    "waits": (partial(hogs.calls_that_wait_for_a_far_version, count=1024), {"open"}, {REFUSED}),
    "large waits": (hogs.large_calls_that_wait_for_a_far_version, {"open", REFUSED}, set()),
    "tiny elements": (hogs.messages_of_tiny_elements, {REFUSED}, set()),
    "bombs": (hogs.messages_that_inflate, {REFUSED}, {"INVALID_ARGUMENT", "INTERNAL"}),
}
SLOW = "large requests", "tiny elements"
ROUTED = "upserts", "deaf streams", "unread replies", "waits", "tiny elements"


def flags(transport):
    limits = "--max-queued-bytes", LIMIT_MIB * MIB, "--max-queued-requests", 1024
    limits += "--max-request-bytes", LIMIT_MIB * MIB  # A request that is alone may have that much.
    return "--transport", transport, "--allow-writes", "--max-stream-stall-s", 2, *limits


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    publish(path := tmp_path_factory.mktemp("hogs") / "store", hogs.hogged_table())
    return path


@pytest.fixture(scope="module")
def server(store, transport):
    with serve(store, *flags(transport)) as running:
        yield running


@pytest.fixture(scope="module")
def router(server, transport):
    with launch("route", "--shard", server.address, *flags(transport)) as running:
        yield running


def run(hog, server, store, transport):
    scene = hogs.Scene(server, store, LIMIT_MIB * MIB)
    before_mib = reset_peak(server.process.pid)
    with scene.bystander.calling(server.address):
        outcomes = hog(scene)
    assert not scene.bystander.failures
    assert scene.most_charged_bytes < 2 * LIMIT_MIB * MIB
    if transport == "native":  # grpcio has read a message before anything can refuse it.
        assert peak_mib(server.process.pid) - before_mib < 2 * LIMIT_MIB
    gauges = "embank_queue_requests", "embank_queue_bytes", "embank_streams"
    wait_until(lambda: not any(map(server.metric, gauges)))
    assert "Traceback" not in server.log() and server.metric("embank_serving") == 1
    return set(outcomes)


def check(case, server, store, transport):
    hog, needed, allowed = CASES[case]
    if (case, transport) == ("deaf streams", "grpcio"):
        needed = {"open"}  # It cannot reset them.
    assert needed <= run(hog, server, store, transport) <= needed | allowed


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case in SLOW)) for case in CASES]
)
def test_a_hog_harms_nobody_else(case, server, store, transport):
    check(case, server, store, transport)


@pytest.mark.slow
@pytest.mark.parametrize("case", ROUTED)
def test_nor_does_it_through_a_router(case, router, store, transport):
    check(case, router, store, transport)


@pytest.mark.parametrize("transport", ["native"], indirect=True)
def test_a_flood_of_resets_ends_its_connection(server, store, transport):
    assert run(hogs.a_flood_of_resets, server, store, transport) == {"ENHANCE_YOUR_CALM"}
