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
from embank_server.store.errors import StoreError, Unreachable
from embank_server.store.files import never
from embank_server.store.log.commits import Header, Manifest
from embank_server.store.reader import Store
from embank_server.store.upkeep import background
from embank_server.store.upkeep.chores import next_sweep_at
from embank_server.store.upkeep.compaction import pressure
from embank_server.store.upkeep.pacing import Pacer

logger = logging.getLogger(__name__)

_TICK_S = 0.1
_LOOK_S = 1.0  # Between looks at the store, while a child has only idle time or cannot start.
_LONGEST_PAUSE_S = 30.0
# A child that gets only idle time may get none. At this pressure, one with a fair share takes over.
_URGENT_PRESSURE = 2


class Maintenance:
    """Runs one child after another until no compaction is due. For any thread.

    With `give_way`, a child starts out on the CPU time that nothing else wants.
    """

    def __init__(self, backend: Backend[Any], give_way: bool) -> None:
        self.pacer = Pacer(self.start_if_due)
        self._backend = backend
        self._give_way = give_way
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._is_urgent = self._is_asked_again = False
        self._head = 0  # At the last look.
        self._failures = 0  # In a row.
        self._retry_at = 0.0

    def start_if_due(self, manifest: Manifest, head: Header) -> None:
        """Returns at once. An interpreter that exits meanwhile waits for the child, since a script
        that makes one upsert and ends would otherwise never see a compaction through."""
        if (due := pressure(manifest, head)) >= 1:
            self.start(idle=self._may_idle(due))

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
            if self._thread and self._thread.is_alive():
                self._is_urgent |= not idle
                self._is_asked_again = True
                return False
            if self._stopping.is_set() or time.monotonic() < self._retry_at:
                return False
            self._is_urgent = not idle
            thread = threading.Thread(target=self._run, name="embank-maintenance", daemon=False)
            try:
                thread.start()
            except RuntimeError:  # No thread to be had; the next upsert tries again.
                return False
            self._thread = thread
        return True

    def stop(self) -> None:
        """Kills the child, and starts no other."""
        with self._lock:
            self._stopping.set()
        if thread := self._thread:
            thread.join()

    def _may_idle(self, due: float) -> bool:
        return self._give_way and due < _URGENT_PRESSURE

    def _run(self) -> None:
        while True:
            # Other processes may go on writing, so an interpreter that is exiting must stop here.
            is_last, head = not threading.main_thread().is_alive(), self._head
            succeeded = self._try_once()
            if is_last or not self._is_still_due() or (succeeded and self._head == head):
                return
            if not self._wait_to_retry():
                return

    def _try_once(self) -> bool:
        try:
            with self._backend.maintenance_lock(never):
                pass
            while not self._stopping.is_set() and not self._run_child(idle=not self._is_urgent):
                pass
        except BlockingIOError:  # Another process is at it, and may yet be killed.
            self.pacer.compaction_fails, self._retry_at = None, time.monotonic() + _LOOK_S
            return False
        except (StoreError, OSError) as error:
            logger.warning("could not compact and prune %s: %s", self._backend.layout.root, error)
            pause_s = min(_LOOK_S * 2 ** min(self._failures, 10), _LONGEST_PAUSE_S)
            self._retry_at = time.monotonic() + pause_s
            if self._failures:  # Once may be bad luck.
                self.pacer.compaction_fails = str(error)
            self._failures += 1
            return False
        self.pacer.compaction_fails, self._failures, self._is_urgent = None, 0, False
        return True

    def _is_still_due(self) -> bool:
        """If not, the next `start` makes a new thread, so that none is lost as this one ends."""
        while not self._stopping.is_set():
            self._is_asked_again = False
            if self._is_due():
                return True
            with self._lock:
                if not self._is_asked_again:
                    self._thread = None
                    break
        return False

    def _is_due(self) -> bool:
        """Also finds out how urgent it is, since other processes write too."""
        try:
            store = Store(self._backend)
            head = store.header(store.head())
            due, self._head = pressure(store.state_at(head).manifest, head), head.version
        except (StoreError, OSError) as error:  # The next upsert meets the same, and reports it.
            return isinstance(error, Unreachable)
        self._is_urgent |= not self._may_idle(due)
        return due >= 1

    def _wait_to_retry(self) -> bool:
        """False if told to stop. An interpreter that is exiting waits only for work."""
        while time.monotonic() < self._retry_at:
            if self._stopping.wait(_TICK_S) or not threading.main_thread().is_alive():
                return False
        return not self._stopping.is_set()

    def _run_child(self, idle: bool) -> bool:
        """False if it was killed from here: raising its priority would take privileges."""
        look_at = time.monotonic() + _LOOK_S
        lifeline, own_end = os.pipe()  # `communicate` would close a pipe that Popen had made.
        with os.fdopen(lifeline), os.fdopen(own_end, "w"), self._spawn(idle, lifeline) as child:
            while not (self._stopping.is_set() or (idle and self._is_urgent)):
                with suppress(subprocess.TimeoutExpired):
                    complaint = child.communicate(timeout=_TICK_S)[1].strip()
                    if child.returncode:
                        raise StoreError(complaint or f"exit status {child.returncode}")
                    return True
                if idle and time.monotonic() > look_at:
                    self._is_due()
                    look_at = time.monotonic() + _LOOK_S
            child.kill()
        return False

    def _spawn(self, idle: bool, stdin: int) -> "subprocess.Popen[str]":
        # Not multiprocessing, which would run a training script's top level a second time.
        arguments = str(self._backend.layout.root), "idle" if idle else "fair"
        return subprocess.Popen(
            [sys.executable, "-P", "-m", background.__name__, *arguments],
            stdin=stdin,
            stderr=subprocess.PIPE,
            errors="replace",
            env={
                **os.environ,
                **self._backend.environment,
                "PYTHONPATH": os.pathsep.join(sys.path),
            },
            process_group=0,  # Ctrl-C is for the parent.
        )
