"""A worker's budgets for tables: its part of a GPU's memory, and of pinned host memory."""

import threading
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from embank_server.engine.devices.cuda.runtime import CudaRuntime
from embank_server.engine.devices.cuda.streams import UPLOAD_CHUNK_BYTES, StreamPool
from embank_server.engine.devices.device import Int64s, Placement

# Tables leave this much of a worker's part of a GPU to batches and conversions.
_HEADROOM = 1 / 16


@dataclass(frozen=True, eq=False)
class Block:
    """A `Region` on the GPU or in pinned memory. Kernels read both by the same kind of address."""

    address: int
    placement: Placement
    memory: torch.Tensor
    streams: StreamPool

    @property
    def size_bytes(self) -> int:
        return self.memory.numel()

    def write(self, offset: int, rows: NDArray[Any]) -> None:
        source = np.ascontiguousarray(rows).reshape(-1).view(np.uint8)
        target = self.memory[offset : offset + len(source)]
        if self.placement != "gpu":
            np.copyto(target.numpy(), source)
            return
        for start in range(0, len(source), UPLOAD_CHUNK_BYTES):  # The watchdog sees each end.
            with self.streams.use() as stream:
                stream.upload(source[start : start + UPLOAD_CHUNK_BYTES], target[start:])

    def store(self, places: Int64s, values: Int64s) -> None:
        """Sets these int64s of the block, each in one piece, so that batches may be reading."""
        words = self.memory.view(torch.int64)
        if self.placement != "gpu":
            words.numpy()[places] = values
            return
        with self.streams.use() as stream:
            words.index_copy_(0, *stream.to_device(np.stack([places, values])))


class TableMemory:
    """Allocates memory for tables within the two budgets.

    May be shared between threads. Both parts are fixed, so workers do not race for memory.
    """

    def __init__(
        self, runtime: CudaRuntime, streams: StreamPool, share_bytes: int, pinnable_bytes: int
    ) -> None:
        self._runtime, self._streams = runtime, streams
        self._share_bytes, self._pinnable_bytes = share_bytes, pinnable_bytes
        self.total_bytes = int(share_bytes * (1 - _HEADROOM)) + pinnable_bytes
        self._pinned: weakref.WeakSet[Block] = weakref.WeakSet()
        self._pinning = threading.Lock()
        self._releases_due = 0

    def release(self, thoroughly: bool = False) -> None:
        """Gives unused memory back. That waits for the GPU, so its last reader could not."""
        with self._streams.use(patience=None):
            is_due, self._releases_due = self._releases_due > 0, max(self._releases_due - 1, 0)
            self._runtime.release(device_memory=is_due or thoroughly)

    def room_bytes(self) -> int:
        """How much more of the GPU tables may take."""
        with self._streams.use():
            free, _ = self._runtime.memory()
            own = self._share_bytes - self._runtime.used_bytes()
        return max(int(min(free, own) - self._share_bytes * _HEADROOM), 0)

    def on_gpu(self, size_bytes: int) -> Block | None:
        """None if it does not fit."""
        if size_bytes > self.room_bytes():
            self.release(thoroughly=True)
            if size_bytes > self.room_bytes():
                return None
        try:
            with self._streams.use():
                memory = self._runtime.allocate(max(size_bytes, 8))  # None is without an address.
        except MemoryError:  # Another program on this GPU was quicker.
            return None
        block = Block(memory.data_ptr(), "gpu", memory, self._streams)
        # Twice, since the first may come before the block has let go of its memory.
        weakref.finalize(block, setattr, self, "_releases_due", 2)
        return block

    def on_host(self, size_bytes: int) -> Block:
        with self._pinning, self._streams.use(patience=None):
            self._runtime.release(device_memory=False)
            taken = sum(block.size_bytes for block in self._pinned)
            if taken + size_bytes > self._pinnable_bytes:
                raise MemoryError(
                    f"{size_bytes:,} more bytes cannot be pinned for {self._runtime.device}: "
                    f"tables take {taken:,} of the {self._pinnable_bytes:,} that a worker may "
                    "pin; serve fewer with --tables, or add memory"
                )
            memory = torch.from_numpy(self._runtime.pin(max(size_bytes, 8), in_pieces=True))
            block = Block(memory.data_ptr(), "pinned_host", memory, self._streams)
            self._pinned.add(block)
        return block

    def anywhere(self, size_bytes: int) -> Block:
        return self.on_gpu(size_bytes) or self.on_host(size_bytes)
