"""Measures quantization error: how far stored rows are from the original values."""

import math
from dataclasses import dataclass

import numpy as np

from embank_kernels import cpu
from embank_kernels.cpu.jit import kernel
from embank_kernels.formats import FP32, RowFormat
from embank_server.importers.source import Array


@dataclass
class Fidelity:
    """The error of all rows added so far. A row of zeros is stored exactly, with a cosine of 1."""

    rows: int = 0
    worst_row: int = 0
    worst_error: float = 0.0  # |stored - given| / |given| of that row.
    _given_squares: float = 0.0
    _error_squares: float = 0.0
    _cosines: float = 0.0

    @property
    def relative_rms(self) -> float:
        return math.sqrt(self._error_squares / self._given_squares) if self._given_squares else 0.0

    @property
    def mean_cosine(self) -> float:
        return self._cosines / self.rows if self.rows else 1.0

    def add(self, values: Array, rows: Array, format: RowFormat) -> None:
        """values: [n, dim]. rows: what they became, uint8 [n, stride]."""
        given = np.require(values, np.float32, ["C", "A"]).view()
        given.flags.writeable = False  # So that mapped and other arrays share one compilation.
        stored = cpu.dequantize_rows(rows, format, given.shape[1], FP32)
        squares, errors, cosines, worst_error, worst_row = _compare(given, stored)
        if worst_error > self.worst_error:
            self.worst_error, self.worst_row = worst_error, self.rows + worst_row
        self.rows += len(given)
        self._given_squares += squares
        self._error_squares += errors
        self._cosines += cosines


@kernel(fastmath={"reassoc", "contract"})
def _compare(given: Array, stored: Array) -> tuple[float, float, float, float, int]:
    """Sums are fp64, in which no square of an fp32 overflows or vanishes."""
    all_squares = all_errors = cosines = worst = 0.0
    worst_row = 0
    for row in range(given.shape[0]):
        squares = stored_squares = errors = 0.0
        for column in range(given.shape[1]):
            x, y = np.float64(given[row, column]), np.float64(stored[row, column])
            squares += x * x
            stored_squares += y * y
            errors += (y - x) * (y - x)
        all_squares += squares
        all_errors += errors
        if errors == 0:
            cosines += 1.0
        elif stored_squares > 0:
            cosines += (squares + stored_squares - errors) / (
                2 * math.sqrt(squares * stored_squares)
            )
        if errors > worst * squares:
            worst, worst_row = errors / squares, row
    return all_squares, all_errors, cosines, math.sqrt(worst), worst_row
