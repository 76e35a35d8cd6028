"""Decides when a router starts a waiting lookup.

What it has started is done in order of arrival, by the event loop and then by the shards. So it
starts little at a time. The rest stays in the transport's queue, which callers share as on a
server, and where a flood is refused before it is read.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from embank_server.transport.interface import Message, NextLookup

# How far a caller's lookups may run ahead of its newest answer. One that a later one has overtaken
# no longer counts, so a slow shard, or a wait for a version, does not hold up the caller's others.
MOST_AHEAD = 64
_PATIENCE_S = 0.1  # If no answer comes in this time, as many more are started.
# For some time after two callers have met, a turn of the event loop starts only a few.
_SHORT_TURN = 4
_SHARED_FOR_S = 10.0

# Starts at most this many of a message's lookups.
Start = Callable[[Message, int], Sequence["asyncio.Task[Any]"]]


@dataclass
class _Progress:
    """Of one caller, whose lookups are numbered as they start."""

    started: int = 0
    newest_answer: int = 0
    full_since: float = 0.0

    @property
    def room(self) -> int:
        return MOST_AHEAD - (self.started - self.newest_answer)


class Turns:
    def __init__(self, start: Start) -> None:
        self._start = start
        self._loop = asyncio.get_running_loop()
        self._progress: dict[int, _Progress] = defaultdict(_Progress)
        self._full: set[int] = set()  # The callers that have no room.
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
        left = _SHORT_TURN if now < self._shared_until else MOST_AHEAD
        while left > 0:
            if (message := self._next_lookup(list(self._full))) is None:
                return
            if self._last_caller not in (caller := message.caller, None):
                self._shared_until = now + _SHARED_FOR_S
            self._last_caller, progress = caller, self._progress[caller]
            tasks = self._start(message, min(left, progress.room))
            for task in tasks:
                progress.started += 1
                task.add_done_callback(partial(self._answered, caller, progress.started))
            left -= len(tasks) or 1
            if not progress.room:
                progress.full_since = now
                self._full.add(caller)
                self._timer = self._timer or self._loop.call_later(_PATIENCE_S, self._lose_patience)
        self._schedule()

    def _schedule(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._turn)

    def _answered(self, caller: int, number: int, _: object = None) -> None:
        progress = self._progress[caller]
        if number > progress.newest_answer:
            progress.newest_answer = number
            if caller in self._full:
                self._full.remove(caller)
                self._schedule()

    def _lose_patience(self) -> None:
        for caller in list(self._full):
            progress = self._progress[caller]
            if self._loop.time() >= progress.full_since + _PATIENCE_S:
                self._answered(caller, progress.started)
        self._timer = None
        if self._full:
            self._timer = self._loop.call_later(_PATIENCE_S / 4, self._lose_patience)
