"""What every offloaded layer has, and the offloaded nn.Embedding and nn.EmbeddingBag."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from embank.errors import InvalidRequest
from embank.torch import operators
from embank.torch.connections import Connection
from embank.torch.subclasses import original_class
from embank.torch.tables import ModelTable
from embank.torch.versions import read_pooled, read_rows

# `import` and `Publisher` take such a key for TorchRec's, and name the table by its middle.
_TORCHREC_KEY = re.compile(r"(?:.*\.)?(?:embedding_bags|embeddings)\.([^.]+)\.weight")


class Offloaded(nn.Module):
    """A mixin that stands in for one class of layer. Its instances began as that class."""

    _connection: Connection
    _tables: list[ModelTable]
    _plan: str

    @classmethod
    def _find_tables(cls, layer: Any, path: str) -> list[ModelTable]:
        """The tables of a layer that is yet to be offloaded. `path` starts its state dict keys."""
        raise NotImplementedError

    def _use_server(self) -> None:
        """Frees each of `_tables` that has a source, and sets `_plan`. It may be called again."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        names = [table.source["table"] for table in self._tables if table.source]
        return f"{', '.join(map(repr, names))} at {self._connection.address}"


def layer_obstacle(layer: nn.Module) -> str | None:
    """Why a server cannot stand in for this nn.Embedding or nn.EmbeddingBag."""
    if layer.max_norm is not None:
        return "has max_norm, which rewrites the rows that it reads"
    if "weight" not in layer._parameters and "weight" not in layer._buffers:
        return "is computed from other parameters"
    for cls in original_class(layer).__mro__:
        if cls in (nn.Embedding, nn.EmbeddingBag):
            break
        code = getattr(vars(cls).get("forward"), "__code__", None)
        if code and "weight" in code.co_names:
            return f"is read by {cls.__name__}.forward itself"
    return None


class _OneTable(Offloaded):
    _no_rows: Tensor  # An empty buffer, through which `half()` and the like still set the dtype.

    @classmethod
    def _find_tables(cls, layer: Any, path: str) -> list[ModelTable]:
        key = f"{path}weight"
        names = [key, match[1]] if (match := _TORCHREC_KEY.fullmatch(key)) else [key]
        shape = layer.num_embeddings, layer.embedding_dim
        return [ModelTable(names, key, *shape, layer_obstacle(layer))]

    def _use_server(self) -> None:
        if hasattr(self, "weight"):
            weight: Any = self.weight
            device = "cpu" if weight.is_meta else weight.device
            no_rows = torch.empty(0, dtype=weight.dtype, device=device)
            self.register_buffer("_no_rows", no_rows, persistent=False)
            del self.weight
        [table] = self._tables
        feature = {"name": table.weight_key, **table.source, **self._options()}
        self._plan = operators.encode_plan([feature])

    def _options(self) -> dict[str, Any]:
        raise NotImplementedError


class OffloadedEmbedding(_OneTable):
    def _options(self) -> dict[str, Any]:
        return {"output": "jagged"}  # Its padding_idx is a row like any other, but for gradients.

    def forward(self, input: Tensor) -> Tensor:
        ids = input.values() if input.is_nested else input
        [rows] = read_rows(self._connection, self._plan, [ids], self._no_rows.dtype)
        if input.is_nested:
            nested: Any = input
            rows = torch.nested.nested_tensor_from_jagged(rows, nested.offsets(), nested.lengths())
        return rows


class OffloadedEmbeddingBag(_OneTable):
    mode: str
    include_last_offset: bool
    padding_idx: int | None

    def _options(self) -> dict[str, Any]:
        return {"output": self.mode, "padding_id": self.padding_idx}

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        weights = per_sample_weights
        if weights is not None:
            if self.mode != "sum":
                raise InvalidRequest(f"per_sample_weights need mode 'sum', not {self.mode!r}")
            if weights.shape != input.shape:
                raise InvalidRequest(
                    f"per_sample_weights have shape {weights.shape}, and the ids {input.shape}"
                )
            weights = _flat(weights).float()
        bounds = self._bounds(input, offsets)
        return read_pooled(
            self._connection,
            self._plan,
            _flat(input),
            bounds,
            weights,
            [bounds.shape[0] - 1],
            [0],
            self._no_rows.dtype,
        )

    def _bounds(self, input: Any, offsets: Tensor | None) -> Tensor:
        """Where each bag starts, and where the last one ends."""
        if input.dim() == 2 and offsets is None:
            if input.is_nested:
                own: Tensor = input.offsets()
                return own
            width: int = input.shape[1]
            return torch.arange(input.shape[0] + 1, device="cpu") * width
        if input.dim() != 1 or offsets is None or offsets.dim() != 1:
            raise InvalidRequest("an EmbeddingBag takes 2-D ids alone, or 1-D ids and 1-D offsets")
        if self.include_last_offset:
            return offsets
        return torch.cat([offsets, offsets.new_full([1], input.shape[0])])


def _flat(values: Tensor) -> Tensor:
    return (values.values() if values.is_nested else values).reshape(-1)


MIXINS: dict[type, type[Offloaded]] = {
    nn.Embedding: OffloadedEmbedding,
    nn.EmbeddingBag: OffloadedEmbeddingBag,
}
