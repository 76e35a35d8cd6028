"""Rank 0's view of the model: whole tables, put together from the shards of all ranks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from embank.inputs.ids import Hashed
from embank_server.store.errors import InvalidInput
from embank_server.training.changes.dirty_rows import NO_IDS, Int64s
from embank_server.training.ranks import Ranks
from embank_server.training.shard import Changes, Extent, Shard
from embank_server.training.survey import Survey

CHUNK_VALUES = 1 << 20


class Place(NamedTuple):
    """A shard, as other ranks know it."""

    rank: int
    number: int  # Among the shards of that rank.
    extent: Extent


class ShardedTables:
    """The tables that the model has now, read from the shards of all ranks.

    Making it, and its methods, ask the other ranks. So it is for the `lead` of one `Ranks.run`, in
    which the others answer with `answer`.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        by_table = defaultdict(list)
        for rank, extents in ranks.ask_all((Survey.update,)).items():
            for number, extent in extents.items():
                by_table[extent.table].append(Place(rank, number, extent))
        self._tiles = {name: _tiles(name, places) for name, places in by_table.items()}
        self.places = [place for places in self._tiles.values() for place in places]
        self.shapes = {name: places[0].extent.shape for name, places in self._tiles.items()}

    def layout(self, name: str) -> Hashable:
        """While this stays the same, upserts can keep the stored table equal to the model's."""
        rows, dim, keyed, _ = self.shapes[name]
        shards = tuple((place.rank, place.number) for place in self._tiles[name])
        return None if keyed else rows, dim, shards

    def refresh(self) -> list[str]:
        """Looks for changes. Returns the tables with signs of a write that hooks did not see."""
        missed = self._call(Shard.refresh, dict.fromkeys(self.places, ()))
        return sorted({place.extent.table for place in self.places if missed[place]})

    def changes(self) -> dict[str, Changes]:
        """For each table, what the store lacks."""
        return self._changes(Shard.changes, self.places)

    def mark_served(self, but_for: Mapping[str, Int64s]) -> None:
        """The store now has the tables as `refresh` saw them, but for these ascending rows."""
        arguments = {}
        for place in self.places:
            rows = but_for.get(place.extent.table, NO_IDS)
            arguments[place] = (rows[_held(rows, place)],)
        self._call(Shard.mark_served, arguments)

    def owned(self, name: str) -> Changes | None:
        """Every row of a keyed table that has an id."""
        if not self.shapes[name].keyed:
            return None
        return self._changes(Shard.everything, self._tiles[name])[name]

    def whole(self, name: str) -> tuple[Iterator[NDArray[Any]], Any]:
        """A table's rows, in chunks that are fetched as they are wanted, and its keys."""
        shape, owned = self.shapes[name], self.owned(name)
        count, step = len(owned.rows) if owned else shape.rows, max(1, CHUNK_VALUES // shape.dim)

        def chunks() -> Iterator[NDArray[Any]]:
            # The store holds the first chunk of every table at once, to learn dims and dtypes.
            yield self.read({name: np.arange(0)})[name]
            for start in range(0, count, step):
                span = np.arange(start, min(start + step, count))
                yield self.read({name: owned.rows[span] if owned else span})[name]

        return chunks(), self.to_write(name, owned.ids) if owned else None

    def to_write(self, name: str, ids: Int64s) -> Int64s | Hashed:
        """A table's ids in the form that a write takes."""
        return Hashed(ids) if self.shapes[name].string_ids else ids

    def read(self, rows: Mapping[str, Int64s]) -> dict[str, NDArray[Any]]:
        """The values of ascending rows of these tables."""
        spans, wanted = {}, {}
        for name, numbers in rows.items():
            for place in self._tiles[name]:
                span = _held(numbers, place)
                if span.start < span.stop or place is self._tiles[name][0]:
                    spans[place], wanted[place] = span, (numbers[span],)
        tables: dict[str, NDArray[Any]] = {}
        for place, values in self._call(Shard.read, wanted).items():
            name, columns = place.extent.table, place.extent.columns
            if len(self._tiles[name]) == 1:
                tables[name] = values
                continue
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
            calls[place.rank].append((place.number, each))
        answers = self._ranks.ask({rank: (_call_shards, method, calls[rank]) for rank in calls})
        in_order = {rank: iter(answer) for rank, answer in answers.items()}
        return {place: next(in_order[place.rank]) for place in arguments}


def answer(survey: Survey, request: tuple[Any, ...]) -> Any:
    function, *arguments = request
    with torch.inference_mode(False):  # Tensors made in that mode could not be changed later.
        return function(survey, *arguments)


def _call_shards(
    survey: Survey, method: Callable[..., Any], calls: Sequence[tuple[int, tuple[Any, ...]]]
) -> list[Any]:
    return [method(survey.shards[number], *arguments) for number, arguments in calls]


def _held(rows: Int64s, place: Place) -> slice:
    """Where the shard's rows are among these ascending ones."""
    return slice(*np.searchsorted(rows, [place.extent.rows.start, place.extent.rows.stop]))


def _merge(parts: Sequence[Changes]) -> Changes:
    rows, ids, former = parts[0]
    if len(parts) > 1:
        rows, ids, former = map(np.concatenate, zip(*parts, strict=True))
        rows, first = np.unique(rows, return_index=True)
        ids = ids[first]
    # An id that has moved to another row is written, not deleted.
    return Changes(rows, ids, np.setdiff1d(former, ids) if len(former) else former)


def _tiles(name: str, places: Sequence[Place]) -> list[Place]:
    """Shards that hold each value of the table once."""
    tiles: dict[tuple[int, int], Place] = {}
    for place in places:
        extent = place.extent
        corner = extent.rows.start, extent.columns.start
        if extent.shape != places[0].extent.shape:
            raise InvalidInput(
                f"ranks {places[0].rank} and {place.rank} have different tables named {name!r}; "
                "give them the same shape and keys, or different names"
            )
        if corner in tiles and not extent.replicated:
            raise InvalidInput(
                f"ranks {tiles[corner].rank} and {place.rank} have copies of table {name!r} that "
                "may differ, as with 2D parallelism or unsharded managed collisions"
            )
        tiles.setdefault(corner, place)
    shape = places[0].extent.shape
    values = sum(len(tile.extent.rows) * len(tile.extent.columns) for tile in tiles.values())
    if values != shape.rows * shape.dim:
        raise InvalidInput(
            f"the ranks of this Publisher hold only a part of table {name!r}; `group` must have "
            "every rank that the model is sharded over"
        )
    return list(tiles.values())
