"""What an offloaded nn.Embedding or nn.EmbeddingBag has in place of its weight."""

import json
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from embank.errors import InvalidRequest
from embank.torch.connections import Connection
from embank.torch.forwards import read
from embank.torch.reads import Plan, Read
from embank.torch.tables import ModelTable

# What a weight tells without its rows: by its shape, and through the layer's empty buffer.
_OF_SHAPE = {"shape", "size", "ndim", "dim", "numel"}
_OF_BUFFER = {"dtype", "device", "layout", "requires_grad", "is_cpu", "is_cuda", "is_meta"}
_OF_BUFFER |= {"is_floating_point", "element_size", "new_empty", "new_full", "new_ones"}
_OF_BUFFER |= {"new_tensor", "new_zeros"}
WITHOUT_ROWS = _OF_SHAPE | _OF_BUFFER


class NeedsRows(InvalidRequest, AttributeError):
    """The model computes with an offloaded weight. To `hasattr`, the weight lacks the method."""


def needs_rows(table: ModelTable, how: str) -> NeedsRows:
    return NeedsRows(
        f"the model computes with {table.weight_key} itself ({how}), which needs all its rows; "
        "leave it out of offload with tables="
    )


class OffloadedWeight:
    """Has the weight's shape, dtype and device, and serves `F.embedding` and `F.embedding_bag`.

    The dtype and the device are those of the layer's empty buffer `_no_rows`, which `half()` and
    the like still reach.
    """

    def __init__(self, layer: nn.Module, table: ModelTable, connection: Connection) -> None:
        self._layer: Any = layer
        self._table = table
        self._connection = connection
        self._features = json.dumps([{"name": table.weight_key, **table.source}])
        self.shape = torch.Size([table.rows, table.dim])
        self.ndim = 2

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self.shape.numel()

    def __len__(self) -> int:
        return self.shape[0]

    def detach(self) -> Self:
        return self

    data = property(detach)

    def __getattr__(self, name: str) -> Any:
        if name in _OF_BUFFER:
            return getattr(self._layer._no_rows, name)
        if name.startswith("_"):
            raise AttributeError(name)
        raise needs_rows(self._table, f".{name}")

    def _refuse(self, *others: Any) -> NoReturn:
        raise needs_rows(self._table, "by index or operator")

    __getitem__ = __setitem__ = __neg__ = __pow__ = __truediv__ = __matmul__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse

    def __repr__(self) -> str:
        return f"OffloadedWeight({self._table.source['table']!r} at {self._connection.address})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.embedding:
            return embedding(*args, **kwargs)
        if func is functional.embedding_bag:
            return embedding_bag(*args, **kwargs)
        weight = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        if func in (Tensor.to, Tensor.type_as) and len(args) == 2:
            return func(args[0], weight._layer._no_rows, **kwargs)
        raise needs_rows(weight._table, getattr(func, "__name__", "in an operator"))


def embedding(
    input: Any,
    weight: OffloadedWeight,
    padding_idx: int | None = None,  # A row like any other, but for gradients.
    max_norm: float | None = None,
    *for_training: Any,
    **more_for_training: Any,
) -> Tensor:
    if max_norm is not None:
        raise needs_rows(weight._table, "with max_norm")
    plan = Plan(weight._features, weight._layer._no_rows.dtype)
    if not input.is_nested:
        return read(weight._connection, [Read(plan, [input])])[0]
    [rows] = read(weight._connection, [Read(plan, [input.values()])])
    return torch.nested.nested_tensor_from_jagged(rows, input.offsets(), input.lengths())


def embedding_bag(
    input: Any,
    weight: OffloadedWeight,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    if max_norm is not None:
        raise needs_rows(weight._table, "with max_norm")
    if input.dim() == 2 and offsets is None:
        form, tensors = "matrix", [input]
        if input.is_nested:
            form, tensors = "bounds", [input.values(), input.offsets()]
    elif input.dim() == 1 and offsets is not None and offsets.dim() == 1:
        form, tensors = "bounds" if include_last_offset else "starts", [input, offsets]
    else:
        raise InvalidRequest("an EmbeddingBag takes 2-D ids alone, or 1-D ids and 1-D offsets")
    weights = per_sample_weights
    if weights is not None:
        if mode != "sum":
            raise InvalidRequest(f"per_sample_weights need mode 'sum', not {mode!r}")
        tensors.append((weights.values() if weights.is_nested else weights).float())
    if padding_idx is not None and padding_idx < 0:
        padding_idx += weight.shape[0]
    dtype = weight._layer._no_rows.dtype
    plan = Plan(weight._features, dtype, form, weights is not None, mode, padding_idx)
    return read(weight._connection, [Read(plan, tensors)])[0]
