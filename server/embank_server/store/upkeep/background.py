"""The child process that compacts and prunes: `python -m ... STORE idle|fair`.

An idle child does its slow work, imports included, on threads that get only the CPU time that
nothing else wants. Such a thread may get none, so the commit lock is left to the main thread.
"""

import os
import sys
import threading
from importlib import import_module

from embank_server.store.errors import StoreError
from embank_server.store.upkeep.runners import Runner, at_once, when_idle


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # Returns when the parent's end of the pipe closes.
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    run: Runner = when_idle if sys.argv[2] == "idle" else at_once
    chores = run(lambda: import_module("embank_server.store.upkeep.chores"))
    try:
        chores.maintain(chores.Store(sys.argv[1]), run)
    except (StoreError, OSError) as error:
        sys.exit(str(error))
