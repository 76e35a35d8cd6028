"""What a pooled lookup needs to know about its features, in the form that kernels read."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from embank_kernels.formats import RowFormat
from embank_kernels.records import Record, Span


class PoolColumns(Record):
    """A `PooledFeature`, and its place in the output."""

    format: int  # The `number` of its RowFormat.
    dim: int
    first_column: int
    is_mean: bool
    is_weighted: bool
    is_maximum: bool


class PooledFeature(NamedTuple):
    format: RowFormat
    dim: int
    mean: bool
    weighted: bool
    maximum: bool = False  # In place of the sum. Never with `mean` or `weighted`.


class PoolLayout:
    """Pooled features side by side in one output. Built once and never changed, so a back end may
    cache what it derives from one under a weak reference."""

    def __init__(self, features: Sequence[PooledFeature]) -> None:
        self.features = tuple(features)
        self.column_offsets = [0, *accumulate(feature.dim for feature in features)]
        self.total_dim = self.column_offsets[-1]
        columns = [
            PoolColumns(
                format=feature.format.number,
                dim=feature.dim,
                first_column=first,
                is_mean=feature.mean,
                is_weighted=feature.weighted,
                is_maximum=feature.maximum,
            )
            for feature, first in zip(features, self.column_offsets, strict=False)
        ]
        self.columns = Span.of(PoolColumns, columns)
