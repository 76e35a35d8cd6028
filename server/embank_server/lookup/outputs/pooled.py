"""Sums, means and maxima: a request's features side by side in one tensor, a row a sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from embank.v1 import lookup_pb2 as pb
from embank_kernels.cpu.arrays import plain_format
from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.ops.pooling import pool_bags
from embank_kernels.pooling import PoolColumns, PooledFeature, PoolLayout
from embank_kernels.records import Span
from embank_server.engine.tables.catalog import TableShape
from embank_server.lookup.features import Feature
from embank_server.lookup.outputs.output import Source
from embank_server.lookup.protobuf.template import nested, tensor
from embank_server.lookup.rebatch import bounds_of
from embank_server.lookup.records import OutputKind, Part, PlanRecord, Work
from embank_server.lookup.rules import size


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
        self.source = first = sources[0]  # The tensor goes by its first feature.
        self.layout = layout = PoolLayout([_pooled(each.feature, each.shape) for each in sources])
        first.options.reply_format = plain_format("dtype", np.empty(0, dtype)).number
        first.options.row_bytes[Part.VALUES] = layout.total_dim * dtype.itemsize
        for source in sources:
            source.options.kind = OutputKind.POOLED
        self.field = pb.LookupResponse.POOLED_FIELD_NUMBER
        if first.feature.shared:
            self.field = pb.LookupResponse.SHARED_POOLED_FIELD_NUMBER
        columns = pb.Pooled(column_offsets=layout.column_offsets).SerializeToString()
        slot, widths = first.per_bag(Part.VALUES), [(s.position, s.shape.dim) for s in sources]
        values = tensor(pb.Pooled.VALUES_FIELD_NUMBER, dtype, slot, [layout.total_dim], widths)
        self.template = nested(self.field, [columns, *values])


def _pooled(feature: Feature, shape: TableShape) -> PooledFeature:
    mean, maximum = feature.output == "mean", feature.output == "max"
    return PooledFeature(shape.format, shape.dim, mean, feature.weighted, maximum)


@EntryPoint
def pool(work: Work, plan: PlanRecord) -> None:
    if len(plan.pooled):
        _pool_together(work, plan, plan.order[0], plan.pooled)
    if len(plan.shared_pooled):
        _pool_together(work, plan, plan.order[plan.per_sample_features], plan.shared_pooled)


@routine
def _pool_together(work: Work, plan: PlanRecord, first: int, columns: Span[PoolColumns]) -> None:
    """Pools the feature at position `first`, and those that follow it in the batch."""
    feature, targets, bag = plan.features[first], work.targets, 0
    row_bytes = feature.row_bytes[Part.VALUES]
    for request in work.members[: work.member_count]:
        tally = request.tallies[first]
        for row in range(size(tally.bags)):
            targets[bag] = tally.parts[Part.VALUES] + row * row_bytes
            bag += 1
    pool_bags(
        addresses=work.addresses,
        offsets=bounds_of(work, feature),
        weights=work.weights,
        features=columns,
        batch=bag,
        dtype=feature.reply_format,
        targets=targets,
        out=0,
    )
