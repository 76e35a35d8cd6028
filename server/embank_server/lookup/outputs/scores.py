"""The score of each candidate against its sample's query: all of them in order, or the best.

The candidates are a schema's first feature. The queries are read where they lie: in the request,
or, if a second feature pools them, in the reply.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank.v1 import lookup_pb2 as pb
from embank_kernels import cpu
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.cpu.memory import load_int32
from embank_server.engine.tables.addressing import Matrix, Vector
from embank_server.engine.tables.catalog import TableShape
from embank_server.errors import quoted
from embank_server.lookup import workspace as ws
from embank_server.lookup.features import Feature
from embank_server.lookup.outputs.output import Source
from embank_server.lookup.outputs.ranking import rank
from embank_server.lookup.protobuf import template as tp
from embank_server.lookup.raw_memory import copy, store_int32
from embank_server.lookup.workspace import Workspace

_VALUES, _IDS, _LENGTHS = range(3)  # The parts of the tally.


class Scores:
    field = pb.LookupResponse.SCORES_FIELD_NUMBER

    @staticmethod
    def problem(feature: Feature, shape: TableShape) -> str | None:
        for option in "weighted", "shared", "max_length", "side", "quantized":
            if getattr(feature, option):
                return f"{option} does not apply to output scores"
        if feature.padding_id is not None:
            return "padding_id does not apply to output scores"
        return "top_k is 0, and must be at least 1" if feature.top_k == 0 else None

    @staticmethod
    def schema_problem(
        features: Sequence[Feature], shapes: Sequence[TableShape], dtype: np.dtype[Any]
    ) -> str | None:
        """What is wrong with a schema that has this output."""
        candidates, *others = features
        if len(others) > 1 or any(each.output not in ("sum", "mean", "max") for each in others):
            return "output scores must come first, and be followed by at most one pooled feature"
        if others and others[0].shared:
            return f"feature {quoted(others[0].name)}: shared does not apply to a query"
        if others and shapes[1].dim != shapes[0].dim:
            query = f"the query's table {quoted(others[0].table)} has dim {shapes[1].dim}"
            return f"{query}, but table {quoted(candidates.table)} has dim {shapes[0].dim}"
        return None if dtype == np.float32 else f"dtype {dtype} does not apply to output scores"

    @classmethod
    def outputs(cls, sources: Sequence[Source], dtype: np.dtype[Any]) -> list["Scores"]:
        return [cls(*sources)]

    def __init__(self, source: Source) -> None:
        self.source, feature = source, source.feature
        self._has_ids = bool(feature.top_k) or feature.missing == "skip"
        tensors: list[tuple[int, Any, int, int]] = [
            (pb.Scores.LENGTHS_FIELD_NUMBER, np.int32, tp.SAMPLES, _LENGTHS),
            (pb.Scores.VALUES_FIELD_NUMBER, np.float32, source.position, _VALUES),
            (pb.Scores.IDS_FIELD_NUMBER, np.int64, source.position, _IDS),
        ]
        pieces: list[tp.Piece] = []
        for field, dtype, count, part in tensors[: 2 + self._has_ids]:
            pieces += tp.tensor(field, np.dtype(dtype), count, [], source.position, part)
        self.pieces = tp.nested(self.field, pieces)

    def launch(self, work: Workspace, descriptors: NDArray[np.int64]) -> None:
        source = self.source
        feature, (_, format, dim) = source[:2]
        first, bags = source.bags(work)
        bounds, queries = work.offsets[first : first + bags + 1], work.targets[:bags]
        tallies = work.tallies, source.tally_step, work.count
        _find_queries.compiled(*tallies, work.requests, work.members, dim, queries)
        metric = feature.metric or "dot"
        cpu.score_to(work.addresses, format, dim, metric, bounds, queries, work.scores)
        self.write(work, bounds)

    def write(self, work: Workspace, bounds: NDArray[np.int64]) -> None:
        """Puts the workspace's scores and ids, or the best of each bag, into the replies."""
        feature = self.source.feature
        # The addresses are done with by now, so the ranking has their room.
        buffers = bounds, work.scores, work.ids, work.addresses
        options = self._has_ids, feature.top_k or 0, feature.metric == "l2"
        _write_scores.compiled(work.tallies, self.source.tally_step, work.count, *buffers, *options)


@EntryPoint
def _find_queries(
    tallies: Matrix,
    step: int,
    count: int,
    requests: Matrix,
    members: Vector,
    dim: int,
    queries: Vector,
) -> None:
    """Notes the address of each bag's query."""
    bag, is_pooled = 0, step > 2
    for member in range(count):
        row = members[member]
        start = tallies[member * step + 1, ws.PAYLOAD] if is_pooled else requests[row, ws.QUERIES]
        for sample in range(requests[row, ws.BATCH_SIZE]):
            queries[bag] = start + 4 * dim * sample
            bag += 1


@EntryPoint
def _write_scores(
    tallies: Matrix,
    step: int,
    count: int,
    bounds: Vector,
    scores: Address,
    ids: Address,
    places: Vector,
    has_ids: bool,
    top_k: int,
    is_least_best: bool,
) -> None:
    bag = 0
    for member in range(count):
        own = member * step
        to_values, to_ids = tallies[own, ws.PAYLOAD + _VALUES], tallies[own, ws.PAYLOAD + _IDS]
        for sample in range(tallies[own + 1, ws.BAG]):
            own_scores, own_ids = scores + 4 * bounds[bag], ids + 8 * bounds[bag]
            length = bounds[bag + 1] - bounds[bag]
            if top_k:
                length = rank(own_scores, length, top_k, is_least_best, places)
                for i in range(length):
                    store_int32(to_values + 4 * i, load_int32(own_scores + 4 * places[i]))
                    copy(to_ids + 8 * i, own_ids + 8 * places[i], 8)
            else:
                copy(to_values, own_scores, 4 * length)
                copy(to_ids, own_ids, 8 * length * has_ids)
            store_int32(tallies[own, ws.PAYLOAD + _LENGTHS] + 4 * sample, length)
            to_values, to_ids, bag = to_values + 4 * length, to_ids + 8 * length, bag + 1
