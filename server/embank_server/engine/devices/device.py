"""`Device`: the interface between the engine and the hardware that holds the tables."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from embank_kernels.records import Span

Placement = Literal["cpu", "gpu", "pinned_host"]
Int64s = NDArray[np.int64]


class DeviceError(Exception):
    """The device cannot be used. At start or later, this ends the process."""


class Region(Protocol):
    """Memory that kernels read by address. It never moves, and is freed with its last reference."""

    @property
    def address(self) -> int: ...

    @property
    def placement(self) -> Placement: ...

    def write(self, offset: int, rows: NDArray[np.uint8]) -> None:
        """Copies `rows` to byte `offset`. Any batch that starts after the return sees them."""


# Gives this many bytes that last as long as a table's updates: a region, and an offset into it.
TakeRoom = Callable[[int], tuple[Region, int]]


class UpdateMirror(Protocol):
    """A GPU's copy of a table's update index."""

    @property
    def address(self) -> int: ...


class Device(Protocol):
    """The CPU or a GPU.

    Every method blocks, runs on any thread, and raises MemoryError when out of room.
    """

    name: str
    concurrency: int  # How many threads can usefully be calling it at once.
    table_room_bytes: int  # The default for --max-table-bytes.

    def warm_up(self) -> None:
        """Compiles every kernel."""

    def place(self, table: str, rows: NDArray[np.uint8], key_index: Int64s | None) -> Region:
        """Makes a table's base readable by kernels. The region is not written to afterwards. A GPU
        may move it, and gives a number in place of its address: see `cuda/bases.py`."""

    def reserve(self, size_bytes: int) -> Region:
        """Room for updated rows."""

    def mirror_updates(
        self, before: Any, ids: Int64s, entries: Span[Any], capacity: int, take_room: TakeRoom
    ) -> UpdateMirror | None:
        """Makes entries[i] the newest of ids[i] in a copy of the update index, if the device needs
        one. `before` is the table's last result, which stays good for earlier versions."""

    def gauges(self) -> dict[str, float]:
        """The values of `ServerMetrics.gpu`, as far as they are known.

        Raises DeviceError if the device is dead; called every second or so."""

    def tend_tables(self) -> None:
        """Moves rows to where they are read fastest. Called over and over, on its own thread."""

    def busy(self) -> Mapping[Hashable, int]:
        """For the watchdog: the calls that are waiting for the device. It does not block."""
