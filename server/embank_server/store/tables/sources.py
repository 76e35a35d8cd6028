"""A table on its way into or out of a store: encoded rows, a chunk at a time."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from embank_kernels.formats import RowFormat


class Chunk(NamedTuple):
    """Some encoded rows, and their keys.

    The arrays need to stay valid only until the next chunk is asked for.
    """

    rows: NDArray[np.uint8]  # [n, stride]
    keys: NDArray[np.int64] | None = None  # [n], if the table is keyed.


@dataclass(frozen=True)
class RowSource:
    dim: int
    format: RowFormat
    keyed: bool
    chunks: Iterable[Chunk]  # Read once.
    rows: int | None = None  # If known in advance.
    string_ids: bool | None = None  # Whether the keys are hashes of strings, if that is known.
    partitions: int = 1  # How many it is to be stored in.
    # Of a dense table, the ids whose rows are zeros since they were erased.
    erased: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
