"""Callers' ids and vectors, as lists, NumPy arrays or torch tensors, turned into keys and rows."""

import operator
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank.inputs.arrays import as_array, as_values
from embank_kernels import cpu
from embank_kernels.formats import FORMATS, FP32, RowFormat
from embank_server.store.errors import InvalidInput


@contextmanager
def naming_table(table: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidInput(f"table {table!r}: {error}") from None


def as_matrix(table: str, vectors: Any) -> Any:
    """Anything [n, dim] that can be sliced. It is not copied, as it may be huge or on a GPU."""
    with naming_table(table):
        matrix = vectors if hasattr(vectors, "shape") else as_array(vectors, "vectors")
        if matrix is not vectors and matrix.dtype == np.float64:  # It may have had integers.
            matrix = as_values(vectors, "vectors")
        if len(matrix.shape) != 2:
            raise ValueError(f"vectors must have shape [n, dim], not {list(matrix.shape)}")
        if str(getattr(matrix, "dtype", "")).endswith("int8"):
            raise ValueError(
                f"vectors are {matrix.dtype}, which suggests codes that are quantized already; "
                "pass floats, or use `embank-server import --layout`"
            )
    return matrix


def own_format(table: str, matrix: Any) -> RowFormat:
    """The plain format that holds the values as they are; fp64 becomes fp32."""
    with naming_table(table):
        dtype = as_values(matrix[:0], "vectors").dtype.name
    return next((each for each in FORMATS.values() if each.dtype == dtype), FP32)


def encode_rows(
    table: str, matrix: Any, format: RowFormat, seed: int | None = None, first_row: int = 0
) -> NDArray[np.uint8]:
    with naming_table(table):
        values = np.ascontiguousarray(as_values(matrix, "vectors"))
        return cpu.quantize_rows(values, format, seed, first_row)


def rounding_seed(rounding: str, seed: int | None, format: RowFormat) -> int | None:
    """The seed that the kernels take: None rounds to nearest."""
    if rounding not in ("nearest", "stochastic"):
        raise InvalidInput(f"rounding must be 'nearest' or 'stochastic', not {rounding!r}")
    if rounding == "nearest":
        if seed is not None:
            raise InvalidInput("a seed applies only to stochastic rounding")
        return None
    if format.kind == "plain":
        raise InvalidInput(
            f"stochastic rounding is for FP8, uint8, uint4 and uint2, not {format.name}"
        )
    if seed is None:
        return secrets.randbits(64)
    if not isinstance(seed, int | np.integer) or not 0 <= int(seed) < 2**64:
        raise InvalidInput(f"seed must be an integer from 0 to 2**64 - 1, not {seed!r}")
    return operator.index(seed)
