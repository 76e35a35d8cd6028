"""A pool of CUDA streams. Each has its own buffers, so calls on different ones overlap."""

import contextlib
import functools
import math
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from embank_server.engine.devices.cuda.runtime import CudaRuntime
from embank_server.engine.devices.device import DeviceError

# A batch's copy can wait behind one chunk of an upload: about 0.2 ms over PCIe 4.
UPLOAD_CHUNK_BYTES = 4 << 20
STEPS = 3  # That run at once. More only fight over the GIL.
_SPARE_BUFFERS = 4 * STEPS
_LOAN_ROWS = 256  # The most requests in a turn.


class PinnedBuffer:
    """Page-locked host memory, as an array and as a tensor.

    `loan` is that of `interface.Batch.reserve`, for the replies that are sent from here.
    """

    def __init__(self, array: NDArray[np.uint8]) -> None:
        self.array, self.tensor, self.address = array, torch.from_numpy(array), array.ctypes.data
        self.loan = np.zeros(1 + _LOAN_ROWS, np.int64)


class Stream:
    """A CUDA stream and its buffers. Call its methods only inside `StreamPool.use`.

    `raw` and `event` are the driver's handles, for a list of commands.
    """

    def __init__(self, runtime: CudaRuntime, buffer_bytes: int) -> None:
        self._runtime, self._buffer_bytes = runtime, buffer_bytes
        self.handle = runtime.new_stream()
        self._event = runtime.new_event(self.handle)
        self.raw, self.event = self.handle.cuda_stream, self._event.cuda_event
        self.is_kept = False

    @functools.cached_property
    def pinned(self) -> PinnedBuffer:
        return PinnedBuffer(self._runtime.pin(self._buffer_bytes))

    @functools.cached_property
    def memory(self) -> torch.Tensor:
        return self._runtime.allocate(3 * self._buffer_bytes)

    def buffers(self, pinned_bytes: int, device_bytes: int) -> tuple[PinnedBuffer, torch.Tensor]:
        """The stream's own, or for an unusually large batch, ones that it does not keep."""
        memory = self.memory
        if device_bytes > memory.numel():
            memory = self._runtime.allocate(device_bytes)
        if pinned_bytes <= self._buffer_bytes:
            return self.pinned, memory
        self._runtime.release(device_memory=False)
        return PinnedBuffer(self._runtime.pin(pinned_bytes)), memory

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        self._runtime.copy(target, source)

    def wait(self) -> None:
        """Sleeps without the GIL. Whatever fails a wait has broken the context for good."""
        try:
            self._runtime.wait(self.handle, self._event)
        except RuntimeError as error:
            raise _failure(self._runtime.device, error) from error

    def upload(self, array: NDArray[Any], target: torch.Tensor) -> None:
        """Copies into the bytes of `target` a chunk at a time, so that a mapped table is never in
        memory twice and batches get the bus in between."""
        source = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        chunk_bytes = min(UPLOAD_CHUNK_BYTES, self._buffer_bytes)
        for start in range(0, len(source), chunk_bytes):
            part = source[start : start + chunk_bytes]
            np.copyto(self.pinned.array[: len(part)], part)
            self.copy(target[start : start + len(part)], self.pinned.tensor[: len(part)])
            self.wait()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
        """A tensor with memory of its own, and a word to spare for kernels that move whole ones."""
        size = math.prod(shape)
        memory = self._runtime.allocate(size * dtype.itemsize // 16 * 16 + 32)
        return memory.view(getattr(torch, dtype.name))[:size].view(shape)

    def to_device(self, integers: NDArray[np.int64]) -> torch.Tensor:
        memory = self._runtime.allocate(integers.nbytes)
        self.upload(integers, memory)
        return memory.view(torch.int64).view(integers.shape)


class StreamPool:
    """Hands out idle streams, and makes more as needed. May be shared between threads."""

    def __init__(self, runtime: CudaRuntime, buffer_bytes: int) -> None:
        self._runtime = runtime
        self.buffer_bytes, self.hand_over = buffer_bytes, runtime.hand_over
        self._idle: deque[Stream] = deque()
        self._spares: list[PinnedBuffer] = []
        self._taking_spare = threading.Lock()
        self._busy: dict[Hashable, int] = {}

    def warm_up(self, has_transport: bool) -> None:
        """Makes the streams and buffers now, since pinning memory holds up every batch. Without a
        transport, no buffer is lent, and the callers' number is not known."""
        steps = STEPS if has_transport else 1
        with contextlib.ExitStack() as stack:
            for _ in range(steps + 1):  # The last is for uploads.
                stream = stack.enter_context(self.use(patience=None))
                stream.copy(stream.memory[: self.buffer_bytes], stream.pinned.tensor)
                stream.copy(stream.pinned.tensor, stream.memory[: self.buffer_bytes])
            while len(self._spares) < _SPARE_BUFFERS * has_transport:
                self._spares.append(PinnedBuffer(self._runtime.pin(self.buffer_bytes)))

    def enter(self) -> None:
        """Gives the calling thread a context. Only a dead one fails that."""
        try:
            self._runtime.enter()
        except RuntimeError as error:
            raise _failure(self._runtime.device, error) from error

    @contextlib.contextmanager
    def use(self, patience: int | None = 10) -> Iterator[Stream]:
        """Ends only when the stream is idle, even after an error, so memory that a kernel
        reads by address is never freed under it. That also tells a dead context from a failed call.

        `patience` is for the watchdog. Without it, the call is not watched.
        """
        stream, call = self._take(), object()
        if patience:
            self._busy[call] = patience
        try:
            # No other thread could write to what a model's thread makes in inference mode.
            with self._runtime.use(stream.handle), torch.inference_mode(False):
                yield stream
        except RuntimeError as error:
            # Only torch's allocator has a type for it; CUDA and Triton say it in words.
            if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
                raise MemoryError(f"{self._runtime.device} is out of memory") from error
            raise
        finally:
            try:
                stream.wait()
            finally:
                self._busy.pop(call, None)
                if not stream.is_kept:
                    self._give_back(stream)

    def keep(self, owner: object) -> Stream:
        """A stream that is the owner's for as long as that lives. The owner leaves it idle, and
        calls `enter` on each thread that it is used from."""
        with self.use(patience=None) as stream:
            _ = stream.pinned, stream.memory
            stream.is_kept = True
        weakref.finalize(owner, self._give_back, stream)
        return stream

    def _give_back(self, stream: Stream) -> None:
        stream.is_kept, is_warm = False, "memory" in vars(stream)  # Warm ones are taken first.
        (self._idle.append if is_warm else self._idle.appendleft)(stream)

    def busy(self) -> Mapping[Hashable, int]:
        return self._busy.copy()

    def take_spare(self) -> PinnedBuffer | None:
        """A buffer for a stream that lends its own. None if slow callers hold them all."""
        with self._taking_spare:
            for place, spare in enumerate(self._spares):
                if not spare.loan[0]:
                    return self._spares.pop(place)
        return None

    def give_spare(self, buffer: PinnedBuffer) -> None:
        self._spares.append(buffer)

    def _take(self) -> Stream:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        try:
            return Stream(self._runtime, self.buffer_bytes)
        except RuntimeError as error:
            raise _failure(self._runtime.device, error) from error


def _failure(device: torch.device, error: Exception) -> DeviceError:
    """A DeviceError with CUDA's own words, without torch's lines of advice on debugging."""
    return DeviceError(f"{device} has failed: {str(error).strip().splitlines()[0]}")
