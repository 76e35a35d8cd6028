"""Rank 0's view of the model: whole tables, put together from the shards of all ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embank_server.store.errors import InvalidInput
from embank_server.training.dirty_rows import Int64s
from embank_server.training.ranks import Ranks
from embank_server.training.shard import Changes, Extent, Shard
from embank_server.training.slots import Slots
from embank_server.training.tracking import Tracker

_CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class Place:
    """A shard, as other ranks know it."""

    rank: int
    index: int  # Among the shards of that rank.
    extent: Extent
    slots: type[Slots] | None


class Shape(NamedTuple):
    rows: int
    dim: int
    keyed: bool


class ShardedTables:
    """Reads whole tables from the shards of all ranks.

    Its methods ask the other ranks, so they are for the `lead` of `Ranks.run`.
    """

    def __init__(self, ranks: Ranks, places: Iterable[Place]) -> None:
        self._ranks = ranks
        self.places = list(places)
        by_table = defaultdict(list)
        for place in self.places:
            by_table[place.extent.table].append(place)
        self._tiles = {name: _tiles(name, places) for name, places in by_table.items()}
        self.shapes = {
            name: Shape(*first.extent.shape, keyed=first.slots is not None)
            for name, (first, *_) in self._tiles.items()
        }

    def prepare(self) -> None:
        self._ranks.ask(dict.fromkeys(range(self._ranks.size), (Tracker.prepare,)))

    def mark_served(self, whole: bool) -> None:
        self._call(Shard.mark_served, dict.fromkeys(self.places, (whole,)))

    def whole(self, name: str) -> tuple[Iterator[NDArray[Any]], Int64s | None]:
        """A table's rows, in chunks that are fetched as they are wanted, and its keys."""
        shape = self.shapes[name]
        owned = self._changes(Shard.keys, self._tiles[name])[name] if shape.keyed else None
        count, step = len(owned.rows) if owned else shape.rows, max(1, _CHUNK_VALUES // shape.dim)

        def chunks() -> Iterator[NDArray[Any]]:
            # The store holds the first chunk of every table at once, to learn dims and dtypes.
            yield self.read({name: np.arange(0)})[name]
            for start in range(0, count, step):
                span = np.arange(start, min(start + step, count))
                yield self.read({name: owned.rows[span] if owned else span})[name]

        return chunks(), owned.ids if owned else None

    def changes(self) -> dict[str, Changes]:
        """For each table, what has changed on any rank."""
        return self._changes(Shard.changes, self.places)

    def read(self, rows: Mapping[str, Int64s]) -> dict[str, NDArray[Any]]:
        """The values of ascending rows of these tables."""
        spans, wanted = {}, {}
        for name, numbers in rows.items():
            for place in self._tiles[name]:
                held = place.extent.rows
                span = slice(*np.searchsorted(numbers, [held.start, held.stop]))
                if span.start < span.stop or place is self._tiles[name][0]:
                    spans[place], wanted[place] = span, (numbers[span],)
        tables: dict[str, NDArray[Any]] = {}
        for place, values in self._call(Shard.read, wanted).items():
            name, columns = place.extent.table, place.extent.columns
            if name not in tables:
                tables[name] = np.empty((len(rows[name]), self.shapes[name].dim), values.dtype)
            tables[name][spans[place], columns.start : columns.stop] = values
        return tables

    def _changes(
        self, method: Callable[[Shard], Changes], places: Iterable[Place]
    ) -> dict[str, Changes]:
        by_table = defaultdict(list)
        for place, changes in self._call(method, dict.fromkeys(places, ())).items():
            by_table[place.extent.table].append(changes)
        return {name: _merge(parts) for name, parts in by_table.items()}

    def _call(
        self, method: Callable[..., Any], arguments: Mapping[Place, tuple[Any, ...]]
    ) -> dict[Place, Any]:
        """Calls a method of these shards, with one message to each rank."""
        calls = defaultdict(list)
        for place, each in arguments.items():
            calls[place.rank].append((place.index, each))
        answers = self._ranks.ask({rank: (_call_shards, method, calls[rank]) for rank in calls})
        in_order = {rank: iter(answer) for rank, answer in answers.items()}
        return {place: next(in_order[place.rank]) for place in arguments}


def _call_shards(
    tracker: Tracker, method: Callable[..., Any], calls: Sequence[tuple[int, tuple[Any, ...]]]
) -> list[Any]:
    return [method(tracker.shards[index], *arguments) for index, arguments in calls]


def _merge(parts: Sequence[Changes]) -> Changes:
    rows, ids, evicted, moved = map(np.concatenate, zip(*parts, strict=True))
    rows, first = np.unique(rows, return_index=True)
    return Changes(rows, ids[first] if len(ids) else ids, evicted, np.setdiff1d(moved, rows))


def _tiles(name: str, places: Sequence[Place]) -> list[Place]:
    """Shards that hold each value of the table once."""
    tiles: dict[tuple[int, int], Place] = {}
    corners_by_rank = set()
    for place in places:
        extent = place.extent
        corner = extent.rows.start, extent.columns.start
        if (place.rank, corner) in corners_by_rank or extent.shape != places[0].extent.shape:
            raise InvalidInput(
                f"the model has several tables named {name!r}; rename them, or give each part of "
                "the model its own Publisher and prefix"
            )
        if corner in tiles and (place.slots or not extent.replicated):
            raise InvalidInput(
                f"ranks {tiles[corner].rank} and {place.rank} have copies of table {name!r} that "
                "may differ, as with 2D parallelism or unsharded managed collisions"
            )
        corners_by_rank.add((place.rank, corner))
        tiles.setdefault(corner, place)
    rows, dim = places[0].extent.shape
    if (
        sum(len(tile.extent.rows) * len(tile.extent.columns) for tile in tiles.values())
        != rows * dim
    ):
        raise InvalidInput(
            f"the ranks of this Publisher hold only a part of table {name!r}; `group` must have "
            "every rank that the model is sharded over"
        )
    return list(tiles.values())
