"""Checksummed records, durable writes and locks: what every kind of file in a store is built on."""

import errno
import fcntl
import json
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from embank_server.store.errors import Damaged, OutOfSpace, StoreError

NEWEST_FORMAT = 2
SEAL_BYTES = 48  # A record's first line.
MISMATCH = "does not match its checksum"
DRAFT_FILE_NAME = re.compile(r"([0-9a-f]{32}|commit)\.draft")

_NO_HARD_LINKS = errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS
_LOCK_PAUSES_S = 0.0002, 0.005  # The first and the longest.

Record = dict[str, Any]


def checksum(*parts: bytes | NDArray[Any]) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(as_bytes(part))
    return digest.hexdigest()


def as_bytes(part: bytes | NDArray[Any]) -> memoryview:
    return memoryview(part) if isinstance(part, bytes) else part.ravel().view(np.uint8).data


def encode_record(record: Record, format: int = 1) -> bytes:
    """Two lines of JSON: the checksum of the second, and the record."""
    line = json.dumps({"format": format, **record}, separators=(",", ":")).encode() + b"\n"
    return _checksum_line(line) + line


def read_record(file: BinaryIO) -> Record:
    """Leaves `file` at the payload, which only a record with a `payload_checksum` has."""
    first, line = file.readline(), file.readline()
    if first != _checksum_line(line):
        raise Damaged(Path(file.name), MISMATCH)
    with parsing(file.name):
        record: Record = json.loads(line)
        check_format(record["format"], Path(file.name))
    if "payload_checksum" not in record and file.read(1):
        raise Damaged(Path(file.name), "goes on past its end")
    return record


@contextmanager
def parsing(path: Path | str) -> Iterator[None]:
    """A checksum shows that a file is as it was written, and not that it was written rightly."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        problem = f"matches its checksum, but is not in the store's format: {error!r:.200}"
        raise Damaged(Path(path), problem) from None


def _checksum_line(line: bytes) -> bytes:
    return b'{"checksum":"%b"}\n' % checksum(line).encode()


def check_format(format: int, path: Path) -> None:
    if format > NEWEST_FORMAT:
        raise StoreError(
            f"{path} has store format {format}, and this release of Embank reads formats up to "
            f"{NEWEST_FORMAT}; upgrade Embank"
        )


def check_size(path: Path, size_bytes: int) -> None:
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        raise Damaged(path, "is missing") from None
    if size != size_bytes or not size:
        raise Damaged(path, f"has {size:,} bytes and was written with {size_bytes:,}")


class DraftRemoved(StoreError):
    """Something deleted a draft before it got its name."""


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


def forever() -> bool:
    return True


def never() -> bool:
    return False


@contextmanager
def locked(path: Path, wait: Callable[[], bool] = forever) -> Iterator[None]:
    """Holds an exclusive lock, which the kernel releases if the process dies.

    While another thread or process has it, this tries again until `wait()` is false, and then
    raises BlockingIOError. A blocking `flock` could be neither given up, nor ended by deleting the
    file of a holder that is stuck.
    """
    pause_s, longest_s = _LOCK_PAUSES_S
    while True:
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not wait():
                    raise
            else:
                try:
                    yield
                    return
                finally:
                    # Closing is not enough: a forked child, such as a data loader, shares it.
                    fcntl.flock(file, fcntl.LOCK_UN)
        time.sleep(pause_s)
        pause_s = min(1.5 * pause_s, longest_s)


@contextmanager
def naming_full_disk(store: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OutOfSpace(
            f"cannot write to {store}: {error.strerror}; free some space, for example with "
            "`embank-server prune`"
        ) from error
