"""Host memory for updated rows and their indexes, on huge pages.

Lookups reach into these at random, and with small pages nearly every reach walks the page table.
Most are far smaller than a huge page, so those of all tables share slabs. A slab is freed with the
last array in it.
"""

import contextlib
import math
import mmap
import threading
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_HUGE_PAGE_BYTES = 2 << 20
_SLAB_BYTES = 2 * _HUGE_PAGE_BYTES
_SMALLEST_BYTES = 16 << 10  # Less is not worth keeping a slab alive for.
_ALIGNMENT = 64


class _Slabs:
    """Carves arrays out of slabs of huge pages. May be shared between threads."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        if size_bytes < _SMALLEST_BYTES:
            return np.zeros(shape, dtype)
        if size_bytes > _HUGE_PAGE_BYTES:
            return _huge_zeros(size_bytes).view(dtype).reshape(shape)
        with self._lock:
            if size_bytes > len(self._free):
                self._free = _huge_zeros(_SLAB_BYTES)
            taken = self._free[:size_bytes]
            self._free = self._free[size_bytes + -size_bytes % _ALIGNMENT :]
        return taken.view(dtype).reshape(shape)


zeros = _Slabs().zeros


def _huge_zeros(size_bytes: int) -> NDArray[np.uint8]:
    mapping = mmap.mmap(-1, size_bytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # This system has no huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE_BYTES :][:size_bytes]
