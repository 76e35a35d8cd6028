"""Committing upserts. Those that wait together share one commit, and so one sync."""

import queue
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from embank_server.store.changes import Change, last_wins
from embank_server.store.commits import Metadata
from embank_server.store.edits import Edit, encode_edits
from embank_server.store.errors import StoreError
from embank_server.store.maintenance import Maintenance
from embank_server.store.names import check_metadata
from embank_server.store.reader import State, Store
from embank_server.store.transaction import transaction

__all__ = ["Edit", "Job", "UpsertWriter", "commit_jobs"]


class Job(NamedTuple):
    edits: Mapping[str, Edit]
    metadata: Metadata | None
    version: Future[int]


class UpsertWriter:
    """Checks, quantizes and commits upserts on a thread of its own, in the order submitted."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._maintenance = Maintenance(self._store.layout, give_way=True)
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._closing = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="embank-upserts", daemon=True)
        self._thread.start()

    def submit(self, edits: Mapping[str, Edit], metadata: Metadata | None = None) -> Future[int]:
        """The future has the version once it is durable. Until then the arrays must not change.

        May be called from any thread. An upsert that is cancelled while it waits is not written.
        """
        job = Job(edits, metadata, Future())
        with self._closing:
            if self._closed:
                raise StoreError("the upsert writer is closed")
            self._jobs.put(job)
        return job.version

    def close(self) -> None:
        """Commits what was submitted, and abandons a compaction that is under way."""
        with self._closing:
            self._closed = True
            self._jobs.put(None)
        self._thread.join()
        self._maintenance.stop()

    def _run(self) -> None:
        while self._commit_waiting():
            pass

    def _commit_waiting(self) -> bool:
        waiting = [self._jobs.get()]
        waiting += [self._jobs.get() for _ in range(self._jobs.qsize())]
        jobs = [job for job in waiting if job and job.version.set_running_or_notify_cancel()]
        commit_jobs(self._store, jobs, self._maintenance)
        return all(waiting)


def commit_jobs(store: Store, jobs: Sequence[Job], maintenance: Maintenance) -> None:
    """Settles every job's future. A bad job fails alone, and the rest become one version."""
    try:
        before = store.state(store.head())
        accepted = _encode(jobs, before)
        if not accepted:
            return
        with transaction(store) as commit:
            if commit.state.manifest.version != before.manifest.version:
                # A table may have been replaced while the rows were being quantized for it.
                accepted = _encode([job for job, _ in accepted], commit.state)
                if not accepted:
                    return
            header = commit.commit_upsert(*_combine(accepted))
    except Exception as error:
        for job in jobs:
            if not job.version.done():
                job.version.set_exception(error)
        return
    for job, _ in accepted:
        job.version.set_result(header.version)
    maintenance.start_if_due(commit.state.manifest, header)


def _encode(jobs: Sequence[Job], state: State) -> list[tuple[Job, dict[str, Change]]]:
    accepted = []
    for job in jobs:
        try:
            check_metadata(job.metadata)
            accepted.append((job, encode_edits(job.edits, state)))
        except Exception as error:
            job.version.set_exception(error)
    return accepted


def _combine(
    accepted: list[tuple[Job, dict[str, Change]]],
) -> tuple[dict[str, Change], list[Metadata]]:
    by_table = defaultdict(list)
    for _, changes in accepted:
        for name, change in changes.items():
            by_table[name].append(change)
    distinct = {tuple(job.metadata.items()): None for job, _ in accepted if job.metadata}
    merged = {name: last_wins(changes) for name, changes in by_table.items()}
    return merged, [dict(items) for items in distinct]
