"""Moves the clocks that a store goes by, in this process: all together, or one that is wrong."""

import time
from contextlib import contextmanager

from embank_server.store.backends.bucket.backend import Bucket
from embank_server.store.backends.folder import Folder
from embank_server.store.log import clocks
from embank_server.store.log.history import DAY_S


class Clocks:
    def __init__(self, monkeypatch):
        self._passed_s = self._host_error_s = self._storage_error_s = self._booted_s = 0.0
        self._boot = clocks.boot_id()
        wall, uptime_s = time.time, clocks.uptime_s
        self._real_uptime_s = uptime_s
        monkeypatch.setattr(time, "time", lambda: wall() + self._passed_s + self._host_error_s)
        monkeypatch.setattr(
            clocks, "uptime_s", lambda: uptime_s() + self._passed_s - self._booted_s
        )
        monkeypatch.setattr(clocks, "boot_id", lambda: self._boot)
        for backend in Folder, Bucket:
            monkeypatch.setattr(backend, "now", self._storage_clock(backend.now))

    def _storage_clock(self, now):
        return lambda backend: now(backend) + self._passed_s + self._storage_error_s

    def wait(self, days=0.0, seconds=0.0):
        self._passed_s += days * DAY_S + seconds

    def wait_for_midnight(self):
        """So that what follows at once lies in one slot of the points in time."""
        self.wait(seconds=-time.time() % DAY_S)

    def reboot(self):
        self._boot = f"{int(self._boot, 16) + 1 & 2**64 - 1:016x}"
        self._booted_s = self._real_uptime_s() + self._passed_s

    @contextmanager
    def wrong(self, days, host=True, storage=False):
        """A local disk's clock is the host's, so there both are wrong together."""
        self._host_error_s, self._storage_error_s = host * days * DAY_S, storage * days * DAY_S
        try:
            yield
        finally:
            self._host_error_s = self._storage_error_s = 0.0

    @contextmanager
    def on_another_host(self):
        """One that has been up for long."""
        own, self._boot, self._booted_s = (self._boot, self._booted_s), "f" * 16, -1e9
        try:
            yield
        finally:
            self._boot, self._booted_s = own
