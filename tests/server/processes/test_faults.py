"""No fault of the server leaves a green health check."""

import signal
import urllib.error

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from harness.frames import Connection
from harness.raw import connect, failure_of, lookup_request
from harness.servers import serve_tampered, wait_until

pytestmark = pytest.mark.usefixtures("on_each_transport")

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


def row(table):
    return lookup_request([{"name": table}], [1], [1])


def is_healthy(server):
    try:
        return server.get("/healthz") == "SERVING\n"
    except urllib.error.HTTPError as error:
        error.close()
        return False


def watch(stub):
    statuses = HealthStub(stub.channel).Watch(HealthCheckRequest(), timeout=100)
    wait_until(lambda: next(statuses).status == SERVING)
    return statuses


def assert_ends(statuses):
    with pytest.raises(grpc.RpcError) as ended:
        list(statuses)
    assert ended.value.code() == grpc.StatusCode.UNAVAILABLE


def test_health_is_off_while_the_engine_is_stuck_and_a_bug_ends_the_process(store, transport):
    flag = store.with_name("flag")
    with (
        serve_tampered(store, "faults", UNSTUCK_BY=flag) as server,
        connect(server.address) as stub,
    ):
        statuses, call = watch(stub), stub.Lookup.future(row("stuck"))
        wait_until(lambda: not is_healthy(server))
        if (
            transport == "native"
        ):  # grpcio's step may be on the event loop, which then says nothing.
            assert next(statuses).status == NOT_SERVING
            assert HealthStub(stub.channel).Check(HealthCheckRequest()).status == NOT_SERVING
        flag.touch()
        assert failure_of(call.exception()).reason == "TABLE_NOT_FOUND"
        wait_until(lambda: is_healthy(server))
        assert stub.Lookup(row("t")).version == 1

        assert stub.Lookup.future(row("buggy"), timeout=60).exception()
        assert server.process.wait(60) == 1
        assert_ends(statuses)
    assert "the engine is stuck" in server.log() and "AssertionError" in server.log()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["stuck", "frozen"])
@pytest.mark.not_for(transport="grpcio", fault="frozen")  # All of grpcio's needs the GIL.
def test_an_engine_that_stays_stuck_ends_the_process(store, transport, fault):
    with (
        serve_tampered(store, "faults early_exit", UNSTUCK_BY=store.with_name("flag")) as server,
        connect(server.address) as stub,
    ):
        statuses, call = watch(stub), stub.Lookup.future(row(fault))
        assert server.process.wait(60) == 1
        assert_ends(statuses)
        assert call.code() == grpc.StatusCode.UNAVAILABLE
    assert "; exiting" in server.log()


@pytest.mark.parametrize("transport", ["native"], indirect=True)
def test_a_panic_on_an_io_thread_ends_the_process(store, transport):
    flags = "--io-threads", 2, "--max-stream-stall-s", 1
    with (
        serve_tampered(store, "panic_at_a_stall", *flags) as server,
        connect(server.address) as stub,
        Connection(server.address) as connection,
    ):
        statuses = watch(stub)
        connection.call("Lookup", closes=False)
        assert server.process.wait(60) == -signal.SIGABRT
        assert_ends(statuses)
    assert "panicked" in server.log()
