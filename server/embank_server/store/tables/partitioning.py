"""Splits a stream of rows among the partitions of a table, and reads them back as one."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from embank_server.store.errors import DuplicateKey
from embank_server.store.log.changes import removal
from embank_server.store.log.commits import Partition
from embank_server.store.tables.bases import check_chunk, write_base, write_patch
from embank_server.store.tables.partitions import group, split_ids
from embank_server.store.tables.sources import Chunk, RowSource

BUFFER_BYTES = 32 << 20  # Of all partitions together.
_READ_BYTES = 4 << 20


def write_partitions(folder: Path, table: str, source: RowSource) -> tuple[Partition, ...]:
    """Reads the source once. Only one partition's keys and index are ever in memory.

    The rows wait in a scratch file for each partition, which goes as soon as its base is written.
    """
    if source.partitions == 1:
        return (Partition(*write_base(folder, table, source)),)
    scratch = _Scratch(folder, source)
    for records in _buffered(table, source, scratch.record):
        scratch.append(records)
    return tuple(scratch.write_base(table, number) for number in range(source.partitions))


def _buffered(
    table: str, source: RowSource, record: np.dtype[np.void]
) -> Iterator[NDArray[np.void]]:
    """The source as records, in one buffer that is used again and again."""
    buffer = np.empty(max(1, BUFFER_BYTES // record.itemsize), record)
    filled = position = 0
    for chunk in source.chunks:
        check_chunk(table, chunk, source.format.stride(source.dim), source.keyed)
        start = 0
        while start < len(chunk.rows):
            count = min(len(chunk.rows) - start, len(buffer) - filled)
            into, positions = buffer[filled : filled + count], np.arange(position, position + count)
            into["row"], into["position"] = chunk.rows[start : start + count], positions
            if chunk.keys is not None:
                into["key"] = chunk.keys[start : start + count]
            start, filled, position = start + count, filled + count, position + count
            if filled == len(buffer):
                yield buffer
                filled = 0
    yield buffer[:filled]


class _Scratch:
    """A temporary file of rows for each partition.

    No file stays open, so the number of partitions is not bound by that of descriptors.
    """

    def __init__(self, folder: Path, source: RowSource) -> None:
        self._folder, self._source = folder, source
        name = secrets.token_hex(8)
        self._paths = [folder / f"{name}-{number}.rows" for number in range(source.partitions)]
        row = "row", np.uint8, (source.format.stride(source.dim),)
        self.record = np.dtype([row, ("position", np.int64), *[("key", np.int64)] * source.keyed])

    def append(self, records: NDArray[np.void]) -> None:
        source = self._source
        ids = records["key" if source.keyed else "position"]
        whole = records.view(np.uint8).reshape(-1, self.record.itemsize)
        for number, own in group(ids, source.partitions, source.keyed).items():
            with self._paths[number].open("ab") as file:
                file.write(whole.take(own, axis=0).data)

    def write_base(self, table: str, number: int) -> Partition:
        (path := self._paths[number]).touch()
        source = replace(self._source, chunks=self._chunks(path), rows=None)
        try:
            return Partition(*write_base(self._folder, table, source))
        except DuplicateKey as error:
            positions = np.memmap(path, self.record, "r")["position"]
            first, second = positions[[error.first_row, error.second_row]].tolist()
            raise DuplicateKey(table, error.id, first, second) from None
        finally:
            path.unlink()

    def _chunks(self, path: Path) -> Iterator[Chunk]:
        size_bytes = max(1, _READ_BYTES // self.record.itemsize) * self.record.itemsize
        with path.open("rb") as file:
            while len(records := np.frombuffer(file.read(size_bytes), self.record)):
                keys = records["key"] if self._source.keyed else None
                yield Chunk(np.ascontiguousarray(records["row"]), keys)


def with_erased(
    folder: Path, partitions: Sequence[Partition], ids: NDArray[np.int64], stride: int
) -> tuple[Partition, ...]:
    """The new partitions of a dense table, with patches that tell erased rows from zeros."""
    erased = split_ids(ids, len(partitions), keyed=False)
    return tuple(
        replace(own, patch=write_patch(folder, removal(erased[at], stride)))
        if at in erased
        else own
        for at, own in enumerate(partitions)
    )


def join_partitions(sources: Sequence[RowSource]) -> RowSource:
    """The sources of a dense table must come in chunks of one size, but for their last."""
    first = sources[0]
    if len(sources) == 1:
        return first
    streams = [each.chunks for each in sources]
    chunks = chain.from_iterable(streams) if first.keyed else _in_turn(streams)
    rows = sum(each.rows or 0 for each in sources)
    erased = np.concatenate([each.erased for each in sources])
    return replace(first, chunks=chunks, rows=rows, partitions=len(sources), erased=erased)


def _in_turn(streams: Sequence[Iterable[Chunk]]) -> Iterator[Chunk]:
    for chunks in zip_longest(*streams):
        parts = [chunk.rows for chunk in chunks if chunk is not None]
        rows = np.empty((sum(map(len, parts)), parts[0].shape[1]), np.uint8)
        for number, part in enumerate(parts):
            rows[number :: len(streams)] = part
        yield Chunk(rows)
