"""How long a worker keeps the memory that it has freed."""

import ctypes
import platform
import threading
import time

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEEP_S = 3.0  # A busy worker takes back what it needs in a few milliseconds.


def keep_freed_memory_briefly(most_bytes: int) -> None:
    """By default glibc maps and unmaps every large buffer, which triples the cost of a reply. Yet
    it never returns the gaps between buffers in use, so each burst would add to a worker for good.

    `most_bytes` is what may stay for longer, at the end of each thread's heap.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, most_bytes)
        threading.Thread(target=_give_back, args=[libc], name="embank-heap", daemon=True).start()


def _give_back(libc: ctypes.CDLL) -> None:
    while True:
        time.sleep(_KEEP_S)
        libc.malloc_trim(ctypes.c_size_t(0))
