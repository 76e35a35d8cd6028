"""Features, and the schema that a list of them makes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, lru_cache
from typing import Literal

from embank.errors import InvalidRequest
from embank.inputs.ids import STRING_TYPES, as_id
from embank.inputs.options import choose, unsigned
from embank.protobuf.wire import field_header
from embank.v1 import lookup_pb2 as pb
from embank.v1 import tensor_pb2

Output = Literal["sum", "mean", "max", "jagged", "padded"]
Missing = Literal["error", "zero", "skip", "fallback"]
Keep = Literal["first", "last"]
Side = Literal["right", "left"]

OUTPUTS = {
    "sum": pb.OUTPUT_SUM,
    "mean": pb.OUTPUT_MEAN,
    "max": pb.OUTPUT_MAX,
    "jagged": pb.OUTPUT_JAGGED,
    "padded": pb.OUTPUT_PADDED,
}
MISSING = {
    "error": pb.MISSING_ERROR,
    "zero": pb.MISSING_ZERO,
    "skip": pb.MISSING_SKIP,
    "fallback": pb.MISSING_FALLBACK,
}
_POOLED = pb.OUTPUT_SUM, pb.OUTPUT_MEAN, pb.OUTPUT_MAX
KEEPS = {"first": tensor_pb2.KEEP_FIRST, "last": tensor_pb2.KEEP_LAST}
SIDES = {"right": tensor_pb2.SIDE_RIGHT, "left": tensor_pb2.SIDE_LEFT}


@dataclass(frozen=True)
class Feature:
    """One sparse input of a model. The server refuses an option that does not apply.

    Attributes:
        name: Unique in a request.
        table: The table to read; `name` by default.
        output: "sum", "mean" and "max" pool each bag; "jagged" and "padded" return every row.
        weighted: Each id comes with a weight. A "mean" still divides by the number of ids.
        shared: There is one bag for the whole request, not one for each sample.
        missing: What an id that the table lacks stands for: an "error", a "zero" row, a "skip" as
            if it had not been sent, or the "fallback" row.
        fallback_id: The row that `missing="fallback"` uses.
        max_length: Cuts longer bags. "padded" needs it.
        keep: Which end of a cut bag is kept; "first" by default.
        side: Where padding goes; "right" by default.
        quantized: Return a sequence in the table's own codes, as a `Quantized`.
        padding_id: Pooling leaves this id out, and sequences give zeros for it. Never missing.
    """

    name: str
    table: str | None = None
    output: Output = "sum"
    _: KW_ONLY
    weighted: bool = False
    shared: bool = False
    missing: Missing = "error"
    fallback_id: int | str | None = None
    max_length: int | None = None
    keep: Keep | None = None
    side: Side | None = None
    quantized: bool = False
    padding_id: int | str | None = None

    def __post_init__(self) -> None:
        try:
            _ = self._encoded
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"feature {self.name!r}: {error}") from None

    @cached_property
    def _encoded(self) -> bytes:
        """This feature's part of a Schema message."""
        special_ids = self.fallback_id, self.padding_id
        feature = pb.Feature(
            name=self.name,
            table=self.table,
            output=choose("output", self.output, OUTPUTS),
            weighted=self.weighted,
            shared=self.shared,
            missing=choose("missing", self.missing, MISSING),
            keep=None if self.keep is None else choose("keep", self.keep, KEEPS),
            side=None if self.side is None else choose("side", self.side, SIDES),
            quantized=self.quantized,
            string_ids=any(isinstance(id, STRING_TYPES) for id in special_ids),
        )
        if self.max_length is not None:
            feature.max_length = unsigned("max_length", self.max_length, lowest=1, bits=32)
        if self.fallback_id is not None:
            feature.fallback_id = as_id(self.fallback_id, "fallback_id")
        if self.padding_id is not None:
            feature.padding_id = as_id(self.padding_id, "padding_id")
        return pb.Schema(features=[feature]).SerializeToString()


class Schema:
    """What every request with the same features has in common."""

    def __init__(self, encoded: bytes) -> None:
        features = pb.Schema.FromString(encoded).features
        if not features:
            raise InvalidRequest("a lookup needs at least one feature")
        self.field = field_header(pb.LookupRequest.SCHEMA_FIELD_NUMBER, len(encoded)) + encoded
        self.names = dict.fromkeys(each.name for each in features)  # An ordered set.
        if len(self.names) < len(features):
            [(twice, _)] = Counter(each.name for each in features).most_common(1)
            raise InvalidRequest(f"two features are named {twice!r}")
        self._encoded = encoded
        self.reports_missing = features[0].report_missing
        self.shared = {each.name for each in features if each.shared}
        self.weighted = {each.name for each in features if each.weighted}
        self.quantized = {each.name for each in features if each.quantized}
        pooled = [each for each in features if each.output in _POOLED]
        self.pooled = tuple(each.name for each in pooled if not each.shared)
        self.shared_pooled = tuple(each.name for each in pooled if each.shared)

    @cached_property
    def reporting_missing(self) -> "Schema":
        """The option is a feature's, since a server refuses those that it does not know."""
        schema = pb.Schema.FromString(self._encoded)
        for feature in schema.features:
            feature.report_missing = True
        return Schema(schema.SerializeToString())

    def with_string_ids(self, names: frozenset[str]) -> "Schema":
        """Tells the server that these features' ids were strings, which some tables refuse."""
        return _with_string_ids(self._encoded, names)

    def batch_size(self, bags: int) -> int:
        """The number of samples in a request with so many bags."""
        shared = len(self.shared)
        per_sample = len(self.names) - shared
        samples = (bags - shared) // per_sample if per_sample else 1
        if samples < 0 or samples * per_sample + shared != bags:
            raise InvalidRequest(
                f"lengths has {bags} entries; it needs the batch size for each of {per_sample} "
                f"per-sample features, and one for each of {shared} shared features"
            )
        return samples


_cached_schema = lru_cache(maxsize=256)(Schema)


@lru_cache(maxsize=256)
def _with_string_ids(encoded: bytes, names: frozenset[str]) -> Schema:
    schema = pb.Schema.FromString(encoded)
    for feature in schema.features:
        feature.string_ids |= feature.name in names
    return Schema(schema.SerializeToString())


def schema_of(features: Sequence[Feature]) -> Schema:
    try:
        encoded = b"".join([feature._encoded for feature in features])
    except (AttributeError, TypeError):
        raise InvalidRequest(f"features must be a list of Feature, not {features!r:.60}") from None
    return _cached_schema(encoded)
