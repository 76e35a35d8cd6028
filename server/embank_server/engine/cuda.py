"""A GPU as a device. Each thread that calls it gets a lane, so batches overlap on their streams."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from embank_kernels import gpu
from embank_server.engine.cuda_lane import Lane, device_failure, to_host
from embank_server.engine.cuda_runtime import CudaRuntime
from embank_server.engine.cuda_writer import CudaWriter
from embank_server.engine.device import DeviceError, Launch, Placement, Region, Writer
from embank_server.store.names import matches

log = logging.getLogger(__name__)

# Tables leave this share of a GPU's memory to batches and conversions.
_HEADROOM = 1 / 16


@dataclass(frozen=True, eq=False)
class _Region:
    address: int
    placement: Placement
    memory: torch.Tensor
    upload: Callable[[NDArray[np.uint8], torch.Tensor], None]

    def write(self, offset: int, rows: NDArray[np.uint8]) -> None:
        target = self.memory[offset : offset + rows.size]
        if self.placement == "gpu":
            self.upload(rows, target)
        else:
            np.copyto(target.numpy(), rows.reshape(-1))


class CudaDevice:
    """A call leaves its thread on the lane's stream, and returns only when that stream is idle:
    memory that a kernel reads by address is never freed under it."""

    lanes = 2
    runs_inline = False

    def __init__(self, index: int, host_tables: Sequence[str], *_: Any, **__: Any) -> None:
        self.table_room_bytes = 2**63
        self.name = f"cuda:{index}"
        self._runtime = CudaRuntime(index)
        self._host_tables = host_tables
        self._local = threading.local()
        self._region_freed = False

    def warm_up(self) -> None:
        with self._lane():
            try:
                gpu.warm_up()
            except Exception as error:
                raise DeviceError(
                    f"cannot build the kernels for {self.name}: {error} (Triton needs a C "
                    "compiler, Python's headers and a TRITON_CACHE_DIR that it can write to)"
                ) from error

    def place(self, table: str, rows: NDArray[np.uint8], key_index: object = None) -> Region:
        named = any(matches(table, glob) for glob in self._host_tables)
        region = self.reserve(rows.size, "pinned_host" if named else "gpu")
        if region.placement != "gpu" and not named:
            what = f"{table!r} ({rows.size / 1e6:,.1f} MB)"
            log.warning("table %s does not fit on %s and stays in host memory", what, self.name)
        region.write(0, rows)
        return region

    def reserve(self, size_bytes: int, placement: Placement = "gpu") -> Region:
        size_bytes = max(size_bytes, 1)  # An empty table has an address too.
        with self._lane():
            memory = self._table_memory(size_bytes) if placement == "gpu" else None
            if memory is None:
                self._runtime.release(device_memory=False)
                placement, memory = "pinned_host", self._runtime.pin(size_bytes)
        region = _Region(memory.data_ptr(), placement, memory, self._upload)
        if placement == "gpu":
            weakref.finalize(region, setattr, self, "_region_freed", True)
        return region

    def mirror_updates(self, *_: Any) -> None:
        return None

    def tend_tables(self) -> None:
        pass

    def busy(self) -> dict[Any, int]:
        return {}

    def writer(self) -> Writer:
        return CudaWriter(self.run)

    def run(self, launches: Sequence[Launch]) -> list[list[NDArray[Any]]]:
        """Each launch's outputs, which stay valid until this thread calls `run` again."""
        with self._lane() as lane:
            return lane.run(launches)

    def apply(
        self, call: Callable[..., Sequence[Any]], *inputs: NDArray[Any] | None
    ) -> list[NDArray[Any]]:
        with self._lane() as lane:
            tensors = [None if each is None else lane.to_device(each) for each in inputs]
            return [to_host(each) for each in call(gpu, *tensors)]

    def gauges(self) -> dict[str, float]:
        """Also frees old tables. That waits for the GPU, so their last reader could not."""
        with self._lane():
            freed, self._region_freed = self._region_freed, False
            self._runtime.release(device_memory=freed)
            free, total = self._runtime.memory()
        gauges: dict[str, float] = {"memory_used_bytes": total - free, "memory_total_bytes": total}
        utilization = self._runtime.utilization()
        if utilization is not None:
            gauges["utilization_ratio"] = utilization
        return gauges

    def _table_memory(self, size_bytes: int) -> torch.Tensor | None:
        """None if it does not fit."""
        if not self._fits(size_bytes):
            self._runtime.release(device_memory=True)
            if not self._fits(size_bytes):
                return None
        try:
            return self._runtime.allocate(size_bytes)
        except torch.OutOfMemoryError:  # Another worker on this GPU was quicker.
            return None

    def _fits(self, size_bytes: int) -> bool:
        free, total = self._runtime.memory()
        return size_bytes <= free - total * _HEADROOM

    def _upload(self, rows: NDArray[np.uint8], target: torch.Tensor) -> None:
        with self._lane() as lane:
            lane.upload(rows, target)

    @contextmanager
    def _lane(self) -> Iterator[Lane]:
        """The wait comes last even after an error, and tells a dead context from a failed call."""
        lane: Lane = getattr(self._local, "lane", None) or self._new_lane()
        try:
            lane.enter()
            yield lane
        except RuntimeError as error:
            # Only torch's allocator has a type for it; CUDA and Triton say it in words.
            if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
                raise MemoryError(f"{self.name} is out of memory") from error
            raise
        finally:
            lane.wait()

    def _new_lane(self) -> Lane:
        try:
            lane = self._local.lane = Lane(self._runtime)
        except RuntimeError as error:
            raise device_failure(self._runtime.device, error) from error
        return lane
