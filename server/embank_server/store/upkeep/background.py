"""The child process that compacts and prunes: `python -m ... STORE idle|fair`.

An idle child does its slow work, imports included, on threads that get only the CPU time that
nothing else wants. Such a thread may get none, so the commit lock is left to the main thread.
"""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from typing import Protocol, TypeVar

from embank_server.store.errors import StoreError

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


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # Returns when the parent's end of the pipe closes.
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    run: Runner = when_idle if sys.argv[2] == "idle" else at_once
    maintenance = run(lambda: import_module("embank_server.store.upkeep.maintenance"))
    try:
        maintenance.maintain(maintenance.Store(sys.argv[1]), run)
    except (StoreError, OSError) as error:
        sys.exit(str(error))
