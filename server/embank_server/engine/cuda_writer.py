"""Runs a batch's lookups on a GPU in one trip, and copies their rows into the replies."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank_kernels.backend import Metric
from embank_kernels.cpu.arrays import DTYPES
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.formats import RowFormat
from embank_kernels.pooling import PoolLayout
from embank_server.engine.addressing import Vector
from embank_server.engine.device import Int64s, Kernels, Launch
from embank_server.engine.raw_memory import copy

_UINT8, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)


class CudaWriter:
    def __init__(self, run: Callable[[Sequence[Launch]], list[list[NDArray[Any]]]]) -> None:
        self._run = run
        self._launches: list[Launch] = []
        self._runs: list[tuple[Int64s, Int64s]] = []  # Bounds, and each output's targets.

    def pool_to(
        self,
        addresses: Int64s,
        offsets: Int64s,
        weights: NDArray[np.float32] | None,
        layout: PoolLayout,
        dtype: RowFormat,
        targets: Int64s,
    ) -> None:
        def pool(kernels: Kernels, addresses: Any, offsets: Any, weights: Any, out: Any) -> None:
            kernels.pool(addresses, offsets, weights, layout, out)

        offsets = offsets[: len(layout.features) * len(targets) + 1]
        ids = slice(offsets[0], offsets[-1])
        inputs = addresses[ids], offsets - offsets[0], None if weights is None else weights[ids]
        output = (len(targets), layout.total_dim), DTYPES[dtype.name]
        self._add(Launch(pool, inputs, [output]), np.arange(len(targets) + 1), targets[:, None])

    def gather_to(
        self,
        addresses: Int64s,
        format: RowFormat,
        dim: int,
        dtype: RowFormat,
        bounds: Int64s,
        targets: Int64s,
    ) -> None:
        def gather(kernels: Kernels, addresses: Any, out: Any) -> None:
            kernels.gather(addresses, format, out)

        own = addresses[bounds[0] : bounds[-1]]
        output = (len(own), dim), DTYPES[dtype.name]
        self._add(Launch(gather, [own], [output]), bounds, targets[:, None])

    def gather_codes_to(
        self, addresses: Int64s, format: RowFormat, dim: int, bounds: Int64s, targets: Int64s
    ) -> None:
        def gather(kernels: Kernels, addresses: Any, *outputs: Any) -> None:
            kernels.gather_codes(addresses, format, *outputs)

        own = addresses[bounds[0] : bounds[-1]]
        codes, column = ((len(own), format.code_bytes(dim)), _UINT8), ((len(own),), _FLOAT32)
        self._add(Launch(gather, [own], [codes, column, column]), bounds, targets)

    def score_to(
        self,
        addresses: Int64s,
        format: RowFormat,
        dim: int,
        metric: Metric,
        bounds: Int64s,
        queries: Int64s,
        scores: NDArray[np.float32],
    ) -> None:
        def score(kernels: Kernels, addresses: Any, offsets: Any, queries: Any, out: Any) -> None:
            kernels.score(addresses, offsets, queries, format, metric, out)

        self.finish()  # Pooled queries take a trip of their own.
        vectors = np.empty((len(queries), dim), np.float32)
        _collect(vectors, 4 * dim, queries)
        own = addresses[bounds[0] : bounds[-1]]
        launch = Launch(score, [own, bounds - bounds[0], vectors], [((len(own),), _FLOAT32)])
        self._add(launch, bounds[[0, -1]], np.array([[scores.ctypes.data + 4 * bounds[0]]]))

    def then(self, call: Callable[[], object]) -> None:
        self.finish()
        call()

    def finish(self) -> None:
        if not self._launches:
            return
        for outputs, (bounds, targets) in zip(self._run(self._launches), self._runs, strict=True):
            for output, own_targets in zip(outputs, targets, strict=True):
                if len(output):
                    _scatter(output, output[:1].nbytes, bounds, own_targets)
        self._launches, self._runs = [], []

    def _add(self, launch: Launch, bounds: Int64s, targets: Int64s) -> None:
        self._launches.append(launch)
        self._runs.append((bounds - bounds[0], targets.T.copy()))


@EntryPoint
def _collect(rows: Address, row_bytes: int, sources: Vector) -> None:
    for row in range(len(sources)):
        copy(rows + row * row_bytes, sources[row], row_bytes)


@EntryPoint
def _scatter(rows: Address, row_bytes: int, bounds: Vector, targets: Vector) -> None:
    for run in range(len(targets)):
        if targets[run]:
            size = (bounds[run + 1] - bounds[run]) * row_bytes
            copy(targets[run], rows + bounds[run] * row_bytes, size)
