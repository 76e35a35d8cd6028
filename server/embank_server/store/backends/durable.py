"""Writing a file in a folder so that it appears whole, and survives a power cut."""

import errno
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

from embank_server.store.errors import DraftRemoved, StoreError
from embank_server.store.files import as_bytes

DRAFT_FILE_NAME = re.compile(r"([0-9a-f]{32}|commit)\.draft")

_NO_HARD_LINKS = errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS


class DraftFile:
    """A file under a private name in a store's root, which can then appear whole under its own."""

    def __init__(self, root: Path) -> None:
        self._path = root / f"{secrets.token_hex(16)}.draft"

    def __enter__(self) -> Self:
        self._path.open("xb").close()
        return self

    def __exit__(self, *exception: object) -> None:
        self._path.unlink(missing_ok=True)

    def write(self, *parts: bytes | NDArray[Any]) -> None:
        """Replaces what it holds, and syncs it."""
        with self._still_there(), self._path.open("r+b") as file:
            file.writelines(as_bytes(part) for part in parts)
            file.truncate()
            os.fsync(file.fileno())

    def create(self, path: Path) -> bool:
        """Gives it the name `path` if no file has that. Of several writers, one succeeds."""
        with self._still_there():
            try:
                os.link(self._path, path)
            except FileExistsError:  # NFS also says so if the reply to our own link was lost.
                return self._path.samefile(path)
            except OSError as error:
                if error.errno not in _NO_HARD_LINKS:
                    raise
                if path.exists():  # On such a file system, only the commit lock makes this safe.
                    return False
                self._path.rename(path)
        return True

    def replace(self, path: Path) -> None:
        with self._still_there():
            self._path.rename(path)

    @contextmanager
    def _still_there(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            if self._path.exists():
                raise
            raise DraftRemoved(f"{self._path} was deleted while in use; try again") from None


def replace_durably(root: Path, path: Path, content: bytes) -> None:
    """A reader finds the old content or the new."""
    with DraftFile(root) as draft:
        draft.write(content)
        draft.replace(path)
    sync_name(path)


def sync_name(path: Path) -> None:
    try:
        sync_folder(path.parent)
    except OSError as error:
        raise StoreError(f"{path} is written, but may not survive a power cut: {error}") from error


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
