"""Direct calls to NVIDIA's driver, to count GPUs and pin memory. It never imports torch."""

import ctypes
import weakref
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank_server.engine.devices.device import DeviceError

# Freeing pinned memory waits for the whole GPU, and the last reference may go on the event loop.
_unused_addresses: SimpleQueue[int] = SimpleQueue()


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


def pin(size_bytes: int) -> NDArray[np.uint8]:
    """Page-locked memory that kernels read at its host address. The thread needs a context.

    Torch's own would round a table up to a power of two, and never give it back.
    """
    driver = _driver()
    flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
    status, address = driver.cuMemHostAlloc(size_bytes, flags)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"the host has no room to pin {size_bytes:,} bytes for the GPU")
    if status:
        raise RuntimeError(f"pinning {size_bytes:,} bytes failed with {status.name}")
    memory = (ctypes.c_uint8 * size_bytes).from_address(address)
    weakref.finalize(memory, _unused_addresses.put, address)
    return np.frombuffer(memoryview(memory), np.uint8)


def free_unused() -> None:
    """Frees what `pin` returned and nothing refers to any more. One thread at a time."""
    while not _unused_addresses.empty():
        _driver().cuMemFreeHost(_unused_addresses.get())
