"""Direct calls to NVIDIA's driver, to count GPUs and pin memory. It never imports torch."""

import contextlib
import ctypes
import mmap
import time
import weakref
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank_server.engine.devices.device import DeviceError

# No launch can start while the driver pins or unpins memory: for 4 GB at once, over a second.
PIECE_BYTES = 64 << 20
_PAUSE_S = 0.001  # The driver's lock is not fair, so launches get it only if it is left alone.

# Unpinning waits for the whole GPU, and the last reference may go on the event loop.
_unused: SimpleQueue[tuple[mmap.mmap, list[int]]] = SimpleQueue()


def _driver() -> Any:
    """NVIDIA's bindings, or None on a machine without its driver."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DeviceError(
            "NVIDIA's driver is here, but the package cuda-bindings is not; install it, or pass "
            "--device cpu"
        ) from None
    return driver


def gpu_count() -> int:
    """The GPUs that this process may use. Creates no context on any of them.

    A driver that is there but does not work is a DeviceError, and not a machine without GPUs.
    """
    if (driver := _driver()) is None:
        return 0
    results = driver.CUresult
    (status,), count = driver.cuInit(0), 0
    if status in (results.CUDA_ERROR_NO_DEVICE, results.CUDA_ERROR_STUB_LIBRARY):
        return 0
    if not status:
        status, count = driver.cuDeviceGetCount()
    if status:
        raise DeviceError(
            f"NVIDIA's driver fails with {status.name} ({status.value}); repair it, or pass "
            "--device cpu"
        )
    return int(count)


def pin(size_bytes: int, in_pieces: bool = False) -> NDArray[np.uint8]:
    """Page-locked memory that kernels read at its host address. The thread needs a context.

    Kernels read across the pieces, but the driver may refuse to copy across two. Torch's own pinned
    memory would round a table up to a power of two, and never be given back.
    """
    driver, no_room = _driver(), f"the host has no room to pin {size_bytes:,} bytes for the GPU"
    try:
        pages = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(no_room) from error
    with contextlib.suppress(OSError):  # Linux may be built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    memory.fill(0)  # Otherwise the driver faults the pages in while it holds its lock.
    pinned: list[int] = []
    weakref.finalize(memory, _unused.put, (pages, pinned))
    flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
    step = PIECE_BYTES if in_pieces else size_bytes
    for start in range(0, size_bytes, step):
        address = memory.ctypes.data + start
        (status,) = driver.cuMemHostRegister(address, min(step, size_bytes - start), flags)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(no_room)
        if status:
            raise RuntimeError(f"pinning {size_bytes:,} bytes failed with {status.name}")
        pinned.append(address)
        time.sleep(_PAUSE_S)
    return memory


def free_unused() -> None:
    """Frees what `pin` returned and nothing refers to any more. The thread needs a context."""
    with contextlib.suppress(Empty):
        while True:
            _pages, pinned = _unused.get_nowait()  # They stay mapped until they are unpinned.
            for address in pinned:
                _driver().cuMemHostUnregister(address)
                time.sleep(_PAUSE_S)
