"""A stand-in for NVIDIA's driver. The product's own compiled code walks each list of commands, and
calls these functions as it would the driver's. They run the kernels on Triton's interpreter."""

import contextlib
import ctypes
import threading
import traceback
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from embank_kernels.gpu.launching import driver
from embank_kernels.gpu.launching.calls import Call
from embank_kernels.gpu.launching.commands import Binary, Functions, Kind
from embank_kernels.gpu.launching.jit import Pointer

_WORD, _UNSIGNED = ctypes.c_int64, ctypes.c_uint
# As cuda.h declares them.
PROTOTYPES = {
    name: ctypes.CFUNCTYPE(ctypes.c_int, *takes)
    for name, takes in {
        "cuMemcpyAsync": [_WORD, _WORD, ctypes.c_size_t, _WORD],
        "cuLaunchKernel": [_WORD, *[_UNSIGNED] * 7, _WORD, _WORD, _WORD],
        "cuStreamSynchronize": [_WORD],
        "cuEventRecord": [_WORD, _WORD],
        "cuEventSynchronize": [_WORD],
    }.items()
}
FAILED = 999
STREAMS = weakref.WeakValueDictionary()  # Those of `runtimes.HostRuntime`, by handle.


class StandIn(driver.Driver):
    """Work is done as it is queued."""

    def __init__(self):
        self._kernels, self._own = [None], threading.local()
        self._callbacks = {name: kind(self._guarded(name)) for name, kind in PROTOTYPES.items()}
        super().__init__(SimpleNamespace(**self._callbacks))

    def _guarded(self, name):
        def call(*arguments):
            try:
                getattr(self, name)(*arguments)
            except Exception as error:
                traceback.print_exc()
                self._own.error = error
                return FAILED
            return 0

        return call

    def _queue(self, stream, work):
        if stream:
            STREAMS[stream].check()
        if self.is_capturing():
            self._own.graph.append(work)
        else:
            work()

    def cuMemcpyAsync(self, target, source, size_bytes, stream):
        assert size_bytes > 0
        self._queue(stream, lambda: ctypes.memmove(target, source, size_bytes))

    def cuLaunchKernel(self, function, x, y, z, wide, high, deep, shared, stream, given, extra):
        kernel, variant = self._kernels[function]
        assert x > 0 and (y, z, wide, high, deep, extra) == (1, 1, 32 * kernel.warps, 1, 1, 0)
        addresses = (_WORD * (len(kernel.types) + 2)).from_address(given)
        *words, scratch, profile = [_WORD.from_address(each).value for each in addresses]
        assert scratch == profile == 0
        arguments = [
            tl.tensor(TensorHandle(np.array([word], np.uint64), kind), kind)
            if kind is Pointer
            else word
            for word, kind in zip(words, kernel.types.values(), strict=True)
        ]
        self._queue(stream, lambda: kernel.function[(x,)](*arguments, *kernel.variants[variant]))

    def cuStreamSynchronize(self, stream):
        assert not self.is_capturing(), "operation not permitted when stream is capturing"
        if stream:
            STREAMS[stream].wait()

    def cuEventRecord(self, event, stream):
        assert event == STREAMS[stream].cuda_event
        self._own.recorded = event, stream

    def cuEventSynchronize(self, event):
        recorded, stream = vars(self._own).pop("recorded")
        assert event == recorded
        self.cuStreamSynchronize(stream)

    def load(self, kernel, variant):
        assert variant in kernel.variants
        self._kernels.append(entry := (kernel, variant))
        words, function = kernel.command.dtype.itemsize // 8, self._kernels.index(entry)
        return Binary(kind=Kind.LAUNCH, words=words, function=function, threads=32 * kernel.warps)

    def error(self, status):
        return RuntimeError(f"CUDA error: {vars(self._own).pop('error', status)}")

    def device(self):
        return 0

    def stream(self, device):
        return 0

    def is_capturing(self):
        return hasattr(self._own, "graph")

    def pin(self, words):
        return np.full(words, 0x7B7B7B7B, np.int64)

    @contextlib.contextmanager
    def capture(self):
        """Yields a function that replays the graph. Like torch, it keeps the graph's memory."""
        self._own.graph = graph = []
        with mock.patch.object(Call, "run", autospec=True, side_effect=Call.run) as kept:
            try:
                yield lambda: ([work() for work in graph], kept)
            finally:
                del self._own.graph


def install(stand_in):
    driver.current = lambda: stand_in


@contextlib.contextmanager
def capture():
    """On a GPU or its stand-in. Yields a function that replays the graph."""
    if isinstance(own := driver.current(), StandIn):
        with own.capture() as replay:
            yield replay
    else:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph.replay


class Seen(list):
    """The name of each function that a list of commands has called."""

    def __init__(self):
        self.copied_bytes = []


@contextlib.contextmanager
def watching():
    functions, seen, callbacks = driver.current().functions, Seen(), []
    before = functions.copy()
    for name in Functions.hints:
        real = PROTOTYPES[name](getattr(before, name))

        def watched(*arguments, name=name, real=real):
            seen.append(name)
            seen.copied_bytes += arguments[2:3] if name == "cuMemcpyAsync" else []
            return real(*arguments)

        callbacks.append(PROTOTYPES[name](watched))
        setattr(functions, name, ctypes.cast(callbacks[-1], ctypes.c_void_p).value)
    try:
        yield seen
    finally:
        for name in Functions.hints:
            setattr(functions, name, getattr(before, name))
