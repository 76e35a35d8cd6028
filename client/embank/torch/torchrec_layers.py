"""TorchRec's collections, offloaded: plain or quantized, with or without managed collisions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules import embedding_modules, mc_embedding_modules
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import MCHManagedCollisionModule
from torchrec.quant import embedding_modules as quantized
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from embank.errors import InvalidRequest
from embank.torch import operators
from embank.torch.layers import Offloaded, layer_obstacle
from embank.torch.subclasses import change_class
from embank.torch.tables import ModelTable
from embank.torch.versions import read_pooled, read_rows

# The input_hash_func of an MCHManagedCollisionModule and its second argument, by feature.
Hashes = dict[str, tuple[Callable[[Tensor, int], Tensor], int]]


class _Output(NamedTuple):
    """One feature of one table."""

    name: str
    key: str  # In the input.
    table: str
    dim: int
    offloaded: bool


class _Collection(Offloaded):
    """An offloaded collection.

    Reads all its offloaded tables in one request. Any others stay as they were.
    """

    _LAYERS: str  # The attribute that has a layer for each table.
    _outputs: list[_Output]
    _dtype: torch.dtype

    @classmethod
    def _find_tables(cls, layer: Any, path: str) -> list[ModelTable]:
        return [
            ModelTable(
                [config.name],
                f"{path}{cls._LAYERS}.{config.name}.weight",
                config.num_embeddings_post_pruning or config.num_embeddings,
                config.embedding_dim,
                _obstacle(layer, config, getattr(layer, cls._LAYERS)[config.name]),
                goes_alone=not _is_quantized(layer),
            )
            for config in _configs(layer)
        ]

    def _use_server(self) -> None:
        layers, configs = getattr(self, self._LAYERS), _configs(self)
        names = embedding_modules.get_embedding_names_by_table(configs)
        self._outputs, features = [], []
        for table, config, own_names in zip(self._tables, configs, names, strict=True):
            for name, key in zip(own_names, config.feature_names, strict=True):
                self._outputs.append(_Output(name, key, config.name, table.dim, bool(table.source)))
                if table.source:
                    features.append({"name": name, "output": _output(config), **table.source})
            if table.source and config.name in layers:
                del layers[config.name]
        self._plan = operators.encode_plan(features)
        self._dtype = getattr(self, "_output_dtype", torch.float32)
        if _is_quantized(self):
            for holder in "tbes", "_emb_modules", "_table_name_to_quantized_weights":
                setattr(self, holder, None)


class OffloadedBags(_Collection):
    _LAYERS = "embedding_bags"
    embedding_bags: Any
    _is_weighted: bool

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        features = maybe_td_to_kjt(features, None)
        positions = {key: position for position, key in enumerate(features.keys())}
        pooled = read_pooled(
            self._connection,
            self._plan,
            features.values(),
            features.offsets(),
            features.weights().float() if self._is_weighted else None,
            features.stride_per_key(),
            [positions[output.key] for output in self._outputs if output.offloaded],
            self._dtype,
        )
        uneven = features.variable_stride_per_key() or features.inverse_indices_or_none()
        if uneven or len(self.embedding_bags):
            pooled = self._assemble(features, positions, pooled)
        names, dims = [each.name for each in self._outputs], [each.dim for each in self._outputs]
        return KeyedTensor(keys=names, length_per_key=dims, values=pooled)

    def _assemble(self, features: Any, positions: dict[str, int], pooled: Tensor) -> Tensor:
        """Adds the tables that stayed here, and gives each sample its bag of a variable batch."""
        inverse = features.inverse_indices_or_none()
        columns, end = [], 0
        for output in self._outputs:
            if output.offloaded:
                start, end = end, end + output.dim
                count = features.stride_per_key()[positions[output.key]]
                own = pooled[:, start:end].narrow(0, 0, count)
            else:
                bags = features.to_dict()[output.key]
                weights = bags.weights() if self._is_weighted else None
                own = self.embedding_bags[output.table](bags.values(), bags.offsets(), weights)
            if inverse is not None and inverse[1].numel():
                own = own.index_select(0, inverse[1][inverse[0].index(output.key.split("@")[0])])
            columns.append(own.to(self._dtype))
        return torch.cat(columns, 1)


class OffloadedSequences(_Collection):
    _LAYERS = "embeddings"
    embeddings: Any
    _need_indices: bool

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        inputs = maybe_td_to_kjt(features, None).to_dict()
        ids = [inputs[output.key].values() for output in self._outputs if output.offloaded]
        fetched = iter(read_rows(self._connection, self._plan, ids, self._dtype))
        sequences = {}
        for output in self._outputs:
            own = inputs[output.key].values()
            rows = next(fetched) if output.offloaded else self.embeddings[output.table](own).float()
            sequences[output.name] = JaggedTensor(
                values=rows,
                lengths=inputs[output.key].lengths(),
                weights=own if self._need_indices else None,
            )
        return sequences


class _Managed(Offloaded):
    """Managed collisions. The server's tables are keyed by id, so nothing is left to remap."""

    _hashes: Hashes

    def _drop_collisions(self) -> None:
        if collisions := getattr(self, "_managed_collision_collection", None):
            self._hashes = {
                key: (module._input_hash_func, module._input_hash_size)
                for table, module in collisions._managed_collision_modules.items()
                if getattr(module, "_input_hash_func", None)
                for key in collisions._table_to_features[table]
            }
            del self._managed_collision_collection

    def _hashed(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        if not self._hashes:
            return features
        keys = features.keys()
        ids = list(features.values().split(features.length_per_key()))
        for key, (function, size) in self._hashes.items():
            ids[keys.index(key)] = function(ids[keys.index(key)], size)
        return KeyedJaggedTensor(
            keys=keys,
            values=torch.cat(ids),
            weights=features.weights_or_none(),
            lengths=features.lengths(),
            stride_per_key_per_rank=features._stride_per_key_per_rank,
            inverse_indices=features.inverse_indices_or_none(),
        )


class OffloadedManaged(_Managed):
    """A managed-collision module that wraps a collection."""

    _embedding_module: Any

    @classmethod
    def _find_tables(cls, layer: Any, path: str) -> list[ModelTable]:
        inner = layer._embedding_module
        tables = _kind_of(inner)[0]._find_tables(inner, f"{path}_embedding_module.")
        return _behind_collisions(layer, inner, tables)

    def _use_server(self) -> None:
        inner = self._embedding_module
        change_class(inner, *_kind_of(inner))
        inner._connection, inner._tables = self._connection, self._tables
        inner._use_server()
        self._drop_collisions()

    def forward(self, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True) -> Any:
        if not mutate_miss_lengths and any(table.skips_unknown for table in self._tables):
            raise InvalidRequest("an offloaded collection cannot do mutate_miss_lengths=False")
        return self._embedding_module(self._hashed(features)), None


class _QuantizedManaged(_Managed):
    """A quantized collection that has its managed collisions within it."""

    @classmethod
    def _find_tables(cls, layer: Any, path: str) -> list[ModelTable]:
        return _behind_collisions(layer, layer, super()._find_tables(layer, path))

    def _use_server(self) -> None:
        super()._use_server()
        self._drop_collisions()

    def forward(self, features: KeyedJaggedTensor) -> Any:
        return super().forward(self._hashed(features)), None


class OffloadedQuantizedManagedBags(_QuantizedManaged, OffloadedBags):
    pass


class OffloadedQuantizedManagedSequences(_QuantizedManaged, OffloadedSequences):
    pass


def _is_quantized(collection: Any) -> bool:
    return hasattr(collection, "_key_to_tables")


def _configs(collection: Any) -> list[Any]:
    """In the order of the output. A quantized collection puts like tables together."""
    if _is_quantized(collection):
        return [config for group in collection._key_to_tables.values() for config in group]
    if hasattr(collection, "embedding_bag_configs"):
        return list(collection.embedding_bag_configs())
    return list(collection.embedding_configs())


def _output(config: Any) -> str:
    return config.pooling.name.lower() if hasattr(config, "pooling") else "jagged"


def _obstacle(collection: Any, config: Any, layer: Any) -> str | None:
    if config.use_virtual_table:
        return "is a virtual table"
    if not _is_quantized(collection):
        if isinstance(layer, torch.nn.EmbeddingBag) and layer.padding_idx is not None:
            return "has a padding_idx that its config does not tell"
        return layer_obstacle(layer)
    if not collection.output_dtype().is_floating_point:
        return f"gives its output as {collection.output_dtype()}"
    return None


def _behind_collisions(owner: Any, collection: Any, tables: list[ModelTable]) -> list[ModelTable]:
    collisions = owner._managed_collision_collection
    modules, keys = collisions._managed_collision_modules, collisions._feature_names
    for table, config in zip(tables, _configs(collection), strict=True):
        module = modules[config.name]
        table.managed, table.goes_alone = True, False
        if isinstance(module, MCHManagedCollisionModule):
            known = module._mch_sorted_raw_ids
            table.has_minus_one = not known.is_meta and bool((known == -1).any())
        elif not isinstance(module, HashZchManagedCollisionModule):
            table.obstacle = f"is behind a {type(module).__name__}"
        elif module.input_mapper._inference_dispatch_div_train_world_size:
            table.obstacle = "has inference_dispatch_div_train_world_size, which loses the ids"
        else:
            pooled = _output(config) != "jagged" and not module._no_bag
            table.skips_unknown = pooled and module.disable_fallback
        if owner._return_remapped_features:
            table.obstacle = "has return_remapped_features, and a server has no row numbers"
        # In these two cases TorchRec gives a table the row numbers of another.
        elif len(set(keys)) < len(keys):
            table.obstacle = "is behind managed collisions in which two tables share a feature"
        elif list(modules) != list(collisions._table_to_features):
            table.obstacle = "is behind managed collision modules that are not in the tables' order"
    return tables


def _kind_of(collection: Any) -> tuple[type[Offloaded], type]:
    base = next(cls for cls in type(collection).__mro__ if cls in MIXINS)
    return MIXINS[base], base


MIXINS: dict[type, type[Offloaded]] = {
    embedding_modules.EmbeddingBagCollection: OffloadedBags,
    embedding_modules.EmbeddingCollection: OffloadedSequences,
    mc_embedding_modules.BaseManagedCollisionEmbeddingCollection: OffloadedManaged,
    quantized.EmbeddingBagCollection: OffloadedBags,
    quantized.EmbeddingCollection: OffloadedSequences,
    quantized.QuantManagedCollisionEmbeddingBagCollection: OffloadedQuantizedManagedBags,
    quantized.QuantManagedCollisionEmbeddingCollection: OffloadedQuantizedManagedSequences,
}
