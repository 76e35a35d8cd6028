"""Finding the embedding tables that a model has on this rank.

TorchRec's classes are known here by their attributes, so that plain torch models do not need it.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from embank.names.table_names import table_names, torchrec_name
from embank_server.store.errors import InvalidInput
from embank_server.training.changes.fingerprints import Fingerprints
from embank_server.training.changes.lookups import Lookups, can_watch
from embank_server.training.keys import Keys, read_keys
from embank_server.training.owners import RowIds, hashed_ids, sorted_ids
from embank_server.training.shard import Extent, Holding, Shape, Shard
from embank_server.training.unservable import why_unservable

_KERNELS = {
    "BatchedFusedEmbedding",
    "BatchedFusedEmbeddingBag",
    "BatchedDenseEmbedding",
    "BatchedDenseEmbeddingBag",
}


class _Layer(NamedTuple):
    """A module of the model, and what the modules around it mean for its tables."""

    module: Any
    path: str  # Starts its keys in the state dict.
    collisions: Any = None  # The collection with managed collisions that it is in.
    pruned: frozenset[str] = frozenset()  # TorchRec's names of tables that training prunes.
    is_compiled: bool = False


class Survey:
    """This rank's shards of the `wanted` tables, by their numbers."""

    def __init__(
        self,
        model: nn.Module,
        wanted: Callable[[str], bool],
        keys: Mapping[str, Any],
        fallback_id: int | None,
        max_scanned_bytes: int | None,
    ) -> None:
        self.shards: dict[int, Shard] = {}
        self._max_scanned_bytes = max_scanned_bytes
        self._model, self._wanted, self._keys, self._fallback_id = model, wanted, keys, fallback_id
        self._known: dict[Hashable, Shard] = {}
        self._string_ids: dict[str, bool] = {}  # By table. It outlasts the table's last key.

    def update(self) -> dict[int, Extent]:
        """Looks at the model afresh, as layers may have been resized or replaced since."""
        layers = list(_layers(_Layer(self._model, "")))
        names = table_names(key for layer in layers for key in _weight_keys(layer))
        first_paths = {layer.module: layer for layer in reversed(layers)}
        shards = [
            shard
            for layer in layers
            if first_paths[layer.module] is layer
            for shard in self._shards_of(layer, names)
        ]
        self.shards = {shard.number: shard for shard in shards}
        self._forget_others()
        return {shard.number: shard.holding.extent for shard in shards}

    def close(self) -> None:
        self.shards = {}
        self._forget_others()

    def _forget_others(self) -> None:
        for identity, shard in list(self._known.items()):
            if shard.number not in self.shards:
                self._known.pop(identity).close()

    def _shards_of(self, layer: _Layer, names: Mapping[str, str]) -> Iterator[Shard]:
        module, key = layer.module, f"{layer.path}weight"
        if _is_sharded(module):
            for lookup in module._lookups:
                # Data-parallel lookups are in DDP.
                for kernel in getattr(lookup, "module", lookup)._emb_modules:
                    yield from self._kernel_shards(layer, kernel, names)
        elif key not in names or not self._wanted(name := names[key]):
            return
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            weight = module.weight
            if type(weight) is not nn.Parameter or weight.ndim != 2 or weight.is_meta:
                problem = "has no plain parameter (it is offloaded, parametrized or on meta)"
                raise _unsupported(name, problem)
            rows, dim = weight.shape
            extent = Extent(name, Shape(rows, dim), range(rows), range(dim), replicated=True)
            yield self._shard(self._holding(layer, key, extent, weight))
        elif _holds_other_table(key, module):
            raise _unsupported(name, "is neither a torch embedding nor in a sharded collection")

    def _kernel_shards(
        self, layer: _Layer, kernel: Any, names: Mapping[str, str]
    ) -> Iterator[Shard]:
        kind, all_weights = type(kernel).__name__, None
        for index, table in enumerate(kernel.config.embedding_tables):
            key = _sharded_key(layer, table.name)
            if not self._wanted(name := names[key]) or not table.local_rows:
                continue
            if kind not in _KERNELS:
                raise _unsupported(name, f"is in a {kind}, not a fused or dense kernel")
            if all_weights is None:
                kernel.flush()  # Writes back the rows that a GPU caches.
                all_weights = kernel.split_embedding_weights()
            if not (weights := all_weights[index]).is_floating_point():
                raise _unsupported(name, "is quantized")
            if reason := why_unservable(layer.module, table):
                raise _unsupported(name, reason)
            row, column = table.local_metadata.shard_offsets if table.local_metadata else (0, 0)
            extent = Extent(
                name,
                Shape(table.num_embeddings, table.embedding_dim),
                range(row, row + table.local_rows),
                range(column, column + table.local_cols),
                replicated=not table.local_metadata,
            )
            holding = self._holding(layer, key, extent, weights)
            most = self._max_scanned_bytes
            is_large = most is not None and weights.nbytes > most
            if is_large and can_watch(kernel) and not layer.is_compiled:  # That skips hooks.
                watch = partial(Lookups, kernel, index, weights, layer.collisions)
                yield self._shard(holding, watch, kernel)
            else:
                yield self._shard(holding)

    def _holding(self, layer: _Layer, key: str, extent: Extent, weights: Tensor) -> Holding:
        """Adds the ids of the rows, if the table has any."""
        name, short_name, shape = extent.table, torchrec_name(key), extent.shape
        if short_name in layer.pruned:
            raise _unsupported(name, "is pruned in training, which moves its ids")
        module = _collision_module(layer, short_name)
        if name in self._keys:
            if module is not None:
                raise InvalidInput(f"table {name!r} has managed collisions, so it takes no keys")
            is_bag = isinstance(layer.module, nn.EmbeddingBag)
            padding_row = layer.module.padding_idx if is_bag else None
            keys = read_keys(name, self._keys[name], shape.rows, padding_row)
            if keys.are_strings is not None:
                self._string_ids[name] = keys.are_strings
            shape = shape._replace(keyed=True, string_ids=self._string_ids.get(name))
            return Holding(extent._replace(shape=shape), weights, partial(_part, keys, extent.rows))
        if module is None:
            return Holding(extent, weights, None)
        extent = extent._replace(
            shape=shape._replace(keyed=True, string_ids=False), replicated=False
        )
        if hasattr(module, "_hash_zch_identities"):
            return Holding(extent, weights, partial(hashed_ids, module))
        if not hasattr(module, "_mch_sorted_raw_ids"):
            raise _unsupported(name, f"is behind a {type(module).__name__}")
        fallback_id = self._fallback_id if extent.rows.stop == shape.rows else None
        extent = extent._replace(has_fallback_row=True)
        return Holding(extent, weights, partial(sorted_ids, module, fallback_id))

    def _shard(
        self,
        holding: Holding,
        changed: Callable[[], Fingerprints | Lookups] = Fingerprints,
        watched: nn.Module | None = None,
    ) -> Shard:
        extent = holding.extent
        identity = extent.table, extent.rows.start, extent.columns.start, watched
        if identity not in self._known:
            self._known[identity] = Shard(holding, changed())
        self._known[identity].holding = holding
        return self._known[identity]


def _layers(layer: _Layer) -> Iterator[_Layer]:
    """Each module under each of its paths, before its children.

    `named_modules` would not do: sharded towers hide their tables from it.
    """
    module = layer.module
    if "_orig_mod" in module._modules or module._compiled_call_impl is not None:
        layer = layer._replace(is_compiled=True)
    if "_managed_collision_collection" in module._modules:
        layer = layer._replace(collisions=module)
    elif "_itep_module" in module._modules:
        pruned = module._itep_module.table_name_to_unpruned_hash_sizes
        layer = layer._replace(pruned=frozenset(pruned))
    yield layer
    if not _is_sharded(module):
        for name, child in module._modules.items():
            if child is not None:
                yield from _layers(layer._replace(module=child, path=f"{layer.path}{name}."))


def _weight_keys(layer: _Layer) -> Iterator[str]:
    """Its keys in the state dict that a table could have."""
    module = layer.module
    if _is_sharded(module):
        yield from (_sharded_key(layer, name) for name in module._table_names)
    elif (
        "weight" in module._parameters
        or isinstance(module, nn.Embedding | nn.EmbeddingBag)
        or _holds_other_table(f"{layer.path}weight", module)
    ):
        yield f"{layer.path}weight"


def _is_sharded(module: nn.Module) -> bool:
    """Not true of a sharded module that only wraps a collection, as feature processors do."""
    return "_lookups" in vars(module) and bool(
        {"embedding_bags", "embeddings"} & {*module._modules}
    )


def _sharded_key(layer: _Layer, table: str) -> str:
    holder = "embedding_bags" if "embedding_bags" in layer.module._modules else "embeddings"
    return f"{layer.path}{holder}.{table}.weight"


def _collision_module(layer: _Layer, table: str | None) -> Any:
    if layer.collisions is None:
        return None
    modules = layer.collisions._managed_collision_collection._managed_collision_modules
    return dict(modules).get(table)


def _part(keys: Keys, rows: range) -> RowIds:
    return RowIds._make(each[rows.start : rows.stop] for each in keys.by_row)


def _holds_other_table(key: str, module: nn.Module) -> bool:
    if type(module) is nn.Module:  # As in TorchRec's fused and quantized collections.
        return torchrec_name(key) is not None
    return type(module).__name__ == "ShardedEmbeddingBag"


def _unsupported(table: str, reason: str) -> InvalidInput:
    return InvalidInput(
        f"table {table!r} {reason}, so it cannot be published; change that, or leave it out with "
        "`tables`"
    )
