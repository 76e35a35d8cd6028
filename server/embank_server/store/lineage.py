"""Noticing that a store is no longer the one that this process has been reading or writing."""

from contextlib import suppress

from embank_server.store.errors import Damaged, NoStore, Replaced
from embank_server.store.files import SEAL_BYTES, read_record
from embank_server.store.layout import Layout


class Lineage:
    """Remembers the newest commit that the process has seen, which a store can never take back.

    Another store has another id. An older copy has not reached that commit's version, or has
    reached it with another commit. May be shared between threads.
    """

    def __init__(self, layout: Layout, id: str) -> None:
        self._layout = layout
        self._id = id
        self._seen = 0, b""
        self.broken_because: str | None = None

    def check(self) -> None:
        """Raises Replaced until the right store is back."""
        self.broken_because = because = self._difference(*self._seen)
        if because:
            raise Replaced(self._layout.root, because)

    def checked_head(self) -> int:
        self.check()
        return max(self._layout.newest_version(), self._seen[0])

    def witness(self, version: int) -> None:
        """For a reader that has just read `version`, before it acts on it."""
        seal = self._layout.seal(version)
        self.check()
        if seal:
            self.remember(version, seal)

    def remember(self, version: int, commit: bytes) -> None:
        """`commit` is the start of that version's file: at least its first line."""
        self._seen = max(self._seen, (version, commit[:SEAL_BYTES]))

    def _difference(self, version: int, seal: bytes) -> str | None:
        layout = self._layout
        if (found := layout.seal(version)) == seal and seal:  # It covers the store's id too.
            return None
        try:
            if layout.read_identity().id != self._id:
                return "it is another store now"
        except NoStore:
            return "it is gone"
        if not seal:
            return None
        # Pruning can hide the newest version from one look, but moves the mark before it does.
        if layout.newest_version() < version and layout.newest_version() < version:
            return f"it has gone back to before version {version}"
        if found:
            with suppress(Damaged, FileNotFoundError), layout.commit(version).open("rb") as file:
                read_record(file)
                return f"it has another version {version} now"
        return self.broken_because  # The commit is pruned or damaged, which proves nothing.
