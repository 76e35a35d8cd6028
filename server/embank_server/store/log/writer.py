"""Committing upserts. Those that wait together share one commit, and so one sync."""

import math
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from embank import Erasure
from embank_server.store.erasure.erasing import Asked, erase
from embank_server.store.erasure.hits import InMemory
from embank_server.store.errors import InvalidInput, VersionPruned, WriterClosed
from embank_server.store.files import forever
from embank_server.store.id_kinds import record_kinds
from embank_server.store.log.changes import Change, last_wins
from embank_server.store.log.commits import Header, Manifest, Metadata, Offsets, UpsertHeader
from embank_server.store.log.edits import Edit, drop_erased, encode_edits, first_kinds
from embank_server.store.log.offsets import Source, checked_source
from embank_server.store.log.transaction import Transaction, transact
from embank_server.store.names import CALLER_KEY, check_metadata
from embank_server.store.reader import State, Store
from embank_server.store.upkeep.maintenance import Maintenance

__all__ = ["Edit", "Job", "UpsertWriter", "commit_jobs", "offsets_of"]

_CLOSING_PATIENCE_S = 1.0  # For the commit lock.


class Job(Future[int]):
    """An upsert, and the future of its version. It lets go of its rows as soon as it is done."""

    def __init__(
        self, edits: Mapping[str, Edit], metadata: Metadata | None, source: Any = None
    ) -> None:
        super().__init__()
        self.edits, self.metadata, self._given_source = edits, metadata, source
        self.source: Source | None = None
        self.changes: Mapping[str, Change] = {}
        self.dropped: Mapping[str, int] = {}  # By table, the rows of erased ids.
        self.kinds: Mapping[str, bool] = {}  # See `first_kinds`.
        self._encoded_for: object = None
        self.add_done_callback(_let_go)

    @property
    def touches(self) -> set[Hashable]:
        """Its tables and its source, whose later offset would make it look like a replay."""
        source = self._given_source
        names = source[:1] if isinstance(source, tuple | list) else ()
        return {*self.edits, *(("source", str(name)) for name in names)}

    def encode(self, state: State) -> None:
        """Checks and quantizes the rows, unless that is done for these tables. It may `fail`."""
        tables = state.manifest.version, state.erasures
        if self.done() or self._encoded_for == tables:
            return
        try:
            self.metadata = check_metadata(self.metadata)
            if self._given_source is not None:
                self.source = checked_source(self._given_source, self.metadata.get(CALLER_KEY, ""))
            elif not self.edits:
                raise InvalidInput("an upsert needs at least one table")
            self.changes, self.dropped = drop_erased(encode_edits(self.edits, state), state)
            self.kinds, self._encoded_for = first_kinds(self.edits, state), tables
        except Exception as error:
            self.fail(error)
        if self.cancelled():
            _let_go(self)

    def begin(self) -> bool:
        """Ends the time in which it can be cancelled. False if it is done already."""
        return self.running() or (not self.done() and self.set_running_or_notify_cancel())

    def fail(self, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # They hold the rows.
        if self.begin():
            self.set_exception(error)


def _let_go(job: Future[int]) -> None:
    assert isinstance(job, Job)
    job.edits, job.changes, job.metadata = {}, {}, None


class UpsertWriter:
    """Checks, quantizes and commits upserts on a thread of its own, in the order submitted."""

    def __init__(self, store: Store, maintenance: Maintenance | None = None) -> None:
        self.dropped: Counter[str] = Counter()  # By table, the rows of erased ids.
        self._store = store
        self._maintenance = maintenance or Maintenance(store.backend, give_way=True)
        self._waiting: dict[Future[int], Job] = {}
        self._changed = threading.Condition()
        self._closed_at = math.inf
        self._thread = threading.Thread(target=self._run, name="embank-upserts", daemon=True)
        self._thread.start()

    def submit(
        self, edits: Mapping[str, Edit], metadata: Metadata | None = None, source: Any = None
    ) -> Future[int]:
        """The future has the version once it is durable. Until then the arrays must not change.

        May be called from any thread. Until the writer has the store's lock, the future can be
        cancelled: then nothing is written, and the arrays are let go of at once.
        """
        job = Job(edits, metadata, source)
        with self._changed:
            if self._closed_at < math.inf:
                raise WriterClosed
            self._waiting[job] = job
            self._changed.notify()
        job.add_done_callback(self._forget)
        return job

    def erase(self, asked: Asked, in_memory: InMemory, wanted: Callable[[], bool]) -> Erasure:
        """Blocks until the version is durable. Behind the lock, it gives up unless `wanted()`."""
        if self._closed_at < math.inf:
            raise WriterClosed
        try:
            version = erase(self._store, asked, in_memory, lambda: wanted() and self._is_patient())
        except BlockingIOError:
            raise WriterClosed from None
        self._maintenance.start_after(self._store, version)
        return version

    def offsets(self, caller: str) -> tuple[int, Mapping[str, int]]:
        """The store's newest version, and where the caller's sources stand in it. Blocks."""
        return offsets_of(self._store, caller)

    def close(self) -> None:
        """Commits what was submitted, unless another writer keeps the lock, and abandons a
        compaction that is under way."""
        with self._changed:
            self._closed_at = time.monotonic()
            self._changed.notify()
        self._thread.join()
        self._maintenance.stop()

    def _forget(self, job: Future[int]) -> None:
        with self._changed:
            self._waiting.pop(job, None)

    def _run(self) -> None:
        while jobs := self._take_waiting():
            wait, arrivals = self._is_patient, partial(self._take_waiting, timeout_s=0)
            commit_jobs(self._store, jobs, self._maintenance, wait, self.dropped, arrivals)

    def _take_waiting(self, timeout_s: float | None = None) -> list[Job]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed_at < math.inf, timeout_s)
            jobs, self._waiting = list(self._waiting.values()), {}
        return jobs

    def _is_patient(self) -> bool:
        return time.monotonic() < self._closed_at + _CLOSING_PATIENCE_S


def commit_jobs(
    store: Store,
    jobs: Sequence[Job],
    maintenance: Maintenance,
    wait: Callable[[], bool] = forever,
    dropped: Counter[str] | None = None,
    arrivals: Callable[[], Sequence[Job]] = list,
) -> None:
    """Settles every job, and the `arrivals` that come while some wait for a compaction.

    The rows that were dropped as erased are added to `dropped`.
    """
    for ready in maintenance.pacer.turns(store, jobs, wait, arrivals):
        _commit_together(store, ready, maintenance, wait, dropped)


def _commit_together(
    store: Store,
    jobs: Sequence[Job],
    maintenance: Maintenance,
    wait: Callable[[], bool],
    dropped: Counter[str] | None,
) -> None:
    """A bad job fails alone, and the rest become one version."""

    def is_wanted() -> bool:
        return not all(job.done() for job in jobs)

    def build(commit: Transaction) -> tuple[Manifest, Header, list[Job]]:
        state = commit.state
        for job in jobs:
            job.encode(state)  # A table may have been replaced since the rows were quantized.
        new, offsets = _without_replays([job for job in jobs if job.begin()], commit)
        count = sum(sum(job.dropped.values()) for job in new)
        header = commit.commit_upsert(*_combine(new), count, offsets) if new else commit.head
        return state.manifest, header, new

    try:
        with suppress(VersionPruned):  # The transaction reads the head again.
            head = store.lineage.checked_head(store.backend.recheck_s)
            before = store.state_at(store.header(head))
            for job in jobs:
                job.encode(before)
            if kinds := {name: kind for job in jobs[::-1] for name, kind in job.kinds.items()}:
                transact(store, partial(record_kinds, kinds=kinds), lambda: is_wanted() and wait())
        written = is_wanted() and transact(store, build, lambda: is_wanted() and wait())
    except Exception as error:
        for job in jobs:
            job.fail(WriterClosed() if isinstance(error, BlockingIOError) else error)
        return
    if written:
        manifest, header, new = written
        if dropped is not None:
            for job in new:
                dropped.update(job.dropped)
        for job in filter(Job.running, jobs):
            job.set_result(header.version)
        if new and isinstance(header, UpsertHeader):
            maintenance.pacer.count(manifest, header)


def _without_replays(jobs: list[Job], commit: Transaction) -> tuple[list[Job], Offsets | None]:
    """The jobs to write, and the offsets to commit with them."""
    if not any(job.source for job in jobs):
        return jobs, None
    progress, new = commit.progress(), []
    for job in jobs:
        try:
            if job.source is None or progress.advance(job.source):
                new.append(job)
        except InvalidInput as error:
            job.fail(error)
    return new, progress.since if any(job.source for job in new) else None


def offsets_of(store: Store, caller: str) -> tuple[int, Mapping[str, int]]:
    while True:
        with suppress(VersionPruned):  # By others, since we read the head.
            head = store.header(store.lineage.checked_head())
            return head.version, store.offsets(head).get(caller, {})


def _combine(jobs: Sequence[Job]) -> tuple[dict[str, Change], list[Metadata]]:
    by_table = defaultdict(list)
    for job in jobs:
        for name, change in job.changes.items():
            by_table[name].append(change)
    distinct = {tuple(job.metadata.items()): None for job in jobs if job.metadata}
    merged = {name: last_wins(changes) for name, changes in by_table.items()}
    return merged, [dict(items) for items in distinct]
