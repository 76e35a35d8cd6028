"""The scan of `fingerprints.py` on the CPU, in one pass, on as many threads as torch uses."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank_kernels.cpu.jit import kernel
from embank_kernels.cpu.memory import CACHE_LINE, prefetch
from embank_server.training.changes.mixing import FIRST_FACTOR, SECOND_FACTOR

_BYTES_A_THREAD = 8 << 20  # Less is not worth starting one for.
_VECTOR_WORDS = 8
_PREFETCH_BYTES = 4096


def scan(words: Tensor, salts: Tensor, fingerprints: Tensor, flags: Tensor) -> None:
    width = words.shape[1]
    compiled = _kernel_for(width if width < _VECTOR_WORDS else 0)

    def run(words: Tensor, fingerprints: Tensor, flags: Tensor) -> None:
        compiled(words.numpy(), salts.numpy(), fingerprints.numpy(), flags.numpy())

    threads = min(torch.get_num_threads(), words.nbytes // _BYTES_A_THREAD)
    if threads < 2:
        run(words, fingerprints, flags)
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(run, *(each.chunk(threads) for each in (words, fingerprints, flags))))


@cache
def _kernel_for(fixed_width: int) -> Callable[..., None]:
    """Rows too narrow to fill a vector get a kernel for their width, which takes several rows at
    once. 0 stands for any width."""

    @kernel
    def scan_rows(words: Any, salts: Any, fingerprints: Any, flags: Any) -> None:
        width, flat = fixed_width or len(salts), words.reshape(-1)
        for row in range(len(fingerprints)):
            if not fixed_width:  # The processor's own prefetching is late for short rows.
                ahead = words.ctypes.data + row * words.strides[0] + _PREFETCH_BYTES
                prefetch(ahead)
                prefetch(ahead + CACHE_LINE)
            total = np.uint64(0)
            for column in range(width):
                bits = np.uint64(flat[np.uint64(row * width + column)] + salts[column])
                bits = (bits ^ bits >> np.uint64(32)) * np.uint64(FIRST_FACTOR)
                bits = (bits ^ bits >> np.uint64(29)) * np.uint64(SECOND_FACTOR)
                total += bits ^ bits >> np.uint64(32)
            if np.int64(total) != fingerprints[row]:
                fingerprints[row], flags[row] = np.int64(total), True

    return scan_rows
