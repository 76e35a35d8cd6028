"""Leases and turns for the writers of a bucket. They give fairness; safety needs neither."""

import random
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from embank_server.store.backends.backend import Wait
from embank_server.store.backends.bucket.heartbeat import Heartbeat
from embank_server.store.backends.bucket.s3 import S3
from embank_server.store.errors import StoreError
from embank_server.store.layout import Url

LEASE_S = 30.0  # A lock whose holder is silent for longer is free.
_BEAT_S = 5.0
_LOOK_S = 0.25
_LONGEST_TURN_S = 2.0


@contextmanager
def leased(s3: S3, prefix: Url, wait: Wait) -> Iterator[None]:
    """As `locked`. Each contender writes an object and then lists them, so two cannot both find
    that they are alone."""
    own = prefix / secrets.token_hex(16)
    while True:
        s3.write(own, b"")
        heartbeat = Heartbeat(s3, own, _BEAT_S)
        try:
            times = {each.name: each.time for each in s3.entries(prefix)}
            now = times.pop(own.name, None)
            if now is not None and all(now - each > LEASE_S for each in times.values()):
                s3.delete(prefix / name for name in times)
                yield
                return
        finally:
            heartbeat.stop()
            with suppress(StoreError):
                s3.delete([own])
        if not wait():
            raise BlockingIOError(f"{prefix} is held")
        time.sleep(random.uniform(0.1, 1))


class Turns:
    """Lets a slow writer go next.

    A writer that commits without a pause would win every race against a slower one. So a writer
    that keeps losing asks for a turn, and the others look for that a few times a second.
    """

    def __init__(self, s3: S3, url: Url) -> None:
        self._s3, self._url = s3, url
        self._look_at = 0.0

    def give_way(self) -> None:
        if time.monotonic() >= self._look_at:
            self._wait_until_free()
            self._look_at = time.monotonic() + _LOOK_S

    def take(self, token: bytes) -> None:
        """Returns at once if `token` has the turn already."""
        with suppress(StoreError):
            while self._holder() != token and not self._s3.create(self._url, token):
                self._wait_until_free()

    def end(self) -> None:
        with suppress(StoreError):
            self._s3.delete([self._url])

    def _wait_until_free(self) -> None:
        holder, give_up_at = self._holder(), time.monotonic() + _LONGEST_TURN_S
        while holder is not None:
            time.sleep(random.uniform(0.01, 0.03))
            if self._holder() != holder:
                return
            if time.monotonic() > give_up_at:  # It may be dead.
                self._s3.delete([self._url])
                return

    def _holder(self) -> bytes | None:
        try:
            return self._s3.read(self._url)[0]
        except FileNotFoundError:
            return None
