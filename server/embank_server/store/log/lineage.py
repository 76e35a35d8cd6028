"""Detects that a store has been replaced by another, or by an older copy of itself."""

import math
import time
from contextlib import suppress
from typing import Any

from embank_server.store.backends.backend import Backend
from embank_server.store.errors import Damaged, NoStore, Replaced
from embank_server.store.files import SEAL_BYTES, read_record


class Lineage:
    """Remembers the newest commit that the process has seen, which a store can never take back.

    Another store has another id. An older copy has not reached that commit's version, or has
    reached it with another commit. May be shared between threads.
    """

    def __init__(self, backend: Backend[Any], id: str) -> None:
        self._backend = backend
        self._id = id
        self._seen = 0, b""
        self._checked_at = -math.inf
        self.broken_because: str | None = None

    def check(self, unless_within_s: float = 0.0) -> None:
        """Raises Replaced until the right store is back."""
        now = time.monotonic()
        if now - self._checked_at < unless_within_s and not self.broken_because:
            return
        self.broken_because = because = self._difference(*self._seen)
        if because:
            raise Replaced(self._backend.layout.root, because)
        self._checked_at = now

    def checked_head(self, unless_within_s: float = 0.0) -> int:
        self.check(unless_within_s)
        return max(self._backend.newest_version(), self._seen[0])

    def witness(self, version: int, unless_within_s: float = 0.0) -> None:
        """For a reader that has just read `version`, before it acts on it."""
        seal = self._backend.seal(version)
        self.check(unless_within_s)
        if seal:
            self.remember(version, seal)

    def remember(self, version: int, commit: bytes) -> None:
        """`commit` is the start of that version's file: at least its first line."""
        self._seen = max(self._seen, (version, commit[:SEAL_BYTES]))

    def _difference(self, version: int, seal: bytes) -> str | None:
        backend, place = self._backend, self._backend.layout.commit(version)
        found = backend.read_start(place, SEAL_BYTES) if seal else b""
        if found == seal and seal:  # It covers the store's id too.
            return None
        try:
            if backend.read_identity().id != self._id:
                return "it is another store now"
        except NoStore:
            return "it is gone"
        if not seal:
            return None
        # Pruning can hide the newest version from one look, but moves the mark before it does.
        if backend.newest_version() < version and backend.newest_version() < version:
            return f"it has gone back to before version {version}"
        if found:
            with suppress(Damaged, FileNotFoundError), backend.open(place) as file:
                read_record(file, place)
                return f"it has another version {version} now"
        return self.broken_because  # The commit is pruned or damaged, which proves nothing.
