"""Each query's best rows so far, as a heap that has the worst of them on top.

This is where a row must be its id's at the scan's version, not excluded, and `within`. A scan
knows nothing of that, so upserts and exclusions cost it nothing.
"""

import numpy as np

from embank_kernels.backend import L2
from embank_kernels.bounds import bar_of
from embank_kernels.cpu.entry import Address, EntryPoint, Int64s, subroutine
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.memory import load_int32, store_float
from embank_kernels.cpu.records import STACK_LENGTH, spanner, stack_ints, viewer
from embank_kernels.records import Float32, Span
from embank_server.engine.tables.addressing import find_addresses
from embank_server.engine.tables.descriptors import MISSING, Descriptor
from embank_server.lookup.outputs.ranking import order_of
from embank_server.lookup.raw_memory import store_int32
from embank_server.search.records import Place, Query, Scan
from embank_server.search.rows import address_at, id_at

VACANT = 1 << 32  # The order of a place that no row has taken.
_descriptor_at, floats_at = viewer(Descriptor), spanner(Float32)


def new_places(count: int) -> Span[Place]:
    places = Span.zeros(Place, count)
    places.array["order"] = VACANT
    return places


@subroutine
def shortlist_of(query: Query, places: Span[Place]) -> Span[Place]:
    return places[query.first_place : query.first_place + query.top_k]


@EntryPoint
def consider(
    scan: Scan,
    query: Query,
    places: Span[Place],
    ids: Span[int],
    addresses: Span[int],
    scores: Span[Float32],
) -> None:
    """Offers scored rows to a query's shortlist."""
    heap, at = shortlist_of(query, places), 0
    kept, kept_ids, current, allowed = stack_ints(), stack_ints(), stack_ints(), stack_ints()
    while at < len(ids):
        count = 0
        while at < len(ids) and count < STACK_LENGTH:
            order = order_of(load_int32(scores[at:].address), query.metric == L2)
            if _is_before(order, ids[at], heap[0]) and not _has(query.excluded, ids[at]):
                kept[count], kept_ids[count], allowed[count] = at, ids[at], 0
                current[count], count = addresses[at], count + 1
            at += 1
        if scan.table.updates.slots:
            find_addresses(scan.table, scan.version, kept_ids[:count], current)
        if query.within:
            find_addresses(_descriptor_at(query.within), scan.version, kept_ids[:count], allowed)
        for number, i in enumerate(kept[:count]):
            if current[number] == addresses[i] and allowed[number] != MISSING:
                order = order_of(load_int32(scores[i:].address), query.metric == L2)
                _offer(heap, order, ids[i], np.float64(scores[i]))


@subroutine
def raise_bar(scan: Scan, number: int, places: Span[Place]) -> None:
    """Threads may race, since the bar of any one of their shortlists holds for all."""
    probe, worst = scan.probes[number], places[scan.queries[number].first_place]
    if worst.order != VACANT and bar_of(probe, worst.score) > probe.bar:
        probe.bar = bar_of(probe, worst.score)


@EntryPoint
def rank_by_id(scan: Scan, query: Query, places: Span[Place]) -> None:
    """For a query against which every row scores 0, so that no bound could tell them apart."""
    worst, one = places[query.first_place], stack_ints()
    one[2] = 0
    for stretch in scan.stretches:
        for row in range(stretch.count):
            one[0] = id_at(stretch, row)
            if _is_before(0, one[0], worst):
                one[1] = address_at(stretch, row, scan.table.stride)
                consider(scan, query, places, one[0:1], one[1:2], floats_at(one[2:].address, 1))
            elif not stretch.ids:  # The rest have higher ids.
                break


@EntryPoint
def merge(queries: Span[Query], places: Span[Place], others: Span[Place]) -> None:
    for query in queries:
        for place in shortlist_of(query, others):
            _offer(shortlist_of(query, places), place.order, place.id, place.score)


@EntryPoint
def collect(
    queries: Span[Query], places: Span[Place], lengths: Address, ids: Int64s, scores: Address
) -> None:
    """Empties the shortlists into the arrays of a `Found`, each with its best row first."""
    first = 0
    for number, query in enumerate(queries):
        heap, length = shortlist_of(query, places), 0
        for last in range(len(heap) - 1, -1, -1):
            if heap[0].order != VACANT:
                ids[first + last], length = heap[0].id, length + 1
                store_float(scores + 4 * (first + last), np.float32(heap[0].score))
            _replace_top(heap[: max(last, 1)], heap[last].order, heap[last].id, heap[last].score)
        store_int32(lengths + 4 * number, length)
        first += length


@subroutine
def _is_before(order: int, id: int, other: Place) -> bool:
    return (order < other.order) | ((order == other.order) & (id < other.id))


@subroutine
def _has(ascending: Span[int], id: int) -> bool:
    first, count = 0, len(ascending)
    while count > 1:
        half = count // 2
        first, count = first + half * (ascending[first + half] <= id), count - half
    return count == 1 and ascending[first] == id


@routine
def _offer(heap: Span[Place], order: int, id: int, score: float) -> None:
    if _is_before(order, id, heap[0]):
        _replace_top(heap, order, id, score)


@routine
def _replace_top(heap: Span[Place], order: int, id: int, score: float) -> None:
    at, child = 0, 1
    while child < len(heap):
        child += _is_before(heap[child].order, heap[child].id, heap[min(child + 1, len(heap) - 1)])
        if not _is_before(order, id, heap[child]):
            break
        heap[at] = heap[child]
        at, child = child, 2 * child + 1
    heap[at].order, heap[at].id, heap[at].score = order, id, score
