"""Admission: limits on what calls may hold, in all, for each connection and for each caller.

A connection may never take so much that it holds more than is left free. So one gets half at most,
the next half of the rest, and n that keep asking settle at 1 / (n + 1) each. A lone request fits
whatever its size, and counts for half at most, so that it does not lock others out either.

A caller that has a share may never hold more than that many times what is left free, over all its
connections. So callers that all want more hold in proportion to their shares.

The native transport counts in the same way, in `ledger.rs`.
"""

import threading
from collections import Counter
from collections.abc import Hashable, Mapping


class Pool:
    """A budget of bytes, requests or streams. Any thread may use it."""

    def __init__(self, limit: int, shares: Mapping[int, float], lone_fits: bool = False) -> None:
        self.limit = limit
        self.shares = shares
        self.lone_fits = lone_fits
        self.counted = self.total = 0
        self.by_connection = Counter[Hashable]()
        self.by_caller: dict[int, int] = {}
        self.lock = threading.Lock()

    def room(self, connection: Hashable, caller: int) -> int:
        """The most that they can take, and still hold no more than their share of what is free."""
        free = self.limit + 1 - self.counted
        room = (free - self.by_connection.get(connection, 0)) // 2
        if share := self.shares.get(caller):
            room = min(room, int((share * free - self.by_caller.get(caller, 0)) / (share + 1)))
        return max(room, 0)


class Charge:
    """What one message holds of a pool, until `release`."""

    __slots__ = ("_caller", "_connection", "_pool", "amount", "counted")

    def __init__(self, pool: Pool, connection: Hashable, caller: int) -> None:
        self._pool = pool
        self._connection = connection
        self._caller = caller
        self.amount = self.counted = 0

    def grow(self, amount: int, beside: int = 0) -> bool:
        """`beside` is what the same request holds through another charge."""
        pool = self._pool
        with pool.lock:
            if amount <= pool.room(self._connection, self._caller):
                self._add(amount, amount)
            elif pool.lone_fits and pool.counted == self.counted + beside:
                self._add(amount, min(amount, max(pool.limit // 2 - pool.counted, 0)))
            else:
                return False
        return True

    def force(self, amount: int) -> None:
        """For bytes that exist already. Those past the share take no room from others."""
        if amount:
            with self._pool.lock:
                self._add(amount, min(amount, self._pool.room(self._connection, self._caller)))

    def take_from(self, other: "Charge", most: int) -> None:
        """Both belong to one connection."""
        amount = min(most, other.amount)
        counted = min(amount, other.counted)
        other.amount, other.counted = other.amount - amount, other.counted - counted
        self.amount, self.counted = self.amount + amount, self.counted + counted

    def release(self) -> None:
        if self.amount:
            with self._pool.lock:
                self._add(-self.amount, -self.counted)

    def _add(self, amount: int, counted: int) -> None:
        pool = self._pool
        self.amount += amount
        self.counted += counted
        pool.total += amount
        pool.counted += counted
        pool.by_caller[self._caller] = pool.by_caller.get(self._caller, 0) + counted
        if held := pool.by_connection.get(self._connection, 0) + counted:
            pool.by_connection[self._connection] = held
        else:
            pool.by_connection.pop(self._connection, None)
