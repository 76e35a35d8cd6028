"""The exact amounts behind admission, which a running server shows only roughly."""

import asyncio
from collections import Counter
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from embank_server.access.callers import Callers
from embank_server.errors import Refusal
from embank_server.limits import Limits
from embank_server.monitoring.metrics import CallMetrics
from embank_server.rpc.calls import Call, Calls, outcome
from embank_server.transport import inbox, interface
from embank_server.transport.ledger import Charge, Pool


def test_a_lone_request_fits_whatever_its_size_and_leaves_half():
    pool = Pool(1000, {}, lone_fits=True)
    request, reply, other = (Charge(pool, connection, 0) for connection in "aab")
    assert request.grow(10) and reply.grow(5000, beside=request.counted)
    assert pool.total == 5010
    assert not other.grow(251) and other.grow(250)


def test_forced_bytes_fill_their_own_share_and_leave_no_trace():
    pool = Pool(1000, {})
    request, reply = Charge(pool, "deaf", 0), Charge(pool, "deaf", 0)
    assert request.grow(400)
    reply.take_from(request, 300)
    for _ in range(10):
        reply.force(400)
    assert (request.amount, reply.amount, pool.total) == (100, 4300, 4400)
    assert (pool.room("deaf", 0), pool.room("other", 0)) == (0, 250)
    request.release()
    reply.release()
    assert (pool.total, pool.counted, pool.by_connection) == (0, 0, {})


@pytest.mark.parametrize("among", ["waiters", "writers"])
def test_a_wait_gives_back_its_room_however_it_ends(among):
    calls = Calls(Limits(max_queued_bytes=3000), CallMetrics(), Callers(None), on_fatal=None)
    message = SimpleNamespace(connection_id=1, caller=0, deadline_ns=interface.NO_DEADLINE)
    call = Call(calls, message, bytes(400))
    with call.waiting(among), pytest.raises(Refusal, match="bytes"), call.waiting(among):
        pass
    with pytest.raises(TimeoutError), call.waiting(among):
        raise TimeoutError
    assert [pool.total for pool in calls.waiting[among]] == [0, 0]


def test_a_cancelled_call_lasts_until_the_work_on_its_thread_has_ended():
    """Its bytes are given back when it ends, and the thread is still using them."""

    async def cancel_while_running():
        work = Future()
        work.set_running_or_notify_cancel()
        call = asyncio.create_task(outcome(work))
        await asyncio.sleep(0)
        call.cancel()
        for _ in range(10):
            await asyncio.sleep(0)
        assert not call.done()
        work.set_result(None)
        await asyncio.wait([call])
        assert call.cancelled()

    asyncio.run(cancel_while_running())


def test_busy_callers_get_turns_in_proportion_to_their_shares(monkeypatch):
    turns = []
    monkeypatch.setattr(inbox, "monotonic_ns", lambda: 3000 * len(turns))

    def step(batch, count):
        turns.append(batch.caller)
        step.messages["next"][0] = interface.KEPT

    step.messages = np.zeros(1, interface.Arrival.dtype)
    step.replies = np.zeros(1, interface.Reply.dtype)

    async def run_backlog():
        fatal = []
        waiting = inbox.Inbox(interface.Engine(lambda: step, 1, False), {1: 1, 2: 3}, fatal.append)
        numbers = dict.fromkeys(["offset", "kind", "tag", "is_gone", "deadline_ns", "read_ns"], 0)
        for caller in [1, 2] * 40:
            waiting.submit(SimpleNamespace(caller=caller, body=b"x", park=lambda: False, **numbers))
        while len(turns) < 80:
            assert not fatal
            await asyncio.sleep(0)

    asyncio.run(run_backlog())
    assert Counter(turns[:40]) == {1: 10, 2: 30}
