"""Decides when a router starts a waiting lookup.

What it has started is done in order of arrival, by the event loop and then by the shards. So it
starts little at a time. The rest stays in the transport's queue, which callers share as on a
server, and where a flood is refused before it is read.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from embank_server.transport.interface import Message, NextLookup

MOST_OPEN = 64  # Of one caller's lookups.
# One that takes this many times the caller's usual time no longer counts. So a shard that hangs, or
# a wait for a version, does not hold up the caller's other lookups.
_PATIENCE = 3
_LEAST_PATIENCE_S, _MOST_PATIENCE_S = 0.01, 0.25
# For some time after two callers have met, a turn of the event loop starts only a few.
_SHORT_TURN = 4
_SHARED_FOR_S = 10.0

# Starts at most this many of a message's lookups.
Start = Callable[[Message, int], Sequence["asyncio.Future[Any]"]]


@dataclass
class _Open:
    """One caller's lookups that count, each with when it started, oldest first."""

    started_at: dict["asyncio.Future[Any]", float] = field(default_factory=dict)
    usual_s: float = 0.0

    def room(self, now: float) -> int:
        patience_s = min(max(_PATIENCE * self.usual_s, _LEAST_PATIENCE_S), _MOST_PATIENCE_S)
        while self.started_at:
            if self.started_at[oldest := next(iter(self.started_at))] > now - patience_s:
                break
            del self.started_at[oldest]
        return MOST_OPEN - len(self.started_at)


class Turns:
    def __init__(self, start: Start) -> None:
        self._start = start
        self._loop = asyncio.get_running_loop()
        self._open: dict[int, _Open] = defaultdict(_Open)
        self._full: list[int] = []  # The callers that have no room.
        self._last_caller: int | None = None
        self._shared_until = 0.0
        self._next_lookup: NextLookup
        self._is_scheduled = False
        self._timer: asyncio.Handle | None = None

    def on_lookups(self, next_lookup: NextLookup) -> None:
        self._next_lookup = next_lookup
        if not self._is_scheduled:
            self._turn()

    def _turn(self) -> None:
        self._is_scheduled, now = False, self._loop.time()
        self._full = [caller for caller in self._full if not self._open[caller].room(now)]
        if self._full and self._timer is None:
            self._timer = self._loop.call_later(_LEAST_PATIENCE_S / 2, self._look_again)
        left = _SHORT_TURN if now < self._shared_until else MOST_OPEN
        while left > 0:
            if (message := self._next_lookup(self._full)) is None:
                return
            if self._last_caller not in (caller := message.caller, None):
                self._shared_until = now + _SHARED_FOR_S
            self._last_caller, own = caller, self._open[caller]
            tasks = self._start(message, min(left, own.room(now)))
            for task in tasks:
                own.started_at[task] = now
                task.add_done_callback(partial(self._ended, own, now))
            left -= len(tasks) or 1
            if not own.room(now):
                self._full.append(caller)
                break
        self._schedule()

    def _schedule(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._turn)

    def _ended(self, own: _Open, started_at: float, task: "asyncio.Future[Any]") -> None:
        own.started_at.pop(task, None)
        if not task.cancelled() and task.exception() is None:
            took_s = min(self._loop.time() - started_at, _MOST_PATIENCE_S)
            own.usual_s += (took_s - own.usual_s) / 16
        if self._full:
            self._schedule()

    def _look_again(self) -> None:
        self._timer = None
        self._schedule()
