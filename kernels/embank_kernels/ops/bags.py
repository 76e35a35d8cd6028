"""Pooled lookups in packed tables."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from embank_kernels.formats import RowFormat, row_format
from embank_kernels.ops.arguments import check_choice, check_device, check_indices, known
from embank_kernels.ops.dtypes import FACTORS, VALUES, check_dtype
from embank_kernels.ops.library import define
from embank_kernels.ops.rows import aligned, check_rows, is_aligned
from embank_kernels.ops.targets import target_for
from embank_kernels.pooling import PooledFeature, PoolLayout

_SIZE_IN_BYTES = operator.attrgetter("nbytes")
_CACHED_MODULES = 256


class EmbeddingBags(torch.nn.Module):
    """Pools bags of rows from many tables in one call.

    `tables` has one (rows, format, dim) for each feature, with rows from `quantize_rows`. They
    become the module's buffers without a copy, and features may share them. `mode` is "sum" or
    "mean", and `dtype`, that of the result, is fp32, fp16 or bf16.
    """

    def __init__(
        self,
        tables: Sequence[tuple[Tensor, str, int]],
        mode: Literal["sum", "mean"] = "sum",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        tables = list(tables)
        if not tables:
            raise ValueError("EmbeddingBags needs at least one table")
        self._mode, self._dtype = mode, dtype
        self._formats = " ".join(f"{format}:{dim}" for _, format, dim in tables)
        self._buffer_names = []
        names: dict[tuple[int, str, int], str] = {}
        for feature, (rows, format, dim) in enumerate(tables):
            _check_table(feature, rows, row_format(format), dim)
            # With these names, a state dict of another format or dim cannot be loaded by mistake.
            name = names.setdefault((id(rows), format, dim), f"table{feature}_{format}_{dim}")
            self.register_buffer(name, rows.contiguous())
            self._buffer_names.append(name)
        _layout(self._formats, mode, dtype, False)  # Refuses bad options before the first call.

    def forward(self, ids: Tensor, lengths: Tensor, weights: Tensor | None = None) -> Tensor:
        """Returns [batch, sum of dims], the features side by side. An empty bag gives zeros.

        ids [n] and lengths [features * batch] are int32 or int64 and feature-major, as in
        TorchRec's KeyedJaggedTensor. weights is fp32 [n]. A mean divides by the number of ids.
        """
        buffers = self._buffers
        tables = tuple([buffers[name] for name in self._buffer_names])
        pooled: Tensor = _embedding_bags(
            ids, lengths, weights, tables, self._formats, self._mode, self._dtype
        )
        return pooled

    def extra_repr(self) -> str:
        return f"{self._formats}, mode={self._mode}, dtype={self._dtype}"


def _check_table(feature: int, rows: Tensor, format: RowFormat, dim: int) -> None:
    check_rows(f"table {feature}", rows, format, dim)
    if rows.ndim != 2:
        raise ValueError(f"table {feature} has shape {list(rows.shape)} and must have two axes")


@functools.lru_cache(_CACHED_MODULES)
def _layout(formats: str, mode: str, dtype: torch.dtype, weighted: bool) -> PoolLayout:
    """`formats` is "format:dim" for each feature: one string crosses the dispatcher fastest."""
    check_choice("mode", mode, ("sum", "mean"))
    check_dtype("the result", dtype, VALUES)
    pairs = [each.split(":") for each in formats.split()]
    return PoolLayout(
        [PooledFeature(row_format(name), int(dim), mode == "mean", weighted) for name, dim in pairs]
    )


def _check_tables(tables: Sequence[Tensor], layout: PoolLayout, device: torch.device) -> None:
    for number, (rows, feature) in enumerate(zip(tables, layout.features, strict=True)):
        _check_table(number, rows, feature.format, feature.dim)
        check_device(f"table {number}", rows, device)


def _batch_size(ids: Tensor, lengths: Tensor, weights: Tensor | None, features: int) -> int:
    device = ids.device
    check_indices("ids", ids, device)
    check_indices("lengths", lengths, device)
    if weights is not None:
        check_dtype("weights", weights.dtype, FACTORS)
        check_device("weights", weights, device)
        if weights.ndim != 1 or known(weights.shape[0] != ids.shape[0]):
            raise ValueError(
                f"weights has shape {list(weights.shape)} and ids {list(ids.shape)}; "
                "give one weight per id"
            )
    bags = lengths.shape[0]
    if known(bags % features != 0):
        raise ValueError(f"{bags} lengths cannot be divided evenly among {features} features")
    return bags // features


# Checked tables in the form that `pool_ids` reads. The key, read from the tensors of the
# current call, says which bytes they own, so an entry cannot point at any others.
_directories: dict[tuple[Any, ...], Any] = {}


def _directory(tables: Sequence[Tensor], layout: PoolLayout, device: torch.device) -> Any:
    """Where each table's rows are, or None if a table is strided or misaligned."""
    key = (
        layout,
        device,
        *map(Tensor.data_ptr, tables),
        *map(_SIZE_IN_BYTES, tables),
        *map(Tensor.is_contiguous, tables),
    )
    directory = _directories.get(key)
    if directory is not None:
        return directory
    _check_tables(tables, layout, device)
    for number, rows in enumerate(tables):
        if rows.numel() and not rows.untyped_storage().data_ptr():
            raise ValueError(f"table {number} has no memory: its storage has been freed")
    if not all(map(is_aligned, tables)):
        return None
    if len(_directories) >= _CACHED_MODULES:
        _directories.clear()
    entries = [(rows.data_ptr(), *rows.shape) for rows in tables]
    return _directories.setdefault(key, np.array(entries, np.int64))


def _launch(
    ids: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    tables: Sequence[Tensor],
    formats: str,
    mode: str,
    dtype: torch.dtype,
) -> Tensor:
    layout = _layout(formats, mode, dtype, weights is not None)
    batch = _batch_size(ids, lengths, weights, len(tables))
    device = ids.device
    directory = _directory(tables, layout, device)
    if directory is None:
        tables = [aligned(rows) for rows in tables]
        directory = _directory(tables, layout, device)
    backend, array, tensor, empty = target_for(device)
    out = empty(ids, (batch, layout.total_dim), dtype)
    factors = None if weights is None else array(weights)
    backend.pool_ids(array(ids), array(lengths), factors, directory, layout, out)
    return tensor(out)


def _fake(
    ids: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    tables: Sequence[Tensor],
    formats: str,
    mode: str,
    dtype: torch.dtype,
) -> Tensor:
    layout = _layout(formats, mode, dtype, weights is not None)
    batch = _batch_size(ids, lengths, weights, len(tables))
    _check_tables(tables, layout, ids.device)
    return ids.new_empty((batch, layout.total_dim), dtype=dtype)


_embedding_bags = define(
    "embedding_bags(Tensor ids, Tensor lengths, Tensor? weights, Tensor[] tables, str formats,"
    " str mode, ScalarType dtype) -> Tensor",
    _launch,
    _fake,
)
