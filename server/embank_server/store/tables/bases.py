"""A partition's two files: the base with its rows and index, and the patch of changes to it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank_kernels.formats import ROW_ALIGNMENT
from embank_server.store.errors import InvalidInput
from embank_server.store.files import parsing
from embank_server.store.log.changes import Change, removal
from embank_server.store.log.commits import StoredFile, TableEntry
from embank_server.store.tables.files import Tensor, read_tensors, write_tensors
from embank_server.store.tables.key_index import EMPTY, build_index, find_rows, keys_by_row
from embank_server.store.tables.mappings import MappedFile
from embank_server.store.tables.sources import Chunk, RowSource
from embank_server.store.tables.ticks import TickNumbers

CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class Base:
    """A partition's rows and key index, as read-only views of a mapped file."""

    rows: NDArray[np.uint8]  # [rows, stride], starting on a page.
    index: NDArray[np.int64] | None  # [capacity, 2], if the table is keyed.
    file: MappedFile | None = None
    partition: int = 0
    partitions: int = 1
    ticks: TickNumbers | None = None  # [rows], unless all are 0.

    def row_ticks(self) -> TickNumbers:
        """A copy."""
        return np.zeros(len(self.rows), np.uint32) if self.ticks is None else self.ticks.copy()

    def find(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """The row of each id, or EMPTY."""
        if self.index is not None:
            return find_rows(self.index, ids)
        rows, partition = np.divmod(ids, self.partitions)
        is_held = (partition == self.partition) & (rows >= 0) & (rows < len(self.rows))
        return np.where(is_held, rows, EMPTY)

    def removal(self, ids: NDArray[np.int64]) -> Change:
        """Deletes those of the ids that it has."""
        return removal(ids[self.find(ids) != EMPTY] if len(ids) else ids, self.rows.shape[1])


def write_base(
    folder: Path, table: str, source: RowSource, ticks: TickNumbers | None = None
) -> tuple[StoredFile, int]:
    """Returns the file and its number of rows. Only the keys and their index are held in memory."""
    stride = source.format.stride(source.dim)
    keys: list[NDArray[np.int64]] = []
    count = 0

    def rows() -> Iterator[NDArray[np.uint8]]:
        nonlocal count
        for chunk in source.chunks:
            check_chunk(table, chunk, stride, source.keyed)
            if chunk.keys is not None:
                keys.append(chunk.keys.copy())
            count += len(chunk.rows)
            yield chunk.rows
        if source.rows not in (None, count):
            raise InvalidInput(f"table {table!r} should have {source.rows} rows and has {count}")

    def tensors() -> Iterator[Tensor]:
        yield Tensor("rows", "U8", (stride,), rows())
        if source.keyed:
            yield Tensor("index", "I64", (2,), [build_index(table, keys)])
        yield from _tick_tensors(ticks)

    metadata = {"row_format": source.format.name, "dim": str(source.dim)}
    return write_tensors(folder, tensors(), metadata), count


def check_chunk(table: str, chunk: Chunk, stride: int, keyed: bool) -> None:
    rows, keys = chunk
    if rows.dtype != np.uint8 or rows.shape[1:] != (stride,):
        raise InvalidInput(
            f"table {table!r}: encoded rows must be uint8 [n, {stride}], not {rows.dtype} "
            f"{list(rows.shape)}"
        )
    found = None if keys is None else (keys.dtype, keys.shape)
    if found != ((np.dtype(np.int64), (len(rows),)) if keyed else None):
        raise InvalidInput(
            f"table {table!r} needs {'an' if keyed else 'no'} int64 key for each row"
        )


def read_base(file: MappedFile, entry: TableEntry, partition: int) -> Base:
    """Kernels trust what this returns: every probe of the index ends, at one of the rows."""
    tensors, count = read_tensors(file), entry.partitions[partition].rows
    with parsing(file.path):
        rows = _tensor(tensors, "rows", np.uint8, count, entry.stride)
        if entry.keyed != ("index" in tensors):
            raise ValueError(f"table {entry.name!r} needs {'an' if entry.keyed else 'no'} index")
        if not entry.keyed:
            return Base(rows, None, file, partition, len(entry.partitions))
        index = _tensor(tensors, "index", np.int64, None, 2)
        if index[:, 1].min() != EMPTY or index[:, 1].max() >= count:
            raise ValueError("the index has no free slot, or points outside the rows")
        ticks = _tensor(tensors, "ticks", np.uint32, count) if "ticks" in tensors else None
        return Base(rows, index, file, partition, len(entry.partitions), ticks)


def _tick_tensors(ticks: TickNumbers | None) -> list[Tensor]:
    return [Tensor("ticks", "U32", (), [ticks])] if ticks is not None and ticks.any() else []


def write_patch(folder: Path, change: Change, ticks: TickNumbers | None = None) -> StoredFile:
    tensors = [
        Tensor("ids", "I64", (), [change.ids]),
        Tensor("rows", "U8", change.rows.shape[1:], [change.rows]),
        Tensor("deleted", "I64", (), [change.deleted]),
        *_tick_tensors(ticks),
    ]
    return write_tensors(folder, tensors, {})


def read_patch(file: MappedFile, stride: int) -> tuple[Change, TickNumbers | int]:
    tensors = read_tensors(file)
    with parsing(file.path):
        ids, deleted = (_tensor(tensors, name, np.int64, None) for name in ("ids", "deleted"))
        ticks = _tensor(tensors, "ticks", np.uint32, len(ids)) if "ticks" in tensors else 0
        return Change(ids, _tensor(tensors, "rows", np.uint8, len(ids), stride), deleted), ticks


def _tensor(
    tensors: dict[str, NDArray[Any]], name: str, dtype: type, rows: int | None, *row_shape: int
) -> NDArray[Any]:
    tensor = tensors[name]
    shape = (len(tensor) if rows is None else rows, *row_shape)
    if (tensor.dtype, tensor.shape) != (
        np.dtype(dtype),
        shape,
    ) or tensor.ctypes.data % ROW_ALIGNMENT:
        raise ValueError(f"{name} must be aligned {dtype.__name__} {list(shape)}")
    return tensor


def ticks_after(base: Base, change: Change, ticks: TickNumbers) -> TickNumbers:
    """Those of the rows that `apply_change` gives, for a keyed table. `ticks` are the change's."""
    own, targets, deleted = base.row_ticks(), base.find(change.ids), base.find(change.deleted)
    is_new = targets == EMPTY
    own[targets[~is_new]] = ticks[~is_new]
    return np.concatenate([np.delete(own, deleted[deleted != EMPTY]), ticks[is_new]])


def apply_change(
    entry: TableEntry, base: Base, change: Change, chunk_bytes: int = CHUNK_BYTES
) -> RowSource:
    """The base's rows in their order, changed and without the deleted ones, then the new rows.

    In a dense table a deleted row keeps its place as zero bytes, which every format reads as zeros.
    """
    targets = base.find(change.ids)
    by_target = np.argsort(targets, kind="stable")
    targets = targets[by_target]
    added = by_target[targets == EMPTY]
    deleted = np.sort(base.find(change.deleted))
    step = max(1, chunk_bytes // entry.stride)

    def chunks() -> Iterator[Chunk]:
        keys = None if base.index is None else keys_by_row(base.index, len(base.rows))
        for start in range(0, len(base.rows), step):
            span = start, start + step
            rows = base.rows[slice(*span)].copy()
            written = slice(*np.searchsorted(targets, span))
            rows[targets[written] - start] = change.rows[by_target[written]]
            gone = deleted[slice(*np.searchsorted(deleted, span))] - start
            if keys is None:
                rows[gone] = 0
                yield Chunk(rows)
                continue
            yield Chunk(np.delete(rows, gone, axis=0), np.delete(keys[slice(*span)], gone))
        for start in range(0, len(added), step):
            picked = added[start : start + step]
            yield Chunk(change.rows[picked], change.ids[picked])
        if base.file:  # Or bytes that changed under the reader would get a checksum of their own.
            base.file.check_unchanged()

    if not entry.keyed:
        return RowSource(
            entry.dim, entry.format, False, chunks(), len(base.rows), erased=change.deleted
        )
    count = len(base.rows) + len(added) - int(np.count_nonzero(deleted != EMPTY))
    return RowSource(entry.dim, entry.format, True, chunks(), count, entry.string_ids)
