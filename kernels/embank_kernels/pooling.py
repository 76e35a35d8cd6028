"""What a pooled lookup needs to know about its features, in the form that kernels read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embank_kernels.formats import RowFormat

# The columns of `PoolLayout.table`.
FIELDS = 6
FORMAT, DIM, COLUMN, MEAN, WEIGHTED, MAXIMUM = range(FIELDS)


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
        self.column_offsets = [0]
        self.table = np.empty((len(features), FIELDS), np.int64)
        for row, (format, dim, *flags) in zip(self.table, features, strict=True):
            column = self.column_offsets[-1]
            row[:] = format.number, dim, column, *flags
            self.column_offsets.append(column + dim)
        self.has_maximum = any(feature.maximum for feature in features)
        self.total_dim = self.column_offsets[-1]
