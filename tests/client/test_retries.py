import itertools
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

import embank
from embank.transport.calls import LONGEST_PAUSE_S, Call, Session
from tests.client.fakes import Echo, serving

OVERLOADED = StatusCode.RESOURCE_EXHAUSTED, "OVERLOADED_RETRY"
BROKEN = StatusCode.UNAVAILABLE, None
ROW = {"t": ([1], [[1.0]])}


def test_a_lookup_outlasts_overload_and_a_broken_connection(connect):
    echo = Echo([OVERLOADED, BROKEN, (StatusCode.CANCELLED, None)])
    with serving(echo) as address, connect(address) as client:
        assert client.rows("t", [7]).tolist() == [[7]]
    assert len(echo.requests) == 4


@pytest.mark.parametrize(
    ("code", "reason", "kind"),
    [
        (StatusCode.RESOURCE_EXHAUSTED, "TOO_LARGE", embank.EmbankError),
        (StatusCode.RESOURCE_EXHAUSTED, None, embank.EmbankError),
        (StatusCode.INTERNAL, "SERVER_FAULT", embank.EmbankError),
        (StatusCode.NOT_FOUND, "A_REASON_OF_A_LATER_RELEASE", embank.NotFound),
        (StatusCode.UNAUTHENTICATED, "BAD_TOKEN", embank.AccessDenied),
        (StatusCode.FAILED_PRECONDITION, "VERSION_EXPIRED", embank.FailedPrecondition),
        (StatusCode.INVALID_ARGUMENT, "INVALID_REQUEST", embank.InvalidRequest),
    ],
)
def test_other_failures_are_raised_at_once(connect, code, reason, kind):
    echo = Echo([(code, reason)])
    with serving(echo) as address, connect(address) as client, pytest.raises(kind) as caught:
        client.rows("t", [7])
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert (type(error), error.code, error.reason) == (kind, code, reason)
        assert str(error) == "a planned fault"
    assert len(echo.requests) == 1


@pytest.mark.parametrize(("method", "arguments"), [("upsert", [ROW]), ("erase", ["t", [7]])])
def test_a_write_is_repeated_only_if_the_server_did_nothing(connect, method, arguments):
    echo = Echo([OVERLOADED, None, BROKEN])
    with serving(echo) as address, connect(address) as client:
        assert getattr(client, method)(*arguments) == 1
        with pytest.raises(embank.Unavailable):
            getattr(client, method)(*arguments)
    assert len(echo.requests) == 3


def test_an_upsert_with_a_source_is_repeated_after_any_loss(connect):
    with serving(Echo([BROKEN])) as address, connect(address) as client:
        assert client.upsert(ROW, source=("clicks/3", 200)) == 1


@pytest.mark.parametrize("max_retries", [0, 2])
def test_max_retries_limits_the_attempts(connect, max_retries):
    echo = Echo(itertools.repeat(OVERLOADED))
    with (
        serving(echo) as address,
        connect(address, max_retries=max_retries) as client,
        pytest.raises(embank.Overloaded),
    ):
        client.rows("t", [7])
    assert len(echo.requests) == 1 + max_retries


def test_pauses_grow_to_a_limit_and_never_pass_the_deadline():
    call = Call(Session(timeout_s=1000), "Lookup", b"", bytes, {})
    pauses = [call.pause_after(embank.Overloaded("busy")) for _ in range(2000)]
    assert pauses[0] < pauses[2] < pauses[4] < pauses[6]
    assert LONGEST_PAUSE_S / 2 <= min(pauses[10:]) < max(pauses) <= LONGEST_PAUSE_S
    call.deadline -= 1000
    with pytest.raises(embank.Overloaded):
        call.pause_after(embank.Overloaded("busy"))


@pytest.mark.parametrize(
    ("rpc", "kind"), [("Lookup", embank.Overloaded), ("Upsert", embank.DeadlineExceeded)]
)
def test_a_retry_that_runs_out_of_time_reports_the_cause_unless_it_may_have_written(rpc, kind):
    call = Call(Session(timeout_s=1000), rpc, b"", bytes, {})
    call.pause_after(embank.Overloaded("busy"))
    with pytest.raises(kind):
        call.pause_after(embank.DeadlineExceeded("late"))


@pytest.mark.parametrize("stream", [False, True])
def test_a_port_where_nobody_listens_is_unavailable(connect, stream):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with (
            connect(address, stream=stream, max_retries=2) as client,
            pytest.raises(embank.Unavailable),
        ):
            client.rows("t", [7])


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_finds_a_restarted_server(connect, stream, tmp_path):
    address = f"unix:{tmp_path}/s"
    with connect(address, stream=stream, connections=1) as client:
        with serving(Echo(), address):
            client.rows("t", [1])
        with pytest.raises((embank.Unavailable, embank.DeadlineExceeded)):
            client.rows("t", [1], timeout_s=0.05)
        with serving(Echo(), address):
            assert client.rows("t", [2]).tolist() == [[2]]


@pytest.mark.parametrize("stream", [False, True])
def test_closing_cancels_the_calls_under_way_and_later_ones(connect, stream):
    arrived, release = threading.Event(), threading.Event()

    class Stuck(Echo):
        def answer(self, request):
            arrived.set()
            release.wait()
            return super().answer(request)

    with (
        serving(Stuck()) as address,
        connect(address, stream=stream) as client,
        ThreadPoolExecutor() as threads,
    ):
        under_way = threads.submit(client.rows, "t", [1])
        arrived.wait()
        client.close()
        errors = under_way.exception(), threads.submit(client.rows, "t", [1]).exception()
        release.set()
    assert [error.code for error in errors] == [StatusCode.CANCELLED] * 2
