"""`offload`: finds a model's embedding layers, checks them all, and only then changes them."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from embank.client import Client
from embank.errors import InvalidRequest
from embank.ids import as_id
from embank.torch import layers
from embank.torch.connections import Connection
from embank.torch.layers import Offloaded
from embank.torch.subclasses import change_class, class_obstacle
from embank.torch.tables import ModelTable, find_source

Model = TypeVar("Model", bound=nn.Module)


@dataclass
class _Layer:
    """An embedding layer at one place in the model. The same module may be at several."""

    module: Any
    path: str
    mixin: type[Offloaded]
    base: type
    tables: list[ModelTable]


def offload(
    model: Model,
    client: Client,
    *,
    prefix: str = "",
    tables: Sequence[str] | None = None,
    fallback_id: int | None = None,
) -> Model:
    """Makes the embedding layers of `model` read their rows from a server, and frees their weights.

    The model is changed in place and returned. After an error it is as it was. Layers that are
    offloaded already move to this client and prefix.

    Args:
        prefix: Goes before each table's name, which is TorchRec's, or else the state dict's key.
        tables: The names or globs, without the prefix, of the tables to offload. All by default.
        fallback_id: Under managed collisions, the id of the row that unknown ids get. By default
            -1, if the table has it.
    """
    if not isinstance(model, nn.Module):
        raise InvalidRequest(f"the model is a {type(model).__name__}; pass a torch.nn.Module")
    if not isinstance(client, Client):
        raise InvalidRequest(f"the client is a {type(client).__name__}; pass an embank.Client")
    found = list(_find_layers(model, "", _mixins()))
    every = [table for layer in found for table in layer.tables]
    _share_names_of_tied(model, every)
    chosen = _choose(every, tables)
    found = [layer for layer in found if any(table in chosen for table in layer.tables)]
    holders = _holders(model, found)
    _refuse_obstacles(found, chosen, holders)
    if fallback_id is not None:
        fallback_id = as_id(fallback_id, "fallback_id")
        if not any(table.managed and not table.skips_unknown for table in chosen):
            raise InvalidRequest("fallback_id applies only to tables with managed collisions")

    served = client.tables()
    for table in chosen:
        table.source = find_source(table, client, served, prefix, fallback_id)
    _refuse_namesakes(chosen)

    connection = Connection.through(client)
    for layer in found:
        change_class(layer.module, layer.mixin, layer.base)
        layer.module._connection, layer.module._tables = connection, layer.tables
        layer.module._use_server()
    for holder in holders.values():
        change_class(holder)
    return model


def _mixins() -> dict[type, type[Offloaded]]:
    if "torchrec" not in sys.modules:  # Then no model has its layers, and it need not be installed.
        return layers.MIXINS
    from embank.torch import torchrec_layers

    return layers.MIXINS | torchrec_layers.MIXINS


def _find_layers(
    module: nn.Module, path: str, mixins: dict[type, type[Offloaded]]
) -> Iterator[_Layer]:
    base = next((cls for cls in type(module).__mro__ if cls in mixins), None)
    if base is None:
        for name, child in module._modules.items():
            if child is not None:
                yield from _find_layers(child, f"{path}{name}.", mixins)
    elif isinstance(module, Offloaded):
        yield _Layer(module, path, mixins[base], base, [replace(each) for each in module._tables])
    else:
        yield _Layer(module, path, mixins[base], base, mixins[base]._find_tables(module, path))


def _keys_by_tensor(model: nn.Module) -> list[list[str]]:
    """The state dict keys of each tensor, which has several if it is tied."""
    keys = defaultdict(list)
    named = model.named_parameters(remove_duplicate=False)
    for key, tensor in chain(named, model.named_buffers(remove_duplicate=False)):
        if tensor.is_floating_point():  # Quantized rows are also under their kernel's keys.
            plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
            keys[(plain and tensor.data_ptr()) or id(tensor)].append(key)
    return list(keys.values())


def _share_names_of_tied(model: nn.Module, tables: list[ModelTable]) -> None:
    """Layers with one weight read one table, under whichever of their names the server has."""
    by_key = {table.weight_key: table for table in tables}
    for keys in _keys_by_tensor(model):
        tied = [by_key[key] for key in keys if key in by_key]
        names = list(dict.fromkeys(name for table in tied for name in table.names))
        others = [key for key in keys if key not in by_key]
        for table in tied:
            table.names, table.tied_keys = names, keys
            if others:
                table.obstacle = f"is tied to {others[0]}, which needs all its rows"


def _choose(tables: list[ModelTable], globs: Sequence[str] | None) -> list[ModelTable]:
    def matches(table: ModelTable, glob: str) -> bool:
        return any(name == glob or fnmatchcase(name, glob) for name in table.names)

    if not tables:
        raise InvalidRequest("the model has no embedding layer that can be offloaded")
    if globs is None:
        return tables
    if isinstance(globs, str) or not (globs := list(globs)):
        raise InvalidRequest(f"tables is {globs!r}; pass a list of one or more names or globs")
    for glob in globs:
        if not any(matches(table, glob) for table in tables):
            known = ", ".join(dict.fromkeys(repr(table.names[0]) for table in tables))
            raise InvalidRequest(f"no table of the model matches {glob!r}; it has {known}")
    return [table for table in tables if any(matches(table, glob) for glob in globs)]


def _holders(model: nn.Module, found: list[_Layer]) -> dict[str, nn.Module]:
    """The modules, by path, that hold any of these layers and have a forward."""
    paths = {
        ".".join(names[:depth])
        for names in (layer.path.split(".")[:-1] for layer in found)
        for depth in range(len(names))
    }
    modules = {path: model.get_submodule(path) for path in sorted(paths)}
    return {
        path: module
        for path, module in modules.items()
        if type(module).forward is not nn.Module.forward or "forward" in vars(module)
    }


def _refuse_obstacles(
    found: list[_Layer], chosen: list[ModelTable], holders: dict[str, nn.Module]
) -> None:
    for layer in found:
        for table in layer.tables:
            if table in chosen and table.obstacle:
                raise InvalidRequest(
                    f"cannot offload {table.weight_key}: it {table.obstacle}; "
                    "leave it out with tables="
                )
            if table not in chosen and (table.source or not table.goes_alone):
                raise InvalidRequest(
                    f"tables= leaves out {table.names[0]!r}, which has to go with the other "
                    f"tables of {layer.path[:-1] or 'the model'}"
                )
    for path, module in (holders | {layer.path[:-1]: layer.module for layer in found}).items():
        if obstacle := class_obstacle(module):
            raise InvalidRequest(f"{path or 'the model'} {obstacle}")


def _refuse_namesakes(tables: list[ModelTable]) -> None:
    readers: dict[str, ModelTable] = {}
    for table in tables:
        first = readers.setdefault(table.source["table"], table)
        if first is not table and first.weight_key not in table.tied_keys:
            raise InvalidRequest(
                f"{first.weight_key} and {table.weight_key} are different weights, but both would "
                f"read table {table.source['table']!r}; offload their modules with a prefix each"
            )
