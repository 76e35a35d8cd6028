"""Local copies of a bucket's table files, which are checked against their checksums when mapped."""

import errno
import logging
import os
import shutil
import time
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from embank_server.store.backends.bucket.s3 import S3
from embank_server.store.backends.drafts import Drafts, names_in
from embank_server.store.errors import Damaged, OutOfSpace
from embank_server.store.files import checksum, local_size, locked
from embank_server.store.layout import DRAFT_NAME, TABLE_FILE_NAME, Url
from embank_server.store.log.commits import StoredFile
from embank_server.store.tables.mappings import FileWatch, MappedFile

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "EMBANK_STORE_CACHE_DIR"
# After a look at the room that is left, a process may fill its part of that, for this long.
_SHARERS, _SPARE_S = 64, 10.0


def default_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get(FOLDER_VARIABLE) or caches / "embank/stores").expanduser().absolute()


def _drafts_in(root: Path, name: str) -> Drafts:
    root.mkdir(0o700, parents=True, exist_ok=True)
    return Drafts(root / name, root / f"{name}.lock")


@contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    """For files on their way to a bucket or from it. `root/scratch` may be another disk."""
    try:
        with _drafts_in(root, "scratch").new() as folder:
            yield folder
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OutOfSpace(
            f"no room in {root} for the files of a bucket; set {FOLDER_VARIABLE} to another folder"
        ) from error


@dataclass
class _Copy:
    written_at: float
    size_bytes: int
    path: Path


class Cache:
    """A folder of downloaded table files.

    Any number of processes and stores may share `root`.

    Only a server `fills` it. Others use what is there, and leave no copy of what they download.
    """

    def __init__(self, s3: S3, tables: Url, root: Path, fills: bool, max_bytes: int | None) -> None:
        self.root = root
        self._s3, self._tables = s3, tables
        self._fills, self._max_bytes = fills, max_bytes
        self._folder = root / checksum(f"{s3.endpoint} {tables}".encode())
        self._mapped: weakref.WeakSet[MappedFile] = weakref.WeakSet()
        self._spare_bytes, self._spare_until = 0, 0.0

    def map(self, stored: StoredFile, watch: FileWatch | None) -> MappedFile:
        if file := self._map_copy(stored, watch):
            return file
        if not self._fills:
            return self.map_download(stored)
        drafts, lock = _drafts_in(self.root, "drafts"), self._folder / f"{stored.name}.lock"
        self._folder.mkdir(0o700, exist_ok=True)
        with locked(lock), drafts.new() as draft:  # Of several workers, one downloads it.
            try:
                if file := self._map_copy(stored, watch):
                    return file
                self._make_room(stored)
                path = self._download(stored, draft).rename(self._folder / stored.name)
                if file := self._map_copy(stored, watch):
                    return file
            finally:
                lock.unlink(missing_ok=True)
        logger.debug("%s came damaged, or another process has deleted it", path)
        return self.map_download(stored)

    def map_download(self, stored: StoredFile) -> MappedFile:
        """The file has no name, and takes room on the disk for as long as it is mapped."""
        with scratch_folder(self.root) as draft:
            self._download(stored, draft)
            try:
                return MappedFile(draft, stored)
            except Damaged as error:
                raise Damaged(self._tables / stored.name, error.problem) from None

    def keep_only(self, names: Collection[str]) -> None:
        """Those who have mapped one of the others go on reading it."""
        for name in names_in(self._folder, TABLE_FILE_NAME):
            if name not in names:
                with suppress(OSError):
                    (self._folder / name).unlink()

    def _download(self, stored: StoredFile, draft: Path) -> Path:
        try:
            self._s3.download(self._tables / stored.name, draft / stored.name)
        except FileNotFoundError:
            raise Damaged(self._tables / stored.name, "is missing") from None
        return draft / stored.name

    def _map_copy(self, stored: StoredFile, watch: FileWatch | None) -> MappedFile | None:
        try:
            file = (watch.map if watch else MappedFile)(self._folder, stored)
        except (Damaged, FileNotFoundError) as error:
            if self._fills and local_size(self._folder / stored.name) is not None:
                problem = error.problem if isinstance(error, Damaged) else "has gone"
                logger.warning(
                    "the copy of %s %s; fetching it", self._tables / stored.name, problem
                )
                (self._folder / stored.name).unlink(missing_ok=True)
            return None
        self._mapped.add(file)
        return file

    def _make_room(self, stored: StoredFile) -> None:
        """Deletes the copies that this process has not mapped, oldest first, as far as needed."""
        self._spare_bytes -= stored.size_bytes
        if self._spare_bytes >= 0 and time.monotonic() < self._spare_until:
            return
        in_use = {file.path: len(file.data) for file in list(self._mapped)}
        unused = [copy for copy in self._copies() if copy.path not in in_use]
        needed = stored.size_bytes + sum(in_use.values())
        short = stored.size_bytes - shutil.disk_usage(self.root).free
        if self._max_bytes is not None:
            if needed > self._max_bytes:
                raise OSError(
                    errno.ENOSPC,
                    f"{self._tables / stored.name} and the files in use take {needed:,} bytes, and "
                    f"--max-cache-bytes is {self._max_bytes:,}",
                )
            short = max(short, needed + sum(each.size_bytes for each in unused) - self._max_bytes)
        if short > sum(each.size_bytes for each in unused):
            raise OSError(
                errno.ENOSPC,
                f"no room in {self.root} for {self._tables / stored.name}, which has "
                f"{stored.size_bytes:,} bytes; choose another --cache-dir",
            )
        # Looking at every copy for each of many small files would take quadratic time.
        self._spare_bytes, self._spare_until = -short // _SHARERS, time.monotonic() + _SPARE_S
        for copy in sorted(unused, key=lambda each: each.written_at):
            if short > 0:
                copy.path.unlink(missing_ok=True)
                short -= copy.size_bytes

    def _copies(self) -> Iterator[_Copy]:
        for store in names_in(self.root, DRAFT_NAME):
            for name in names_in(self.root / store, TABLE_FILE_NAME):
                with suppress(FileNotFoundError):
                    status = (path := self.root / store / name).stat()
                    yield _Copy(status.st_mtime, status.st_size, path)
