"""Timing that lets contenders take turns, and the tables that report it."""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Figure:
    """One value from each round."""

    rounds: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def __format__(self, spec: str) -> str:
        """The median, then the lowest and highest round."""
        spec = spec or ",.0f"
        return f"{self.median:{spec}} ({min(self.rounds):{spec}}-{max(self.rounds):{spec}})"


def take_turns(
    contenders: Mapping[str, Callable[[int], object]], calls: int, rounds: int = 7
) -> dict[str, Figure]:
    """Microseconds a call. Each call gets a number that no other call gets, to pick fresh ids by,
    so that no contender finds rows that the one before it left in the cache."""
    timings: dict[str, list[float]] = {name: [] for name in contenders}
    first = 0
    for _ in range(1 + rounds):
        for name, contender in contenders.items():
            start = time.perf_counter()
            for number in range(first, first + calls):
                contender(number)
            timings[name].append((time.perf_counter() - start) / calls * 1e6)
            first += calls
    return {name: Figure(values[1:]) for name, values in timings.items()}  # Round one warms up.


def keep_freed_memory() -> None:
    """Makes glibc reuse large buffers, so that no contender is timed on page faults."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints Markdown."""
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(format(cell) for cell in row)} |")
    print(flush=True)
