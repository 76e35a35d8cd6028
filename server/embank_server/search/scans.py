"""One scan: gathers the queries of some jobs, has the device read the table, and hands each job
its results."""

from collections.abc import Sequence
from ctypes import addressof
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from embank_kernels.backend import L2
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.formats import RowFormat
from embank_kernels.records import Span
from embank_server.engine.tables.table import LoadedTable
from embank_server.search.jobs import Job
from embank_server.search.messages import Found
from embank_server.search.records import Place, Query, Scan
from embank_server.search.rows import Rows, all_rows, rows_within
from embank_server.search.shortlists import collect, new_places, rank_by_id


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
    places = new_places(total := _lay_out(queries, vectors, table.entry.dim))
    scan.queries, scanned = queries, vectors
    if not (is_scanned := vectors.any(axis=1) | (queries.array["metric"] == L2)).all():
        for number in np.flatnonzero(~is_scanned).tolist():
            if not scan.is_stopped:
                rank_by_id(scan, queries[number], places)
        scan.queries, scanned = Span(queries.array[is_scanned], Query), vectors[is_scanned]
    if rows.total and len(scanned):
        scanner.scan(scan, rows, table.entry.format, scanned, places)

    found = Found(np.empty(len(queries), "i4"), np.empty(total, "i8"), np.empty(total, "f4"))
    collect(queries, places, *found)
    first = start = 0
    for job, count in parts:
        lengths = found.lengths[first : first + count]
        end = start + sum(lengths.tolist())
        job.add(Found(lengths, found.ids[start:end], found.scores[start:end]))
        first, start = first + count, end


def _queries_of(
    parts: Sequence[Part], withins: Sequence[Any], rows: int
) -> tuple[Span[Query], NDArray[np.float32]]:
    records, pieces = [], []
    for (job, count), within in zip(parts, withins, strict=True):
        done = len(job.vectors) - job.queries_left
        pieces.append(job.vectors[done : done + count])
        query = Query(metric=job.metric, top_k=min(job.top_k, max(rows, 1)))
        query.within = addressof(within) if within else 0
        records += [query] * count
    queries, first = Span.of(Query, records), 0
    for job, count in parts:
        if len(job.exclusions):
            done, own = (
                len(job.vectors) - job.queries_left,
                queries.array["excluded"][first:][:count],
            )
            own["address"] = job.exclusion_addresses[done : done + count]
            own["length"] = job.request.exclusion_lengths[done : done + count]
        first += count
    return queries, np.concatenate(pieces)


@EntryPoint
def _lay_out(queries: Span[Query], vectors: Address, dim: int) -> int:
    """Gives each query its vector and its places, and returns how many those are."""
    places = 0
    for number, query in enumerate(queries):
        query.vector, query.first_place = vectors + 4 * dim * number, places
        places += query.top_k
    return places
