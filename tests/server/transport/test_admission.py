"""The exact amounts behind admission, which a running server shows only roughly."""

import asyncio
from collections import Counter
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from embank_server.rpc.calls import outcome
from embank_server.transport import fair_queue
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


class Waiter:
    offset = 0

    def __init__(self, caller=0, connection_id="a", turn_bytes=100):
        self.caller, self.connection_id, self.turn_bytes = caller, connection_id, turn_bytes

    def park(self):
        return False


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_ns=0)
    monkeypatch.setattr(fair_queue, "monotonic_ns", lambda: clock.now_ns)
    return clock


def queue_of(*waiters):
    queue = fair_queue.FairQueue()
    for each in waiters:
        queue.push(each)
    return queue


def test_time_is_shared_by_weight_and_idleness_saves_nothing_up():
    queue, costs, shares = queue_of(Waiter(1), Waiter(2)), {1: 7, 2: 100, 3: 10}, {1: 1, 2: 2, 3: 1}

    def run(turns):
        used = Counter()
        for _ in range(turns):
            caller = queue.next_caller()
            used[caller] += costs[caller]
            queue.charge(caller, costs[caller] / shares[caller], 0)
        return used

    used = run(2000)
    assert used[2] / used[1] == pytest.approx(2, rel=0.02)
    queue.push(Waiter(3))
    used = run(2000)
    assert used[3] / used[1] == pytest.approx(1, rel=0.02)


def test_connections_take_turns_by_bytes_and_what_is_put_back_keeps_its_place():
    a1, a2, a3, b = Waiter(), Waiter(), Waiter(), Waiter(0, "b", 150)
    queue = queue_of(a1, a2, a3, b)
    assert queue.next_caller() == 0
    assert [queue.pop(0) for _ in range(5)] == [a1, b, a2, a3, None]
    queue.push(during_the_turn := Waiter(0, "c", 150))
    queue.put_back(a3)
    queue.put_back(a2)
    queue.push(a4 := Waiter())
    assert [queue.pop(0) for _ in range(4)] == [a2, during_the_turn, a3, a4] and not queue


def test_the_expected_wait_is_the_bytes_ahead_at_the_pace_of_the_queue(clock):
    queue = queue_of(*(Waiter() for _ in range(50)))
    assert not queue.would_wait(Waiter(), 100)  # Nothing has waited yet.
    for _ in range(10):
        clock.now_ns += 100
        queue.charge(0, 100, queue.pop(queue.next_caller()).turn_bytes)
    assert queue.would_wait(Waiter(), 3999) and not queue.would_wait(Waiter(), 4000)
    newcomer = Waiter(0, "b", 300)
    assert queue.would_wait(newcomer, 299) and not queue.would_wait(newcomer, 300)
    assert not queue.would_wait(Waiter(caller=1), 1)
