"""How much memory and how many cores this process may use, in a container or outside one."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def memory_bytes(root: Path = _ROOT) -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups(root, "memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def usable_cores(root: Path = _ROOT) -> int:
    """The cores that the process may run on, or the container's CPU limit, rounded up."""
    limits = [len(os.sched_getaffinity(0))]
    for group in _control_groups(root, "cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        match _numbers(group / "cpu.max") or version_1:
            case [quota_us, period_us] if quota_us > 0:
                limits.append(math.ceil(quota_us / period_us))
    return min(limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's cgroups, v1 and v2, and of those above, whose limits bind too.

    In a container only the topmost may exist, and is then the container's own.
    """
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                own = PurePosixPath(path.lstrip("/"))
                yield from (mount / each for each in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    """Empty if there is no such file, or if it says "max"."""
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
