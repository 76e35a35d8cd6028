"""Scores of rows against queries."""

import torch
from torch import Tensor

from embank_kernels.backend import Metric
from embank_kernels.reference.rows import dequantize_rows


def score(rows: Tensor, format: str, lengths: Tensor, queries: Tensor, metric: Metric) -> Tensor:
    """fp64 [n]: the first lengths[0] rows against queries[0], and so on.

    A back end works in fp32 and may fuse steps, so it matches this only within rounding error.
    """
    values = dequantize_rows(rows, format, queries.shape[1]).double()
    queries = queries.double().repeat_interleave(lengths, dim=0)
    if metric == "l2":
        return _norms(values - queries)
    dots = (values * queries).sum(dim=1)
    if metric == "dot":
        return dots
    norms = _norms(values) * _norms(queries)
    return torch.where(norms > 0, dots / norms, 0)


def _norms(vectors: Tensor) -> Tensor:
    return vectors.square().sum(dim=1).sqrt()
