"""Runs a write again and again, each time on a fresh copy of a store and failing one step later.

A step is any call into the file system, seen through Python's profiler. `python -m ... FOLDER`
takes FOLDER/store and leaves FOLDER/FAULT/WRITE/STEP, with the exit codes in FOLDER/codes.json.
"""

import errno
import json
import os
import shutil
import signal
import sys
import threading
from itertools import count
from pathlib import Path

from embank_server import StoreError, Table, publish
from embank_server.store.erasure.erasing import Asked, erase
from embank_server.store.errors import OutOfSpace
from embank_server.store.log.history import Retention
from embank_server.store.log.publishing import drop
from embank_server.store.log.rollback import rollback
from embank_server.store.reader import Store
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.pruning import prune
from tests.server.store.contents import put, vectors

NEW_TABLES = {"dense": Table(vectors(9)), "new": Table(vectors(8), keys=[8])}
WRITES = {
    "create": lambda path: publish(path, NEW_TABLES),
    "import": lambda path: publish(path, NEW_TABLES, replace=True, strict=False),
    "upsert": lambda path: put(Store(path), "dense", {1: 6}, delete={"keyed": [10]}),
    "compact": lambda path: compact(Store(path)),
    "rollback": lambda path: rollback(Store(path), 2),
    "drop": lambda path: drop(Store(path), ["keyed"]),
    "erase": lambda path: erase(Store(path), Asked("*", [1, 10, *range(50, 70)])),
    "prune": lambda path: prune(Store(path), Retention(compactions=1)),
}
SPACE_TAKING = {"write", "writelines", "flush", "fsync", "rename", "link", "mkdir"}
STEPS = {
    "kill": SPACE_TAKING | {"open", "flock", "unlink", "rmdir", "utime"},
    "full": SPACE_TAKING,
}
FINISHED, SURVIVED, OUT_OF_SPACE, NOT_DURABLE, CRASHED = range(5)


def run_failing(write, path, fault, failing_step):
    steps = count(1)

    def on_call(frame, event, function):
        if event == "c_call" and function.__name__ in STEPS[fault] and next(steps) == failing_step:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    threading.setprofile(on_call)
    sys.setprofile(on_call)
    try:
        WRITES[write](path)
    except OutOfSpace:
        return OUT_OF_SPACE
    except StoreError as error:
        return NOT_DURABLE if "power cut" in str(error) else CRASHED
    return FINISHED if next(steps) <= failing_step else SURVIVED


def exit_codes(folder, fault, write):
    codes = []
    while FINISHED not in codes:
        path = folder / fault / write / str(len(codes))
        if write != "create":
            shutil.copytree(folder / "store", path)
        if not (child := os.fork()):
            code = CRASHED
            try:
                code = run_failing(write, path, fault, len(codes) + 1)
            finally:
                os._exit(code)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        assert codes[-1] != CRASHED, f"{write} crashed at {fault} step {len(codes)}"
    return codes


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    shutil.copytree(folder / "store", folder / "warm-up")
    for write in ("erase", "compact", "import"):  # Loads the kernels before the forks.
        WRITES[write](folder / "warm-up")
    codes = {
        fault: {write: exit_codes(folder, fault, write) for write in WRITES} for fault in STEPS
    }
    (folder / "codes.json").write_text(json.dumps(codes))
