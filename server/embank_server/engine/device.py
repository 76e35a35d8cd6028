"""What the engine asks of the hardware that holds the tables."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from embank_kernels.backend import Backend, Metric
from embank_kernels.formats import RowFormat
from embank_kernels.pooling import PoolLayout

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


class Launch(NamedTuple):
    """One kernel call of a batch: `call(kernels, *inputs, *outputs)`, on the device's arrays."""

    call: Callable[..., None]
    inputs: Sequence[NDArray[Any] | None]
    outputs: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]


class Writer(Protocol):
    """Writes the rows of one batch to addresses on the host. Its lookups are those of
    `embank_kernels.cpu`; their arrays may be reused as soon as they return."""

    def pool_to(
        self,
        addresses: Int64s,
        offsets: Int64s,
        weights: NDArray[np.float32] | None,
        layout: PoolLayout,
        dtype: RowFormat,
        targets: Int64s,
    ) -> None: ...

    def gather_to(
        self,
        addresses: Int64s,
        format: RowFormat,
        dim: int,
        dtype: RowFormat,
        bounds: Int64s,
        targets: Int64s,
    ) -> None: ...

    def gather_codes_to(
        self, addresses: Int64s, format: RowFormat, dim: int, bounds: Int64s, targets: Int64s
    ) -> None: ...

    def score_to(
        self,
        addresses: Int64s,
        format: RowFormat,
        dim: int,
        metric: Metric,
        bounds: Int64s,
        queries: Int64s,
        scores: NDArray[np.float32],
    ) -> None:
        """The queries may be what an earlier call has written."""

    def then(self, call: Callable[[], object]) -> None:
        """Makes the call, on the host, once all before it has been written."""

    def finish(self) -> None:
        """Returns when all has been written."""


class Device(Protocol):
    """Every method blocks, runs on any thread, and raises MemoryError when out of room."""

    name: str
    lanes: int  # How many threads can usefully be writing at once.
    runs_inline: bool  # Whether a small batch is done sooner than it could be handed over.
    table_room_bytes: int  # The default for --max-table-bytes.

    def warm_up(self) -> None:
        """Compiles every kernel."""

    def place(self, table: str, rows: NDArray[np.uint8], key_index: Int64s | None) -> Region:
        """Makes a table's base readable by kernels. The region is not written to afterwards."""

    def reserve(self, size_bytes: int) -> Region:
        """Room for updated rows."""

    def mirror_updates(
        self, before: Any, ids: Int64s, entries: Int64s, capacity: int, take_room: TakeRoom
    ) -> UpdateMirror | None:
        """Makes entries[i] the newest of ids[i] in a copy of the update index, if the device needs
        one. `before` is the table's last result, which stays good for earlier versions."""

    def writer(self) -> Writer: ...

    def apply(
        self, call: Callable[..., Sequence[Any]], *inputs: NDArray[Any] | None
    ) -> list[NDArray[Any]]:
        """Returns `call(kernels, *inputs)`, with the arrays copied to the device and back."""

    def gauges(self) -> dict[str, float]:
        """`memory_used_bytes`, `memory_total_bytes` and `utilization_ratio` of a GPU, as far as
        they are known. Raises DeviceError if the device is dead; called every second or so."""

    def tend_tables(self) -> None:
        """Moves rows to where they are read fastest. Called over and over, on its own thread."""

    def busy(self) -> Mapping[Hashable, int]:
        """For the watchdog: the calls that are waiting for the device. It does not block."""


Kernels = Backend[Any]
