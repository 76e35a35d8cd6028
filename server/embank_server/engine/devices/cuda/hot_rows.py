"""Which rows deserve a place in the GPU's cache. Pure functions of the ids that were asked for.

Each id has a count that halves as further ids are sampled. The half-life is measured in samples
and grows with the cache, so that the rows at the cache's edge are seen a few times in each.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Int64s = NDArray[np.int64]

_HALF_LIFE = 32  # In samples for each row that the cache holds.
_REMEMBERED = 6  # Ids with a count, for each row that it holds.


class Counts(NamedTuple):
    """How often each sampled id of one table has been asked for lately."""

    ids: Int64s  # Ascending.
    counts: NDArray[np.float64]
    row_bytes: int  # What one of its rows takes of the cache.


def recounted(
    before: Mapping[str, Counts], samples: Mapping[str, Counts], room_bytes: int
) -> dict[str, Counts]:
    """Decays the counts, adds the samples, and forgets the ids that are far too rare to cache."""
    sampled_bytes = sum(each.counts.sum() * each.row_bytes for each in samples.values())
    fading = 0.5 ** (sampled_bytes / (_HALF_LIFE * room_bytes))
    merged = {name: each._replace(counts=each.counts * fading) for name, each in before.items()}
    for name, new in samples.items():
        old = merged.get(name, sample_of(new.ids[:0], 0))
        ids, places = np.unique(np.concatenate([old.ids, new.ids]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([old.counts, new.counts]), len(ids))
        merged[name] = Counts(ids, counts.astype(np.float64), new.row_bytes)
    return hottest(merged, _REMEMBERED * room_bytes)


def sample_of(ids: Int64s, row_bytes: int) -> Counts:
    distinct, counts = np.unique(ids, return_counts=True)
    return Counts(distinct, counts.astype(np.float64), row_bytes)


def hottest(tables: Mapping[str, Counts], room_bytes: int) -> dict[str, Counts]:
    """The rows that give the most hits in this much room."""
    if sum(len(each.ids) * each.row_bytes for each in tables.values()) <= room_bytes:
        return dict(tables)
    sizes = np.concatenate([np.full(len(each.ids), each.row_bytes) for each in tables.values()])
    order = np.argsort(-np.concatenate([each.counts for each in tables.values()]) / sizes)
    is_chosen = np.zeros(len(order), np.bool_)
    is_chosen[order[np.cumsum(sizes[order]) <= room_bytes]] = True
    parts = np.split(is_chosen, np.cumsum([len(each.ids) for each in tables.values()])[:-1])
    return {
        name: Counts(each.ids[own], each.counts[own], each.row_bytes)
        for (name, each), own in zip(tables.items(), parts, strict=True)
    }


def hit_rate(tables: Mapping[str, Counts], cached: Mapping[str, Int64s]) -> float:
    """The share of the counts that falls on the `cached` ids."""
    hits = sum(
        each.counts[np.isin(each.ids, cached[name], assume_unique=True)].sum()
        for name, each in tables.items()
        if name in cached
    )
    return float(hits / (sum(each.counts.sum() for each in tables.values()) or 1))
