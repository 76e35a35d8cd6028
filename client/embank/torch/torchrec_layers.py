"""TorchRec's collections, offloaded: plain or quantized, with or without managed collisions."""

import json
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
from embank.torch.connections import Connection
from embank.torch.forwards import give_forward, read
from embank.torch.layers import (
    Embedding,
    EmbeddingBag,
    Kind,
    layer_obstacle,
    library_class,
    names_of,
    put,
)
from embank.torch.reads import Plan, Read
from embank.torch.tables import ModelTable

# The input_hash_func of an MCHManagedCollisionModule and its second argument, by feature.
Hashes = dict[str, tuple[Callable[[Tensor, int], Tensor], int]]


class _Output(NamedTuple):
    """One feature of one table."""

    name: str
    key: str  # In the input.
    table: str
    dim: int
    offloaded: bool


class _StandIn(Kind):
    """An instance runs in place of the forward of TorchRec's class."""

    def __init__(self, layer: Any, tables: list[ModelTable], connection: Connection) -> None:
        """Frees what the layer no longer needs."""
        raise NotImplementedError

    @classmethod
    def use_server(cls, layer: Any, tables: list[ModelTable], connection: Connection) -> None:
        put(layer, "_stand_in", cls(layer, tables, connection))
        give_forward(layer, library_class(layer, KINDS))


class _Collection(_StandIn):
    """Reads all the offloaded tables of a collection at once. Any others stay as they were."""

    LAYERS: str  # The attribute that has a layer for each table.
    PLAIN: type[Kind]  # The kind of those layers.

    @classmethod
    def find_tables(cls, layer: Any, path: str) -> list[ModelTable]:
        tables = []
        for config in _configs(layer):
            key = f"{path}{cls.LAYERS}.{config.name}.weight"
            table = ModelTable(
                list(dict.fromkeys([config.name, *names_of(key)])),
                key,
                config.num_embeddings_post_pruning or config.num_embeddings,
                config.embedding_dim,
                _obstacle(layer, config, getattr(layer, cls.LAYERS)[config.name]),
                goes_alone=not _is_quantized(layer),
                pooled=hasattr(config, "pooling"),
            )
            tables.append(table)
        return tables

    def __init__(self, layer: Any, tables: list[ModelTable], connection: Connection) -> None:
        layers, configs = getattr(layer, self.LAYERS), _configs(layer)
        names = embedding_modules.get_embedding_names_by_table(configs)
        self.connection = connection
        self.dtype = getattr(layer, "_output_dtype", torch.float32)
        self.outputs, features = [], []
        for table, config, own_names in zip(tables, configs, names, strict=True):
            for name, key in zip(own_names, config.feature_names, strict=True):
                self.outputs.append(_Output(name, key, config.name, table.dim, bool(table.source)))
                if table.source:
                    features.append({"name": name, "output": _output(config), **table.source})
            if _is_quantized(layer):
                layers._modules.pop(config.name, None)
            elif table.source:
                self.PLAIN.use_server(layers[config.name], [table], connection)
        self.keys = [output.key for output in self.outputs if output.offloaded]
        self.all_features = json.dumps(features)
        self.each_feature = [json.dumps([feature]) for feature in features]
        if _is_quantized(layer):
            for holder in "tbes", "_emb_modules", "_table_name_to_quantized_weights":
                put(layer, holder, None)


class Bags(_Collection):
    LAYERS = "embedding_bags"
    PLAIN = EmbeddingBag

    def forward(self, layer: Any, features: KeyedJaggedTensor) -> Any:
        features = maybe_td_to_kjt(features, None)
        positions = {key: position for position, key in enumerate(features.keys())}
        tensors = [features.values(), features.offsets()]
        if layer._is_weighted:
            tensors.append(features.weights().float())
        keys = tuple([positions[key] for key in self.keys])
        plan = Plan(
            self.all_features,
            self.dtype,
            "bounds",
            layer._is_weighted,
            keys=keys,
            key_count=len(positions),
        )
        uneven = features.variable_stride_per_key()
        wanted = Read(plan, tensors, features.stride_per_key() if uneven else ())
        [pooled] = read(self.connection, [wanted])
        if uneven or features.inverse_indices_or_none() or len(keys) < len(self.outputs):
            pooled = self._assemble(layer, features, positions, pooled)
        names, dims = [each.name for each in self.outputs], [each.dim for each in self.outputs]
        return KeyedTensor(keys=names, length_per_key=dims, values=pooled)

    def _assemble(
        self, layer: Any, features: Any, positions: dict[str, int], pooled: Tensor
    ) -> Tensor:
        """Adds the tables that stayed here, and gives each sample its bag of a variable batch."""
        inverse = features.inverse_indices_or_none()
        columns, end = [], 0
        for output in self.outputs:
            if output.offloaded:
                start, end = end, end + output.dim
                count = features.stride_per_key()[positions[output.key]]
                own = pooled[:, start:end].narrow(0, 0, count)
            else:
                bags = features.to_dict()[output.key]
                weights = bags.weights() if layer._is_weighted else None
                own = layer.embedding_bags[output.table](bags.values(), bags.offsets(), weights)
            if inverse is not None and inverse[1].numel():
                own = own.index_select(0, inverse[1][inverse[0].index(output.key.split("@")[0])])
            columns.append(own.to(self.dtype))
        return torch.cat(columns, 1)


class Sequences(_Collection):
    LAYERS = "embeddings"
    PLAIN = Embedding

    def forward(self, layer: Any, features: KeyedJaggedTensor) -> Any:
        inputs = maybe_td_to_kjt(features, None).to_dict()
        reads = [
            Read(Plan(feature, self.dtype), [inputs[key].values()])
            for feature, key in zip(self.each_feature, self.keys, strict=True)
        ]
        fetched = iter(read(self.connection, reads))
        sequences = {}
        for output in self.outputs:
            own = inputs[output.key].values()
            rows = (
                next(fetched) if output.offloaded else layer.embeddings[output.table](own).float()
            )
            sequences[output.name] = JaggedTensor(
                values=rows,
                lengths=inputs[output.key].lengths(),
                weights=own if layer._need_indices else None,
            )
        return sequences


def _drop_collisions(layer: Any) -> Hashes:
    """The server's tables are keyed by id, so nothing is left to remap, and only hashes remain."""
    if "_stand_in" in vars(layer):
        hashes: Hashes = layer._stand_in.hashes
        return hashes
    collisions = layer._modules.pop("_managed_collision_collection")
    return {
        key: (module._input_hash_func, module._input_hash_size)
        for table, module in collisions._managed_collision_modules.items()
        if getattr(module, "_input_hash_func", None)
        for key in collisions._table_to_features[table]
    }


def _hashed(features: KeyedJaggedTensor, hashes: Hashes) -> KeyedJaggedTensor:
    if not hashes:
        return features
    keys = features.keys()
    ids = list(features.values().split(features.length_per_key()))
    for key, (function, size) in hashes.items():
        ids[keys.index(key)] = function(ids[keys.index(key)], size)
    return KeyedJaggedTensor(
        keys=keys,
        values=torch.cat(ids),
        weights=features.weights_or_none(),
        lengths=features.lengths(),
        stride_per_key_per_rank=features._stride_per_key_per_rank,
        inverse_indices=features.inverse_indices_or_none(),
    )


class Managed(_StandIn):
    """A managed-collision module that wraps a collection."""

    @classmethod
    def find_tables(cls, layer: Any, path: str) -> list[ModelTable]:
        inner = layer._embedding_module
        tables = KINDS[library_class(inner, KINDS)].find_tables(inner, f"{path}_embedding_module.")
        return _behind_collisions(layer, inner, tables)

    def __init__(self, layer: Any, tables: list[ModelTable], connection: Connection) -> None:
        inner = layer._embedding_module
        KINDS[library_class(inner, KINDS)].use_server(inner, tables, connection)
        self.hashes = _drop_collisions(layer)
        self.skips_unknown = any(table.skips_unknown for table in tables)

    def forward(
        self, layer: Any, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True
    ) -> Any:
        if not mutate_miss_lengths and self.skips_unknown:
            raise InvalidRequest("an offloaded collection cannot do mutate_miss_lengths=False")
        return layer._embedding_module(_hashed(features, self.hashes)), None


class _QuantizedManaged(_Collection):
    """A quantized collection that has its managed collisions within it."""

    @classmethod
    def find_tables(cls, layer: Any, path: str) -> list[ModelTable]:
        return _behind_collisions(layer, layer, super().find_tables(layer, path))

    def __init__(self, layer: Any, tables: list[ModelTable], connection: Connection) -> None:
        super().__init__(layer, tables, connection)
        self.hashes = _drop_collisions(layer)

    def forward(self, layer: Any, features: KeyedJaggedTensor) -> Any:
        return super().forward(layer, _hashed(features, self.hashes)), None  # type: ignore[misc]


class QuantizedManagedBags(_QuantizedManaged, Bags):
    pass


class QuantizedManagedSequences(_QuantizedManaged, Sequences):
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
            table.skips_unknown = table.pooled and not module._no_bag and module.disable_fallback
        if owner._return_remapped_features:
            table.obstacle = "has return_remapped_features, and a server has no row numbers"
        # In these two cases TorchRec gives a table the row numbers of another.
        elif len(set(keys)) < len(keys):
            table.obstacle = "is behind managed collisions in which two tables share a feature"
        elif list(modules) != list(collisions._table_to_features):
            table.obstacle = "is behind managed collision modules that are not in the tables' order"
    return tables


KINDS: dict[type, type[Kind]] = {
    embedding_modules.EmbeddingBagCollection: Bags,
    embedding_modules.EmbeddingCollection: Sequences,
    mc_embedding_modules.BaseManagedCollisionEmbeddingCollection: Managed,
    quantized.EmbeddingBagCollection: Bags,
    quantized.EmbeddingCollection: Sequences,
    quantized.QuantManagedCollisionEmbeddingBagCollection: QuantizedManagedBags,
    quantized.QuantManagedCollisionEmbeddingCollection: QuantizedManagedSequences,
}
