"""Where upkeep does its slow work: on the calling thread, or on one that gets only idle time."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Protocol, TypeVar

T = TypeVar("T")


class Runner(Protocol):
    def __call__(self, work: Callable[[], T], /) -> T: ...


def at_once(work: Callable[[], T]) -> T:
    return work()


def when_idle(work: Callable[[], T]) -> T:
    # A thread cannot raise its priority again without privileges, so each call has its own.
    with ThreadPoolExecutor(1, "embank-idle", _give_way) as thread:
        return thread.submit(work).result()


def _give_way() -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # Some sandboxes have one scheduling policy.
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
