"""A schema compiled against the tables, so that a request needs no Python loop over features."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from embank_kernels.records import Span
from embank_server.engine.tables.catalog import WHOLE, Catalog, TableShape
from embank_server.errors import invalid, quoted
from embank_server.lookup.features import Feature, OutputName
from embank_server.lookup.outputs.missing import MissingIds
from embank_server.lookup.outputs.output import Kind, Output, Source
from embank_server.lookup.outputs.pooled import Pooled
from embank_server.lookup.outputs.scores import Scores
from embank_server.lookup.outputs.search import Search
from embank_server.lookup.outputs.sequences import Jagged, Padded
from embank_server.lookup.outputs.stored import Stored
from embank_server.lookup.protobuf.template import Gap, compile_template
from embank_server.lookup.records import Costs, Counted, Options, PlanRecord, Range, Share

_OBJECT_BYTES = 1500  # What Python keeps for each feature, as tracemalloc measures it.

KINDS: dict[OutputName, Kind] = {
    "sum": Pooled,
    "mean": Pooled,
    "max": Pooled,
    "jagged": Jagged,
    "padded": Padded,
    "scores": Scores,
    "search": Search,
    "stored": Stored,
}


class Plan(PlanRecord):
    """The options, outputs, reply template and costs of one schema.

    Raises a Refusal if the features are not valid. Holds no reference to a table's memory.
    """

    def __init__(self, schema: Sequence[Feature], catalog: Catalog, dtype: np.dtype[Any]) -> None:
        shapes = _checked_shapes(schema, catalog)
        self.has_scores = any(feature.is_scored for feature in schema)
        if self.has_scores and (problem := Scores.schema_problem(schema, shapes, dtype)):
            raise invalid(problem)
        self.schema, self.value_dtype, self.is_fp16 = schema, dtype, dtype == np.float16
        self.is_coded, self.widest_dim = dtype.itemsize == 1, max(shape.dim for shape in shapes)
        self.query_dim = shapes[0].dim if self.has_scores and len(schema) == 1 else 0
        self.per_sample_features = sum(not feature.shared for feature in schema)
        self.shares = _shares([feature.table for feature in schema], catalog)
        self.is_search = schema[0].output == "search"
        if self.is_search and len(self.shares):  # Any shard's ids may be excluded.
            self.shares[0] = Share(partitions=1, held=Range(end=1))
        if within := schema[0].within:
            self.within = catalog.shape(within, schema[0].name, schema[0].real_within).position

        sources = [
            Source(feature, shape, position, feature.options(shape))
            for position, (feature, shape) in enumerate(zip(schema, shapes, strict=True))
        ]
        self.outputs = self._lay_out_batch(sources)
        self.features = Span.of(Options, [source.options for source in sources])
        if any(feature.report_missing for feature in schema):
            self.outputs.append(MissingIds(schema))

        self.outputs.sort(key=_place_in_reply)
        stretches = [stretch for output in self.outputs for stretch in output.template]
        self.pieces, self.literals = compile_template(stretches)
        self.gaps = [stretch for stretch in stretches if isinstance(stretch, Gap)]
        self.costs = _costs(self.gaps, shapes)
        arrays = self.features.array, self.pieces.array, self.literals.array
        self.size_bytes = _OBJECT_BYTES * len(schema) + sum(each.nbytes for each in arrays)

    def _lay_out_batch(self, sources: list[Source]) -> list[Output]:
        """Orders the features so that those which are pooled together are neighbours."""
        in_order = sorted(sources, key=lambda it: (it.feature.shared, not it.feature.is_pooled))
        self.order = Span.of(int, [source.position for source in in_order])
        for ahead, source in enumerate(in_order):
            source.options.per_sample_ahead = min(ahead, self.per_sample_features)
            source.options.shared_ahead = ahead - source.options.per_sample_ahead
        outputs: list[Output] = []
        for (_, kind), alike in groupby(in_order, lambda each: (each.feature.shared, _kind(each))):
            outputs += kind.outputs(list(alike), self.value_dtype)
        for output in outputs:
            if isinstance(output, Pooled) and output.source.feature.shared:
                self.shared_pooled = output.layout.columns
            elif isinstance(output, Pooled):
                self.pooled = output.layout.columns
        return outputs


def _kind(source: Source) -> Kind:
    return KINDS[source.feature.output]


def _place_in_reply(output: Output) -> tuple[int, int]:
    return output.field, next(each.feature for each in output.template if isinstance(each, Gap))


def _shares(tables: Sequence[str], catalog: Catalog) -> Span[Share]:
    held = [catalog.share(table) for table in tables]
    shares = [
        Share(partitions=partitions, is_keyed=keyed, held=Range(start=first, end=end))
        for partitions, keyed, first, end in ([] if set(held) == {WHOLE} else held)
    ]
    return Span.of(Share, shares)


def _costs(gaps: Sequence[Gap], shapes: Sequence[TableShape]) -> Costs:
    per_id = [0] * len(shapes)
    for gap in gaps:
        per_id[gap.feature] += gap.unit_bytes * (gap.counted in (Counted.RETURNED, Counted.MISSED))
    return Costs(
        features=len(shapes),
        fixed=sum(gap.unit_bytes for gap in gaps if gap.counted == Counted.ONE),
        per_sample=sum(gap.unit_bytes for gap in gaps if gap.counted == Counted.SAMPLES),
        per_id=max(per_id),
        read_per_id=sum(shape.format.stride(shape.dim) for shape in shapes) / len(shapes),
    )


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
        shapes.append(shape := catalog.shape(feature.table, feature.name, feature.real_table))
        if problem := feature.problem(shape) or KINDS[feature.output].problem(feature, shape):
            raise invalid(f"feature {quoted(feature.name)}: {problem}")
    return shapes
