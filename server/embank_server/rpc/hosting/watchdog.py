"""Notices a step or an event loop that has stopped, from a thread of its own."""

import asyncio
import logging
import os
from collections.abc import Callable, Hashable, Mapping

log = logging.getLogger(__name__)

TICK_S = 0.5
# Ticks are counted, not seconds, so that a process which was paused as a whole is not blamed.
UNHEALTHY_TICKS, FATAL_TICKS = 10, 60

# The pieces of work under way, each with how many times the usual patience it deserves.
Busy = Callable[[], Mapping[Hashable, int]]


class Watchdog:
    def __init__(self, busy: Busy, on_change: Callable[[], object]) -> None:
        """`on_change` runs on the event loop, if that still can."""
        self.is_stuck = False
        self._busy = busy
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._loop_turns = 0

    def run(self, heartbeat: Callable[[float, bool], None]) -> None:
        """`heartbeat` is the transport's."""
        ticks: dict[Hashable, float] = {}
        while True:
            heartbeat(TICK_S, self.is_stuck)
            busy = {**self._busy(), ("loop", self._loop_turns): 1}
            ticks = {work: ticks.get(work, 0) + 1 / patience for work, patience in busy.items()}
            if max(ticks.values()) > FATAL_TICKS:
                log.error("the engine has been stuck for %g s; exiting", FATAL_TICKS * TICK_S)
                os._exit(1)  # Only this tells those who watch its health.
            if self.is_stuck != (max(ticks.values()) > UNHEALTHY_TICKS):
                self.is_stuck = not self.is_stuck
                log.warning("the engine %s", "is stuck" if self.is_stuck else "runs again")
            self._loop.call_soon_threadsafe(self._turn)

    def _turn(self) -> None:
        self._loop_turns += 1
        self._on_change()
