"""Safetensors files, alone or sharded. The library's own loader copies a whole tensor at once."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from embank_server.importers.stored_tensor import StoredTensor, map_array
from embank_server.store.errors import InvalidInput

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPES: dict[str, Any] = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": ml_dtypes.bfloat16,
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "U64": "<u8",
    "U32": "<u4",
    "U16": "<u2",
    "U8": "u1",
}


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    """`path` is a file, the index of a sharded set, or a folder that holds one of the two."""
    if path.is_dir():
        found = sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.safetensors"))
        if len(found) != 1:
            raise InvalidInput(
                f"{path} holds {len(found)} safetensors files or indexes; name the one to import"
            )
        path = found[0]
    return _read_index(path) if path.suffix == ".json" else _read_file(path)


def _read_index(path: Path) -> dict[str, StoredTensor]:
    try:
        weight_map = json.loads(path.read_bytes())["weight_map"]
        files = {name: path.parent / file for name, file in weight_map.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InvalidInput(f"{path} is not a safetensors index with a weight_map") from error
    shards = {file: _read_file(file) for file in set(files.values())}
    for name, file in files.items():
        if name not in shards[file]:
            raise InvalidInput(f"{path} says that {file.name} holds {name}, but it does not")
    return {name: shards[file][name] for name, file in files.items()}


def _read_file(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        text = file.read(min(header_bytes, _MAX_HEADER_BYTES))
    try:
        return {
            name: _map_tensor(path, 8 + header_bytes, entry)
            for name, entry in json.loads(text).items()
            if name != "__metadata__"
        }
    except InvalidInput:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InvalidInput(f"{path} is cut off, damaged or not a safetensors file") from error


def _map_tensor(path: Path, data_offset: int, entry: dict[str, Any]) -> StoredTensor:
    shape, (start, end) = tuple(entry["shape"]), entry["data_offsets"]
    if entry["dtype"] not in _DTYPES:
        return StoredTensor.unreadable(path, shape, str(entry["dtype"]))
    array = map_array(path, data_offset + start, shape, np.dtype(_DTYPES[entry["dtype"]]))
    if start < 0 or array.nbytes != end - start:
        raise ValueError("the offsets do not fit the shape")
    return StoredTensor.of(path, array)
