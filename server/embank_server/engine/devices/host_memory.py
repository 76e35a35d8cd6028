"""How much host memory this process may use."""

import contextlib
import os
from pathlib import Path


def memory_bytes() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # No such control group, or "max".
        return min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory
