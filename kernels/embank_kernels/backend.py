"""The functions that the `cpu` and `gpu` packages both provide."""

from collections.abc import Sequence
from typing import Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from embank_kernels.formats import RowFormat
from embank_kernels.pooling import PoolLayout

Array = TypeVar("Array")
Scaling = Literal["row", "column", "tensor"]
Keep = Literal["first", "last"]
Side = Literal["right", "left"]
Metric = Literal["dot", "cosine", "l2"]
METRICS: list[Metric] = ["dot", "cosine", "l2"]
DOT, COSINE, L2 = range(3)  # As kernels know them.

# The address that reads as a row of zeros, in any format.
ZERO_ROW = 0


class Backend(Protocol[Array]):
    """Kernels over NumPy arrays (`cpu`, which never imports torch) or torch tensors (`gpu`).

    Arrays are C-contiguous; inputs may be read-only. Values are fp32, fp16 or bf16, and a `dtype`
    argument is the plain row format of that name. A `seed` of None rounds to nearest, and any
    other, from 0 to 2**64 - 1, rounds stochastically.

    The four lookups trust their arguments and write every element of their outputs. The other
    functions return new arrays, and raise ValueError, naming the cause, for inconsistent shapes,
    lengths or values. A `total_length` must be the number of entries in the result.
    """

    def pool(
        self,
        addresses: Array,
        offsets: Array,
        weights: Array | None,
        layout: PoolLayout,
        out: Array,
    ) -> None:
        """Pools bags of rows into `out` [batch, layout.total_dim].

        addresses: int64 [n], where each row starts. offsets: int64 [features * batch + 1],
        feature-major; bag i is addresses[offsets[i]:offsets[i + 1]]. weights: fp32, indexed like
        `addresses` and read only for weighted features.
        """

    def score(
        self,
        addresses: Array,
        offsets: Array,
        queries: Array,
        format: RowFormat,
        metric: Metric,
        out: Array,
    ) -> None:
        """Compares the rows of bag i with queries[i], into fp32 `out` [n].

        addresses: int64 [n]. offsets: int64 [bags + 1], from 0 to n. queries: fp32 [bags, dim].
        """

    def gather(self, addresses: Array, format: RowFormat, out: Array) -> None:
        """Dequantizes the rows at int64 `addresses` [n] into `out` [n, dim]."""

    def gather_codes(
        self, addresses: Array, format: RowFormat, codes: Array, scales: Array, biases: Array
    ) -> None:
        """Splits rows with a header into uint8 [n, code bytes], fp32 [n] and fp32 [n]."""

    def pool_ids(
        self,
        ids: Array,
        lengths: Array,
        weights: Array | None,
        tables: NDArray[np.int64],
        layout: PoolLayout,
        out: Array,
    ) -> None:
        """Like `pool`, for feature-major bags of dense ids, which it checks.

        ids, lengths: int32 or int64. tables: on the host, [features, 3], holding the address, row
        count and stride of each feature's table.
        """

    def quantize_rows(
        self, values: Array, format: RowFormat, seed: int | None = None, first_row: int = 0
    ) -> Array:
        """[n, dim] to uint8 [n, stride]. `first_row` is the place of a chunk in its table: random
        draws and the row that an error names both count from it."""

    def dequantize_rows(self, rows: Array, format: RowFormat, dim: int, dtype: RowFormat) -> Array:
        """uint8 [n, stride] to [n, dim]."""

    def to_fp8(
        self,
        values: Array,
        format: RowFormat,
        scaling: Scaling,
        scale: Array | None = None,
        max_abs: float | None = None,
        seed: int | None = None,
    ) -> tuple[Array, Array]:
        """[n, dim] to FP8 codes [n, dim] and fp32 scales [n, 1], [1, dim] or [1, 1].

        A given `scale` has the shape that `scaling` calls for, and a copy of it is returned.
        """

    def from_fp8(self, codes: Array, scale: Array, dtype: RowFormat) -> Array:
        """codes * scale, for any pair that `to_fp8` returns."""

    def rebatch(
        self,
        values: Array,
        lengths: Array,
        batch_sizes: Sequence[int],
        broadcast: bool = False,
        total_length: int | None = None,
    ) -> tuple[Array, Array]:
        """Reorders bags from [request][feature][sample] to [feature][sample].

        values: [n] or [n, width] of any dtype. lengths: int32 or int64, and returned as given.
        """

    def pad(
        self,
        values: Array,
        lengths: Array,
        max_length: int,
        pad_bytes: bytes,
        keep: Keep = "first",
        side: Side = "right",
    ) -> Array:
        """Jagged [n, ...] to [bags, max_length, ...]. `pad_bytes` is one element of `values`."""

    def unpad(
        self, dense: Array, lengths: Array, side: Side = "right", total_length: int | None = None
    ) -> Array:
        """[bags, max_length, ...] to jagged [sum of lengths, ...]."""

    def lengths_to_offsets(self, lengths: Array) -> Array:
        """int32 or int64 [bags] to int64 [bags + 1], starting at 0."""

    def warm_up(self) -> None:
        """Compiles, or loads from the cache, every kernel that the functions above can launch."""
