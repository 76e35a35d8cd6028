"""A store in a folder of a POSIX file system.

A writer makes a draft file before it reads the head, and commits by linking that file. Pruning
deletes all such drafts before it deletes anything else, so no commit rests on what is gone.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from numpy.typing import NDArray

from embank_server.store.backends.backend import Attempt, Backend, Wait
from embank_server.store.backends.drafts import Drafts, names_in
from embank_server.store.backends.durable import (
    DRAFT_FILE_NAME,
    DraftFile,
    replace_durably,
    sync_folder,
    sync_name,
)
from embank_server.store.backends.gaps import GapCheck
from embank_server.store.errors import Damaged, DraftRemoved, InvalidInput, StoreError
from embank_server.store.files import check_size, forever, local_size, locked, naming_full_disk
from embank_server.store.layout import COMMIT_NAME, DRAFT_NAME, Identity, Layout
from embank_server.store.log.commits import StoredFile
from embank_server.store.tables.mappings import FileWatch, MappedFile

_MARK_NAME = re.compile(r"[0-9]{16}")


class Folder(Backend[Path]):
    poll_s = 0.05
    recheck_s = 0.0
    has_own_clock = False

    def __init__(self, root: Path) -> None:
        self.layout = layout = Layout(root)
        self._drafts = Drafts(layout.drafts, layout.commit_lock)
        self._gap_check = GapCheck(layout)

    def open(self, place: Path) -> BinaryIO:
        try:
            return place.open("rb")
        except NotADirectoryError as error:
            raise FileNotFoundError(place) from error

    def read_start(self, place: Path, size_bytes: int) -> bytes:
        try:
            with place.open("rb", buffering=0) as file:
                return file.read(size_bytes)
        except (FileNotFoundError, NotADirectoryError):
            return b""

    def read_part(self, place: Path, start: int, size_bytes: int) -> bytes:
        with self.open(place) as file:
            file.seek(start)
            return file.read(size_bytes)

    def size(self, place: Path) -> int | None:
        return local_size(place)

    def names(self, folder: Path, pattern: re.Pattern[str]) -> list[str]:
        return names_in(folder, pattern)

    def replace(self, place: Path, content: bytes) -> None:
        place.parent.mkdir(exist_ok=True)
        replace_durably(self.layout.root, place, content)

    def change_marks(self, folder: Path, add: Iterable[str], remove: Iterable[str]) -> None:
        folder.mkdir(exist_ok=True)
        for name in add:
            (folder / name).touch()
        for name in remove:
            (folder / name).unlink(missing_ok=True)
        sync_folder(folder)

    def delete(self, places: Collection[Path], dry_run: bool = False) -> int:
        size_bytes = 0
        for path in places:
            size_bytes += local_size(path) or 0
            if not dry_run:
                path.unlink(missing_ok=True)
        return size_bytes

    @contextmanager
    def draft_folder(self, wait: Wait = forever) -> Iterator[Path]:
        with naming_full_disk(self.layout.root), self._drafts.new(wait) as folder:
            yield folder

    def hold(self, draft: Path, files: Iterable[StoredFile]) -> None:
        """Pruning makes the writer start again instead, and it then sees what is gone."""

    def put_table_file(self, drafted: Path, name: str) -> None:
        self.layout.tables.mkdir(exist_ok=True)
        sync_name(drafted.rename(self.layout.tables / name))

    def check_table_files(self, files: Iterable[StoredFile]) -> None:
        for file in files:
            path = self.layout.tables / file.name
            check_size(path, local_size(path), file.size_bytes)

    def map_file(self, stored: StoredFile, watch: FileWatch | None = None) -> MappedFile:
        return (watch.map if watch else MappedFile)(self.layout.tables, stored)

    def keep_local_copies(self, files: Iterable[StoredFile]) -> None:
        """There are none."""

    def newest_version(self) -> int:
        """Even if its file has been lost."""
        marks = names_in(self.layout.head, _MARK_NAME)
        version = int(max(marks)) if marks else max(self.listed_versions(), default=0)
        while self.layout.commit(version + 1).exists():  # Its writer is yet to mark it.
            version += 1
        return version

    def mark(self, version: int) -> None:
        _move_mark(self.layout.head, version)
        sync_folder(self.layout.head)

    def versions_if_due(self, head: int) -> set[int] | None:
        return set(self.listed_versions()) if self._gap_check.is_due(head) else None

    @contextmanager
    def attempt(self) -> Iterator[Attempt]:
        with DraftFile(self.layout.root) as draft:
            attempt = _Attempt(self.layout, draft, self._gap_check)
            try:
                yield attempt
            except DraftRemoved:
                if not attempt.moved_in:
                    raise
                raise StoreError(
                    f"{self.layout.root} was pruned or replaced in the middle of this commit, so "
                    "nothing was written; try again, and leave commit.lock in its place"
                ) from None
            except (OSError, Damaged):  # A full disk cannot wait for pruning to delete these.
                if not attempt.may_have_committed:
                    self.delete(attempt.moved_in)
                raise

    def commit_times(self) -> dict[int, float]:
        times = {}
        for name in names_in(self.layout.commits, COMMIT_NAME):
            with suppress(FileNotFoundError):
                times[int(name[:16])] = (self.layout.commits / name).stat().st_mtime
        return times

    def now(self) -> float:
        with self.layout.maintenance_lock.open("ab") as file:
            os.utime(file.fileno())
            return os.fstat(file.fileno()).st_mtime

    @contextmanager
    def founding(self) -> Iterator[None]:
        layout, root = self.layout, self.layout.root
        if root.is_file():
            raise InvalidInput(f"a store is a folder, and {root} is a file")
        parts = [layout.identity, *self._folders(), layout.drafts, layout.commit_lock]
        absent = [path for path in (*parts, root, *root.parents) if not path.exists()]
        try:
            root.mkdir(parents=True, exist_ok=True)
            yield
        except BaseException:
            if layout.identity in absent:
                with suppress(OSError):
                    self._remove_if_unused(absent)
            raise

    def _remove_if_unused(self, paths: list[Path]) -> None:
        with self.commit_lock():
            if not self.listed_versions() and not names_in(self.layout.drafts, DRAFT_NAME):
                for path in filter(Path.exists, paths):
                    (path.rmdir if path.is_dir() else path.unlink)()

    def create(self) -> None:
        if self.exists():
            return
        with self.commit_lock(), DraftFile(self.layout.root) as draft:
            for folder in self._folders():
                folder.mkdir(exist_ok=True)
            draft.write(Identity.new().encode())
            draft.create(self.layout.identity)
        sync_name(self.layout.identity)
        sync_folder(self.layout.root.parent)

    def _folders(self) -> list[Path]:
        return [self.layout.commits, self.layout.tables, self.layout.head, self.layout.history]

    def is_writable(self) -> bool:
        return os.access(self.layout.commits, os.W_OK)

    def commit_lock(self, wait: Wait = forever) -> AbstractContextManager[None]:
        return locked(self.layout.commit_lock, wait)

    def maintenance_lock(self, wait: Wait = forever) -> AbstractContextManager[None]:
        return locked(self.layout.maintenance_lock, wait)

    def remove_dead_drafts(self, commit_nothing: Callable[[], object]) -> None:
        self._drafts.remove_dead()

    def fence_writers(self, dry_run: bool) -> set[str]:
        """A writer that went past the commit lock has to start again."""
        for name in () if dry_run else names_in(self.layout.root, DRAFT_FILE_NAME):
            (self.layout.root / name).unlink(missing_ok=True)
        return set()

    def count_drafts(self) -> int:
        folders = names_in(self.layout.drafts, DRAFT_NAME)
        return len(folders) + len(names_in(self.layout.root, DRAFT_FILE_NAME))


class _Attempt(Attempt):
    def __init__(self, layout: Layout[Path], draft: DraftFile, gap_check: GapCheck) -> None:
        self._layout, self._draft, self._gap_check = layout, draft, gap_check
        self._version: int | None = None  # While it may be ours.
        self.moved_in: list[Path] = []

    @property
    def may_have_committed(self) -> bool:
        return self._version is not None and self._layout.commit(self._version).exists()

    def move_in(self, draft: Path, names: Iterable[str]) -> None:
        if not self._layout.tables.is_dir():  # A copy of a store without tables has none.
            self._layout.tables.mkdir(exist_ok=True)
        for path in filter(Path.exists, (draft / name for name in names)):
            self.moved_in.append(path.rename(self._layout.tables / path.name))
        sync_folder(self._layout.tables)

    def create(self, version: int, parts: Sequence[bytes | NDArray[Any]]) -> bool:
        self._draft.write(*parts)
        self._version, path = version, self._layout.commit(version)
        if not self._draft.create(path):
            self._version = None
            return False
        self._gap_check.committed(version)
        sync_name(path)
        with suppress(OSError):  # The commit stands, and readers look past an old mark.
            _move_mark(self._layout.head, version)
        return True


def _move_mark(head: Path, version: int) -> None:
    """Never down. It is the name of an empty file, so it moves atomically, even on a full disk."""
    new = head / f"{version:016}"
    marks = names_in(head, _MARK_NAME)
    try:
        for name in marks:
            if name < new.name:
                (head / name).rename(new)
    except FileNotFoundError:  # Another writer has moved it.
        _move_mark(head, version)
    if not marks:
        head.mkdir(exist_ok=True)
        new.touch()
