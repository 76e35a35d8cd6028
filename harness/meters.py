"""What a server uses, over its first process and all that descend from it. Linux only."""

import ctypes
import re
import time
from pathlib import Path

import psutil

MIB = 2**20
_LIBC = ctypes.CDLL(None)


def family(pid: int) -> list[psutil.Process]:
    first = psutil.Process(pid)
    return [first, *first.children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    """User and system time, from the scheduler's own clocks: psutil counts in steps of 10 ms."""
    total = 0.0
    for process in family(pid):
        clock = ctypes.c_int()
        if error := _LIBC.clock_getcpuclockid(process.pid, ctypes.byref(clock)):
            raise OSError(error, f"process {process.pid} has no CPU clock")
        total += time.clock_gettime(clock.value)
    return total


def memory_mib(pid: int) -> float:
    """Proportional set size: mapped files count, and a page that processes share counts once."""
    return sum(process.memory_full_info().pss for process in family(pid)) / MIB


def peak_mib(pid: int) -> float:
    """The most resident memory that any one of the processes has ever had."""
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in family(pid))
    return max(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses) / 1024


def heap_mib(pid: int) -> float:
    """Resident memory that no file backs, which is where a leak or a backlog shows."""
    sizes = [process.memory_info() for process in family(pid)]
    return sum(size.rss - size.shared for size in sizes) / MIB


def reset_peak(pid: int) -> float:
    """Makes `peak_mib` start again from the present, which it returns."""
    for process in family(pid):
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return peak_mib(pid)
