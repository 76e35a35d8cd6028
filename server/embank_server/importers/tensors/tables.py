"""From the named tensors of any file to tables: which ones, under what names, with which ids."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray

from embank_kernels.formats import BF16, FP16, FP32, RowFormat
from embank_server.importers.keys import Keys, read_keys, tensor_keys
from embank_server.importers.layouts import LAYOUTS, PackedTensor
from embank_server.importers.options import ImportOptions
from embank_server.importers.source import Array, Block, Source, block_rows, listing
from embank_server.importers.stored_tensor import StoredTensor
from embank_server.importers.tensors import torchrec_tables
from embank_server.store.errors import InvalidInput

Tensors = Mapping[str, StoredTensor]

_FORMATS = {"float64": FP32, "float32": FP32, "float16": FP16, "bfloat16": BF16}


def tensor_sources(tensors: Tensors, options: ImportOptions) -> list[Source]:
    if options.layout is None:
        options.refuse(["dim"], "tensors without a --layout")
    if options.keys is None or options.keys.suffix.lower() == ".npy":
        options.refuse(["encoding", "header"], "anything but text")
    return [_source(name, tensors, options) for name in _select(tensors, options)]


def _select(tensors: Tensors, options: ImportOptions) -> list[str]:
    matrices = [
        name
        for name, tensor in tensors.items()
        if len(tensor.shape) == 2 and not name.endswith(("_qscale", "_qbias"))
    ]
    if not matrices:
        found = _describe(tensors, list(tensors)) or "no tensor"
        raise InvalidInput(f"{options.file} has no 2-D tensor [rows, dim]; it holds {found}")
    known = f"its 2-D tensors are {_describe(tensors, matrices)}"
    if not options.tensor:
        chosen = [name for name in matrices if torchrec_tables.table_name(name)]
        if not chosen and len(matrices) > 1:
            raise InvalidInput(f"{options.file}: choose with --tensor NAME or a glob; {known}")
        return chosen or matrices
    chosen = []
    for pattern in options.tensor:
        matches = [name for name in matrices if name == pattern] or [
            name
            for name in matrices
            if fnmatchcase(name, pattern) or fnmatchcase(_table_name(name), pattern)
        ]
        if not matches:
            raise InvalidInput(f"{options.file}: nothing matches --tensor {pattern}; {known}")
        chosen += matches
    return list(dict.fromkeys(chosen))


def _source(name: str, tensors: Tensors, options: ImportOptions) -> Source:
    tensor = tensors[name]
    place = f"{tensor.file}, {name}" if len(tensors) > 1 else str(tensor.file)
    dim, format, values = _values(place, name, tensors, options)
    rows, used = tensor.shape[0], None
    if managed := torchrec_tables.managed_ids(name, tensors, options.fallback_id):
        options.refuse(["keys", "keys_tensor", "ids"], "a table with managed collisions")
        keys: Keys | None = Keys(managed.ids, "integer")
        used = managed.used
    else:
        options.refuse(["fallback_id"], f"{name}, which has no managed collisions")
        keys = _given_keys(place, name, tensors, options)

    def locate(row: int) -> str:
        in_file = row if used is None else np.flatnonzero(used)[row]
        key = f" (key in {keys.locate(row)})" if keys and keys.locate else ""
        return f"{place}, row {in_file}{key}"

    return Source(
        name=_table_name(name),
        dim=dim,
        format=format,
        ids=keys.kind if keys else "none",
        rows=rows if used is None else int(used.sum()),
        blocks=_blocks(values, rows, keys, used),
        locate=locate,
    )


def _values(
    place: str, name: str, tensors: Tensors, options: ImportOptions
) -> tuple[int, RowFormat, Iterator[Array]]:
    tensor = tensors[name]
    if not tensor.shape[1]:
        raise InvalidInput(f"{place} has shape {list(tensor.shape)}; dim must be at least 1")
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
        origin, keys = str(options.keys), read_keys(options.keys, options)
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
        options.refuse(["keys", "keys_tensor"], "a table with --ids none")
    if len(keys.values) != rows:
        raise InvalidInput(f"{place} has {rows} rows, but {origin} has {len(keys.values)} keys")
    return keys


def _refuse_overlooked_keys(place: str, name: str, tensors: Tensors) -> None:
    """Serving a keyed table by row number would answer with the wrong rows and no error."""
    for other, tensor in tensors.items():
        if (
            tensor.shape == tensors[name].shape[:1]
            and tensor.dtype.startswith(("int", "uint", "str", "object"))
            and not torchrec_tables.table_name(name)
        ):
            raise InvalidInput(
                f"{place}: {other} may be its ids; pass --keys-tensor {other}, "
                "or --ids none to number the rows from 0"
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


def _table_name(tensor_name: str) -> str:
    return torchrec_tables.table_name(tensor_name) or tensor_name


def _describe(tensors: Tensors, names: list[str]) -> str:
    return listing(f"{name} {tensors[name].dtype} {list(tensors[name].shape)}" for name in names)
