"""One scan: gathers the queries of some jobs, has the device read the table, and hands each job
its results."""

from collections.abc import Sequence
from ctypes import addressof
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from embank_kernels.backend import L2
from embank_kernels.formats import RowFormat
from embank_kernels.records import Span
from embank_server.engine.tables.table import LoadedTable
from embank_server.search.jobs import Job
from embank_server.search.messages import Found
from embank_server.search.records import Place, Query, Scan
from embank_server.search.rows import Rows, all_rows, rows_within
from embank_server.search.shortlists import VACANT, new_places, rank_by_id, sort


class Scanner(Protocol):
    """The part of a scan that differs by device."""

    most_queries: int

    def locate(self, table: LoadedTable) -> tuple[int, Any]:
        """The address of its base's first row, and what keeps it there."""

    def scan(
        self,
        scan: Scan,
        rows: Rows,
        format: RowFormat,
        vectors: NDArray[np.float32],
        places: Span[Place],
    ) -> None:
        """Fills the shortlist of each of `scan.queries`, whose values are `vectors`."""


class Part(NamedTuple):
    """A job that has been started, and how many of its next queries a scan takes."""

    job: Job
    queries: int


def run_scan(scanner: Scanner, scan: Scan, parts: Sequence[Part]) -> None:
    """The jobs have one target. If the scan is stopped, what they get is of no use."""
    snapshot, table, only_within = parts[0].job.target
    descriptor, scan.version = table.descriptor(), snapshot.version
    descriptor.base, _keeping = scanner.locate(table)
    if only_within is None:
        rows = all_rows(table, descriptor.base)
    else:
        rows = rows_within(descriptor, only_within, snapshot.version)
    scan.table, scan.stretches, scan.rows = descriptor, rows.stretches, rows.total

    withins = [job.within and not only_within and job.within.descriptor() for job, _ in parts]
    queries, vectors = _queries_of(parts, withins, rows.total)
    terms = queries.array
    places = new_places(int(terms["top_k"].sum()))
    is_scanned = vectors.any(axis=1) | (terms["metric"] == L2)
    for number in np.flatnonzero(~is_scanned).tolist():
        if not scan.is_stopped:
            rank_by_id(scan, queries[number], places)
    if rows.total and is_scanned.any():
        scan.queries = Span(terms[is_scanned], Query)
        scanner.scan(scan, rows, table.entry.format, vectors[is_scanned], places)

    sort(queries, places)
    first = 0
    for job, count in parts:
        top_k = min(job.top_k, max(rows.total, 1))
        own = places.array[first : first + count * top_k].reshape(count, top_k)
        is_taken = own["order"] != VACANT
        ids, scores = own["id"][is_taken], own["score"][is_taken].astype(np.float32)
        job.add(Found(is_taken.sum(axis=1, dtype=np.int32), ids, scores))
        first += own.size


def _queries_of(
    parts: Sequence[Part], withins: Sequence[Any], rows: int
) -> tuple[Span[Query], NDArray[np.float32]]:
    queries, pieces, first = Span.zeros(Query, sum(count for _, count in parts)), [], 0
    terms = queries.array
    for (job, count), within in zip(parts, withins, strict=True):
        done = len(job.vectors) - job.queries_left
        own, taken = terms[first : first + count], slice(done, done + count)
        own["metric"], own["top_k"] = job.metric, min(job.top_k, max(rows, 1))
        if within:
            own["within"] = addressof(within)
        if len(job.exclusions):
            own["excluded"]["address"] = (
                job.exclusions.ctypes.data + 8 * job.first_exclusions[taken]
            )
            own["excluded"]["length"] = job.request.exclusion_lengths[taken]
        pieces.append(job.vectors[taken])
        first += count
    vectors = np.concatenate(pieces)
    terms["vector"] = vectors.ctypes.data + vectors[:1].nbytes * np.arange(len(vectors))
    terms["first_place"] = terms["top_k"].cumsum() - terms["top_k"]
    return queries, vectors
