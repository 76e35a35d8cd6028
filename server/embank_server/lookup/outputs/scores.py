"""The score of each candidate against its sample's query: all of them in order, or the best.

The candidates are a schema's first feature. The queries are read where they lie: in the request,
or, if a second feature pools them, in the reply.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from embank.v1 import lookup_pb2 as pb
from embank_kernels.backend import L2, METRICS, ZERO_ROW
from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.memory import load_int32
from embank_kernels.cpu.ops.scoring import score_bags
from embank_kernels.records import Span
from embank_server.engine.tables.catalog import TableShape
from embank_server.errors import quoted
from embank_server.lookup.features import Feature
from embank_server.lookup.outputs.output import Source
from embank_server.lookup.outputs.ranking import rank
from embank_server.lookup.protobuf.template import nested, tensor
from embank_server.lookup.raw_memory import copy, store_int32
from embank_server.lookup.rebatch import bounds_of
from embank_server.lookup.records import Options, OutputKind, Part, PlanRecord, Policy, Work
from embank_server.lookup.rules import is_erased

_INT32, _INT64, _FLOAT32 = map(np.dtype, (np.int32, np.int64, np.float32))


class Scores:
    field = pb.LookupResponse.SCORES_FIELD_NUMBER

    @staticmethod
    def problem(feature: Feature, shape: TableShape) -> str | None:
        for option in "weighted", "shared", "max_length", "side", "quantized":
            if getattr(feature, option):
                return f"{option} does not apply to output {feature.output}"
        if feature.padding_id is not None:
            return f"padding_id does not apply to output {feature.output}"
        return "top_k is 0, and must be at least 1" if feature.top_k == 0 else None

    @staticmethod
    def schema_problem(
        features: Sequence[Feature], shapes: Sequence[TableShape], dtype: np.dtype[Any]
    ) -> str | None:
        """What is wrong with a schema that has this output."""
        candidates, *others = features
        output = "output " + next(each.output for each in features if each.is_scored)
        if len(others) > 1 or any(not each.is_pooled for each in others):
            return f"{output} must come first, and be followed by at most one pooled feature"
        if others and others[0].shared:
            return f"feature {quoted(others[0].name)}: shared does not apply to a query"
        if others and shapes[1].dim != shapes[0].dim:
            query = f"the query's table {quoted(others[0].table)} has dim {shapes[1].dim}"
            return f"{query}, but table {quoted(candidates.table)} has dim {shapes[0].dim}"
        return None if dtype == np.float32 else f"dtype {dtype} does not apply to {output}"

    @classmethod
    def outputs(cls, sources: Sequence[Source], dtype: np.dtype[Any]) -> list["Scores"]:
        return [cls(*sources)]

    def __init__(self, source: Source) -> None:
        self.source, feature, options = source, source.feature, source.options
        options.kind, options.top_k = OutputKind.SCORES, feature.top_k or 0
        options.metric = METRICS.index(feature.metric or "dot")
        tensors = tensor(pb.Scores.LENGTHS_FIELD_NUMBER, _INT32, source.per_bag(Part.LENGTHS))
        tensors += tensor(pb.Scores.VALUES_FIELD_NUMBER, _FLOAT32, source.per_row(Part.VALUES))
        if feature.top_k or feature.missing == "skip":
            tensors += tensor(pb.Scores.IDS_FIELD_NUMBER, _INT64, source.per_row(Part.SCORED_IDS))
        self.template = nested(self.field, tensors)


@EntryPoint
def score(work: Work, plan: PlanRecord) -> None:
    feature, queries, bag = plan.features[0], work.targets, 0
    for request in work.members[: work.member_count]:
        first = request.queries.address if plan.query_dim else request.tallies[1].parts[Part.VALUES]
        for sample in range(request.batch_size):
            queries[bag] = first + 4 * feature.dim * sample
            bag += 1
    bounds = bounds_of(work, feature)
    score_bags(
        addresses=work.addresses,
        bounds=bounds,
        queries=queries,
        bags=bag,
        format=feature.format,
        row_bytes=feature.stride,
        dim=feature.dim,
        metric=feature.metric,
        scores=work.scores,
    )
    write_scores(work, feature, bounds)


@EntryPoint
def write_scores(work: Work, feature: Options, bounds: Span[int]) -> None:
    """Puts `work.scores` and `work.ids`, or the best of each bag, into the replies."""
    for i in range(bounds[0], bounds[work.samples] if feature.dense_rows else 0):
        if work.addresses[i] == ZERO_ROW and is_erased(feature, work.ids[i]):
            work.scores[i] = np.inf if feature.metric == L2 else -np.inf  # It must never win.
    places = work.addresses  # Those are done with by now, so the ranking has their room.
    bag = 0
    for request in work.members[: work.member_count]:
        parts = request.tallies[0].parts
        to_values, to_ids = parts[Part.VALUES], parts[Part.SCORED_IDS]
        for sample in range(request.batch_size):
            scores, ids = work.scores[bounds[bag] : bounds[bag + 1]], work.ids[bounds[bag] :]
            length = len(scores)
            if feature.top_k:
                length = rank(scores.address, length, feature.top_k, feature.metric == L2, places)
                for i in range(length):
                    store_int32(to_values + 4 * i, load_int32(scores.address + 4 * places[i]))
                    copy(to_ids + 8 * i, ids.address + 8 * places[i], 8)
            else:
                copy(to_values, scores.address, 4 * length)
                if feature.missing == Policy.SKIP:
                    copy(to_ids, ids.address, 8 * length)
            store_int32(parts[Part.LENGTHS] + 4 * sample, length)
            to_values, to_ids, bag = to_values + 4 * length, to_ids + 8 * length, bag + 1
