"""A GPU as a device. Its lookups are in `lookup/gpu/`."""

import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank_kernels.gpu.launching import driver, prebuilt
from embank_kernels.gpu.launching.commands import Binary
from embank_kernels.gpu.launching.jit import SERVED, Kernel
from embank_kernels.records import Span
from embank_server.engine.devices.cuda.bases import Bases
from embank_server.engine.devices.cuda.cache import HotRows
from embank_server.engine.devices.cuda.memory import TableMemory
from embank_server.engine.devices.cuda.runtime import CudaRuntime
from embank_server.engine.devices.cuda.streams import STEPS, StreamPool
from embank_server.engine.devices.cuda.updates import Mirror, mirror_updates
from embank_server.engine.devices.device import DeviceError, Int64s, Region, TakeRoom
from embank_server.engine.devices.host_limits import memory_bytes
from embank_server.engine.tables.descriptors import Entry

_PINNABLE = 3 / 4  # Of the host's memory, for the tables of all workers. It cannot be swapped out.
_BUFFER_BYTES = 32 << 20  # Of each stream. A whole turn fits, with its replies.


class CudaDevice:
    concurrency = STEPS

    def __init__(
        self,
        index: int,
        host_tables: Sequence[str] = (),
        cache_bytes: int | None = None,
        workers_on_gpu: int = 1,
        workers_on_host: int = 1,
        has_transport: bool = True,
    ) -> None:
        self._has_transport = has_transport
        self.name, self._index = f"cuda:{index}", index
        self._runtime = runtime = CudaRuntime(index, workers_on_gpu)
        if not has_transport:  # The process goes on without the device, and its `tend_tables`.
            weakref.finalize(self, _release_soon, runtime).atexit = False
        share_bytes = runtime.total_bytes // workers_on_gpu
        self.streams = StreamPool(runtime, min(_BUFFER_BYTES, share_bytes >> 16 << 8))
        pinnable_bytes = int(memory_bytes() * _PINNABLE) // workers_on_host
        self._memory = TableMemory(runtime, self.streams, share_bytes, pinnable_bytes)
        self.table_room_bytes = self._memory.total_bytes
        self.bases = Bases(self.name, self._memory, host_tables)
        self.hot_rows = HotRows(self.bases, self._memory, cache_bytes)

    def warm_up(self) -> None:
        self.streams.warm_up(self._has_transport)
        with self.streams.use(patience=None):
            try:
                prebuilt.adopt()
                driver.warm_up(SERVED)
            except Exception as error:
                raise DeviceError(
                    f"cannot build the kernels for {self.name}: {error} (Triton needs a C "
                    "compiler, Python's headers and a TRITON_CACHE_DIR that it can write to)"
                ) from error

    def place(self, table: str, rows: NDArray[np.uint8], key_index: Int64s | None) -> Region:
        return self.bases.place(table, rows, key_index)

    def reserve(self, size_bytes: int) -> Region:
        return self._memory.anywhere(size_bytes)

    def mirror_updates(
        self, before: Any, ids: Int64s, entries: Span[Entry], capacity: int, take_room: TakeRoom
    ) -> Mirror:
        return mirror_updates(self._memory, before, ids, entries, capacity, take_room)

    def load_kernel(self, kernel: Kernel, variant: Hashable) -> Binary:
        """After `warm_up`, this does not call the driver."""
        return driver.current().binary(self._index, kernel, variant)

    def gauges(self) -> dict[str, float]:
        """Its wait for a stream is what finds a GPU that hangs while there are no requests."""
        with self.streams.use(patience=2):
            free, total = self._runtime.memory()
        gauges: dict[str, float] = {
            "memory_used_bytes": total - free,
            "memory_total_bytes": total,
            "cache_bytes": self.bases.directory.cached_bytes,
        }
        utilization = self._runtime.utilization()
        if utilization is not None:
            gauges["utilization_ratio"] = utilization
        return gauges

    def tend_tables(self) -> None:
        self.bases.bring_back()
        self.hot_rows.rebuild()
        self._memory.release()

    def busy(self) -> Mapping[Hashable, int]:
        return self.streams.busy()


def _release_soon(runtime: CudaRuntime) -> None:
    """On a thread of its own, since that waits for the GPU, and once the tables have gone too."""

    def release() -> None:
        with runtime.use(runtime.new_stream()):
            runtime.release(device_memory=True)

    timer = threading.Timer(0.5, release)
    timer.daemon = True
    timer.start()
