"""Loads tables on a background thread, while the follower goes on applying upserts."""

import copy
import threading
import time

from embank_server.engine.devices.device import DeviceError
from embank_server.engine.following.loader import Loader, NewErasures, Tables
from embank_server.engine.tables.table import LoadedTable
from embank_server.store.log.commits import Upsert
from embank_server.store.reader import State


class Rebuild(threading.Thread):
    """The thread of one such load.

    Starts at once. The follower tells it to `miss` each upsert and erasure after `state`.
    """

    def __init__(self, loader: Loader, state: State, names: list[str], current: Tables) -> None:
        super().__init__(name="embank-rebuild", daemon=True)
        self.state = state
        self.missed_bytes = 0
        self._missed: list[Upsert | NewErasures] = []
        self.failures: dict[str, Exception] = {}
        self.took_s = 0.0
        self._loader, self._names, self._current = loader, names, current
        self._tables: dict[str, LoadedTable] = {}
        self.start()

    def run(self) -> None:
        started = time.monotonic()
        try:
            self._tables = self._loader.load(self.state, self._names, self._current, self._note)
        except Exception as error:
            for name in self._names:
                self._note(name, error)
        self._current = {}
        self.took_s = time.monotonic() - started

    def miss(self, commit: Upsert | NewErasures) -> None:
        self._missed.append(commit)
        if isinstance(commit, Upsert):
            self.missed_bytes += sum(each.size_bytes for each in commit.changes.values())

    def result(self) -> Tables:
        """Once the thread has ended: the tables that loaded, with the missed commits applied."""
        for error in self.failures.values():
            if isinstance(error, DeviceError):
                raise error
        for commit in self._missed:
            self._tables |= self._loader.apply(commit, self._tables, self._note)
        return self._tables

    def _note(self, name: str, error: Exception) -> None:
        self._tables.pop(name, None)
        self.failures[name] = copy.copy(error)  # Its traceback would keep tables mapped.
