"""Counts the rows that an erasure hits, without reading the tables.

It looks only at a few slots of each key index, and so cannot check them: nothing but the count
depends on what it finds.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from embank_server.store.backends.backend import Backend
from embank_server.store.erasure.erased import Int64s, locate
from embank_server.store.erasure.touched import last_touches
from embank_server.store.errors import Damaged, VersionPruned
from embank_server.store.files import parsing
from embank_server.store.log.commits import StoredFile, TableEntry
from embank_server.store.reader import State
from embank_server.store.tables.key_index import EMPTY
from embank_server.store.tables.mappings import HEADER_BYTES
from embank_server.store.tables.partitions import partitions_of, split_ids

# For a server that has the table loaded: the version that it has, and which of the ids that holds.
InMemory = Callable[[TableEntry, Int64s], tuple[int, Int64s] | None]

_PROBE_SLOTS = 256
_SLOTS_WORTH_A_PROBE = 4096  # With fewer for each id, the index is read through.
_PIECE_ROWS = 1 << 20


def count_rows(
    state: State, tables: Sequence[TableEntry], ids: Int64s, in_memory: InMemory | None
) -> dict[str, int]:
    """For each table that has some of the ascending `ids`, how many.

    What cannot be read is not counted, since an erasure must get through a damaged store.
    """
    held: dict[str, Int64s] = {}
    known_at: dict[str, int] = {}
    for entry in tables:
        with suppress(Damaged, FileNotFoundError):
            found = in_memory(entry, ids) if in_memory else None
            if found and entry.covers <= found[0] <= state.version:
                version, own = found[0], _unhidden(state, entry, found[1], found[0])
            else:
                version, own = entry.covers, _in_files(state, entry, ids)
            known_at[entry.name], held[entry.name] = version, own
    with suppress(Damaged, VersionPruned):
        for name, last in last_touches(state, known_at, ids).items():
            written = last.pick(~last.is_deleted)
            shown = _unhidden(state, state.tables[name], written.ids, written.versions)
            held[name] = np.union1d(np.setdiff1d(held[name], last.ids), shown)
    return {name: len(own) for name, own in held.items() if len(own)}


def _unhidden(state: State, entry: TableEntry, ids: Int64s, written_by: int | Int64s) -> Int64s:
    return ids[~state.erased(entry.name).hides(ids, written_by)] if len(ids) else ids


def _in_files(state: State, entry: TableEntry, ids: Int64s) -> Int64s:
    backend, found = state.store.backend, [ids[:0]]
    if not entry.keyed:
        ids = ids[(ids >= 0) & (ids < entry.rows)]
    for number, own in split_ids(ids, len(entry.partitions), entry.keyed).items():
        partition = entry.partitions[number]
        held = _in_index(_Unchecked(backend, partition.base), own) if entry.keyed else own
        held = _unhidden(state, entry, held, partition.base_swept)
        if partition.patch:
            patch = _Unchecked(backend, partition.patch)
            written, deleted = (
                np.concatenate(
                    [own[:0], *(np.intersect1d(own, each) for each in patch.pieces(name))]
                )
                for name in ("ids", "deleted")
            )
            written = _unhidden(state, entry, written, partition.patch_swept)
            held = np.union1d(np.setdiff1d(held, deleted), written)
        found.append(held)
    return np.concatenate(found)


def _in_index(base: "_Unchecked", ids: Int64s) -> Int64s:
    capacity = base.length("index")

    def probe(slot: int) -> Iterator[Int64s]:
        for _ in range(capacity // _PROBE_SLOTS + 2):
            yield (slots := base.rows("index", slot, _PROBE_SLOTS))
            if (slots[:, 1] == EMPTY).any():
                return
            slot = (slot + len(slots)) % capacity

    pieces = base.pieces("index")
    if len(ids) * _SLOTS_WORTH_A_PROBE < capacity:
        homes = partitions_of(~ids, capacity, keyed=True)  # See `partition_of`.
        pieces = (slots for home in homes.tolist() for slots in probe(home))
    keys = (slots[slots[:, 1] != EMPTY, 0] for slots in pieces)
    return np.unique(np.concatenate([ids[:0], *(each[locate(ids, each)[0]] for each in keys)]))


class _Unchecked:
    """Reads parts of the int64 tensors of a table file."""

    def __init__(self, backend: Backend[Any], file: StoredFile) -> None:
        self._backend, self._place = backend, backend.layout.tables / file.name
        with parsing(self._place):
            self._tensors = json.loads(backend.read_part(self._place, 8, HEADER_BYTES - 8))

    def length(self, tensor: str) -> int:
        with parsing(self._place):
            return int(self._tensors[tensor]["shape"][0])

    def rows(self, tensor: str, start: int, most: int) -> Int64s:
        with parsing(self._place):
            length, *row_shape = self._tensors[tensor]["shape"]
            row_bytes = 8 * (2 if row_shape else 1)
            offset = HEADER_BYTES + self._tensors[tensor]["data_offsets"][0] + start * row_bytes
            count = min(most, length - start)
            data = self._backend.read_part(self._place, offset, count * row_bytes)
            return np.frombuffer(data, np.int64).reshape(count, *[2] * len(row_shape))

    def pieces(self, tensor: str) -> Iterator[Int64s]:
        for start in range(0, self.length(tensor), _PIECE_ROWS):
            yield self.rows(tensor, start, _PIECE_ROWS)
