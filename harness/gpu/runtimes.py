"""What tests put in the place of `CudaRuntime`. The rest of the GPU engine runs as it is."""

import contextlib
import threading
import weakref

import numpy as np
import torch

from embank_server.engine.devices.cuda.runtime import CudaRuntime
from harness.gpu.driver import STREAMS
from harness.gpu.target import ON_GPU


class HostStream:
    """Has nothing to wait for. It is also its own event, and what the driver's stand-in asks."""

    def __init__(self, runtime):
        self._runtime = runtime
        self.cuda_stream, self.cuda_event = id(self), id(self) + 1

    def check(self):
        assert self._runtime.has_context(), "invalid device context"
        assert not self._runtime.broken, "device-side assert triggered"

    def wait(self):
        self._runtime.wait(self, self)


class HostRuntime:
    """Host memory for a GPU's, and streams that have nothing to wait for."""

    def __init__(self, index, workers_on_gpu=1):
        self.device = torch.device("cuda", index)
        self.broken, self._thread = False, threading.local()

    def new_stream(self):
        self.wait(None, None)
        stream = HostStream(self)
        STREAMS[stream.cuda_stream] = stream
        return stream

    def new_event(self, stream):
        return stream

    def enter(self):
        if not self.has_context():
            HostRuntime.wait(self, None, None)
        self._thread.has_context = True

    def has_context(self):
        return getattr(self._thread, "has_context", False)

    @contextlib.contextmanager
    def use(self, stream):
        before, self._thread.has_context = self.has_context(), True
        try:
            yield
        finally:
            self._thread.has_context = before

    def hand_over(self, tensors):
        pass

    def wait(self, stream, event):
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
    """A GPU, or its stand-in, that has little memory and can be made to fail."""

    def __init__(self, index, workers_on_gpu=1):
        super().__init__(index)
        self.total_bytes = 32 << 20
        self._blocks = weakref.WeakSet()
        self._counting = threading.Lock()

    def allocate(self, size_bytes):
        fits = size_bytes <= self.memory()[0]
        block = super().allocate(size_bytes if fits else 2**40)  # The allocator's own error.
        with self._counting:
            self._blocks.add(block.untyped_storage())
        return block

    def used_bytes(self):
        with self._counting:
            return sum(block.nbytes() for block in self._blocks)

    def memory(self):
        return self.total_bytes - self.used_bytes(), self.total_bytes

    def break_context(self):
        if ON_GPU:
            torch._assert_async(torch.zeros((), device=self.device))
            torch.cuda.synchronize(self.device)  # Raises, once it has broken for every stream.
        else:
            self.broken = True
