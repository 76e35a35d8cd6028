"""The upper bound by which a scan passes over rows without scoring them.

A row is x = scale * codes + bias. A scan rounds a query q to `step * rounded`, so that
product = rounded . codes can be had in bytes or in fp16, and works out

    bound = gain * (product * step + lift) + shift * total + size * reach + rest

A row can only be among the best if its bound is not below the query's bar, which `bar_of` makes of
the worst score so far. The query's terms are in `Probe`. The row's depend on the metric:

    metric   bounds                 gain           shift         size      rest
    dot      the score              scale          bias          R         0
    cosine   the score              scale / |x|    bias / |x|    R / |x|   slip * R^2 / |x|^2
    L2       (|q|^2 - score^2) / 2  scale          bias          R         slip * R^2 - |x|^2 / 2

R is (scale * the largest code + |bias|) * sqrt(dim), which is at least |x|. Why the bound holds:

- With e = q - step * rounded, q . x = scale * (product * step + e . codes) + bias * sum(q).
- Affine codes lie between 0 and their largest. So e . codes is at most `lift`: that largest times
  the sum of e's positive values. For other codes scale * (e . codes) <= |e| * R; `reach` has |e|.
- The terms of each fp32 sum, in the scan and in `score`, add up to about |q| * R at most. So all
  their roundings together are below `rounding_error(dim)` * |q| * R, which `reach` has too.
- The scan's |x|^2 is off by less than slip * R^2. That moves a cosine, whose q has norm 1, by less
  than slip * R^2 / |x|^2.
- Nothing overflows or vanishes while R and |q| are 0 or between SMALLEST and LARGEST. Any other row
  has an infinite `rest`, and any other query no bar. A bound that is NaN is not below its bar.
"""

import math

import numpy as np
from numpy.typing import NDArray

from embank_kernels.backend import COSINE, L2
from embank_kernels.cpu.entry import Address, EntryPoint, subroutine
from embank_kernels.cpu.memory import load_float, store_float
from embank_kernels.formats import RowFormat
from embank_kernels.records import Record, Span

SMALLEST, LARGEST = 2.0**-40, 2.0**40
SLIP, SLIP_PER_COLUMN = 2.0**-19, 2.0**-23  # Columns count only where squares are summed in fp32.
_WIDEST_DIM = 1 << 16  # Beyond it, a sum of products of bytes may not fit in 32 bits.


class Probe(Record):
    """The terms of one query."""

    metric: int  # Its position in METRICS.
    step: float
    lift: float
    total: float
    reach: float
    norm: float
    error: float  # Its `rounding_error`.
    is_bounded: bool  # If not, every row must be scored.
    bar: float


def rounding_error(dim: int) -> float:
    """Four times that of an fp32 sum of dim + 16 terms, as a share of their magnitudes."""
    return (dim + 16) * 2.0**-22


class Rounding(Record):
    """How a scan treats its queries."""

    dim: int
    pitch: int  # The rounded values from one query to the next.
    peak: float  # Each query is scaled to reach this, and rounded to whole numbers.
    largest_code: float  # Of an affine format, or 0.
    error: float  # The `rounding_error`.
    extra_error: float  # What its products may lose beyond fp32's, as a share of |q| * R.


def make_probes(
    queries: NDArray[np.float32],
    metrics: NDArray[np.int64],
    format: RowFormat,
    pitch: int,
    peak: int,
    extra_error: float = 0.0,
) -> tuple[Span[Probe], NDArray[np.float32]]:
    """Also returns the rounded queries [n, pitch], filled up with zeros. See `Rounding`."""
    count, dim = queries.shape
    probes, rounded = Span.zeros(Probe, count), np.zeros((count, pitch), np.float32)
    rounding = Rounding(dim=dim, pitch=pitch, peak=peak, error=rounding_error(dim))
    rounding.largest_code = format.largest if format.kind == "affine" else 0
    rounding.extra_error, probes.array["metric"] = extra_error, metrics
    _fill_probes(probes, rounding, queries, rounded)
    return probes, rounded


@EntryPoint
def _fill_probes(probes: Span[Probe], how: Rounding, queries: Address, rounded: Address) -> None:
    for number, probe in enumerate(probes):
        source, target = queries + 4 * how.dim * number, rounded + 4 * how.pitch * number
        squares = largest = 0.0
        for column in range(how.dim):
            value = float(np.float64(load_float(source + 4 * column)))
            squares, largest = squares + value * value, max(largest, abs(value))
        norm = math.sqrt(squares)
        factor = 1 / norm if probe.metric == COSINE and norm > 0 else 1.0
        probe.norm, probe.error, probe.bar = norm * factor, how.error, -math.inf
        probe.is_bounded = (norm == 0 or SMALLEST < probe.norm < LARGEST) and how.dim <= _WIDEST_DIM
        if not probe.is_bounded or norm == 0:
            continue
        probe.step, too_low, squares = largest * factor / how.peak, 0.0, 0.0
        for column in range(how.dim):
            value = float(np.float64(load_float(source + 4 * column))) * factor
            whole = np.rint(value / probe.step)
            store_float(target + 4 * column, np.float32(whole))
            error = value - whole * probe.step
            too_low, squares = too_low + max(error, 0.0), squares + error * error
            probe.total += value
        probe.lift = how.largest_code * too_low
        probe.reach = (how.error + how.extra_error) * probe.norm
        if not how.largest_code:
            probe.reach += math.sqrt(squares)


@subroutine
def bar_of(probe: Probe, score: float) -> float:
    """No row that scores this well has a lower bound, even once the bar is rounded to fp32."""
    if not probe.is_bounded or math.isnan(score):
        return -math.inf
    if probe.metric != L2:
        return score
    return (probe.norm**2 * (1 - probe.error) - score**2 * (1 + probe.error)) / 2
