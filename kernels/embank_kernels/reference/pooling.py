"""Pooled lookups."""

from collections.abc import Sequence

import torch
from torch import Tensor

from embank_kernels.reference.rows import dequantize_rows


def embedding_bags(
    tables: Sequence[tuple[Tensor, str, int]],
    ids: Tensor,
    lengths: Tensor,
    weights: Tensor | None = None,
    mode: str = "sum",
) -> Tensor:
    """Feature-major bags to fp64 [batch, sum of dims].

    A back end sums in fp32 and may fuse steps, so it matches this only within rounding error.
    """
    weights = torch.ones(len(ids)) if weights is None else weights
    lengths = lengths.view(len(tables), len(lengths) // len(tables))
    counts = lengths.sum(dim=1).tolist()
    features = zip(tables, ids.split(counts), weights.split(counts), lengths, strict=True)
    pooled = []
    for (rows, format, dim), its_ids, its_weights, its_lengths in features:
        terms = dequantize_rows(rows[its_ids], format, dim).double() * its_weights[:, None]
        bag_of_id = torch.repeat_interleave(its_lengths)
        zeros = terms.new_zeros(len(its_lengths), dim)
        if mode == "max":
            places = bag_of_id[:, None].long().expand_as(terms)
            pooled.append(zeros.scatter_reduce(0, places, terms, "amax", include_self=False))
        else:
            sums = zeros.index_add(0, bag_of_id, terms)
            pooled.append(sums / its_lengths.clamp(min=1)[:, None] if mode == "mean" else sums)
    return torch.cat(pooled, dim=1)
