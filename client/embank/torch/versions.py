"""Makes all lookups of one forward read the same version of the store.

The first lookup returns the version that it read, as a tensor, and the later ones take that tensor.
So a compiled or exported graph carries the version along its edges, and holds no state.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor

from embank.torch.connections import Connection

T = TypeVar("T")


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.versions: dict[str, Tensor] | None = None  # By address. None between forwards.


_thread = _ThisThread()


@contextmanager
def one_version() -> Iterator[None]:
    """Within this block, the offloaded layers that this thread calls all read one version.

    A forward does that by itself. This is for several, such as those of two towers.
    """
    if _thread.versions is not None:
        yield
        return
    _thread.versions = {}
    try:
        yield
    finally:
        _thread.versions = None


def at_one_version(
    operator: Callable[..., tuple[T, Tensor]], connection: Connection, *arguments: Any
) -> T:
    """Calls a lookup operator at the version of the enclosing `one_version`, if there is one."""
    versions = _thread.versions
    pinned = None if versions is None else versions.get(connection.address)
    values, version = operator(connection.name, pinned, *arguments)
    if versions is not None and pinned is None:
        versions[connection.address] = version
    return values
