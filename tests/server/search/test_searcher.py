"""Whose turn it is, who is refused, and when a scan stops."""

import queue
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import embank_server
from embank.methods import scoring
from embank_server import Table, publish
from embank_server.engine.devices.cpu import CpuDevice
from embank_server.errors import Refusal
from embank_server.limits import Limits
from embank_server.lookup.solo import Question
from embank_server.monitoring.metrics import ServerMetrics
from embank_server.search import searcher as searcher_module
from embank_server.search.jobs import Job
from embank_server.search.searcher import Searcher

ROWS = np.random.default_rng(0).standard_normal((500, 8))


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    store = tmp_path_factory.mktemp("searcher") / "store"
    publish(store, {name: Table(ROWS) for name in "abcdefgh"})
    with embank_server.open(store) as opened:
        yield opened


@pytest.fixture
def rig(local, monkeypatch):
    """Each scan announces itself in `begun`, waits for `go`, and takes a second by its clock."""
    searcher = Searcher(CpuDevice(), 1, Limits(max_queue_wait_ms=9000), ServerMetrics(), {1: 3})
    rig = SimpleNamespace(searcher=searcher, begun=queue.Queue(), go=threading.Semaphore(0), now=0)
    run_scan = searcher_module.run_scan

    def held_scan(scanner, scan, parts):
        rig.begun.put((scan, [(job.caller, count) for job, count in parts]))
        assert rig.go.acquire(timeout=60)
        run_scan(scanner, scan, parts)
        rig.now += 1

    def submit(table, caller=0, queries=1):
        body = scoring.search(local, table, query=ROWS[:queries], top_k=3).request
        job = Job(Question(body, local._engine.versions, local._plan), Limits(), caller)
        searcher.submit(job)
        return job

    def next_scan():
        rig.go.release()
        return rig.begun.get(timeout=60)[1]

    rig.submit, rig.next_scan = submit, next_scan
    monkeypatch.setattr(searcher_module, "run_scan", held_scan)
    monkeypatch.setattr(searcher_module, "time", SimpleNamespace(monotonic=lambda: rig.now))
    rig.first = submit("a", caller=9)
    rig.scan = rig.begun.get(timeout=60)[0]
    yield rig
    rig.go.release(1000)
    searcher._thread.shutdown()


def test_waiting_queries_of_a_table_share_a_scan_and_a_long_search_takes_turns(rig):
    rig.submit("a", queries=100), rig.submit("b"), rig.submit("a", queries=2), rig.submit("b")
    assert [rig.next_scan() for _ in range(3)] == [[(0, 64)], [(0, 1), (0, 1)], [(0, 2), (0, 36)]]


def test_callers_get_scanning_time_by_their_shares(rig):
    for caller, tables in (1, "abcd"), (2, "efgh"):
        for table in tables:
            rig.submit(table, caller)
    assert [rig.next_scan()[0][0] for _ in range(6)] == [1, 2, 1, 1, 1, 2]


def test_a_caller_whose_searches_would_wait_too_long_is_refused_alone(rig):
    rig.submit("b")
    rig.next_scan()
    with pytest.raises(Refusal, match="overloaded"):
        for _ in range(20):
            rig.submit("c", queries=64)
    rig.submit("c", caller=1)


def test_a_scan_stops_when_the_last_of_its_callers_has_gone(rig):
    jobs = [rig.submit("b") for _ in range(3)]
    rig.searcher.call_off(jobs[0])
    rig.go.release()
    scan, parts = rig.begun.get(timeout=60)
    rig.searcher.call_off(jobs[1])
    assert len(parts) == 2 and not scan.is_stopped
    rig.searcher.call_off(jobs[2])
    rig.submit("c")
    rig.next_scan()
    assert scan.is_stopped and scan.next_row[0] == 0 < rig.scan.next_row[0]
