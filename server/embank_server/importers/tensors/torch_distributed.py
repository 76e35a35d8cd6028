"""`torch.distributed.checkpoint` folders.

Each shard is a `torch.save` archive at some offset of a rank's file. torch's loader would read it
whole and then copy it; here it is mapped, and rows are put together from the shards block by block.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

from embank_server.importers.source import Array
from embank_server.importers.stored_tensor import StoredTensor, map_array
from embank_server.importers.tensors.torch_files import saved_tensors
from embank_server.importers.tensors.torch_pickle import load, numpy_dtype
from embank_server.store.errors import InvalidInput

_MAX_SETTINGS = 100  # More plain values than these under one name are the items of a vocabulary.


def read_checkpoint(folder: Path) -> dict[str, StoredTensor]:
    """Unpickles the folder's metadata, which can run any code."""
    try:
        metadata = FileSystemReader(folder).read_metadata()
    except Exception as error:  # Unpickling damaged bytes can raise nearly anything.
        raise InvalidInput(f"{folder / '.metadata'} cannot be read: {error}") from error
    places, entries = metadata.storage_data, metadata.state_dict_metadata
    tensors = {
        name: _sharded_tensor(folder, name, entry, places)
        for name, entry in entries.items()
        if isinstance(entry, TensorStorageMetadata)
    }
    # Other values may be ids. A list is saved whole, and a dict item by item.
    others = [name for name in entries if name not in tensors]
    parents = Counter(name.rpartition(".")[0] for name in others)
    for parent, count in parents.items():
        if parent and count > 1 and parent not in tensors:
            problem = "was saved item by item; save the ids as a tensor or a list"
            tensors[parent] = StoredTensor.unreadable(folder, (count,), "object", problem)
    for name in others:
        if parents[name.rpartition(".")[0]] <= _MAX_SETTINGS:
            saved = _read_item(folder, places[MetadataIndex(name)], name)
            tensors |= {key: replace(each, aside=True) for key, each in saved.items()}
    return tensors


def _sharded_tensor(
    folder: Path, name: str, entry: TensorStorageMetadata, places: dict[MetadataIndex, Any]
) -> StoredTensor:
    shape, dtype = tuple(entry.size), numpy_dtype(str(entry.properties.dtype))
    if dtype is None:
        return StoredTensor.unreadable(folder, shape, str(entry.properties.dtype))

    def slices(rows: int) -> Iterator[Array]:
        shards = [
            (chunk.offsets or (0,), _map_shard(folder, places[MetadataIndex(name, chunk.offsets)]))
            for chunk in entry.chunks
            if math.prod(chunk.sizes)
        ]
        count = shape[0] if shape else 1
        for start in range(0, count, rows):
            block = np.empty((min(rows, count - start), *shape[1:]), dtype)
            filled = 0
            for (top, *corner), shard in shards:
                part = shard[max(0, start - top) : max(0, start + len(block) - top)]
                origin = max(0, top - start), *corner
                block[*(slice(at, at + n) for at, n in zip(origin, part.shape, strict=True))] = part
                filled += part.size
            if filled != block.size:
                raise InvalidInput(f"{folder}: shards of {name} are missing from row {start} on")
            yield block

    return StoredTensor(folder, shape, dtype.name, slices)


def _map_shard(folder: Path, place: Any) -> Array:
    return _read_item(folder, place, "shard")["shard"].whole()


def _read_item(folder: Path, place: Any, name: str) -> dict[str, StoredTensor]:
    file = folder / place.relative_path
    if getattr(place, "transform_descriptors", None):
        raise InvalidInput(f"{file} is compressed; save the checkpoint without extensions")
    if not file.exists():
        raise InvalidInput(f"{file} is missing; gather the files of every rank in {folder}")
    if missing := max(0, place.offset + place.length - file.stat().st_size):
        raise InvalidInput(f"{file} is cut off: at least {missing} bytes are missing")
    saved = map_array(file, place.offset, (place.length,), np.dtype(np.uint8))
    return saved_tensors(folder, {name: load(f"{file} at byte {place.offset}", saved)}, name)
