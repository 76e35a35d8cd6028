"""`torch.distributed.checkpoint` folders.

Each shard is a `torch.save` archive at some offset of a rank's file. torch's loader would read it
whole and then copy it; here it is mapped, and rows are put together from the shards block by block.
"""

import io
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

from embank_server.importers.source import Array
from embank_server.importers.stored_tensor import StoredTensor, map_array
from embank_server.importers.tensors.numpy_files import member_offset
from embank_server.importers.tensors.torch_files import numpy_dtype
from embank_server.store.errors import InvalidInput


def read_checkpoint(folder: Path) -> dict[str, StoredTensor]:
    """Unpickles the folder's metadata, which can run any code."""
    try:
        metadata = FileSystemReader(folder).read_metadata()
    except Exception as error:  # Unpickling damaged bytes can raise nearly anything.
        raise InvalidInput(f"{folder / '.metadata'} cannot be read: {error}") from error
    return {
        name: _sharded_tensor(folder, name, entry, metadata.storage_data)
        for name, entry in metadata.state_dict_metadata.items()
        if isinstance(entry, TensorStorageMetadata)
    }


def _sharded_tensor(
    folder: Path, name: str, entry: TensorStorageMetadata, places: dict[MetadataIndex, Any]
) -> StoredTensor:
    shape, dtype = tuple(entry.size), numpy_dtype(entry.properties.dtype)
    if dtype is None:
        return StoredTensor.unreadable(folder, shape, str(entry.properties.dtype))

    def slices(rows: int) -> Iterator[Array]:
        shards = [
            (chunk.offsets, _map_shard(folder, places[MetadataIndex(name, chunk.offsets)], dtype))
            for chunk in entry.chunks
            if math.prod(chunk.sizes)
        ]
        for start in range(0, shape[0], rows):
            block = np.empty((min(rows, shape[0] - start), *shape[1:]), dtype)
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


def _map_shard(folder: Path, place: Any, dtype: np.dtype[Any]) -> Array:
    file = folder / place.relative_path
    if getattr(place, "transform_descriptors", None):
        raise InvalidInput(f"{file} is compressed; save the checkpoint without extensions")
    if missing := max(0, place.offset + place.length - file.stat().st_size):
        raise InvalidInput(f"{file} is cut off: at least {missing} bytes are missing")
    saved = map_array(file, place.offset, (place.length,), np.dtype(np.uint8))
    try:
        with io.BufferedReader(_ArrayFile(saved)) as archive:
            tensor = torch.load(archive, map_location="meta", weights_only=True)
            members = zipfile.ZipFile(archive).infolist()
            (data,) = (member for member in members if "/data/" in member.filename)
            storage = saved[member_offset(archive, data) :][: data.file_size]
        strides = [step * dtype.itemsize for step in tensor.stride()]
        offset = tensor.storage_offset() * dtype.itemsize
        return np.ndarray(tensor.shape, dtype, storage.data, offset, strides)
    except Exception as error:
        raise InvalidInput(f"{file}: the shard at byte {place.offset} cannot be read") from error


class _ArrayFile(io.RawIOBase):
    """`io.BytesIO` without the copy."""

    def __init__(self, data: Array) -> None:
        self._data, self._position = data.data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = self._data[self._position : self._position + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)
