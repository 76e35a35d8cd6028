"""Makes all lookups of one forward read the same version of the store.

The first lookup returns the version that it read, as a tensor, and the later ones take that tensor.
So a compiled or exported graph carries the version along its edges, and holds no state.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from embank.torch import operators
from embank.torch.connections import Connection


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


def read_rows(
    connection: Connection, plan: str, ids: list[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    """`operators.rows`, at the version of this forward."""
    lookup = operators.rows if operators.is_plain_eager(*ids) else operators.rows_operator
    values: list[Tensor] = _at_one_version(lookup, connection, plan, ids, dtype)
    return values


def read_pooled(
    connection: Connection,
    plan: str,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    bags_per_key: list[int],
    keys: list[int],
    dtype: torch.dtype,
) -> Tensor:
    """`operators.pool`, at the version of this forward."""
    inputs = ids, offsets, weights
    lookup = operators.pool if operators.is_plain_eager(*inputs) else operators.pool_operator
    pooled: Tensor = _at_one_version(lookup, connection, plan, *inputs, bags_per_key, keys, dtype)
    return pooled


def _at_one_version(lookup: Any, connection: Connection, *arguments: Any) -> Any:
    versions = _thread.versions
    pinned = None if versions is None else versions.get(connection.address)
    values, version = lookup(connection.name, pinned, *arguments)
    if versions is not None and pinned is None:
        versions[connection.address] = version
    return values
