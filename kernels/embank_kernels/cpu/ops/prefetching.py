"""Prefetching of rows, and how far ahead it runs.

Each row is prefetched twice. The first one stops at the second-level cache, which can wait for
three times as many lines as the first. Zen drops prefetches when it is busy, so there both
go to the first level, and the second makes up for a lost one.
"""

from embank_kernels.backend import ZERO_ROW
from embank_kernels.cpu.entry import subroutine
from embank_kernels.cpu.memory import CACHE_LINE, load_int64
from embank_kernels.cpu.processor import is_zen
from embank_kernels.cpu.vectors.access import prefetch_line
from embank_kernels.cpu.vectors.values import Int, vectorized

# How many rows ahead the two prefetches run, and the cache level of the first.
FAR, NEAR, FAR_LEVEL = (32, 16, 1) if is_zen() else (64, 8, 2)

_MAX_BYTES = 1024  # Further into a row, the CPU's own prefetcher has taken over.


@vectorized
def _prefetch(address: Int) -> None:
    prefetch_line(address, FAR_LEVEL)


@subroutine
def skip_padding(addresses: int, i: int, end: int) -> int:
    """The index of the next real row, or `end`."""
    while i < end and load_int64(addresses + 8 * i) == ZERO_ROW:
        i += 1
    return i


@subroutine
def prefetch_rows(addresses: int, i: int, end: int, rows: int, row_bytes: int) -> int:
    """Makes the first prefetch of that many rows from index `i` on. Returns the next index.

    Padding does not count, so the next bag's rows arrive while a run of zeros is written.
    """
    reach = min(row_bytes, _MAX_BYTES) - 8
    while rows and i < end:
        row = load_int64(addresses + 8 * i)
        i += 1
        if row != ZERO_ROW:
            rows -= 1
            _prefetch(row)
            line = reach
            while line > 0:
                _prefetch(row + line)
                line -= CACHE_LINE
    return i
