"""The searches that wait for a scan, and whose turn it is.

One scan runs at a time, on threads that lookups do not use. It reads the table of the caller that
has used the least scanning time, divided by its share, and takes along every waiting query of that
table that fits. There is no timer: a lone search starts at once.
"""

import contextlib
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import InvalidStateError, ThreadPoolExecutor

from embank_server.engine.devices.device import Device
from embank_server.errors import Refusal, no_room
from embank_server.limits import Limits
from embank_server.lookup.solo import SoloSteps
from embank_server.monitoring.metrics import ServerMetrics
from embank_server.search.cpu import CpuScanner
from embank_server.search.jobs import Job
from embank_server.search.records import Scan
from embank_server.search.scans import Part, Scanner, run_scan

_READING_QUERIES = 8  # Reading a table takes about as long as this many queries add.
_SMALLEST_BYTES = 1 << 20  # A smaller table takes no less time.
_MOST_PLACES = 1 << 17  # In the shortlists of one scan.


class Searcher:
    """May be used from any thread."""

    def __init__(
        self,
        device: Device,
        threads: int,
        limits: Limits,
        metrics: ServerMetrics,
        shares: Mapping[int, float] | None = None,
    ) -> None:
        self._scanner = _scanner_for(device, threads)
        self._steps = SoloSteps(device, limits, ServerMetrics())  # They pool queries.
        self._max_wait_s = limits.max_queue_wait_ms / 1000
        self._metrics, self._shares = metrics, {} if shares is None else shares
        self._thread = ThreadPoolExecutor(1, "embank-search")
        self._lock = threading.RLock()
        self._waiting: dict[Job, None] = {}  # In the order of their turns.
        self._running: tuple[Scan, list[Part]] = Scan(), []
        self._is_busy = False
        self._used: dict[int, float] = defaultdict(float)
        self._least_used = 0.0
        self._seconds_per_cost = 0.0

    def submit(self, job: Job) -> None:
        """Refuses it if its caller's other searches would keep it waiting for too long."""
        with self._lock:
            if self._cost_ahead(job.caller) * self._seconds_per_cost > self._max_wait_s:
                raise no_room("backlog")
            # A caller that was idle has saved nothing up.
            self._used[job.caller] = max(self._used[job.caller], self._least_used)
            self._waiting[job] = None
            was_busy, self._is_busy = self._is_busy, True
        if not was_busy:
            self._thread.submit(self._run)

    def call_off(self, job: Job) -> None:
        """Stops the scan under way if no other job is waiting for it."""
        if job.reply.cancel():
            with self._lock:
                self._waiting.pop(job, None)
                scan, parts = self._running
                scan.is_stopped = all(each.reply.done() for each, _ in parts)

    def _cost_ahead(self, caller: int) -> float:
        """Jobs take turns, so a long one is ahead by only one scan."""
        queries: Counter[tuple[int, int]] = Counter()
        for job in self._waiting:
            if job.caller == caller:
                table = job.target.table.entry.generation, job.target.size_bytes
                queries[table] += min(job.queries_left, self._scanner.most_queries)
        return sum(_cost(size_bytes, count) for (_, size_bytes), count in queries.items())

    def _run(self) -> None:
        while True:
            with self._lock:
                jobs = sorted(self._waiting, key=lambda job: self._used[job.caller])
                if not jobs:
                    self._is_busy = False
                    return
                self._least_used = max(self._least_used, self._used[jobs[0].caller])
            self._take_turn(jobs)

    def _take_turn(self, jobs: list[Job]) -> None:
        started_at, scan, parts = time.monotonic(), Scan(), self._gather(jobs)
        with self._lock:
            self._running = scan, parts
            for job, _ in parts:
                self._waiting.pop(job, None)
        try:
            if not all(job.reply.done() for job, _ in parts):
                run_scan(self._scanner, scan, parts)
                self._charge(parts, time.monotonic() - started_at, scan.is_stopped)
        except Exception as error:
            for job, _ in parts:
                self._fail(job, error)
        with self._lock:
            self._running = Scan(), []
            going_on = [job for job, _ in parts if job.queries_left and not job.reply.done()]
            self._waiting |= dict.fromkeys(going_on)
        for job, _ in parts:
            if not (job.queries_left or job.reply.done()):
                self._try(job, lambda job: job.reply.set_result(job.answer()))

    def _gather(self, jobs: list[Job]) -> list[Part]:
        """The first job that is still good, and those that can share its scan."""
        parts: list[Part] = []
        queries, places = self._scanner.most_queries, _MOST_PLACES
        for job in jobs:
            if not queries:
                break
            first = parts[0].job if parts else job
            if job.target.table.entry.name != first.target.table.entry.name:
                continue
            if not (job.is_started or self._try(job, Job.aim)):
                continue
            count = min(job.queries_left, queries, places // job.top_k)
            if job.target.key != first.target.key or (job.queries_left and not count):
                continue
            if job.is_started or self._try(job, lambda job: job.start(self._steps)):
                parts.append(Part(job, count))
                queries, places = queries - count, places - count * job.top_k
        return parts

    def _charge(self, parts: list[Part], took_s: float, is_stopped: bool) -> None:
        queries = sum(count for _, count in parts)
        self._metrics.scan_queries.labels().observe(queries)
        self._metrics.scan_seconds.labels().observe(took_s)
        with self._lock:
            for job, count in parts:
                own_s = took_s * (count + 1) / (queries + len(parts))
                self._used[job.caller] += own_s / self._shares.get(job.caller, 1)
            if not is_stopped:
                pace = took_s / _cost(parts[0].job.target.size_bytes, queries)
                self._seconds_per_cost += (pace - self._seconds_per_cost) / 4

    def _try(self, job: Job, work: Callable[[Job], object]) -> bool:
        """What goes wrong fails that job alone."""
        try:
            work(job)
        except Exception as error:
            self._fail(job, error)
            return False
        return True

    def _fail(self, job: Job, error: Exception) -> None:
        with self._lock, contextlib.suppress(InvalidStateError):  # Its caller has gone.
            self._waiting.pop(job, None)
            job.reply.set_exception(error.copy() if isinstance(error, Refusal) else error)


def _scanner_for(device: Device, threads: int) -> Scanner:
    """Imports torch only for a GPU."""
    if device.name == "cpu":
        return CpuScanner(threads)
    from embank_server.search.gpu import GpuScanner

    return GpuScanner(device)


def _cost(size_bytes: int, queries: int) -> int:
    return max(size_bytes, _SMALLEST_BYTES) * (_READING_QUERIES + queries)
