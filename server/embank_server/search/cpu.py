"""A scan on the CPU. Its threads take slices of the table in turn, each into its own shortlists."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.memory import instruction
from embank_kernels.cpu.ops import scanning
from embank_kernels.cpu.ops.scanning import (
    AHEAD,
    ROWS,
    TOGETHER,
    Layout,
    Sieve,
    multiply,
    passing,
    unpack,
)
from embank_kernels.cpu.ops.scoring import score_bags
from embank_kernels.cpu.records import stack_ints
from embank_kernels.cpu.vectors.values import LANES
from embank_kernels.formats import RowFormat
from embank_kernels.records import Inline, Record, Span
from embank_server.engine.tables.table import LoadedTable
from embank_server.lookup.raw_memory import copy, now_ns
from embank_server.search.records import Place, Scan, Stretch
from embank_server.search.rows import Rows, address_at, id_at
from embank_server.search.shortlists import consider, floats_at, merge, new_places, raise_bar

_SLICE_ROWS, _PAGE_ROWS = 1 << 14, 1 << 9  # That a thread takes, and lists the addresses of.
_THREAD_BYTES = 1 << 21  # Less is not worth waking a thread for.
# A scan offers its core to other threads after about this many nanoseconds of work, unless they
# have had three quarters of its time.
_STINT_NS, _MOST_AWAY = 15_000, 3
_CANDIDATE_NS = 50
_INT64 = ir.IntType(64)


class _Waiting(Record):
    """The rows of one query that are yet to be scored, which is cheapest for LANES at once."""

    count: int
    ids: Annotated[Span[int], Inline(LANES)]
    addresses: Annotated[Span[int], Inline(LANES)]


class _Thread(Record):
    places: Span[Place]
    waiting: Span[_Waiting]
    addresses: Span[int]  # Of the rows of a page, and AHEAD more.
    stint_ns: int  # An estimate of its work since it last gave way.
    started_ns: int
    away_ns: int


class CpuScanner:
    most_queries = 64  # Beyond these, reading the table is a small part of the time.

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._others = ThreadPoolExecutor(max(threads - 1, 1), "embank-scan")

    def locate(self, table: LoadedTable) -> tuple[int, Any]:
        return table.base.address, None

    def scan(
        self,
        scan: Scan,
        rows: Rows,
        format: RowFormat,
        vectors: NDArray[np.float32],
        places: Span[Place],
    ) -> None:
        layout = scanning.layout_of(format, vectors, scan.queries.array["metric"])
        scan.probes = layout.probes

        def work(own: Span[Place]) -> Callable[[], None]:
            """Another thread then needs the GIL only to begin."""
            thread = _Thread(places=own, waiting=Span.zeros(_Waiting, len(vectors)))
            thread.addresses = Span.empty(int, _PAGE_ROWS + AHEAD)
            return partial(_scan, scan, layout, scanning.new_sieve(layout), thread)

        work_bytes = rows.total * scan.table.stride * (1 + len(vectors) // 8)
        count = min(self._threads - 1, work_bytes // _THREAD_BYTES, rows.total // _SLICE_ROWS)
        own_work, theirs = work(places), [new_places(len(places)) for _ in range(count)]
        others = {self._others.submit(work(each)): each for each in theirs}
        try:
            own_work()
        finally:
            started = [each for each in others if not each.cancel()]
            for each in started:
                each.result()
        for each in started:
            merge(scan.queries, places, others[each])


@instruction(types.int64, types.int64, types.int64)
def _fetch_and_add(builder: Any, address: Any, amount: Any) -> Any:
    pointer = builder.inttoptr(address, _INT64.as_pointer())
    return builder.atomic_rmw("add", pointer, amount, "monotonic")


@instruction(types.int64, types.int64)
def _lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, cgutils.true_bit)


@instruction(types.void)
def _yield_core(builder: Any) -> None:
    signature = ir.FunctionType(ir.IntType(32), [])
    builder.call(cgutils.get_or_insert_function(builder.module, signature, "sched_yield"), [])


@EntryPoint
def _scan(scan: Scan, layout: Layout, sieve: Sieve, thread: _Thread) -> None:
    thread.started_ns, number = now_ns(), 0
    while not scan.is_stopped:
        row = _fetch_and_add(scan.next_row.address, _SLICE_ROWS)
        if row >= scan.rows:
            break
        end = min(row + _SLICE_ROWS, scan.rows)
        while row < end:
            stretch = scan.stretches[number]
            count = min(_PAGE_ROWS, end - row, stretch.first + stretch.count - row)
            if count > 0:
                _scan_page(scan, layout, sieve, thread, stretch, row - stretch.first, count)
                row += count
            else:
                number += 1
    for number in range(len(scan.queries)):
        _score_waiting(scan, layout, thread, number)


@routine
def _scan_page(
    scan: Scan,
    layout: Layout,
    sieve: Sieve,
    thread: _Thread,
    stretch: Stretch,
    first: int,
    count: int,
) -> None:
    addresses, queries, stride = thread.addresses, len(scan.queries), scan.table.stride
    needed = (count + ROWS - 1) // ROWS * ROWS + AHEAD
    real, start = min(needed, stretch.count - first), address_at(stretch, first, stride)
    if stretch.addresses:
        copy(addresses.address, stretch.addresses + 8 * first, 8 * real)
    else:
        for i in range(real):
            addresses[i] = start + i * stride
    for i in range(real, needed):
        addresses[i] = start

    for at in range(0, count, ROWS):
        unpack(layout, sieve, addresses[at:].address)
        inside = -1 if count - at >= ROWS else (1 << count - at) - 1
        for query in range(queries):
            if query % TOGETHER == 0:
                multiply(layout, sieve, query, min(TOGETHER, queries - query))
            bits = passing(sieve, scan.probes[query], query % TOGETHER) & inside
            while bits:
                row, waiting = at + _lowest_bit(bits), thread.waiting[query]
                waiting.ids[waiting.count] = id_at(stretch, first + row)
                waiting.addresses[waiting.count] = addresses[row]
                waiting.count, bits = waiting.count + 1, bits & bits - 1
                if waiting.count == LANES:
                    _score_waiting(scan, layout, thread, query)
        thread.stint_ns += layout.planes * (queries + 8)
        _give_way(thread)


@routine
def _score_waiting(scan: Scan, layout: Layout, thread: _Thread, number: int) -> None:
    query, waiting, room = scan.queries[number], thread.waiting[number], stack_ints()
    count, scores = waiting.count, floats_at(room[3:].address, LANES)
    room[0], room[1], room[2] = 0, count, query.vector
    kind = layout.format, scan.table.stride, layout.dim, query.metric
    score_bags(waiting.addresses, room[0:2], room[2:3], 1, *kind, scores)
    consider(scan, query, thread.places, waiting.ids[:count], waiting.addresses, scores)
    raise_bar(scan, number, thread.places)
    waiting.count = 0
    thread.stint_ns += count * _CANDIDATE_NS
    _give_way(thread)


@routine
def _give_way(thread: _Thread) -> None:
    """A lookup that wakes on this core would otherwise wait for milliseconds. A low priority would
    do as much, but a busy machine would then starve the thread while it holds the GIL."""
    if thread.stint_ns > _STINT_NS:
        thread.stint_ns, now = 0, now_ns()
        if thread.away_ns <= _MOST_AWAY * (now - thread.started_ns - thread.away_ns):
            _yield_core()
            thread.away_ns += now_ns() - now
