"""What a scan is given, and what its kernels pass to each other."""

from typing import Annotated

from embank_kernels.bounds import Probe
from embank_kernels.records import Inline, Record, Span
from embank_server.engine.tables.descriptors import Descriptor


class Stretch(Record):
    """Rows to scan. The scan numbers the rows of all its stretches through.

    Partition 1 of the 4 of a dense table has `address`, `first_id` 1 and `id_step` 4. A table's
    upserted rows have `addresses` and `ids`.
    """

    first: int
    count: int
    address: int  # Of the first row, if they lie end to end, ...
    addresses: int  # ... or else of an int64 for each.
    ids: int  # The address of an int64 for each, ...
    first_id: int  # ... unless they are evenly spaced.
    id_step: int


class Query(Record):
    vector: int  # The address of its fp32 values.
    metric: int
    excluded: Span[int]  # Ascending.
    within: int  # The address of a Descriptor, or 0.
    top_k: int
    first_place: int  # Where its shortlist starts among all of the scan's.


class Place(Record):
    """One row of a shortlist. The lowest `order` is the best, and then the lowest id."""

    order: int
    id: int
    score: float


class Scan(Record):
    """One reading of one table. Only `is_stopped`, `next_row` and the bars change."""

    table: Descriptor
    version: int
    stretches: Span[Stretch]  # They may have rows that are no longer their id's, or not yet.
    rows: int
    queries: Span[Query]
    probes: Span[Probe]
    is_stopped: bool  # Its callers have gone.
    next_row: Annotated[Span[int], Inline(1)]  # The first that no thread has taken.
