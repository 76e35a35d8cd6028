"""Makes all lookups of one forward read the same version of the store.

The first lookup returns the version that it read, as a tensor, and the later ones take that tensor.
So a compiled or exported graph carries the version along its edges, and holds no state.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank.errors import InvalidRequest
from embank.torch.connections import address_of
from embank.torch.reads import Read, fetch


class Reading:
    """What `one_version` yields."""

    def __init__(self) -> None:
        self.by_address: dict[str, Tensor] = {}

    @property
    def version(self) -> int | None:
        """The version of the store that the block has read, or None if it has read no row."""
        if len(self.by_address) > 1:
            servers = " and ".join(self.by_address)
            raise InvalidRequest(f"the block read from {servers}, which have a version each")
        return next(map(int, self.by_address.values()), None)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.reading: Reading | None = None  # None between forwards.


this_thread = _ThisThread()


@contextmanager
def one_version() -> Iterator[Reading]:
    """Within this block, the offloaded layers that this thread calls all read one version.

    A forward does that by itself. This is for several, such as those of two towers, and for
    learning which version it was.
    """
    if this_thread.reading is not None:
        yield this_thread.reading
        return
    this_thread.reading = Reading()
    try:
        yield this_thread.reading
    finally:
        this_thread.reading = None


def pinned(address: str) -> Tensor | None:
    """The version that this thread has to read from that server, if it is settled."""
    reading = this_thread.reading
    return None if reading is None else reading.by_address.get(address)


def pin(address: str, version: Tensor) -> None:
    reading = this_thread.reading
    if reading is not None and address not in reading.by_address:
        reading.by_address[address] = version


def fetch_pinned(
    client: str, reads: Sequence[Read], guesses: Sequence[Read] = (), version: Tensor | None = None
) -> tuple[list[Any], Tensor]:
    """`fetch`, at `version` or else at this thread's."""
    address = address_of(client)
    version = pinned(address) if version is None else version
    values, number = fetch(client, None if version is None else int(version), reads, guesses)
    pin(address, _as_tensor(number))
    return values, _as_tensor(number)  # A compiled graph may reuse the memory of what it is given.


def _as_tensor(version: int) -> Tensor:
    return torch.from_numpy(np.array(version, np.int64))
