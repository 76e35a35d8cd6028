"""A schema compiled against the tables, so that a request needs no Python loop over features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from embank_kernels.backend import Keep, Side
from embank_kernels.formats import RowFormat
from embank_kernels.pooling import PooledFeature, PoolLayout
from embank_server.engine.catalog import Catalog, TableShape
from embank_server.errors import invalid, quoted

Output = Literal["sum", "mean", "jagged", "padded"]
Missing = Literal["error", "zero", "skip", "fallback"]

# The columns of `Plan.options`, which has a row for each feature.
TABLE, SHARED, WEIGHTED, POLICY, FALLBACK_ID, MAX_LENGTH, KEEP_LAST, OUTPUT, ROW_BYTES = range(9)
OUTPUTS: list[Output] = ["sum", "mean", "jagged", "padded"]
JAGGED, PADDED = OUTPUTS.index("jagged"), OUTPUTS.index("padded")
POLICIES: list[Missing] = ["error", "zero", "skip", "fallback"]
ERROR, ZERO, SKIP, FALLBACK = range(4)


@dataclass(frozen=True)
class Feature:
    """See Feature in lookup.proto. An option that was not set is None."""

    name: str
    table: str
    output: Output
    weighted: bool
    shared: bool
    missing: Missing
    fallback_id: int | None
    max_length: int | None
    keep: Keep | None
    side: Side | None
    quantized: bool

    @property
    def pooled(self) -> bool:
        return self.output in ("sum", "mean")


class Section(NamedTuple):
    """The per-sample features or the shared ones, pooled ones first. All have as many bags as each
    other, so a section is one [feature][sample] block that can be rebatched as a whole."""

    shared: bool
    features: int
    layout: PoolLayout | None
    pool: Callable[..., None]


class SequenceOutput(NamedTuple):
    feature: Feature
    format: RowFormat
    dim: int
    section: int
    position: int  # In its section.


class Plan:
    """Raises a Refusal if the features are not valid. Holds no reference to a table's memory."""

    def __init__(self, features: Sequence[Feature], catalog: Catalog, dtype: np.dtype[Any]) -> None:
        if not features:
            raise invalid("the schema has no features")
        self.features = features
        self.dtype = dtype
        shapes = _checked_shapes(features, catalog)
        self.shared_features = sum(feature.shared for feature in features)
        self.sample_features = len(features) - self.shared_features
        self.weighted = any(feature.weighted for feature in features)
        self.row_bytes = sum(shape.format.stride(shape.dim) for shape in shapes) // len(shapes)
        self.options = np.array(list(map(self._options, features, shapes)), np.int64)

        # Resolve lays out its bags in this order.
        order = sorted(
            range(len(features)), key=lambda i: (features[i].shared, not features[i].pooled)
        )
        self.order = np.array(order, np.int64)
        self.sections: list[Section] = []
        sequences: dict[int, SequenceOutput] = {}
        for shared in False, True:
            if members := [i for i in order if features[i].shared == shared]:
                for position, i in enumerate(members):
                    if not features[i].pooled:
                        where = len(self.sections), position
                        sequences[i] = SequenceOutput(features[i], *shapes[i][1:], *where)
                self.sections.append(_section([(features[i], shapes[i]) for i in members]))
        self.sequences = [sequences[i] for i in sorted(sequences)]

    def _options(self, feature: Feature, shape: TableShape) -> tuple[int, ...]:
        reply_row_bytes = shape.dim * self.dtype.itemsize
        if feature.quantized:
            reply_row_bytes = 4 * shape.format.header_values + shape.format.code_bytes(shape.dim)
        return (
            shape.position,
            feature.shared,
            feature.weighted,
            POLICIES.index(feature.missing),
            feature.fallback_id or 0,
            feature.max_length or 0,
            feature.keep == "last",
            OUTPUTS.index(feature.output),
            reply_row_bytes,
        )


def _section(members: Sequence[tuple[Feature, TableShape]]) -> Section:
    layout = PoolLayout(
        [
            PooledFeature(shape.format, shape.dim, feature.output == "mean", feature.weighted)
            for feature, shape in members
            if feature.pooled
        ]
    )

    def pool(kernels: Any, addresses: Any, offsets: Any, weights: Any, out: Any) -> None:
        kernels.pool(addresses, offsets, weights, layout, out)

    return Section(members[0][0].shared, len(members), layout if layout.features else None, pool)


def _checked_shapes(features: Sequence[Feature], catalog: Catalog) -> list[TableShape]:
    shapes = []
    names = set()
    for position, feature in enumerate(features):
        if not feature.name:
            raise invalid(f"feature {position} of the schema has no name")
        if feature.name in names:
            raise invalid(f"the schema has two features named {quoted(feature.name)}")
        names.add(feature.name)
        shapes.append(catalog.shape(feature.table, feature.name))
        if problem := _problem(feature, shapes[-1].format):
            raise invalid(f"feature {quoted(feature.name)}: {problem}")
    return shapes


def _problem(feature: Feature, format: RowFormat) -> str | None:
    output = feature.output
    rules = [
        (feature.weighted and not feature.pooled, f"weighted does not apply to output {output}"),
        (feature.max_length == 0, "max_length is 0, and must be at least 1"),
        (output == "padded" and not feature.max_length, "output padded needs max_length"),
        (feature.keep and not feature.max_length, f"keep {feature.keep} needs max_length"),
        (
            feature.side and output != "padded",
            f"side {feature.side} applies to output padded, not to {output}",
        ),
        (
            feature.missing == "fallback" and feature.fallback_id is None,
            "missing fallback needs fallback_id",
        ),
        (
            feature.missing != "fallback" and feature.fallback_id is not None,
            f"fallback_id {feature.fallback_id} does not apply to missing {feature.missing}",
        ),
        (feature.quantized and feature.pooled, f"quantized does not apply to output {output}"),
        (
            feature.quantized and format.kind == "plain",
            f"quantized does not apply to table {quoted(feature.table)}, which is {format.name}",
        ),
    ]
    return next((problem for broken, problem in rules if broken), None)
