"""What a forked process may do with gRPC.

gRPC prepares for a fork only if no thread is inside it. Otherwise any later use of it in the child
may hang or abort. Either way the child cannot use, or even close, its parent's channels.
"""

import os
import threading
from typing import Any
from weakref import WeakSet

from embank.errors import FailedPrecondition

# An entry for each call, stream or asyncio client that keeps a thread inside gRPC. Appending and
# popping need no lock, which a fork could leave held.
busy: list[None] = []
_clients: WeakSet[Any] = WeakSet()
_parents_pools: list[Any] = []  # Never freed, since that would close their channels.
_is_grpc_broken = False


def before_connecting(client: Any) -> None:
    """Raises if this process cannot use gRPC. In a later child, the client will connect anew."""
    if _is_grpc_broken:
        raise FailedPrecondition(
            "this process was forked while gRPC was busy in its parent (with a call, a stream, an "
            "open AsyncClient or, before grpcio 1.80, any client), and gRPC does not survive that; "
            "fork earlier, or start it with multiprocessing's 'spawn' or 'forkserver'"
        )
    _clients.add(client)


def _after_fork() -> None:
    global _is_grpc_broken
    _is_grpc_broken |= bool(busy)
    for client in _clients:
        _parents_pools.append(client._pool)
        client._pool, client._lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_after_fork)
