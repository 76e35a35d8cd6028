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
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank_kernels.backend import COSINE, L2
from embank_kernels.cpu.entry import subroutine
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


def make_probes(
    queries: NDArray[np.float32],
    metrics: NDArray[np.int64],
    format: RowFormat,
    rounding: Callable[[Any], Any],
    peak: float,
    extra_error: float = 0.0,
) -> tuple[Span[Probe], NDArray[Any]]:
    """Also returns what `rounding` makes of the queries, once each is scaled to reach `peak`.

    `extra_error` is what the scan's products may lose beyond fp32's, as a share of |q| * R.
    """
    count, dim = queries.shape
    values, error = queries.astype(np.float64), rounding_error(dim)
    norms = np.sqrt(np.einsum("ij,ij->i", values, values))
    is_unit = (metrics == COSINE) & (norms > 0)
    values[is_unit] /= norms[is_unit, None]
    norms[is_unit] = 1
    is_bounded = ((norms == 0) | ((norms > SMALLEST) & (norms < LARGEST))) & (dim <= _WIDEST_DIM)
    values[~is_bounded] = norms[~is_bounded] = 0

    steps = np.abs(values).max(axis=1, initial=SMALLEST**2, keepdims=True) / peak
    rounded = rounding(values / steps)
    errors = values - steps * rounded
    probes = Span.zeros(Probe, count)
    terms = probes.array
    terms["metric"], terms["norm"], terms["error"] = metrics, norms, error
    terms["step"], terms["total"] = steps[:, 0], values.sum(axis=1)
    terms["reach"], terms["is_bounded"] = (error + extra_error) * norms, is_bounded
    terms["bar"] = -math.inf
    if format.kind == "affine":
        terms["lift"] = format.largest * np.maximum(errors, 0).sum(axis=1)
    else:
        terms["reach"] += np.sqrt(np.einsum("ij,ij->i", errors, errors))
    return probes, rounded


@subroutine
def bar_of(probe: Probe, score: float) -> float:
    """No row that scores this well has a lower bound, even once the bar is rounded to fp32."""
    if not probe.is_bounded or math.isnan(score):
        return -math.inf
    if probe.metric != L2:
        return score
    return (probe.norm**2 * (1 - probe.error) - score**2 * (1 + probe.error)) / 2
