"""Back-pressure: upserts wait while compaction is too far behind them.

Every server holds in memory all that was upserted since the last compaction, so this is what bounds
that memory. Amounts are in the units of `pressure`, where 1 makes a compaction due.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Protocol, TypeVar

from embank_server.store.errors import OutOfSpace, VersionPruned, WriterClosed
from embank_server.store.log.commits import Header, Manifest, UpsertHeader
from embank_server.store.reader import Store
from embank_server.store.upkeep.compaction import BACKLOG_COMMITS, due_bytes, pressure

# From SLOW on, a process may write only ALLOWANCE more to each table. So a table that is flooded
# waits, and the others do not notice. From FULL on, every upsert waits.
SLOW, ALLOWANCE, FULL = 3.0, 0.25, 5.0
# Servers keep superseded versions for this long, so a flood gets no more than one backlog in it.
RENEW_S = 5.0


class _Job(Protocol):
    @property
    def touches(self) -> Collection[Hashable]:
        """The names of its tables, and whatever else a later job must not overtake it in."""

    def done(self) -> bool: ...

    def fail(self, error: Exception) -> None: ...


J = TypeVar("J", bound=_Job)


class Pacer:
    """Holds back the upserts of one process to one store. For any thread."""

    def __init__(self, compact_if_due: Callable[[Manifest, Header], None]) -> None:
        self.compaction_fails: str | None = None  # If it keeps failing, why.
        self.waited_s = 0.0  # For how long any upsert has been held back, in all.
        self._compact_if_due = compact_if_due
        self._pressure = FULL  # When the store was last seen.
        self._spent: dict[str, float] = defaultdict(float)  # By table, of its allowance.
        self._renew_at = 0.0
        self._lock = threading.Lock()

    def turns(
        self,
        store: Store,
        jobs: Sequence[J],
        wait: Callable[[], bool],
        arrivals: Callable[[], Sequence[J]],
    ) -> Iterator[list[J]]:
        """Yields the jobs in groups to commit, each table's in their order, or fails them.

        While some are held back, `arrivals` gives new ones, and `wait` says whether to go on.
        """
        try:
            while True:
                if self._pressure >= SLOW or self._spent:
                    self._look(store)
                ready, jobs = self._split(jobs)
                if ready:
                    yield ready
                if not jobs:
                    return
                if not wait():
                    raise WriterClosed
                if cause := self.compaction_fails:
                    raise OutOfSpace(
                        f"{store.path} takes no more of these upserts until it has been compacted, "
                        f"which keeps failing ({cause}); nothing was written"
                    )
                time.sleep(store.backend.poll_s)
                self.waited_s += store.backend.poll_s
                jobs = [*jobs, *arrivals()]
        except Exception as error:
            for job in jobs:
                job.fail(error)

    def count(self, manifest: Manifest, commit: UpsertHeader) -> None:
        """For each commit of what `turns` gave."""
        self._see(manifest, commit)
        with self._lock:
            for name, size in commit.sizes.items() if self._pressure >= SLOW else ():
                size_bytes = size.written * size.stride + 8 * (size.written + size.deleted)
                self._spent[name] += max(1 / BACKLOG_COMMITS, size_bytes / due_bytes(manifest))

    def _look(self, store: Store) -> None:
        with suppress(VersionPruned):  # The head has moved on.
            head = store.header(store.lineage.checked_head(store.backend.recheck_s))
            self._see(store.state_at(head).manifest, head)

    def _see(self, manifest: Manifest, head: Header) -> None:
        with self._lock:
            self._pressure = pressure(manifest, head)
            if self._spent and self._pressure < SLOW and time.monotonic() >= self._renew_at:
                self._spent.clear()
                self._renew_at = time.monotonic() + RENEW_S
            if self._pressure < 1:
                self.compaction_fails = None
        self._compact_if_due(manifest, head)

    def _split(self, jobs: Sequence[J]) -> tuple[list[J], list[J]]:
        """Those that may go, and those that must wait."""
        with self._lock:
            waiting: set[Hashable] = {
                name for name, spent in self._spent.items() if spent >= ALLOWANCE
            }
        ready, held = [], []
        for job in (each for each in jobs if not each.done()):
            if self._pressure >= FULL or not waiting.isdisjoint(job.touches):
                held.append(job)
                waiting.update(job.touches)
            else:
                ready.append(job)
        return ready, held
