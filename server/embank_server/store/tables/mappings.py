"""Table files in memory, and noticing when something writes to one.

Writing to a mapped file changes the rows under a reader, and truncating it, as `cp` does, kills the
reader with SIGBUS. So a server takes a Linux lease on each file if it may. The kernel then holds a
writer back until the mapping is gone, for up to /proc/sys/fs/lease-break-time seconds.

Linux lets a process have only vm.max_map_count mappings. Past a share of those, files are read into
anonymous memory instead, whose neighbouring mappings count as one.
"""

import ctypes
import fcntl
import math
import mmap
import os
import signal
import sys
import threading
import weakref
from collections import deque
from contextlib import suppress
from functools import cache
from io import BufferedReader
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from embank_server.store.errors import Damaged
from embank_server.store.files import MISMATCH, check_size, checksum, local_size
from embank_server.store.log.commits import StoredFile

HEADER_BYTES = 4096
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25
# NFS and SMB refuse a lease as if a writer were waiting whenever their server has granted none.
_NO_LEASES = None, 0x6969, 0xFF534D42, 0xFE534D42
# There a mapping does not keep its lease, so some files are held open instead.
_OVERLAYFS, _SPARE_DESCRIPTORS = 0x794C7630, threading.Semaphore(64)
_BEING_WRITTEN = "is being written to"
# The shares of vm.max_map_count up to which a file is mapped. Large files gain the most by it.
_SHARE_FOR_SMALL, _SHARE_FOR_LARGE, _LARGE_BYTES = 0.25, 0.5, 1 << 20
_MAPPED: "weakref.WeakSet[MappedFile]" = weakref.WeakSet()

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_void_p
_LIBC.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_LIBC.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_LIBC.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class MappedFile:
    """A whole table file, read-only and checked without the GIL.

    It lasts as long as any view of `data`, even if the file is deleted. Unlike `mmap.mmap`, it
    needs no open descriptor.
    """

    def __init__(
        self, folder: Path, stored: StoredFile, lease: bool = False, wary: bool = False
    ) -> None:
        """If `wary`, a lease that a writer is in the way of is an error."""
        self.path, self._stored = folder / stored.name, stored
        size = stored.size_bytes
        check_size(self.path, local_size(self.path), size)
        share = _SHARE_FOR_LARGE if size >= _LARGE_BYTES else _SHARE_FOR_SMALL
        self.is_mapped = len(_MAPPED) < share * _max_mappings()
        with self.path.open("rb") as file:
            if self.is_mapped:
                self._map(file, lease, wary)
            else:
                self._read(file)

    def _map(self, file: BufferedReader, lease: bool, wary: bool) -> None:
        kind = _file_system(file.fileno()) if lease else None
        granted = None if kind in _NO_LEASES else _take_lease(file.fileno())
        if granted and kind == _OVERLAYFS and _SPARE_DESCRIPTORS.acquire(blocking=False):
            weakref.finalize(self, _close_spare, os.dup(file.fileno()))
        self._leased, self._status = bool(granted), os.fstat(file.fileno())
        if (wary and granted is False) or self._status.st_size != self._stored.size_bytes:
            raise Damaged(self.path, _BEING_WRITTEN)
        self._take_memory(mmap.PROT_READ, mmap.MAP_SHARED, file.fileno())
        _MAPPED.add(self)
        self._advise(_MADV_HUGEPAGE)  # For what is yet to be read from the disk.
        self._check_bytes()
        self._advise(_MADV_COLLAPSE)  # For what a copy left in the cache as small pages.

    def _read(self, file: BufferedReader) -> None:
        """Any advice or protection would keep the memory from joining its neighbours."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        address = self._take_memory(mmap.PROT_READ | mmap.PROT_WRITE, flags, -1)
        memory = (ctypes.c_char * self._stored.size_bytes).from_address(address)
        file.readinto(memory)
        self._check_bytes()

    def _take_memory(self, protection: int, flags: int, descriptor: int) -> int:
        size = self._stored.size_bytes
        address: int = _LIBC.mmap(None, size, protection, flags, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(self.path))
        weakref.finalize(self, _LIBC.munmap, address, size).atexit = False
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "u1"}
        return address

    @property
    def data(self) -> NDArray[np.uint8]:
        return np.asarray(self)

    def check_unchanged(self) -> None:
        """Raises Damaged if the mapped bytes may have changed, or a writer waits to change them.

        A file that is deleted, or has another renamed over it, is unchanged.
        """
        if not self.is_mapped:
            return
        try:
            with self.path.open("rb", buffering=0) as file:
                now = os.fstat(file.fileno())
                if not os.path.samestat(now, self._status):
                    return
                if self._leased and _take_lease(file.fileno()) is False:
                    raise Damaged(self.path, _BEING_WRITTEN)
        except OSError:
            return
        before, self._status = self._status, now
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise Damaged(self.path, "was changed while it was in use")
        if now.st_ctime_ns != before.st_ctime_ns:  # By `chmod`, or by a copy that keeps the time.
            self._check_bytes()

    def _check_bytes(self) -> None:
        data = self.data
        if checksum(data[HEADER_BYTES:], data[:HEADER_BYTES]) != self._stored.checksum:
            raise Damaged(self.path, MISMATCH)

    def _advise(self, advice: int) -> None:
        """A kernel that refuses leaves lookups slower."""
        if sys.platform == "linux":
            _LIBC.madvise(self.data.ctypes.data, self._stored.size_bytes, advice)


class FileWatch:
    """The table files that a server has mapped. May be shared between threads."""

    def __init__(self) -> None:
        self._files: deque[weakref.ref[MappedFile]] = deque()
        self._once_changed: set[str] = set()
        self._checking = threading.Lock()

    def map(self, folder: Path, stored: StoredFile) -> MappedFile:
        # A child that a trainer forked in mid-import has the file open, and will never write.
        file = MappedFile(folder, stored, lease=True, wary=stored.name in self._once_changed)
        if file.is_mapped:
            self._files.append(weakref.ref(file))
        return file

    def find_changed(self, share: float) -> dict[str, Damaged]:
        """Looks at the next `share` of the files, but at least two: each look takes the GIL from
        lookups a few times. A change is reported once, by the file's name."""
        changed = {}
        with self._checking:
            count = len(self._files)
            for _ in range(min(count, max(2, math.ceil(share * count)))):
                if file := (reference := self._files.popleft())():
                    try:
                        file.check_unchanged()
                        self._files.append(reference)
                    except Damaged as error:  # Its traceback would keep the file mapped.
                        changed[file.path.name] = Damaged(error.path, error.problem)
        self._once_changed.update(changed)
        return changed


@cache
def _max_mappings() -> float:
    with suppress(OSError, ValueError):
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    return math.inf


def _close_spare(descriptor: int) -> None:
    os.close(descriptor)
    _SPARE_DESCRIPTORS.release()


def _file_system(descriptor: int) -> int | None:
    """Linux's number for its type."""
    statfs = (ctypes.c_uint32 * 64)()
    return None if sys.platform != "linux" or _LIBC.fstatfs(descriptor, statfs) else int(statfs[0])


def _take_lease(descriptor: int) -> bool | None:
    """False if a writer has the file open or waits for it, and None if leases cannot be had.

    The lease ends with the last descriptor or mapping that came from this `open`.
    """
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # Ignored, whereas SIGIO would kill.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
