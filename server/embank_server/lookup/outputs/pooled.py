"""Sums, means and maxima: a request's features side by side in one tensor, a row a sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from embank.v1 import lookup_pb2 as pb
from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.ops.pooling import pool_bags
from embank_kernels.pooling import PoolColumns, PooledFeature, PoolLayout
from embank_kernels.records import Span
from embank_server.engine.tables.catalog import TableShape
from embank_server.lookup.features import Feature
from embank_server.lookup.outputs.coded import close_sinks, open_sinks, reply_format
from embank_server.lookup.outputs.output import Source
from embank_server.lookup.protobuf.template import nested, tensor
from embank_server.lookup.rebatch import bounds_of
from embank_server.lookup.records import OutputKind, Part, PlanRecord, Work
from embank_server.lookup.rules import size

_FLOAT32 = np.dtype(np.float32)
_HEADER_FIELDS = {
    Part.SCALES: pb.Pooled.SCALES_FIELD_NUMBER,
    Part.BIASES: pb.Pooled.BIASES_FIELD_NUMBER,
}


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
        self.widths, format = tuple(source.shape.dim for source in sources), reply_format(dtype)
        first.options.reply_format = format.number
        first.options.row_bytes[Part.VALUES] = layout.total_dim * dtype.itemsize
        for source in sources:
            source.options.kind = OutputKind.POOLED
        self.field = pb.LookupResponse.POOLED_FIELD_NUMBER
        if first.feature.shared:
            self.field = pb.LookupResponse.SHARED_POOLED_FIELD_NUMBER
        columns = pb.Pooled(column_offsets=layout.column_offsets).SerializeToString()
        slot, widths = first.per_bag(Part.VALUES), [(s.position, s.shape.dim) for s in sources]
        values = tensor(pb.Pooled.VALUES_FIELD_NUMBER, dtype, slot, [layout.total_dim], widths)
        for part, field in list(_HEADER_FIELDS.items())[: format.header_values]:
            first.options.row_bytes[part] = 4 * len(sources)
            one_each = [(source.position, 1) for source in sources]
            values += tensor(field, _FLOAT32, first.per_bag(part), [len(sources)], one_each)
        self.template = nested(self.field, [columns, *values])


def _pooled(feature: Feature, shape: TableShape) -> PooledFeature:
    mean, maximum = feature.output == "mean", feature.output == "max"
    return PooledFeature(shape.format, shape.dim, mean, feature.weighted, maximum)


@EntryPoint
def pool(work: Work, plan: PlanRecord) -> None:
    if len(plan.pooled):
        _pool_together(work, plan, plan.order, plan.pooled)
    if len(plan.shared_pooled):
        _pool_together(work, plan, plan.order[plan.per_sample_features :], plan.shared_pooled)


@routine
def _pool_together(
    work: Work, plan: PlanRecord, positions: Span[int], columns: Span[PoolColumns]
) -> None:
    """Pools as many of the features at these positions as there are `columns`."""
    first = positions[0]
    feature, targets, bag = plan.features[first], work.targets, 0
    row_bytes = feature.row_bytes[Part.VALUES]
    for request in work.members[: work.member_count]:
        tally = request.tallies[first]
        for row in range(size(tally.bags)):
            targets[bag] = tally.parts[Part.VALUES] + row * row_bytes
            bag += 1
    if plan.is_coded:
        open_sinks(work, feature, first)
    work.past_fp16 |= pool_bags(
        addresses=work.addresses,
        offsets=bounds_of(work, feature),
        weights=work.weights,
        features=columns,
        batch=bag,
        dtype=feature.reply_format,
        targets=targets,
        out=0,
        coder=work.coder,
    )
    if plan.is_coded:
        close_sinks(work, positions)
