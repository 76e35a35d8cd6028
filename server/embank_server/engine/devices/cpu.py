"""The CPU as a device: kernels read the store's mapped files where they lie."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank_kernels import cpu
from embank_server.engine.devices.device import Int64s, Placement, Region
from embank_server.engine.devices.host_limits import memory_bytes, usable_cores
from embank_server.engine.tables import slabs


class _HostRegion:
    placement: Placement = "cpu"

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory = memory
        self.address = memory.ctypes.data

    def write(self, offset: int, rows: NDArray[np.uint8]) -> None:
        self._memory[offset : offset + rows.size] = rows.reshape(-1)


class CpuDevice:
    name = "cpu"

    def __init__(self) -> None:
        self.concurrency = max(1, min(4, usable_cores() - 1))
        # A mapped table that does not fit would load, and then be read from the disk.
        self.table_room_bytes = memory_bytes()

    def warm_up(self) -> None:
        cpu.warm_up()

    def place(self, table: str, rows: NDArray[np.uint8], key_index: Int64s | None) -> Region:
        return _HostRegion(rows)

    def reserve(self, size_bytes: int) -> Region:
        return _HostRegion(slabs.zeros((size_bytes,), np.uint8))

    def mirror_updates(self, *_: Any) -> None:
        return None

    def gauges(self) -> dict[str, float]:
        return {}

    def tend_tables(self) -> None:
        pass

    def busy(self) -> Mapping[Hashable, int]:
        return {}
