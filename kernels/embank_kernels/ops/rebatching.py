"""The merging of several requests' bags into one batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from embank_kernels.ops.arguments import (
    as_integer,
    check_indices,
    size_from_data,
)
from embank_kernels.ops.jagged import check_jagged, gradient_by_source
from embank_kernels.ops.library import define
from embank_kernels.ops.targets import target_for


def rebatch(
    values: Tensor,
    lengths: Tensor,
    batch_sizes: Sequence[int] | Tensor,
    broadcast: bool = False,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Reorders bags from [request][feature][sample] to [feature][sample]; returns values, lengths.

    `values` is [n, ...] of any dtype, and `batch_sizes` has the number of samples in each request.
    With `broadcast`, a request has one bag per feature, which is repeated for each of its samples.
    `total_length`, the number of entries in the result, is then needed for meta tensors.
    Under `torch.compile`, pass `batch_sizes` as a tensor if the number of requests varies.
    """
    if isinstance(batch_sizes, Tensor):
        sizes: tuple[Tensor | None, tuple[int, ...]] = batch_sizes, ()
    else:
        sizes = None, tuple([as_integer(size) for size in batch_sizes])
    values, lengths = _rebatch(values, lengths, *sizes, broadcast, total_length)
    return values, lengths


def _check(values: Tensor, lengths: Tensor, batch_sizes: Tensor | None) -> None:
    check_jagged(values, lengths)
    if batch_sizes is not None:
        check_indices("batch_sizes", batch_sizes, batch_sizes.device)  # Any device will do.


def _launch(
    values: Tensor,
    lengths: Tensor,
    batch_sizes: Tensor | None,
    listed_sizes: Sequence[int],
    broadcast: bool,
    total_length: int | None,
) -> tuple[Tensor, Tensor]:
    _check(values, lengths, batch_sizes)
    sizes = listed_sizes if batch_sizes is None else batch_sizes.tolist()
    backend, array, tensor, _ = target_for(values.device)
    merged, merged_lengths = backend.rebatch(
        array(values), array(lengths), sizes, broadcast, total_length
    )
    return tensor(merged), tensor(merged_lengths)


def _fake(
    values: Tensor,
    lengths: Tensor,
    batch_sizes: Tensor | None,
    listed_sizes: Sequence[int],
    broadcast: bool,
    total_length: int | None,
) -> tuple[Tensor, Tensor]:
    _check(values, lengths, batch_sizes)
    entries, bags = values.shape[0], lengths.shape[0]
    if broadcast:
        entries = size_from_data(total_length, "pass total_length")
        if batch_sizes is None:
            bags = bags // max(len(listed_sizes), 1) * sum(listed_sizes)
        else:
            bags = size_from_data(None, "pass batch_sizes as a list")
    return values.new_empty(entries, *values.shape[1:]), lengths.new_empty(bags)


def _gradient(grad: Tensor, shape: torch.Size, *arguments: Any) -> Tensor:
    sources, _ = _rebatch(torch.arange(shape[0], device=grad.device), *arguments)
    return gradient_by_source(grad, sources, shape)


_rebatch = define(
    "rebatch(Tensor values, Tensor lengths, Tensor? batch_sizes, SymInt[] listed_sizes,"
    " bool broadcast, SymInt? total_length) -> (Tensor, Tensor)",
    _launch,
    _fake,
    _gradient,
)
