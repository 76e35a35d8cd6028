"""The CUDA calls that need a real GPU: streams, allocations, and memory and load readings."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import pynvml
import torch
from numpy.typing import NDArray

from embank_server.engine.devices.cuda import driver as cuda_driver
from embank_server.engine.devices.device import DeviceError

_OLDEST_CAPABILITY = (8, 0)


class CudaRuntime:
    def __init__(self, index: int, workers_on_gpu: int = 1) -> None:
        self.device = torch.device("cuda", index)
        problem = _why_unusable(index)
        if problem:
            raise DeviceError(f"cannot serve on {self.device}: {problem}, or pass --device cpu")
        self.total_bytes: int = torch.cuda.get_device_properties(index).total_memory
        if workers_on_gpu > 1:
            torch.cuda.set_per_process_memory_fraction(1 / workers_on_gpu, index)
        self._releasing = threading.Lock()
        self._thread = threading.local()

    def new_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def new_event(self, stream: torch.cuda.Stream) -> torch.cuda.Event:
        """One that a thread sleeps on. Torch makes the driver's only when it is first recorded."""
        event = torch.cuda.Event(blocking=True)
        event.record(stream)
        return event

    def enter(self) -> None:
        """Makes this GPU's context that of the calling thread, for good."""
        if not hasattr(self._thread, "has_entered"):
            torch.cuda.set_device(self.device)
            self._bind_context()
            self._thread.has_entered = True

    @contextlib.contextmanager
    def use(self, stream: torch.cuda.Stream) -> Iterator[None]:
        """Gives the calling thread the stream, and the context that the other methods need. The
        thread may be a model's, so it gets its own device and stream back."""
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            self._bind_context()
            yield

    def _bind_context(self) -> None:
        if not hasattr(self._thread, "is_bound"):
            torch.cuda.default_stream(self.device).query()  # Torch binds one only on first use.
            self._thread.is_bound = True

    def wait(self, stream: torch.cuda.Stream, event: torch.cuda.Event) -> None:
        """Sleeps until the stream is idle. Its own `synchronize` would spin on a core."""
        event.record(stream)
        event.synchronize()

    def hand_over(self, tensors: Sequence[torch.Tensor]) -> None:
        """Keeps torch from reusing their memory while the thread's own stream may still read it."""
        stream = torch.cuda.current_stream(self.device)
        for tensor in tensors:
            tensor.record_stream(stream)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def allocate(self, size_bytes: int) -> torch.Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, device=self.device)

    def pin(self, size_bytes: int, in_pieces: bool = False) -> NDArray[np.uint8]:
        return cuda_driver.pin(size_bytes, in_pieces)

    def release(self, device_memory: bool) -> None:
        """Gives unused pinned memory back to the driver, and on request torch's cached blocks."""
        with self._releasing:
            cuda_driver.free_unused()
        if device_memory:
            torch.cuda.empty_cache()

    def memory(self) -> tuple[int, int]:
        """The free and the total bytes of the GPU, which other processes may share."""
        return torch.cuda.mem_get_info(self.device)

    def used_bytes(self) -> int:
        """The bytes of the GPU that this process has taken."""
        return torch.cuda.memory_reserved(self.device)

    def utilization(self) -> float | None:
        """From NVML, which has no figure for a MIG slice and is missing from some containers."""
        try:
            return torch.cuda.utilization(self.device) / 100
        except (pynvml.NVMLError, RuntimeError):
            return None


def _why_unusable(index: int) -> str | None:
    count = cuda_driver.gpu_count()
    if count == 0:
        return "no NVIDIA GPU is visible; check the driver and CUDA_VISIBLE_DEVICES"
    if index >= count:
        return f"the last visible GPU is cuda:{count - 1}; name one up to that"
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} cannot use it; install a build for the driver's CUDA"
    major, minor = torch.cuda.get_device_capability(index)
    if (major, minor) < _OLDEST_CAPABILITY:
        return f"it has compute capability {major}.{minor}; use a GPU with 8.0 or later"
    return None
