"""A schema compiled against the tables, so that a request needs no Python loop over features."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from embank_server.engine.tables.catalog import WHOLE, Catalog, TableShape
from embank_server.errors import invalid, quoted
from embank_server.lookup import workspace as ws
from embank_server.lookup.features import Feature, OutputName
from embank_server.lookup.outputs.missing import MissingIds
from embank_server.lookup.outputs.output import Kind, Output, Source
from embank_server.lookup.outputs.pooled import Pooled
from embank_server.lookup.outputs.scores import Scores
from embank_server.lookup.outputs.sequences import Jagged, Padded
from embank_server.lookup.outputs.stored import Stored
from embank_server.lookup.protobuf import template as tp

KINDS: dict[OutputName, Kind] = {
    "sum": Pooled,
    "mean": Pooled,
    "max": Pooled,
    "jagged": Jagged,
    "padded": Padded,
    "scores": Scores,
    "stored": Stored,
}


class Plan:
    """The options, outputs, reply template and costs of one schema.

    Raises a Refusal if the features are not valid. Holds no reference to a table's memory.
    """

    def __init__(self, features: Sequence[Feature], catalog: Catalog, dtype: np.dtype[Any]) -> None:
        shapes = _checked_shapes(features, catalog)
        self.has_scores = any(feature.output == "scores" for feature in features)
        if self.has_scores and (problem := Scores.schema_problem(features, shapes, dtype)):
            raise invalid(problem)
        # How many values of `queries` a request has for each sample.
        self.query_dim = shapes[0].dim if self.has_scores and len(features) == 1 else 0
        self.features = features
        self.dtype = dtype
        self.shared_features = sum(feature.shared for feature in features)
        self.sample_features = len(features) - self.shared_features
        self.weighted = any(feature.weighted for feature in features)
        rows = [each.options(shape.position) for each, shape in zip(features, shapes, strict=True)]
        self.options = np.array(rows, np.int64)
        shares = [catalog.shares.get(feature.table, WHOLE) for feature in features]
        self.shares = None if set(shares) == {WHOLE} else np.array(shares, np.int64)

        # A batch has its bags in this order, which makes neighbours of those pooled together.
        kinds = [KINDS[feature.output] for feature in features]
        order = sorted(range(len(features)), key=lambda i: (features[i].shared, kinds[i] != Pooled))
        self.order = np.array(order, np.int64)
        sources = []
        for ahead, at in enumerate(order):
            per_sample = min(ahead, self.sample_features)
            place = at, len(features) + 1, per_sample, ahead - per_sample
            sources.append(Source(features[at], shapes[at], *place))
        self.outputs: list[Output] = []
        for (_, kind), alike in groupby(sources, lambda s: (s.feature.shared, kinds[s.position])):
            self.outputs += kind.outputs(list(alike), dtype)
        if any(feature.report_missing for feature in features):
            self.outputs.append(MissingIds(features))
        self.outputs.sort(key=_place_in_reply)
        self.template = tp.Template([piece for each in self.outputs for piece in each.pieces])

        # The bytes of a reply's tensors: once, for each sample, and at most for each id.
        gaps = self.template.gaps
        self.fixed_bytes = sum(gap.unit_bytes for gap in gaps if gap.source == tp.ONE)
        self.sample_bytes = sum(gap.unit_bytes for gap in gaps if gap.source == tp.SAMPLES)
        self.id_bytes = np.zeros(len(features), np.int64)
        for gap in gaps:
            if gap.source >= 0:
                self.id_bytes[gap.source] += gap.unit_bytes
        read_bytes = sum(shape.format.stride(shape.dim) for shape in shapes) / len(shapes)
        reply_bytes = self.fixed_bytes, self.sample_bytes, self.id_bytes.max()
        costs = ws.OK, len(features), *reply_bytes, read_bytes, self.query_dim
        self.costs = np.array(costs, np.float64)


def _place_in_reply(output: Output) -> tuple[int, int]:
    return output.field, next(each.feature for each in output.pieces if isinstance(each, tp.Gap))


def _checked_shapes(features: Sequence[Feature], catalog: Catalog) -> list[TableShape]:
    if not features:
        raise invalid("the schema has no features")
    shapes = []
    names = set()
    for position, feature in enumerate(features):
        if not feature.name:
            raise invalid(f"feature {position} of the schema has no name")
        if feature.name in names:
            raise invalid(f"the schema has two features named {quoted(feature.name)}")
        names.add(feature.name)
        shapes.append(catalog.shape(feature.table, feature.name))
        if problem := feature.problem() or KINDS[feature.output].problem(feature, shapes[-1]):
            raise invalid(f"feature {quoted(feature.name)}: {problem}")
    return shapes
