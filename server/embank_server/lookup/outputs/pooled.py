"""Sums, means and maxima: a request's features side by side in one tensor, a row a sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank.v1 import lookup_pb2 as pb
from embank_kernels import cpu
from embank_kernels.cpu.arrays import plain_format
from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.pooling import PooledFeature, PoolLayout
from embank_server.engine.tables.addressing import Matrix, Vector
from embank_server.engine.tables.catalog import TableShape
from embank_server.lookup import workspace as ws
from embank_server.lookup.features import Feature
from embank_server.lookup.outputs.output import Source
from embank_server.lookup.protobuf import template as tp
from embank_server.lookup.workspace import Workspace


class Pooled:
    @staticmethod
    def problem(feature: Feature, shape: TableShape) -> str | None:
        if feature.side:
            return f"side {feature.side} applies to output padded, not to {feature.output}"
        if feature.weighted and feature.output == "max":
            return "weighted does not apply to output max"
        return f"quantized does not apply to output {feature.output}" if feature.quantized else None

    @classmethod
    def outputs(cls, sources: Sequence[Source], dtype: np.dtype[Any]) -> list["Pooled"]:
        return [cls(sources, dtype)]

    def __init__(self, sources: Sequence[Source], dtype: np.dtype[Any]) -> None:
        self.source = first = sources[0]
        self._dtype = plain_format("dtype", np.empty(0, dtype))
        self.layout = layout = PoolLayout([_pooled(*source[:2]) for source in sources])
        self._is_weighted = any(each.weighted for each in layout.features)
        self._row_bytes = layout.total_dim * dtype.itemsize
        self.field, rows = pb.LookupResponse.POOLED_FIELD_NUMBER, tp.SAMPLES
        if first.feature.shared:
            self.field, rows = pb.LookupResponse.SHARED_POOLED_FIELD_NUMBER, tp.ONE
        columns = pb.Pooled(column_offsets=layout.column_offsets).SerializeToString()
        values = pb.Pooled.VALUES_FIELD_NUMBER, dtype, rows, [layout.total_dim], first.position, 0
        self.pieces = tp.nested(self.field, [columns, *tp.tensor(*values)])

    def launch(self, work: Workspace, descriptors: NDArray[np.int64]) -> None:
        source = self.source
        first, bags = source.bags(work)
        targets, step = work.targets[:bags], source.tally_step
        _place.compiled(work.tallies, source.position, step, work.count, self._row_bytes, targets)
        weights = work.weights if self._is_weighted else None
        offsets = work.offsets[first:]
        cpu.pool_to(work.addresses, offsets, weights, self.layout, self._dtype, targets)


def _pooled(feature: Feature, shape: TableShape) -> PooledFeature:
    mean, maximum = feature.output == "mean", feature.output == "max"
    return PooledFeature(shape.format, shape.dim, mean, feature.weighted, maximum)


@EntryPoint
def _place(
    tallies: Matrix, feature: int, step: int, members: int, row_bytes: int, targets: Vector
) -> None:
    """Notes where in the replies each bag's row goes."""
    bag = 0
    for own in range(feature, members * step, step):
        for row in range(tallies[own + 1, ws.BAG] - tallies[own, ws.BAG]):
            targets[bag] = tallies[own, ws.PAYLOAD] + row * row_bytes
            bag += 1
