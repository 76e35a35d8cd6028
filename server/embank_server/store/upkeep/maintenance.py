"""Compaction and pruning that start by themselves, when upserts pile up or erased rows are due.

They run in a child process, which shares neither the GIL nor memory with the server or trainer
that started it, and which ends when its parent does.
"""

import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from embank_server.store.backends.backend import Backend
from embank_server.store.errors import StoreError
from embank_server.store.files import never
from embank_server.store.log.commits import Header, Manifest
from embank_server.store.reader import Store
from embank_server.store.upkeep import background
from embank_server.store.upkeep.chores import next_sweep_at
from embank_server.store.upkeep.compaction import pressure

logger = logging.getLogger(__name__)

_RETRY_S = 30.0
# A child that gets only idle time may get none. At this pressure, one with a fair share takes over.
_URGENT_PRESSURE = 3


class Maintenance:
    """Starts the child process when work is due.

    With `give_way`, the child starts out on the CPU time that nothing else wants.
    """

    def __init__(self, backend: Backend[Any], give_way: bool) -> None:
        self._backend = backend
        self._give_way = give_way
        self._lock = threading.Lock()
        self._run: _Run | None = None

    def start_if_due(self, manifest: Manifest, head: Header) -> None:
        """Returns at once. An interpreter that exits meanwhile waits for the child, since a script
        that makes one upsert and ends would otherwise never see a compaction through."""
        if (due := pressure(manifest, head)) < 1:
            return
        self.start(idle=self._give_way and due < _URGENT_PRESSURE)

    def start_after(self, store: Store, version: int) -> None:
        """`start_if_due`, for the writer of a manifest. It also starts for erased rows."""
        with suppress(StoreError, OSError):  # The commit stands, and later ones look again.
            state = store.state_at(header := store.header(version))
            self.start_if_due(state.manifest, header)
            if next_sweep_at(state) <= time.time():
                self.start(idle=False)

    def start(self, idle: bool) -> bool:
        """False if a child is at work already, or has just failed."""
        with self._lock:
            if self._run and self._run.is_alive():
                if self._run.idle and not idle:
                    self._run.abandon()  # Raising its priority would take privileges.
            elif not self._run or time.monotonic() >= self._run.retry_at:
                run = _Run(self._backend, idle)
                with suppress(RuntimeError):  # No thread to be had; the next upsert tries again.
                    run.start()
                    self._run = run
                    return True
        return False

    def stop(self) -> None:
        if self._run:
            self._run.abandon()
            self._run.join()


class _Run(threading.Thread):
    """Starts one child, and reports how it ends."""

    def __init__(self, backend: Backend[Any], idle: bool) -> None:
        super().__init__(name="embank-maintenance", daemon=False)
        self.idle = idle
        self.retry_at = 0.0
        self._backend = backend
        self._child: subprocess.Popen[str] | None = None
        self._abandoned = False

    def abandon(self) -> None:
        self._abandoned = True
        if self._child:
            self._child.kill()

    def run(self) -> None:
        try:
            with self._backend.maintenance_lock(never):
                pass
            failure = self._run_child()
        except BlockingIOError:  # Another process is at it.
            self.retry_at = time.monotonic() + 1
            return
        except (StoreError, OSError) as error:
            failure = str(error)
        if failure and not self._abandoned:
            self.retry_at = time.monotonic() + _RETRY_S
            logger.warning("could not compact and prune %s: %s", self._backend.layout.root, failure)

    def _run_child(self) -> str | None:
        # Not multiprocessing, which would run a training script's top level a second time.
        share = "idle" if self.idle else "fair"
        with subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                background.__name__,
                str(self._backend.layout.root),
                share,
            ],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            env={
                **os.environ,
                **self._backend.environment,
                "PYTHONPATH": os.pathsep.join(sys.path),
            },
            process_group=0,  # Ctrl-C is for the parent.
        ) as child:
            self._child = child
            if self._abandoned:
                child.kill()
            assert child.stderr
            complaint = child.stderr.read().strip()
            status = child.wait()
        return (complaint or f"exit status {status}") if status else None
