"""`offload`: finds a model's embedding layers, checks them all, and only then changes them."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule

from embank.errors import InvalidRequest
from embank.inputs.features import MISSING, Missing
from embank.inputs.ids import as_id
from embank.inputs.options import choose
from embank.methods.table_calls import Rounding
from embank.torch import layers
from embank.torch.connections import Connection
from embank.torch.forwards import forward_obstacle, give_forward
from embank.torch.layers import Kind, Plain, library_class, put
from embank.torch.tables import ModelTable, find_served, unknown_ids
from embank.torch.trial import memory_of, restored_on_error, try_forward
from embank.transport.calls import Session

Model = TypeVar("Model", bound=nn.Module)


@dataclass
class _Layer:
    """An embedding layer at one place in the model. The same module may be at several."""

    module: Any
    path: str
    kind: type[Kind]
    tables: list[ModelTable]


def offload(
    model: Model,
    client: Session,
    *,
    prefix: str = "",
    tables: Sequence[str] | None = None,
    missing: Missing | Mapping[str, Missing] | None = None,
    fallback_id: int | str | None = None,
    example_inputs: Any = None,
    reply_dtype: str | None = None,
    rounding: Rounding = "nearest",
) -> Model:
    """Makes the embedding layers of `model` read their rows from a server, and frees their weights.

    The model is changed in place and returned. After an error it is as it was. Layers that are
    offloaded already move to this client and prefix, with these options; no forward may run
    meanwhile. The tables of a quantized or managed TorchRec collection must all go together.

    Args:
        client: A `Client`, or what `embank_server.open` returns.
        prefix: Goes before each table's name, which is TorchRec's, or else the state dict's key.
            An alias is resolved now, and the model stays with those tables when it moves.
        tables: The names or globs, without the prefix, of the tables to offload. All by default.
        missing: What an id that its table lacks stands for, as in `Feature`; or a dict from names
            or globs to that, where the first match counts. By default it is an error, or what
            the table's managed collisions make of it.
        fallback_id: The id of the row that unknown ids get. Under managed collisions it is -1 by
            default, if the table has it.
        example_inputs: For two trial forwards in eval mode, before any weight is freed: a tuple of
            the forward's arguments, a dict of them by name, or its only argument.
        reply_dtype, rounding: How values travel, as `dtype` and `rounding` in `lookup`; such as
            "fp8_e4m3" for fewer bytes. The layers still return their weight's dtype.
    """
    if not isinstance(model, nn.Module):
        raise InvalidRequest(f"the model is a {type(model).__name__}; pass a torch.nn.Module")
    connection = Connection.through(client, reply_dtype, rounding)
    found = list(_find_layers(model, "", _kinds()))
    every = [table for layer in found for table in layer.tables]
    _share_names_of_tied(model, every)
    chosen = _choose(every, tables)
    found = [layer for layer in found if any(table in chosen for table in layer.tables)]
    holders = _holders(model, found)
    _refuse_obstacles(found, chosen, holders, tried=example_inputs is not None)
    rules = _missing_by_table(chosen, missing)
    fallback_id = None if fallback_id is None else as_id(fallback_id, "fallback_id")

    served = connection.tables()
    for table in chosen:
        name = find_served(table, connection, served, prefix)
        options = unknown_ids(table, connection, name, rules.get(table), fallback_id)
        table.source = {"table": name, "dim": table.dim, **options}
    if fallback_id is not None and not any("fallback_id" in table.source for table in chosen):
        raise InvalidRequest("fallback_id applies only to missing='fallback' or managed collisions")
    _refuse_namesakes(chosen)

    by_key = {table.weight_key: table for table in chosen}
    freed = {memory_of(tensor): by_key[key] for key, tensor in _tensors(model) if key in by_key}
    for key, tensor in _tensors(model):
        if key not in by_key:  # Parameters may lie side by side in one allocation.
            freed.pop(memory_of(tensor), None)
    with restored_on_error(model):
        for holder in holders.values():
            give_forward(holder)
        for layer in found:
            layer.kind.use_server(layer.module, layer.tables, connection)
            put(layer.module, "_offloaded_tables", layer.tables)
        if example_inputs is not None:
            try_forward(model, example_inputs, freed)
    return model


def _kinds() -> dict[type, type[Kind]]:
    if "torchrec" not in sys.modules:  # Then no model has its layers, and it need not be installed.
        return layers.KINDS
    from embank.torch import torchrec_layers

    return layers.KINDS | torchrec_layers.KINDS


def _find_layers(module: nn.Module, path: str, kinds: dict[type, type[Kind]]) -> Iterator[_Layer]:
    kind = kinds.get(library_class(module, kinds))
    if kind:
        known = [replace(each) for each in vars(module).get("_offloaded_tables", ())]
        yield _Layer(module, path, kind, known or kind.find_tables(module, path))
    if not kind or issubclass(kind, Plain):
        for name, child in module._modules.items():
            if child is not None:
                yield from _find_layers(child, f"{path}{name}.", kinds)


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    named = model.named_parameters(remove_duplicate=False)
    return chain(named, model.named_buffers(remove_duplicate=False))


def _keys_by_tensor(model: nn.Module) -> list[list[str]]:
    """The state dict keys of each tensor, which has several if it is tied."""
    keys = defaultdict(list)
    for key, tensor in _tensors(model):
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
    if not tables:
        raise InvalidRequest("the model has no embedding layer that can be offloaded")
    if globs is None:
        return tables
    if isinstance(globs, str) or not (globs := list(globs)):
        raise InvalidRequest(f"tables is {globs!r}; pass a list of one or more names or globs")
    matched = {table for glob in globs for table in _matching(tables, glob, "table of the model")}
    return [table for table in tables if table in matched]


def _matching(tables: list[ModelTable], glob: str, what: str) -> list[ModelTable]:
    found = [
        table
        for table in tables
        if any(name == glob or fnmatchcase(name, glob) for name in table.names)
    ]
    if not found:
        known = ", ".join(dict.fromkeys(repr(table.names[0]) for table in tables))
        raise InvalidRequest(f"no {what} matches {glob!r}; there are {known}")
    return found


def _missing_by_table(
    tables: list[ModelTable], missing: Missing | Mapping[str, Missing] | None
) -> dict[ModelTable, Missing]:
    rules: dict[ModelTable, Missing] = {}
    if missing is not None:
        for glob, rule in (missing if isinstance(missing, Mapping) else {"*": missing}).items():
            choose("missing", rule, MISSING)
            rules = dict.fromkeys(_matching(tables, glob, "table to offload"), rule) | rules
    return rules


def _holders(model: nn.Module, found: list[_Layer]) -> dict[str, nn.Module]:
    """These layers and the modules that hold them, by path, if they have a forward."""
    paths = {
        ".".join(names[:depth])
        for names in (layer.path.split(".") for layer in found)
        for depth in range(len(names))
    }
    modules = {path: model.get_submodule(path) for path in sorted(paths)}
    return {
        path: module
        for path, module in modules.items()
        if (type(module).forward is not nn.Module.forward or "forward" in vars(module))
        and not isinstance(module, OptimizedModule)  # It only calls the module within.
    }


def _refuse_obstacles(
    found: list[_Layer], chosen: list[ModelTable], holders: dict[str, nn.Module], tried: bool
) -> None:
    for layer in found:
        for table in layer.tables:
            if table in chosen and table.obstacle:
                raise InvalidRequest(
                    f"cannot offload {table.weight_key}: it {table.obstacle}; "
                    "leave it out with tables="
                )
            if table in chosen and table.weight_reader and not (tried or table.source):
                raise InvalidRequest(
                    f"cannot offload {table.weight_key}: it is read by {table.weight_reader}."
                    "forward itself; leave it out with tables=, or pass example_inputs to try it"
                )
            if table not in chosen and (table.source or not table.goes_alone):
                raise InvalidRequest(
                    f"tables= leaves out {table.names[0]!r}, which has to go with the other "
                    f"tables of {layer.path[:-1] or 'the model'}"
                )
    for path, module in holders.items():
        if obstacle := forward_obstacle(module):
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
