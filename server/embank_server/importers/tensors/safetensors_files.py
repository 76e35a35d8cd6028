"""Safetensors files, alone or sharded. The library itself reads FP8 only through torch."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from embank_server.importers.ids.overlooked import noted_ids
from embank_server.importers.stored_tensor import StoredTensor, map_array
from embank_server.importers.tensors.indexes import read_sharded
from embank_server.importers.tensors.model2vec import with_a_row_for_each_token
from embank_server.store.errors import InvalidInput

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPES: dict[str, Any] = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "U64": "<u8",
    "U32": "<u4",
    "U16": "<u2",
    "I8": "i1",
    "U8": "u1",
    "BOOL": "?",
}


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    tensors = read_sharded(path, ("*.safetensors.index.json", "*.safetensors"), _read_file)
    return with_a_row_for_each_token(tensors)


def _read_file(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        text = file.read(min(header_bytes, _MAX_HEADER_BYTES))
    try:
        header = json.loads(text)
        notes = noted_ids(path, header.pop("__metadata__", None) or {})
        return {f"__metadata__.{name}": replace(ids, aside=True) for name, ids in notes.items()} | {
            name: _map_tensor(path, 8 + header_bytes, entry) for name, entry in header.items()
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
