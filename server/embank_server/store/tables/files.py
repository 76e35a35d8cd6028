"""Bases and patches: safetensors files that are written as a stream and read through a mapping.

The safetensors package writes only tensors that are in memory whole.
"""

import json
import os
import secrets
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from embank_server.store.files import as_bytes, parsing
from embank_server.store.log.commits import StoredFile
from embank_server.store.tables.mappings import HEADER_BYTES, MappedFile

CACHE_LINE_BYTES = 64
# Linux caches a file in pages no larger than the aligned writes that made it, and can map it with
# huge pages only where the cache has them. So a block is a whole number of huge pages.
_HUGE_PAGE_BYTES = 2 << 20
_BLOCK_BYTES = 2 * _HUGE_PAGE_BYTES
# The end of a file gets a huge page only if it fills one. Padding may add this share to its size.
_LARGEST_PADDING = 0.1
# An upsert's sync can wait behind all the dirty pages of the disk, so few are left to pile up.
_SYNC_BYTES = 16 << 20
_DTYPES = {"U8": "u1", "U32": "<u4", "I64": "<i8"}


class Tensor(NamedTuple):
    name: str
    dtype: str
    row_shape: tuple[int, ...]
    chunks: Iterable[NDArray[Any]]  # Each is [any number, *row_shape].


def write_tensors(folder: Path, tensors: Iterable[Tensor], metadata: dict[str, str]) -> StoredFile:
    """Writes and syncs a file with a new name. Each tensor is read to its end before the next is
    asked for, and starts on a cache line."""
    header: dict[str, Any] = {"__metadata__": metadata}
    with _new_file(folder) as file, ThreadPoolExecutor(1, "embank-write") as disk:
        body = _Body(file, disk)

        def add(name: str, dtype: str, row_shape: tuple[int, ...], chunks: Iterable[Any]) -> None:
            start, rows = body.size, 0
            for chunk in chunks:
                body.append(as_bytes(chunk))
                rows += len(chunk)
            offsets = [start, body.size]
            header[name] = {"dtype": dtype, "shape": [rows, *row_shape], "data_offsets": offsets}

        def pad(name: str, gap: int) -> None:
            if gap:  # Safetensors allows no unclaimed bytes.
                add(f"padding_{name}", "U8", (), [np.zeros(gap, np.uint8)])

        for tensor in tensors:
            pad(f"before_{tensor.name}", -body.size % CACHE_LINE_BYTES)
            add(*tensor)
        gap = -(HEADER_BYTES + body.size) % _HUGE_PAGE_BYTES
        if gap <= body.size * _LARGEST_PADDING:
            pad("at_end", gap)
        digest = body.finish(json.dumps(header).encode())
    return StoredFile(Path(file.name).name, HEADER_BYTES + body.size, digest)


class _Body:
    """Writes a file's bytes in blocks.

    Fills one block while the `disk` thread hashes and writes the one before.
    """

    def __init__(self, file: BinaryIO, disk: ThreadPoolExecutor) -> None:
        self.size = 0
        self._file, self._disk = file, disk
        self._block, self._spare = np.zeros((2, _BLOCK_BYTES), np.uint8)
        self._filled = HEADER_BYTES
        self._digest = xxhash.xxh3_128()
        self._writing: Future[None] | None = None

    def append(self, data: memoryview) -> None:
        self.size += len(data)
        while data:
            piece = np.frombuffer(data[: _BLOCK_BYTES - self._filled], np.uint8)
            self._block[self._filled : self._filled + len(piece)] = piece
            self._filled += len(piece)
            data = data[len(piece) :]
            if self._filled == _BLOCK_BYTES:
                self._hand_over()

    def finish(self, header_json: bytes) -> str:
        """Returns the checksum, which takes the header last, as the file does."""
        self._hand_over().result()
        length = HEADER_BYTES - 8
        header = length.to_bytes(8, "little") + header_json.ljust(length)
        self._digest.update(header)
        self._file.seek(0)
        self._file.write(header)
        self._sync()
        return self._digest.hexdigest()

    def _hand_over(self) -> Future[None]:
        if self._writing:
            self._writing.result()
        self._writing = self._disk.submit(self._write, self._block[: self._filled].data)
        self._block, self._spare, self._filled = self._spare, self._block, 0
        return self._writing

    def _write(self, block: memoryview) -> None:
        self._digest.update(block if self._file.tell() else block[HEADER_BYTES:])
        self._file.write(block)
        if self._file.tell() % _SYNC_BYTES == 0:
            self._sync()

    def _sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())


def copy_table_file(source: MappedFile, folder: Path) -> Path:
    """Writes and syncs a copy with a new name."""
    data = source.data
    with _new_file(folder) as file:
        for start in range(0, len(data), _BLOCK_BYTES):
            file.write(data[start : start + _BLOCK_BYTES].data)
        file.flush()
        os.fsync(file.fileno())
    source.check_unchanged()
    return Path(file.name)


def _new_file(folder: Path) -> BinaryIO:
    """It is read-only from the start, so that `cp` does not write over what a server has mapped."""
    path = folder / f"{secrets.token_hex(16)}.safetensors"
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o444))


def read_tensors(file: MappedFile) -> dict[str, NDArray[Any]]:
    """Read-only views, which keep the file mapped."""
    header, body = np.split(file.data, [HEADER_BYTES])
    with parsing(file.path):
        described = json.loads(header[8:].tobytes())
        described.pop("__metadata__", None)
        return {name: _view(body, each) for name, each in described.items()}


def _view(body: NDArray[np.uint8], tensor: dict[str, Any]) -> NDArray[Any]:
    start, end = tensor["data_offsets"]
    return body[start:end].view(_DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
