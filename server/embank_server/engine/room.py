"""Refuses the upsert that would grow a table past --max-table-bytes, so that no one else pays."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from embank_server.engine.tables.addressing import find_ids
from embank_server.engine.tables.descriptors import MISSING
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.engine.tables.table import LoadedTable
from embank_server.engine.tables.versions import Versions
from embank_server.errors import Refusal, quoted
from embank_server.store.tables.partitions import partitions_of

# The rest is left for imports, and for the upserts that other workers accept at the same moment.
SHARE_FOR_UPSERTS = 0.9
# A table that has grown by less than the first share is not to blame, and may go on to the second.
_SHARE_OF_MODEST, _SHARE_FOR_MODEST = 0.01, 0.95

Ids = Mapping[str, NDArray[np.int64]]  # By table.


@dataclass
class Reservation:
    """The room for one upsert's new rows, until the tables in memory have them."""

    size_bytes: int
    version: int = 0  # Its writer sets this once it is committed.


class Room:
    """The room for new rows in the tables that one worker holds. Belongs to the event loop."""

    def __init__(self, versions: Versions, max_bytes: int) -> None:
        self._versions, self._max_bytes = versions, max_bytes
        self._reserved_bytes = 0
        self._committed: deque[Reservation] = deque()
        self._first_seen: dict[str, tuple[int, int]] = {}  # Each table's generation and rows.

    @asynccontextmanager
    async def reserve(
        self, written: Ids, reach: Callable[[int], Awaitable[object]]
    ) -> AsyncIterator[Reservation]:
        """Raises unless the ids that are new fit. `reach` waits until a version is served."""
        reservation = Reservation(await self._admit(written, reach))
        self._reserved_bytes += reservation.size_bytes
        try:
            yield reservation
        finally:
            if reservation.version and reservation.size_bytes:
                self._committed.append(reservation)
            else:
                self._reserved_bytes -= reservation.size_bytes

    async def _admit(self, written: Ids, reach: Callable[[int], Awaitable[object]]) -> int:
        """The most bytes that the upsert adds. With room to spare, any id counts as a new one."""
        growing = self._growing(written)
        size_bytes = sum(len(written[name]) * each.entry.row_bytes for name, each in growing)
        if not size_bytes or size_bytes <= self._free_bytes():
            return size_bytes
        if self._committed:
            await reach(self._committed[-1].version)
        new = await asyncio.to_thread(_new_bytes, self._versions.newest, written)
        is_modest = all(
            self._grown_bytes(table) + new.get(name, 0) <= _SHARE_OF_MODEST * self._max_bytes
            for name, table in self._growing(written)
        )
        share = _SHARE_FOR_MODEST if is_modest else SHARE_FOR_UPSERTS
        if (size_bytes := sum(new.values())) > max(self._free_bytes(share), 0):
            raise self._refusal(max(new, key=new.__getitem__))
        return size_bytes

    def _growing(self, written: Ids) -> list[tuple[str, LoadedTable]]:
        newest = self._versions.newest
        for name in written.keys() & newest.catalog.unloadable.keys():
            entry, reason, _ = newest.catalog.unloadable[name]
            if entry.keyed and reason == "OUT_OF_SPACE" and len(written[name]):
                raise self._refusal(name)
        held = written.keys() & newest.tables.keys()
        growing = [(name, newest.tables[name]) for name in held if newest.tables[name].entry.keyed]
        for name, table in growing:
            if self._first_seen.get(name, (0, 0))[0] != table.entry.generation:
                self._first_seen[name] = table.entry.generation, table.rows
        return growing

    def _grown_bytes(self, table: LoadedTable) -> int:
        """Since the first upsert to it that this worker saw."""
        return (table.rows - self._first_seen[table.entry.name][1]) * table.entry.row_bytes

    def _free_bytes(self, share: float = SHARE_FOR_UPSERTS) -> float:
        newest = self._versions.newest
        while self._committed and self._committed[0].version <= newest.version:
            self._reserved_bytes -= self._committed.popleft().size_bytes
        taken = sum(each.rows * each.entry.row_bytes for each in newest.tables.values())
        return share * self._max_bytes - taken - self._reserved_bytes

    def _refusal(self, table: str) -> Refusal:
        message = (
            f"there is no room for more ids in table {quoted(table)}: upserts may fill "
            f"{SHARE_FOR_UPSERTS:.0%} of --max-table-bytes ({self._max_bytes:,}); delete ids, or "
            "raise that limit; nothing was written"
        )
        return Refusal("OUT_OF_SPACE", message, limit="max_table_bytes")


def _new_bytes(snapshot: Snapshot, written: Ids) -> dict[str, int]:
    """By table, the bytes of the rows that this worker would hold and does not yet."""
    new = {}
    for name in written.keys() & snapshot.tables.keys():
        if (entry := (table := snapshot.tables[name]).entry).keyed:
            ids = np.unique(written[name])
            partitions = partitions_of(ids, len(entry.partitions), keyed=True)
            ids = ids[(partitions >= table.share.start) & (partitions < table.share.stop)]
            addresses = find_ids(table.descriptor(), snapshot.version, ids)
            new[name] = int((addresses == MISSING).sum()) * entry.row_bytes
    return new
