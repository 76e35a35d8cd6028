"""All that the kernels need of a real GPU. Without one, tests put a stand-in in its place."""

import ctypes
import functools
import re
import threading
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from embank_kernels.gpu.launching.commands import LAUNCH_WORDS, Binary, Functions, Kind
from embank_kernels.gpu.launching.jit import KERNELS, Kernel


class Driver:
    """May be shared between threads. Its methods act on the calling thread's current device."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._binaries: dict[tuple[int, Kernel, Hashable], Binary] = {}
        self._thread = threading.local()
        self.functions = Functions()
        for name in Functions.hints:
            setattr(
                self.functions, name, ctypes.cast(getattr(library, name), ctypes.c_void_p).value
            )

    def binary(self, device: int, kernel: Kernel, variant: Hashable) -> Binary:
        """`device` is the current one."""
        key = device, kernel, variant
        return self._binaries.get(key) or self._binaries.setdefault(key, self.load(kernel, variant))

    def load(self, kernel: Kernel, variant: Hashable) -> Binary:
        compiled = kernel.load(variant)
        check_launchable(kernel, compiled)
        return Binary(
            kind=Kind.LAUNCH,
            words=kernel.command.dtype.itemsize // 8,
            function=compiled.function,
            threads=32 * compiled.metadata.num_warps,
            shared_bytes=compiled.metadata.shared,
        )

    def error(self, status: int) -> RuntimeError:
        words = ctypes.c_char_p()
        self._library.cuGetErrorString(status, ctypes.pointer(words))
        return RuntimeError(f"CUDA error: {words.value.decode() if words.value else status}")

    def device(self) -> int:
        return torch.cuda.current_device()

    def stream(self, device: int) -> int:
        """Torch's current stream. Also sees to it that the thread has a context."""
        if not hasattr(self._thread, "has_context") and not self.is_capturing():
            torch.cuda.current_stream().query()  # Torch binds a context only on first use.
            self._thread.has_context = True
        stream: int = torch._C._cuda_getCurrentRawStream(device)
        return stream

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def pin(self, words: int) -> NDArray[np.int64]:
        """A little host memory, which kernels can write at the same address."""
        return torch.empty(words, dtype=torch.int64, device="cpu", pin_memory=True).numpy()


@functools.cache
def current() -> Driver:
    return Driver(ctypes.CDLL("libcuda.so.1"))


def warm_up(kernels: Iterable[Kernel] = KERNELS) -> None:
    driver = current()
    for kernel in kernels:
        for variant in kernel.variants:
            driver.binary(driver.device(), kernel, variant)


def check_launchable(kernel: Kernel, compiled: Any) -> None:
    """A list launches kernels without Triton, so this refuses one that needs more than a list
    gives: a Triton that passes other parameters, or a mode that instruments kernels."""
    entry = re.search(r"\.entry\s+\w+\s*\((.*?)\)", compiled.asm["ptx"], re.DOTALL)
    bits = re.findall(r"\.param\s+\.[a-z]*(\d*)", entry[1] if entry else "")
    wanted = kernel.command.dtype.itemsize // 8 - LAUNCH_WORDS
    plain = {
        "num_ctas": 1,
        "global_scratch_size": 0,
        "profile_scratch_size": 0,
        "launch_cooperative_grid": False,
        "launch_pdl": False,
    }
    problems = [
        f"has {name} {found}"
        for name, value in plain.items()
        if (found := getattr(compiled.metadata, name)) != value
    ]
    if bits != ["64"] * wanted:
        problems.append(f"takes parameters of {', '.join(bits)} bits, not {wanted} of 64")
    if problems:
        raise RuntimeError(
            f"Triton built a kernel {compiled.name} that {' and '.join(problems)}; use the Triton "
            "that came with torch, without instrumentation"
        )
