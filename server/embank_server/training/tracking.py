"""Finding a model's embedding tables, and hooking their lookups.

TorchRec's own tracker works only on sharded models, and notes lookups rather than gradients.
TorchRec's classes are known here by their attributes, so that plain torch models do not need it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from embank_server.importers.tensors.torchrec_tables import table_name
from embank_server.store.errors import InvalidInput, StoreError
from embank_server.training.shard import Extent, Shard
from embank_server.training.slots import HashedSlots, SortedSlots

_FUSED_KERNELS = "BatchedFusedEmbedding", "BatchedFusedEmbeddingBag"
_DENSE_KERNELS = "BatchedDenseEmbedding", "BatchedDenseEmbeddingBag"
# Where DistributedModelParallel, torch.compile and activation checkpointing keep what they wrap.
_WRAPPED = "_dmp_wrapped_module", "_orig_mod", "_checkpoint_wrapped_module"

Lookups = list[tuple[Shard, torch.Tensor]]


class Tracker:
    """This rank's shards of the `wanted` tables. Closing `undo` takes its hooks off the model."""

    def __init__(
        self,
        model: nn.Module,
        wanted: Callable[[str], bool],
        fallback_id: int | None,
        undo: ExitStack,
    ) -> None:
        self.shards: list[Shard] = []
        self._wanted, self._fallback_id, self._undo = wanted, fallback_id, undo
        self._collisions: dict[str, Any] = {}
        modules = dict(_modules_of(model, "", set()))
        self._pruned = {
            name
            for module in modules
            for name in getattr(module, "table_name_to_unpruned_hash_sizes", ())
        }
        self._sharded: set[nn.Module] = set()
        self._kernels: dict[nn.Module, list[Any]] = {}
        self._by_parameter: dict[int, list[Shard]] = defaultdict(list)
        for module, prefix in modules.items():
            self._visit(f"{prefix}weight", module)
        undo.enter_context(register_optimizer_step_post_hook(self._on_step))

    def prepare(self) -> None:
        """Makes the shards ready to be read."""
        for collection, kernels in self._kernels.items():
            if list(_kernels_of(collection)) != kernels:
                raise StoreError("the model has been resharded; make a new Publisher for it")
            for kernel in kernels:
                kernel.flush()  # Writes back the rows that a GPU caches.
        for shard in self.shards:
            if isinstance(shard.slots, SortedSlots):
                shard.slots.refresh()

    def _visit(self, key: str, module: Any) -> None:
        name = table_name(key) or key
        if hasattr(module, "_managed_collision_collection"):
            self._collisions.update(module._managed_collision_collection._managed_collision_modules)
        elif hasattr(module, "_lookups") and _tables_of(module) is not None:
            self._sharded.update(module.modules())
            self._kernels[module] = list(_kernels_of(module))
            for kernel in self._kernels[module]:
                self._track_kernel(module, kernel)
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            self._track_plain(name, module)
        elif module not in self._sharded and _holds_other_table(key, module) and self._wanted(name):
            raise _unsupported(name, "is neither a torch embedding nor in a sharded collection")

    def _track_plain(self, name: str, module: nn.Embedding | nn.EmbeddingBag) -> None:
        weight, shape = module.weight, (module.num_embeddings, module.embedding_dim)
        if self._wanted(name):
            if type(weight) is not nn.Parameter or tuple(weight.shape) != shape or weight.is_meta:
                raise _unsupported(name, "has no plain parameter that holds its rows")
            extent = Extent(name, shape, range(shape[0]), range(shape[1]), replicated=True)
            self._add(shard := Shard(extent, partial(getattr, module, "weight"), weight))
            if weight.requires_grad:
                self._undo.enter_context(weight.register_hook(shard.on_parameter_gradient))
        # The list also gets the tables that are found later and share this weight.
        hook = partial(_after_plain_lookup, self._by_parameter[id(weight)])
        self._undo.enter_context(module.register_forward_hook(hook, with_kwargs=True))

    def _track_kernel(self, collection: Any, kernel: Any) -> None:
        """A kernel has shards of several tables, and takes their features one after another."""
        kind, spans, end = type(kernel).__name__, [], 0
        for index, table in enumerate(kernel.config.embedding_tables):
            start, end = end, end + table.num_features()
            if not self._wanted(table.name) or not table.local_rows:
                continue
            if kind not in _FUSED_KERNELS + _DENSE_KERNELS:
                raise _unsupported(table.name, f"is in a {kind}, not a fused or dense kernel")
            if not _weights_of(kernel, index).is_floating_point():
                raise _unsupported(table.name, "is quantized")
            row, column = table.local_metadata.shard_offsets if table.local_metadata else (0, 0)
            extent = Extent(
                table.name,
                (table.num_embeddings, table.embedding_dim),
                range(row, row + table.local_rows),
                range(column, column + table.local_cols),
                replicated=not table.local_metadata,
            )
            parameter = (
                _tables_of(collection)[table.name].weight if kind in _DENSE_KERNELS else None
            )
            shard = Shard(extent, partial(_weights_of, kernel, index), parameter)
            self._add(shard)
            spans.append((shard, start, end))
        if spans:
            hook = partial(_after_kernel_lookup, spans)
            self._undo.enter_context(kernel.register_forward_hook(hook))

    def _add(self, shard: Shard) -> None:
        extent = shard.extent
        module = self._collisions.get(extent.table)
        if extent.table in self._pruned:
            raise _unsupported(extent.table, "is pruned in training, which moves its ids")
        if hasattr(module, "_mch_sorted_raw_ids"):
            is_last = extent.rows.stop == extent.shape[0]
            shard.slots = SortedSlots(module, shard.marks, self._fallback_id if is_last else None)
            shard.slots.watch(self._undo)
        elif hasattr(module, "_hash_zch_identities"):
            shard.slots = HashedSlots(module)
        elif module is not None:
            raise _unsupported(extent.table, f"is behind a {type(module).__name__}")
        if shard.parameter is not None:
            self._by_parameter[id(shard.parameter)].append(shard)
        self.shards.append(shard)

    def _on_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                for shard in self._by_parameter.get(id(parameter), ()):
                    shard.on_step()


def _after_plain_lookup(
    shards: Sequence[Shard], module: Any, args: Any, kwargs: Any, output: torch.Tensor
) -> None:
    if torch.compiler.is_compiling():  # Hooks on the output would break the graph.
        return
    ids = args[0] if args else kwargs["input"]
    rows = (ids.values() if ids.is_nested else ids).reshape(-1)
    _note([(shard, rows) for shard in shards], output, rescaled=module.max_norm is not None)


def _after_kernel_lookup(
    spans: Sequence[tuple[Shard, int, int]], kernel: Any, args: Any, output: torch.Tensor
) -> None:
    rows, offsets = args[0].values(), args[0].offset_per_key()
    _note([(shard, rows[offsets[start] : offsets[end]]) for shard, start, end in spans], output)


def _note(lookups: Lookups, output: torch.Tensor, rescaled: bool = False) -> None:
    """Rows are marked by the backward pass, so evaluation marks none, and a flush between the
    two passes misses none. Only a lookup that itself changes rows marks them at once."""
    for shard, rows in lookups:
        if rescaled or (isinstance(shard.slots, HashedSlots) and shard.slots.is_admitting()):
            shard.marks.add(rows)

    def on_gradient(gradient: torch.Tensor) -> None:
        for shard, rows in lookups:
            shard.on_gradient(rows)

    if output.requires_grad:
        output.register_hook(on_gradient)


def _modules_of(
    module: nn.Module, prefix: str, seen: set[nn.Module]
) -> Iterator[tuple[nn.Module, str]]:
    """Each module, before its children, with its prefix in the state dict of the unwrapped model.

    `named_modules` would not do: sharded towers hide their tables from it.
    """
    if module not in seen:
        seen.add(module)
        yield module, prefix
        for name, child in module.named_children():
            is_wrapped = name in _WRAPPED or isinstance(module, DistributedDataParallel)
            yield from _modules_of(child, prefix if is_wrapped else f"{prefix}{name}.", seen)


def _tables_of(collection: Any) -> Any:
    """None for a sharded module that only wraps a collection, as feature processors do."""
    return getattr(collection, "embedding_bags", getattr(collection, "embeddings", None))


def _kernels_of(collection: Any) -> Iterator[Any]:
    for lookup in collection._lookups:
        yield from getattr(lookup, "module", lookup)._emb_modules  # Data-parallel ones are in DDP.


def _weights_of(kernel: Any, index: int) -> torch.Tensor:
    weights: torch.Tensor = kernel.split_embedding_weights()[index]
    return weights


def _holds_other_table(key: str, module: nn.Module) -> bool:
    if type(module) is nn.Module:  # As in TorchRec's fused and quantized collections.
        return table_name(key) is not None
    return type(module).__name__ == "ShardedEmbeddingBag"


def _unsupported(table: str, reason: str) -> InvalidInput:
    return InvalidInput(
        f"table {table!r} {reason}, so its rows cannot be tracked; leave it out with `tables`"
    )
