"""When the rows of a keyed table were written.

A table has a short list of ticks, which are moments, and each row has the number of one. The row
was last written no later than the first tick with that number or a higher one:

    ticks    0: Monday    1: Tuesday    4: Friday
    rows     0, 0, 1, 2, 4   ->   Monday, Monday, Tuesday, Friday, Friday

So dropping a tick, or moving it to a later moment, can only make rows seem younger.
"""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from embank_server.store.backends.backend import Backend
from embank_server.store.log import clocks
from embank_server.store.log.commits import TableEntry, Tick, Upsert

_STEPS = 32  # In the time after which ids expire. An id goes up to one step late.
_SHORTEST_STEP_S = 1.0
# A table without expiry has ticks too, in case it gets one. They thin out as they age.
_IDLE_STEP_S, _IDLE_SHARE_OF_AGE = 3600.0, 0.25


def step_s(entry: TableEntry) -> float:
    """Writes that are closer together than this may share a tick."""
    if entry.expire_after_s is None:
        return _IDLE_STEP_S
    return max(_SHORTEST_STEP_S, entry.expire_after_s / _STEPS)


def tick_now(backend: Backend[Any]) -> Tick:
    """The present, as a first tick. In a bucket, this writes to learn the time."""
    stored = backend.now() if backend.has_own_clock else math.nan
    stored_at = stored if math.isfinite(stored) else None
    return Tick(0, time.time(), clocks.boot_id(), clocks.uptime_s(), stored_at)


def with_first_ticks(
    backend: Backend[Any], tables: Mapping[str, TableEntry], names: Collection[str]
) -> Mapping[str, TableEntry]:
    """Rows that have no tick count as written now: those of an import, or of formats 1 and 2."""
    if not (new := [name for name in names if tables[name].keyed and not tables[name].ticks]):
        return tables
    ticks = (tick_now(backend),)
    return {**tables, **{name: replace(tables[name], ticks=ticks) for name in new}}


def extended(entry: TableEntry, ticks: Sequence[Tick], new: Tick) -> tuple[Tick, ...]:
    """The table's ticks, with `new` as the last. It gets its number here."""
    if len(ticks) > 1 and abs(new.wall - ticks[-2].wall) <= step_s(entry):
        return (*ticks[:-1], new._replace(number=ticks[-1].number))
    return (*ticks, new._replace(number=ticks[-1].number + 1 if ticks else 0))


class Timelines:
    """The ticks of some tables, as a compaction goes through their upserts."""

    def __init__(self, backend: Backend[Any], tables: Mapping[str, TableEntry]) -> None:
        self._backend, self._tables = backend, tables
        self._ticks: dict[str, tuple[Tick, ...]] = {}

    def add(self, name: str, upsert: Upsert) -> int:
        """Returns the tick number for the rows that the upsert writes to this table."""
        if not (upsert.boot and len(upsert.changes[name].ids)):
            return 0  # Formats 1 and 2 noted only one clock, so the first tick has to do.
        entry, stored = self._tables[name], self._stored_times.get(upsert.version)
        tick = Tick(0, upsert.time, upsert.boot, upsert.uptime_s, stored)
        self._ticks[name] = extended(entry, self._ticks.get(name, entry.ticks), tick)
        return self._ticks[name][-1].number

    def ticks(self, name: str) -> tuple[Tick, ...]:
        entry = self._tables[name]
        ticks = self._ticks.get(name, entry.ticks)
        return _thinned(ticks) if ticks and entry.expire_after_s is None else ticks

    @cached_property
    def _stored_times(self) -> Mapping[int, float]:
        return self._backend.commit_times() if self._backend.has_own_clock else {}


def _thinned(ticks: Sequence[Tick]) -> tuple[Tick, ...]:
    kept: list[Tick] = []
    for tick, age_s in zip(ticks, least_ages_s(ticks, ticks[-1]), strict=True):
        if len(kept) > 1 and abs(tick.wall - kept[-2].wall) <= age_s * _IDLE_SHARE_OF_AGE:
            kept.pop()
        kept.append(tick)
    return tuple(kept)


def least_ages_s(ticks: Sequence[Tick], now: Tick) -> list[float]:
    """The age that each tick has at least, whichever one clock is or was wrong.

    Between two hosts or boots that share a folder, only their wall clocks tell the time. Any such
    gap may be a jump of a clock, so the longest does not count. Pruning is less strict, as it can
    lose only history.
    """
    ages_s, doubt_s = [], 0.0
    for tick, following in reversed(list(pairwise([*ticks, now]))):
        doubt_s = max(doubt_s, following.wall - tick.wall - (_checked_s(tick, following) or 0.0))
        checked_s = _checked_s(tick, now)
        ages_s.append(max(0.0, now.wall - tick.wall - doubt_s) if checked_s is None else checked_s)
    # A tick is no younger than any that followed it.
    return list(accumulate(ages_s, max))[::-1]


def _checked_s(earlier: Tick, later: Tick) -> float | None:
    """The time between two ticks, if a second clock has seen it pass."""
    has_stored = earlier.stored is not None and later.stored is not None
    first, last = (
        clocks.Stamp(each.wall, (has_stored and each.stored) or each.wall, each.boot, each.uptime_s)
        for each in (earlier, later)
    )
    return clocks.elapsed_s(first, last) if has_stored or clocks.same_boot(first, last) else None
