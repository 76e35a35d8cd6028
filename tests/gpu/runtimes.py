"""What tests put in the place of `CudaRuntime`. The rest of the GPU engine runs as it is."""

import threading
import weakref

import numpy as np
import torch

from embank_server.engine.devices.cuda.runtime import CudaRuntime
from tests.gpu.target import ON_GPU


class HostRuntime:
    """Host memory for a GPU's, and streams that have nothing to wait for."""

    def __init__(self, index, workers_on_gpu=1):
        self.device = torch.device("cuda", index)
        self.broken = False

    def new_stream(self):
        self.wait(None)
        return object()

    def use(self, stream):
        pass

    def wait(self, stream):
        if self.broken:
            raise RuntimeError("CUDA error: device-side assert triggered\nAdvice on debugging")

    def copy(self, target, source):
        target.copy_(source)

    def allocate(self, size_bytes):
        """Not zeros, so that reading what was never copied shows."""
        if size_bytes >= 2**40:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return torch.full((size_bytes,), 0x7B, dtype=torch.uint8)

    def pin(self, size_bytes, in_pieces=False):
        memory = np.full(size_bytes + 4096, 0x7B, np.uint8)
        return memory[-memory.ctypes.data % 4096 :][:size_bytes]

    def release(self, device_memory):
        pass

    def utilization(self):
        return 0.0


class SmallRuntime(CudaRuntime if ON_GPU else HostRuntime):
    """A GPU, or its stand-in, that has little memory, counts its copies and can be made to fail."""

    def __init__(self, index, workers_on_gpu=1):
        super().__init__(index)
        self.total_bytes = 32 << 20
        self.copies = 0
        self._blocks = weakref.WeakSet()
        self._counting = threading.Lock()

    def allocate(self, size_bytes):
        fits = size_bytes <= self.memory()[0]
        block = super().allocate(size_bytes if fits else 2**40)  # The allocator's own error.
        with self._counting:
            self._blocks.add(block.untyped_storage())
        return block

    def copy(self, target, source):
        self.copies += 1
        super().copy(target, source)

    def used_bytes(self):
        with self._counting:
            return sum(block.nbytes() for block in self._blocks)

    def memory(self):
        return self.total_bytes - self.used_bytes(), self.total_bytes

    def break_context(self):
        if ON_GPU:
            torch._assert_async(torch.zeros((), device=self.device))
        else:
            self.broken = True
