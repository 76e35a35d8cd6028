"""Checksummed records, durable writes and locks: what every kind of file in a store is built on."""

import errno
import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from embank_server.store.errors import Damaged, OutOfSpace, StoreError

NEWEST_FORMAT = 2
MISMATCH = "does not match its checksum"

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


def write_durably(path: Path, draft: Path, *parts: bytes | NDArray[Any]) -> None:
    """Makes `path` appear whole or not at all. The caller has the only use of `draft`."""
    draft.unlink(missing_ok=True)  # It may be left over from a writer that ran as another user.
    try:
        with draft.open("xb") as file:
            file.writelines(as_bytes(part) for part in parts)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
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


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Holds an exclusive lock, which the kernel releases if the process dies.

    Without `wait`, raises BlockingIOError if another thread or process has it.
    """
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield
        finally:
            # Closing is not enough: a child forked meanwhile, such as a data loader, shares it.
            fcntl.flock(file, fcntl.LOCK_UN)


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
