"""Turns a file's named tensors into tables: selects them, names them and finds their ids."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray

from embank.names.table_names import table_names, torchrec_name, unwrapped_key
from embank_kernels.formats import BF16, FP16, FP32
from embank_server.importers.ids.keys import Keys, is_keys, read_keys, tensor_keys
from embank_server.importers.ids.overlooked import could_be_ids, could_map_ids
from embank_server.importers.layouts import LAYOUTS, PackedTensor
from embank_server.importers.options import ImportOptions
from embank_server.importers.source import Array, Block, Source, block_rows, listing
from embank_server.importers.stored_tensor import StoredTensor
from embank_server.importers.tensors import quantized, torchrec_tables
from embank_server.store.errors import InvalidInput

Tensors = Mapping[str, StoredTensor]

_FORMATS = {"float64": FP32, "float32": FP32, "float16": FP16, "bfloat16": BF16}


def tensor_sources(tensors: Tensors, options: ImportOptions) -> list[Source]:
    if options.layout is None:
        options.refuse(["dim"], "tensors without a --layout")
    # A copy that is kept beside the model must not change what the model's tables are called.
    tables = table_names(name for name in tensors if tensors[name].aside)
    tables |= table_names(name for name in tensors if not tensors[name].aside)
    names = _select(tensors, tables, options)
    if not any(torchrec_tables.takes_fallback_id(name, tensors) for name in names):
        options.refuse(["fallback_id"], "tables without an MCHManagedCollisionModule")
    return [_source(name, tables[name], tensors, options) for name in names]


def _select(tensors: Tensors, tables: Mapping[str, str], options: ImportOptions) -> list[str]:
    every = [
        name
        for name, tensor in tensors.items()
        if len(tensor.shape) == 2
        and name != options.keys_tensor
        and not (name.endswith(("_qscale", "_qbias")) or quantized.is_fp8_scale(name, tensors))
    ]
    if not every:
        found = _describe(tensors, list(tensors)) or "no tensor"
        raise InvalidInput(f"{options.file} has no 2-D tensor [rows, dim]; it holds {found}")
    matrices = [name for name in every if not tensors[name].aside] or every
    known = f"its 2-D tensors are {_describe(tensors, matrices)}"
    if not options.tensor:
        chosen = [name for name in matrices if torchrec_name(name)]
        if not chosen and len(matrices) > 1:
            raise InvalidInput(f"{options.file}: choose with --tensor NAME or a glob; {known}")
        return chosen or matrices
    chosen = []
    for pattern in options.tensor:
        matches = [name for name in every if name == pattern] or [
            name
            for name in matrices
            if any(fnmatchcase(each, pattern) for each in (name, unwrapped_key(name), tables[name]))
        ]
        if not matches:
            raise InvalidInput(f"{options.file}: nothing matches --tensor {pattern}; {known}")
        chosen += matches
    return list(dict.fromkeys(chosen))


def _source(name: str, table: str, tensors: Tensors, options: ImportOptions) -> Source:
    tensor = tensors[name]
    place = f"{tensor.file}, {name}" if len(tensors) > 1 else str(tensor.file)
    dim, format, values = _values(place, name, tensors, options)
    rows, used = tensor.shape[0], None
    if managed := torchrec_tables.managed_ids(name, tensors, options.fallback_id):
        options.refuse(["keys", "keys_tensor", "ids"], "a table with managed collisions")
        keys: Keys | None = Keys(managed.ids, "integer")
        used = managed.used
    else:
        keys = _given_keys(place, name, tensors, options)

    def locate(row: int) -> str:
        in_file = row if used is None else np.flatnonzero(used)[row]
        return f"{place}, row {in_file}{keys.note(row) if keys else ''}"

    return Source(
        name=table,
        dim=dim,
        format=format,
        ids=keys.kind if keys else "none",
        rows=rows if used is None else int(used.sum()),
        blocks=_blocks(values, rows, keys, used),
        locate=locate,
        tensor=name if len(tensors) > 1 else None,
    )


def _values(place: str, name: str, tensors: Tensors, options: ImportOptions) -> quantized.Values:
    tensor = tensors[name]
    if tensor.problem:
        raise InvalidInput(f"{place} {tensor.problem}")
    if not tensor.shape[1]:
        raise InvalidInput(f"{place} has shape {list(tensor.shape)}; dim must be at least 1")
    if tensor.scales is not None or tensor.dtype.startswith("float8"):
        options.refuse(["layout"], f"{name}, which tells how it is quantized")
        if tensor.scales is not None:
            return quantized.affine_values(place, tensor)
        return quantized.fp8_values(place, name, tensors)
    if tensor.dtype in _FORMATS:
        if options.layout:
            raise InvalidInput(f"{place} is {tensor.dtype}, and --layout is for packed uint8 rows")
        dim = tensor.shape[1]
        return dim, _FORMATS[tensor.dtype], tensor.slices(block_rows(dim))
    if tensor.dtype != "uint8":
        raise InvalidInput(f"{place} is {tensor.dtype}; a table is one of {', '.join(_FORMATS)}")
    if options.layout is None:
        raise InvalidInput(
            f"{place} is uint8 {list(tensor.shape)}, which does not tell how its rows are packed; "
            f"pass --layout ({', '.join(LAYOUTS)}) and --dim"
        )
    split = torchrec_tables.split_scales(name, tensors)
    packed = PackedTensor(place, tensor, split, LAYOUTS[options.layout])
    dim = packed.checked_dim(options.dim)
    if (dims := torchrec_tables.known_dims(name, tensors)) and dim not in dims:
        found = listing(map(str, sorted(dims)))
        raise InvalidInput(f"{place}: its collection has tables of dim {found}, but none of {dim}")
    return dim, packed.layout.format, packed.blocks(dim)


def _given_keys(place: str, name: str, tensors: Tensors, options: ImportOptions) -> Keys | None:
    rows = tensors[name].shape[0]
    if options.keys is not None:
        options.refuse(["keys_tensor"], "a table with --keys")
        origin, keys = str(options.keys), read_keys(options.keys, options, rows)
    elif options.keys_tensor is not None:
        if options.keys_tensor not in tensors:
            raise InvalidInput(
                f"{options.file} has no tensor {options.keys_tensor}; "
                f"it holds {_describe(tensors, list(tensors))}"
            )
        origin = f"{options.file}, {options.keys_tensor}"
        keys = tensor_keys(origin, tensors[options.keys_tensor], options.ids)
    else:
        if options.ids != "none":
            options.refuse(["ids"], "a tensor without --keys")
            _refuse_overlooked_keys(place, name, tensors)
        return None
    if options.ids == "none":
        options.refuse(["keys_tensor"], "a table with --ids none")
    if len(keys.values) != rows:
        raise InvalidInput(f"{place} has {rows} rows, but {origin} has {len(keys.values)} keys")
    return keys


def _refuse_overlooked_keys(place: str, name: str, tensors: Tensors) -> None:
    rows = tensors[name].shape[0]
    in_torchrec = bool(torchrec_name(name))  # Which has many lists of its own.
    others = [
        each for each in tensors if each != name and not torchrec_tables.is_managed_state(each)
    ]
    if found := [each for each in others if could_be_ids(each, tensors[each], rows, in_torchrec)]:
        usable = [each for each in found if is_keys(tensors[each])]
        advice = f"pass --keys-tensor {usable[0]}" if usable else "save them as integers or strings"
        doubt = f"may be its ids; {advice}"
    elif found := [
        each for each in others if could_map_ids(each, tensors[each], rows, in_torchrec)
    ]:
        doubt = "may say which row each id gets; save a table with a row for each id"
    else:
        return
    raise InvalidInput(
        f"{place}: {_describe(tensors, found)} {doubt}, "
        "or pass --ids none to number the rows from 0"
    )


def _blocks(
    slices: Iterator[Array], rows: int, keys: Keys | None, used: NDArray[np.bool_] | None
) -> Iterator[Block]:
    end = 0
    for values in slices:
        start, end = end, end + len(values)
        ids = keys.values[start:end] if keys else None
        if ids is not None and used is not None:
            values, ids = values[used[start:end]], ids[used[start:end]]
        yield Block(values, ids, end / rows)


def _describe(tensors: Tensors, names: list[str]) -> str:
    return listing(f"{name} {tensors[name].dtype} {list(tensors[name].shape)}" for name in names)
