"""Compares two tables, or those of two prefixes: shapes, ids, norms, and how far rows have moved.

The tables stay mapped, and are read a block at a time. Only their uncompacted changes are copied.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from embank.names.aliases import named_by, resolve
from embank_kernels import cpu
from embank_kernels.formats import FP32
from embank_server.store.erasure.erased import Int64s, locate
from embank_server.store.log.aliasing import check_same_kind, nothing_named
from embank_server.store.log.changes import Change
from embank_server.store.log.replacing import id_kind
from embank_server.store.reader import State
from embank_server.store.tables.bases import Base
from embank_server.store.tables.key_index import EMPTY
from embank_server.store.tables.partitions import group

Values = NDArray[np.float32]

_BLOCK_VALUES = 1 << 20
_MOST_BLOCK_ROWS = 1 << 16
_ROUNDING = 1e-12  # Means of equal rows differ by less, in whatever order they are summed.


@dataclass
class Side:
    """One of the two tables. Its norms are None if it has no rows."""

    name: str
    format: str
    dim: int
    ids: str  # Their kind.
    rows: int = 0  # Without the erased ones.
    zero_rows: int = 0
    mean_norm: float | None = None
    max_norm: float | None = None

    def add(self, values: Values) -> None:
        if len(norms := _norms(values)):
            self.mean_norm = _joined_mean(self.mean_norm, self.rows, norms)
            self.max_norm = max(self.max_norm or 0.0, float(norms.max()))
            self.rows += len(norms)
            self.zero_rows += int(np.count_nonzero(norms == 0))


@dataclass
class Movement:
    """Of the rows whose ids both tables have. Distances are Euclidean."""

    rows: int = 0
    changed_rows: int = 0
    mean_cosine: float = 0.0  # A row of zeros has 1 with another, and 0 with any other row.
    mean_distance: float = 0.0
    max_distance: float = 0.0
    farthest_id: int | None = None

    def add(self, ids: Int64s, old: Values, new: Values) -> None:
        distances, lengths = (
            _norms(np.subtract(new, old, dtype=np.float64)),
            _norms(old) * _norms(new),
        )
        dots = np.einsum("ij,ij->i", old, new, dtype=np.float64)
        cosines = np.divide(dots, lengths, out=np.zeros(len(ids)), where=lengths > 0)
        cosines[distances == 0] = 1
        self.mean_cosine = _joined_mean(self.mean_cosine, self.rows, cosines)
        self.mean_distance = _joined_mean(self.mean_distance, self.rows, distances)
        if distances[farthest := distances.argmax()] > self.max_distance:
            self.max_distance, self.farthest_id = float(distances[farthest]), int(ids[farthest])
        self.rows += len(ids)
        self.changed_rows += int(np.count_nonzero(distances))


@dataclass
class Difference:
    """Between two tables. Under prefixes, one of them may be absent."""

    old: Side | None
    new: Side | None
    common_ids: int = 0
    overlap: float = 1.0  # The share of the old table's ids that the new one has.
    moved: Movement | None = None  # None without a common id, or if the dims differ.


class Thresholds(NamedTuple):
    min_overlap: float | None = None
    min_cosine: float | None = None
    max_norm_ratio: float | None = None

    def failures(self, difference: Difference) -> list[str]:
        """What cannot be measured fails. Nothing is asked of a table that is new, or was empty."""
        old, new, moved = difference.old, difference.new, difference.moved
        if old is None or (new and not old.rows):
            return []
        found = []
        if (limit := self.min_overlap) is not None and difference.overlap < limit:
            found.append(f"overlap {_beside(difference.overlap, limit)} is below {limit:.12g}")
        if (limit := self.min_cosine) is not None:
            if moved is None:
                found.append("there are no rows to take a cosine of")
            elif moved.mean_cosine < limit - _ROUNDING:
                cosine = _beside(moved.mean_cosine, limit)
                found.append(f"mean cosine {cosine} is below {limit:.12g}")
        if (limit := self.max_norm_ratio) is not None:
            low, high = sorted([old.mean_norm or 0.0, (new and new.mean_norm) or 0.0])
            if not (new and new.rows) or high > low * limit * (1 + _ROUNDING):
                ratio = _beside(high / low if low else math.inf, limit)
                found.append(f"mean norms differ {ratio} times, over {limit:.12g}")
        return found


def _beside(figure: float, limit: float) -> str:
    """With enough digits to tell it from the limit."""
    return str(figure) if f"{figure:.6g}" == f"{limit:.6g}" else f"{figure:.6g}"


def differences(state: State, old: str, new: str) -> Iterator[Difference]:
    """`old` and `new` are tables, prefixes or aliases. Tables pair up by name."""
    check_same_kind(old, new)
    sides = []
    for target in (resolve(state.aliases, each) for each in (old, new)):
        if not (tables := named_by(target, state.tables)):
            raise nothing_named(target, state.tables)
        sides.append(tables)
    for rest in sorted(sides[0].keys() | sides[1].keys()):
        yield _compare(*(_Rows(state, each[rest]) if rest in each else None for each in sides))


def _compare(old: "_Rows | None", new: "_Rows | None") -> Difference:
    difference = Difference(old.side if old else None, new.side if new else None)
    moved = Movement()
    size = min(each.block_rows for each in (old, new) if each)
    if old:
        for ids, values in old.blocks(size):
            old.side.add(values)
            if new:
                held, theirs = new.find(ids)
                difference.common_ids += len(theirs)
                if len(theirs) and new.side.dim == old.side.dim:
                    moved.add(ids[held], values[held], theirs)
        rows = old.side.rows
        difference.overlap = difference.common_ids / rows if rows else float(new is not None)
    if new:
        for _, values in new.blocks(size):
            new.side.add(values)
    difference.moved = moved if moved.rows else None
    return difference


class _Partition:
    """A base, and its changes in the order of their ids."""

    def __init__(self, base: Base, change: Change) -> None:
        self._base, self._change = base, change
        self._order = np.argsort(change.ids)
        self._written, self._deleted = change.ids[self._order], np.sort(change.deleted)

    def ids(self, size: int) -> Iterator[Int64s]:
        """Each once, with some that are deleted. An index is read in the order of its slots."""
        base, index = self._base, self._base.index
        for start in range(0, len(base.rows if index is None else index), size):
            if index is None:
                rows = np.arange(start, min(start + size, len(base.rows)))
                ids = rows * base.partitions + base.partition
            else:
                slots = index[start : start + size]
                ids = slots[slots[:, 1] != EMPTY, 0]
            yield ids[~locate(self._written, ids)[0]]
        for start in range(0, len(self._written), size):
            yield self._written[start : start + size]
        if base.file:
            base.file.check_unchanged()

    def read(self, ids: Int64s, positions: NDArray[np.intp], out: NDArray[np.uint8]) -> Int64s:
        """Puts the rows that it has into `out` at their `positions`, and returns those."""
        is_written, places = locate(self._written, ids)
        out[positions[is_written]] = self._change.rows[self._order[places]]
        rows = self._base.find(ids)
        in_base = (rows != EMPTY) & ~is_written & ~locate(self._deleted, ids)[0]
        out[positions[in_base]] = self._base.rows[rows[in_base]]
        return positions.compress(is_written | in_base)


class _Rows:
    """A table's values, by id."""

    def __init__(self, state: State, name: str) -> None:
        entry, partitions = state.contents(name)
        self._entry = entry
        self._partitions = [_Partition(*each) for each in partitions]
        self.side = Side(name, entry.format.name, entry.dim, id_kind(entry))
        self.block_rows = min(_BLOCK_VALUES // entry.dim + 1, _MOST_BLOCK_ROWS)

    def blocks(self, size: int) -> Iterator[tuple[Int64s, Values]]:
        for partition in self._partitions:
            for ids in partition.ids(size):
                held, values = self.find(ids)
                yield ids[held], values

    def find(self, ids: Int64s) -> tuple[NDArray[np.bool_], Values]:
        """Which of the ids it has, and their values."""
        entry, held = self._entry, np.zeros(len(ids), bool)
        rows = np.empty((len(ids), entry.stride), np.uint8)
        for number, own in group(ids, len(self._partitions), entry.keyed).items():
            held[self._partitions[number].read(ids[own], own, rows)] = True
        return held, cpu.dequantize_rows(rows[held], entry.format, entry.dim, FP32)


def _norms(values: NDArray[np.floating]) -> NDArray[np.float64]:
    norms: NDArray[np.float64] = np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.float64))
    return norms


def _joined_mean(mean: float | None, count: int, more: NDArray[np.float64]) -> float:
    return ((mean or 0.0) * count + float(more.sum())) / (count + len(more))
