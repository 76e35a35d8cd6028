"""Checksummed records and file locks: what every kind of file in a store is built on."""

import errno
import fcntl
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from embank_server.store.errors import Damaged, OutOfSpace, StoreError
from embank_server.store.layout import FORMAT, Place

SEAL_BYTES = 48  # A record's first line.
MISMATCH = "does not match its checksum"

_LOCK_PAUSES_S = 0.0002, 0.005  # The first and the longest.

Record = dict[str, Any]


def checksum(*parts: bytes | NDArray[Any]) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(as_bytes(part))
    return digest.hexdigest()


def as_bytes(part: bytes | NDArray[Any]) -> memoryview:
    return memoryview(part) if isinstance(part, bytes) else part.ravel().view(np.uint8).data


def encode_record(record: Record) -> bytes:
    """Two lines of JSON: the checksum of the second, and the record."""
    line = json.dumps({"format": FORMAT, **record}, separators=(",", ":")).encode() + b"\n"
    return _checksum_line(line) + line


def read_record(file: BinaryIO, path: Place) -> Record:
    """Leaves `file` at the payload, which only a record with a `payload_checksum` has."""
    first, line = file.readline(), file.readline()
    if first != _checksum_line(line):
        raise Damaged(path, MISMATCH)
    with parsing(path):
        record: Record = json.loads(line)
        check_format(record["format"], path)
    if "payload_checksum" not in record and file.read(1):
        raise Damaged(path, "goes on past its end")
    return record


@contextmanager
def parsing(path: Place) -> Iterator[None]:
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
        raise Damaged(path, problem) from None


def _checksum_line(line: bytes) -> bytes:
    return b'{"checksum":"%b"}\n' % checksum(line).encode()


def check_format(format: int, path: Place) -> None:
    if format > FORMAT:
        raise StoreError(
            f"{path} has store format {format}, and this release of Embank reads formats up to "
            f"{FORMAT}; upgrade Embank"
        )


def check_size(path: Place, size: int | None, size_bytes: int) -> None:
    """`size` is what the file has, if it is there, and `size_bytes` what it should have."""
    if size is None:
        raise Damaged(path, "is missing")
    if size != size_bytes or not size:
        raise Damaged(path, f"has {size:,} bytes and was written with {size_bytes:,}")


def local_size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return None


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
def naming_full_disk(store: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OutOfSpace(
            f"cannot write to {store}: {error.strerror}; free some space, for example with "
            "`embank-server prune`"
        ) from error
