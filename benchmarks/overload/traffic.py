"""A workload's requests, sent by the native sender of `embank bench`, and where each side runs."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from benchmarks.serving.lookups import dialect_of
from benchmarks.serving.tables import expected
from benchmarks.workloads import Workload
from embank.bench.generator import Load
from embank.bench.native import NativeSender
from embank.bench.sender import Target
from embank.bench.tally import Tally
from harness.frames import Connection, prefixed
from harness.servers import Server

DEADLINE_S = 1.0


@contextmanager
def on_cores(cores: Sequence[int]) -> Iterator[None]:
    """For this thread, and the threads and processes that it starts meanwhile."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


class Traffic:
    """The sender reads no values, so one answer is checked before each run and one after it."""

    def __init__(self, workload: Workload, count: int = 32) -> None:
        rng, self._dialect = np.random.default_rng(0), dialect_of(workload)
        bags = [workload.draw(rng) for _ in range(count)]
        self.requests = list(map(self._dialect.encode, bags))
        self._answer = expected(workload, bags[0]).tobytes()

    def run(
        self,
        server: Server,
        load: Load,
        connections: int = 4,
        stream: bool = False,
        sample: Callable[[Tally], object] = lambda _: None,
    ) -> Tally:
        self._check(server)
        target = Target(
            server.address, timeout_s=DEADLINE_S, connections=connections, stream=stream
        )
        tally = NativeSender(target, self.requests).run(load, report=sample)
        self._check(server)
        return tally

    def _check(self, server: Server) -> None:
        with Connection(server.address) as connection:
            call = connection.call("Lookup", prefixed(self.requests[0]))
        if call.outcome != "OK":
            raise RuntimeError(f"a lone request has failed: {call.outcome} {call.message}")
        if self._dialect.values(self._dialect.parse(*call.replies)) != self._answer:
            raise RuntimeError("wrong answer")
