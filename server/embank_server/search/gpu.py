"""A scan on a GPU. The device finds each query's highest bounds, and the host judges those rows.

If that leaves a shortlist's bar at or below the lowest of those bounds, as when many were excluded
or tie, the device scans again for the next ones down.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from embank_kernels import bounds, gpu
from embank_kernels.backend import METRICS
from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.formats import RowFormat
from embank_kernels.gpu.launching.calls import Call
from embank_kernels.gpu.launching.jit import programs_for
from embank_kernels.records import Float32, Span
from embank_server.engine.devices.cuda.device import CudaDevice
from embank_server.engine.devices.device import Device
from embank_server.engine.tables.table import Int64s, LoadedTable
from embank_server.search import gpu_kernel
from embank_server.search.gpu_kernel import COLUMNS, NO_KEY, PEAK, ROWS, TERMS, TILES
from embank_server.search.records import Place, Scan
from embank_server.search.rows import Rows, address_at, id_at
from embank_server.search.shortlists import consider, raise_bar

_MOST_KEPT = 1 << 14  # The keys of one query that the host judges at once.
# A query has room for this many times the keys that it keeps. A slab of rows that is _GROWTH times
# those before it adds about _GROWTH times that many, unless later rows are better.
_ROOM, _GROWTH = 32, 12
_KEYS_BYTES = 32 << 20
# A lookup's kernel waits for the launch that is under way, so each reads for about 0.1 ms.
_LAUNCH_BYTES, _HOST_LAUNCH_BYTES = 256 << 20, 4 << 20


class _Table(NamedTuple):
    """The table of a scan, as the device reads it."""

    scan: Scan
    format: RowFormat
    dim: int
    base_rows: int
    listed: torch.Tensor
    launch_bytes: int


class _Queries(NamedTuple):
    """Some of a scan's queries, all of one metric."""

    numbers: Int64s
    metric: int
    rounded: NDArray[np.float16]
    floors: Int64s
    ceilings: Int64s


class GpuScanner:
    most_queries = 256

    def __init__(self, device: Device) -> None:
        assert isinstance(device, CudaDevice)
        self._device = device

    def locate(self, table: LoadedTable) -> tuple[int, Any]:
        location = self._device.bases.directory.locations[table.base.address]
        return location.rows.address, location.rows

    def scan(
        self,
        scan: Scan,
        rows: Rows,
        format: RowFormat,
        vectors: NDArray[np.float32],
        places: Span[Place],
    ) -> None:
        (count, dim), asked = vectors.shape, scan.queries.array
        error = gpu_kernel.extra_error(format, dim)
        pitch = programs_for(dim, COLUMNS.value) * COLUMNS.value
        scan.probes, wholes = bounds.make_probes(
            vectors, asked["metric"], format, pitch, PEAK, error
        )
        rounded = wholes.astype(np.float16)
        on_host = self._device.bases.directory.on_host.values()
        is_on_host = any(each.rows.address == scan.table.base for each in on_host)
        with self._device.streams.use() as stream:
            listed = _upload(rows.listed, beside=stream.memory)
        launch_bytes = _HOST_LAUNCH_BYTES if is_on_host else _LAUNCH_BYTES
        table = _Table(scan, format, dim, rows.total - len(listed), listed, launch_bytes)

        kept = int((asked["top_k"] * 5 // 4 + asked["excluded"]["length"]).max()) + 16
        left, ceilings = np.arange(count), np.full(count, -NO_KEY - 1)
        while len(left) and not scan.is_stopped:
            kept, floors = min(kept, _MOST_KEPT, rows.total + 1), _floors(scan)
            together = max(_KEYS_BYTES // (8 * _ROOM * kept), 1)
            for metric in np.unique(asked["metric"][left]).tolist():
                alike = left[asked["metric"][left] == metric]
                for own in np.split(alike, range(together, len(alike), together)):
                    queries = _Queries(own, metric, rounded[own], floors[own], ceilings[own])
                    keys = self._highest_keys(table, queries, kept)
                    self._judge(table, queries, keys, vectors[own], places)
                    ceilings[own] = keys[:, -1]
            left, kept = left[ceilings[left] > _floors(scan)[left]], 8 * kept

    def _highest_keys(self, table: _Table, queries: _Queries, kept: int) -> Int64s:
        """[queries, kept], the highest first, and filled up with NO_KEY."""
        scan, count, beside = table.scan, len(queries.numbers), table.listed
        probes, room = scan.probes.array[queries.numbers], min(_ROOM * kept, kept + scan.rows)
        terms = np.stack([probes[name] for name in TERMS], axis=1).astype(np.float32)
        with self._device.streams.use():
            given = queries.rounded, terms, queries.floors, queries.ceilings
            factors, own_terms, floors, ceilings = (_upload(each, beside) for each in given)
            keys = beside.new_full((count, room), NO_KEY)
            counts = beside.new_empty(count, dtype=torch.int32)
            first, size, best = 0, room - kept, keys[:, :kept].clone()
        while first < scan.rows and not scan.is_stopped:
            end = min(first + size, scan.rows)
            with self._device.streams.use():  # The watchdog sees each slab end.
                keys.fill_(NO_KEY)[:, :kept] = best
                counts.fill_(kept)
                tensors = factors, count, own_terms, floors, ceilings, counts, keys, room
                launch_scan(table, range(first, end), queries.metric, count, tensors)
                highest = keys.topk(kept).values
                if int(counts.max()) > room:
                    size = max(size // 8, room - kept)
                    continue
                best, floors = highest, torch.maximum(floors, highest[:, -1])
                first, size = end, max(min(16 * size, _GROWTH * end), room - kept)
        return best.cpu().numpy()

    def _judge(
        self,
        table: _Table,
        queries: _Queries,
        keys: Int64s,
        vectors: NDArray[np.float32],
        places: Span[Place],
    ) -> None:
        is_row, scan, beside = keys != NO_KEY, table.scan, table.listed
        ids, offsets = gpu_kernel.rows_of(keys[is_row]), np.r_[0, is_row.sum(axis=1).cumsum()]
        if not len(ids):
            return
        addresses = np.empty_like(ids)
        _locate(scan, Span(ids), Span(addresses))
        with self._device.streams.use():
            scores = beside.new_empty(len(ids), dtype=torch.float32)
            given = [_upload(each, beside) for each in (addresses, offsets, vectors)]
            gpu.score(given[0], given[1], given[2], table.format, METRICS[queries.metric], scores)
            values: Span[float] = Span(scores.cpu().numpy())
        _consider_all(
            scan, Span(queries.numbers), places, Span(offsets), Span(ids), Span(addresses), values
        )


def _upload(array: NDArray[Any], beside: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(array).to(beside.device, copy=True)


def _floors(scan: Scan) -> Int64s:
    return gpu_kernel.key_below(scan.probes.array["bar"])


def launch_scan(table: _Table, rows: range, metric: int, count: int, rest: tuple[Any, ...]) -> None:
    """`rest` are the kernel's parameters from `queries` on."""
    call, stride, tile = Call(table.listed), table.scan.table.stride, TILES[count > TILES[0]]
    tiles = programs_for(count, tile)
    each = max(table.launch_bytes // (stride * tiles), ROWS.value)
    source = table.scan.table.base, table.base_rows, table.listed, stride
    for first in rows[::each]:
        end = min(first + each, rows.stop)
        programs = programs_for(end - first, ROWS.value) * tiles
        given: tuple[Any, ...] = *source, first, end, table.dim, metric, *rest
        call.launch(gpu_kernel.scan_rows, programs, *given, variant=(table.format.name, tile))
    call.run()


@EntryPoint
def _locate(scan: Scan, rows: Span[int], addresses: Span[int]) -> None:
    """Puts each row's id in the place of its number. A GPU's base is in one piece."""
    last = scan.stretches[len(scan.stretches) - 1]
    for i, row in enumerate(rows):
        stretch = last if row >= last.first else scan.stretches[0]
        addresses[i] = address_at(stretch, row - stretch.first, scan.table.stride)
        rows[i] = id_at(stretch, row - stretch.first)


@EntryPoint
def _consider_all(
    scan: Scan,
    numbers: Span[int],
    places: Span[Place],
    offsets: Span[int],
    ids: Span[int],
    addresses: Span[int],
    scores: Span[Float32],
) -> None:
    for at, number in enumerate(numbers):
        first, end, query = offsets[at], offsets[at + 1], scan.queries[number]
        consider(scan, query, places, ids[first:end], addresses[first:end], scores[first:end])
        raise_bar(scan, number, places)
