"""Kernels stay inside their arrays. One that does not ends the process with SIGSEGV."""

import ctypes
import functools
import mmap
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.kernels.cpu.exercise import DIMS, digest, exercise

PROT_NONE = 0
mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(shape, dtype, edge, fill=0xA5):
    """An array whose `edge`, "start" or "end", touches a page that cannot be read or written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, mmap.PAGESIZE + usable):
        assert mprotect(memory.ctypes.data + page, mmap.PAGESIZE, PROT_NONE) == 0
    start = mmap.PAGESIZE + (usable - size if edge == "end" else 0)
    memory[start : start + size] = fill
    return memory[start : start + size].view(dtype).reshape(shape)


@pytest.mark.parametrize("edge", ["start", "end"])
def test_no_kernel_passes_the_edge_of_an_input_an_output_or_its_scratch(edge, monkeypatch):
    def place(array):
        copy = guarded(array.shape, array.dtype, edge)
        copy[...] = array
        return copy

    dims = sorted({*range(1, 19), 31, 47, 49, *DIMS})
    expected = digest(exercise(dims=dims))
    monkeypatch.setattr(np, "empty", functools.partial(guarded, edge=edge))
    monkeypatch.setattr(np, "zeros", functools.partial(guarded, edge=edge, fill=0))
    monkeypatch.setattr(
        "embank_kernels.cpu.ops.quantizing._empty_table", lambda *shape: np.empty(shape, np.uint8)
    )
    # Outputs start as 0xA5 here, so a byte that a kernel leaves unwritten changes the digest.
    assert digest(exercise(place, dims)) == expected


def test_the_guard_stops_a_read_of_one_byte_too_many():
    script = (
        "import ctypes; from tests.kernels.cpu.test_bounds import guarded;"
        "array = guarded(5, 'uint8', 'end'); ctypes.string_at(array.ctypes.data, 6)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGSEGV
