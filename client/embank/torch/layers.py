"""What offloading needs to know of each kind of layer; and nn.Embedding and nn.EmbeddingBag."""

import dis
import inspect
from collections.abc import Container
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from embank.names.table_names import torchrec_name, unwrapped_key
from embank.torch import weights
from embank.torch.connections import Connection
from embank.torch.forwards import give_forward
from embank.torch.tables import ModelTable
from embank.torch.weights import WITHOUT_ROWS, OffloadedWeight


class Kind:
    """One kind of layer."""

    @classmethod
    def find_tables(cls, layer: Any, path: str) -> list[ModelTable]:
        """The tables of a layer that is yet to be offloaded. `path` starts its state dict keys."""
        raise NotImplementedError

    @classmethod
    def use_server(cls, layer: Any, tables: list[ModelTable], connection: Connection) -> None:
        """Frees each of the tables that has a source. It may be called again."""
        raise NotImplementedError


def put(module: nn.Module, name: str, value: Any) -> None:
    """Sets a plain attribute in place of whatever has that name, running no code of the user's."""
    for registry in module._parameters, module._buffers, module._modules:
        registry.pop(name, None)
    vars(module)[name] = value


def library_class(module: nn.Module, kinds: Container[type]) -> Any:
    """The nearest of the module's classes that is among `kinds`, or None."""
    return next((cls for cls in type(module).__mro__ if cls in kinds), None)


def names_of(key: str) -> list[str]:
    """Every name that `table_names` may have given this key, whatever else its checkpoint held."""
    return list(dict.fromkeys([key, unwrapped_key(key), torchrec_name(key) or key]))


def layer_obstacle(layer: nn.Module) -> str | None:
    """Why a server cannot stand in for this nn.Embedding or nn.EmbeddingBag."""
    if layer.max_norm is not None:
        return "has max_norm, which rewrites the rows that it reads"
    if "weight" not in layer._parameters and "weight" not in layer._buffers:
        return "is computed from other parameters"
    return None


def _weight_reader(layer: nn.Module) -> str | None:
    """The subclass whose forward seems to want more of `weight` than its shape, dtype or device."""
    for cls in type(layer).__mro__:
        if cls in KINDS:
            break
        if code := getattr(inspect.unwrap(vars(cls).get("forward", len)), "__code__", None):
            for load, after in pairwise(dis.get_instructions(code)):
                is_weight = load.opname == "LOAD_ATTR" and load.argval == "weight"
                if is_weight and after.argval not in WITHOUT_ROWS:
                    return cls.__name__
    return None


class Plain(Kind):
    @classmethod
    def find_tables(cls, layer: Any, path: str) -> list[ModelTable]:
        key, shape = f"{path}weight", (layer.num_embeddings, layer.embedding_dim)
        table = ModelTable(names_of(key), key, *shape, layer_obstacle(layer))
        table.weight_reader = _weight_reader(layer)
        table.pooled = isinstance(layer, nn.EmbeddingBag)
        if not table.obstacle:
            table.rows, table.dim = layer.weight.shape
            if table.pooled and layer.padding_idx is not None:
                table.padding_idx = layer.padding_idx
                padding = layer.weight[layer.padding_idx]
                table.pads_with_zeros = padding.is_meta or not padding.any()
        return [table]

    @classmethod
    def use_server(cls, layer: Any, tables: list[ModelTable], connection: Connection) -> None:
        weight = layer.weight
        device = "cpu" if weight.is_meta else weight.device
        layer._buffers["_no_rows"] = torch.empty(0, dtype=weight.dtype, device=device)
        layer._non_persistent_buffers_set.add("_no_rows")
        put(layer, "weight", OffloadedWeight(layer, tables[0], connection))
        put(layer, "_stand_in", cls)
        give_forward(layer, library_class(layer, KINDS))


class Embedding(Plain):
    @staticmethod
    def forward(layer: Any, input: Tensor) -> Tensor:
        if type(layer.weight) is not OffloadedWeight:  # It has been given a weight again.
            return nn.Embedding.forward(layer, input)
        return weights.embedding(input, layer.weight)


class EmbeddingBag(Plain):
    @staticmethod
    def forward(
        layer: Any,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        if type(layer.weight) is not OffloadedWeight:
            return nn.EmbeddingBag.forward(layer, input, offsets, per_sample_weights)
        return weights.embedding_bag(
            input,
            layer.weight,
            offsets,
            mode=layer.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=layer.include_last_offset,
            padding_idx=layer.padding_idx,
        )


KINDS: dict[type, type[Kind]] = {nn.Embedding: Embedding, nn.EmbeddingBag: EmbeddingBag}
