"""`Backend`: the file operations that a store needs. It knows no rule about their contents."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Generic, NamedTuple

from numpy.typing import NDArray

from embank_server.store.errors import Damaged, NoStore, StoreError
from embank_server.store.files import SEAL_BYTES, check_format, forever
from embank_server.store.layout import COMMIT_NAME, FORMAT, Identity, Layout, P
from embank_server.store.log.commits import StoredFile
from embank_server.store.tables.mappings import FileWatch, MappedFile

Wait = Callable[[], bool]  # As in `locked`.


class CacheSettings(NamedTuple):
    """For a server's copies of table files that are not on a local disk."""

    folder: Path | None = None
    max_bytes: int | None = None


class Attempt(ABC):
    """A writer's hold on the store, from before it reads the head until it has committed.

    Pruning cannot make the commit rest on what is gone, whether or not anyone holds a lock.
    """

    @abstractmethod
    def move_in(self, draft: Path, names: Iterable[str]) -> None:
        """Makes those of these table files that are in the draft folder part of the store."""

    @abstractmethod
    def create(self, version: int, parts: Sequence[bytes | NDArray[Any]]) -> bool:
        """Writes that commit, whole and durably, if it is absent. Of several writers, one succeeds.

        Raises DraftRemoved if all has to start again.
        """


class Backend(ABC, Generic[P]):
    """A folder or a bucket. May be shared between threads."""

    layout: Layout[P]
    poll_s: float  # How often a server looks for a new version,
    recheck_s: float  # and for how long it then trusts that the store has not been replaced.
    has_own_clock: bool  # Whether its files are surely stamped by another machine's clock.
    environment: Mapping[str, str] = {}  # For a child process that opens the same store.

    # Files.

    @abstractmethod
    def open(self, place: P) -> BinaryIO:
        """For reading from the start. Raises FileNotFoundError. It may be a moment out of date."""

    @abstractmethod
    def read_start(self, place: P, size_bytes: int) -> bytes:
        """The first bytes as they are now. Empty if the file is missing."""

    @abstractmethod
    def read_part(self, place: P, start: int, size_bytes: int) -> bytes:
        """Up to so many bytes, which nothing has checked. Raises FileNotFoundError."""

    @abstractmethod
    def size(self, place: P) -> int | None:
        """None if the file is missing."""

    @abstractmethod
    def names(self, folder: P, pattern: re.Pattern[str]) -> list[str]: ...

    @abstractmethod
    def replace(self, place: P, content: bytes) -> None:
        """Durably. A reader finds the old content or the new."""

    @abstractmethod
    def change_marks(self, folder: P, add: Iterable[str], remove: Iterable[str]) -> None:
        """Durably makes empty files, in order, and then deletes others. Needs no free space."""

    @abstractmethod
    def delete(self, places: Collection[P], dry_run: bool = False) -> int:
        """For commits and table files. Returns the bytes that they had."""

    # Table files, which are written and read on the local disk.

    @abstractmethod
    def draft_folder(self, wait: Wait = forever) -> AbstractContextManager[Path]:
        """A private folder that is deleted on exit, or later if this process is killed."""

    @abstractmethod
    def hold(self, draft: Path, files: Iterable[StoredFile]) -> None:
        """For a commit that is to bring back files which the newest version does not use."""

    @abstractmethod
    def put_table_file(self, drafted: Path, name: str) -> None:
        """Moves a file from a draft folder, durably. What had that name is not written to."""

    @abstractmethod
    def check_table_files(self, files: Iterable[StoredFile]) -> None:
        """Raises Damaged if one is missing or has another size."""

    @abstractmethod
    def map_file(self, stored: StoredFile, watch: FileWatch | None = None) -> MappedFile:
        """The file or a local copy of it, checked."""

    def map_original(self, stored: StoredFile) -> MappedFile:
        """Checks what the store itself holds now."""
        return self.map_file(stored)

    @abstractmethod
    def keep_local_copies(self, files: Iterable[StoredFile]) -> None:
        """Deletes the copies of all other files."""

    # Versions.

    @abstractmethod
    def newest_version(self) -> int:
        """0 in an empty store. Cheap enough to call every `poll_s`."""

    @abstractmethod
    def mark(self, version: int) -> None:
        """From now on `newest_version` is at least this, whatever commits before it are missing."""

    @abstractmethod
    def versions_if_due(self, head: int) -> set[int] | None:
        """For a writer: `listed_versions`, or None if it is too soon to look again."""

    @abstractmethod
    def attempt(self) -> AbstractContextManager[Attempt]: ...

    @abstractmethod
    def commit_times(self) -> dict[int, float]:
        """By version, when each commit's file was written, by the clock of `now`."""

    @abstractmethod
    def now(self) -> float:
        """Unix time by the clock that stamps the files. It writes, but needs no free space."""

    # Writers.

    @abstractmethod
    def founding(self) -> AbstractContextManager[None]:
        """Surrounds an import, which may be the first. If that fails, there is no store."""

    @abstractmethod
    def create(self) -> None:
        """Makes an empty store, at version 0, unless there is a store already."""

    @abstractmethod
    def is_writable(self) -> bool: ...

    @abstractmethod
    def commit_lock(self, wait: Wait = forever) -> AbstractContextManager[None]:
        """Saves writers from doing their work twice. It need not exclude anyone."""

    @abstractmethod
    def maintenance_lock(self, wait: Wait = forever) -> AbstractContextManager[None]: ...

    @abstractmethod
    def remove_dead_drafts(self, commit_nothing: Callable[[], object]) -> None:
        """`commit_nothing` takes the next version, from any writer that was only thought dead."""

    @abstractmethod
    def fence_writers(self, dry_run: bool) -> set[str]:
        """For pruning, once it has listed the table files and written the history.

        Returns those that writers hold. No later commit uses any other of the listed files, unless
        a kept version does.
        """

    @abstractmethod
    def count_drafts(self) -> int:
        """Those of living and of dead writers, with their unfinished uploads."""

    # What follows from the above.

    def listed_versions(self) -> list[int]:
        return sorted(int(name[:16]) for name in self.names(self.layout.commits, COMMIT_NAME))

    def seal(self, version: int) -> bytes:
        """A commit's first line, whose checksum tells it from any other. Empty if it is missing."""
        try:
            with self.open(self.layout.commit(version)) as file:
                return file.read(SEAL_BYTES)
        except FileNotFoundError:
            return b""

    def read(self, place: P) -> bytes:
        with self.open(place) as file:
            return file.read()

    def exists(self) -> bool:
        return self.size(self.layout.identity) is not None or bool(self.listed_versions())

    def move_up(self, identity: Identity) -> None:
        """After a write, records that the store is in today's format. The write stands anyway."""
        if identity.format < FORMAT:
            with suppress(OSError, StoreError):
                self.replace(self.layout.identity, identity._replace(format=FORMAT).encode())

    def read_identity(self) -> Identity:
        place = self.layout.identity
        try:
            content = self.read(place)
        except FileNotFoundError:
            if not self.listed_versions():
                raise NoStore(self.layout.root) from None
            if self.size(place) is None:
                raise Damaged(place, "is missing") from None
            content = self.read(place)  # The first import has just come in.
        try:
            identity = json.loads(content)
            check_format(identity["format"], place)
            return Identity(identity["format"], str(identity["id"]))
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(place, "is not the JSON that was written") from error
