"""The snapshots that requests may read: the newest, and those superseded a moment ago."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from embank_server.engine.tables.snapshot import Snapshot
from embank_server.engine.tables.table import LoadedTable
from embank_server.errors import Refusal, check_versions, quoted

KEEP_SUPERSEDED_S = 5.0
# How many superseded versions a shard keeps beyond that while they are read, and for how long.
_MAX_HELD, _LONGEST_HOLD_S = 2, 3600.0
_MOST_UNREAD_RUNS = 16  # That take an erasure, for which each copies the index of its updated rows.
LONGEST_WAIT_S = 60.0  # For a request without a deadline.

# The tables of a snapshot that an erasure changes, or None if it cannot take it.
Eraser = Callable[[Snapshot], Mapping[str, LoadedTable] | None]


class Obstacle(NamedTuple):
    """Why the server cannot go on to a later version."""

    cause: str
    table: str | None

    def __str__(self) -> str:
        whose = "" if self.table is None else f"table {quoted(self.table)} is in the way: "
        return whose + self.cause


@dataclass(eq=False)
class _Run:
    """Versions with only upserts and erasures between them. The last can stand in for all."""

    last: Snapshot


class Versions:
    """Finds the snapshot for a request's version, and expires old ones.

    `newest` and `find` are for any thread, and `wait_for` is for the event loop. The rest
    belongs to the follower's thread, which thus bears the cost of freeing a table.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, holds: bool = False) -> None:
        """If it `holds`, a superseded version stays for as long as it is read. A router reads it
        until the other shards have loaded the next."""
        self._holds = holds
        self._read_at: dict[int, float] = {}
        self.newest = Snapshot(0, {})
        self.obstacle: Obstacle | None = None
        self._loop = loop
        self._run = _Run(self.newest)
        self._readable: dict[int, _Run] = {}
        self._superseded: deque[tuple[float, int]] = deque()
        self._waiting: dict[asyncio.Future[None], tuple[int, int]] = {}

    def publish(self, snapshot: Snapshot) -> None:
        self._run = _Run(snapshot)
        self._advance()

    def publish_upsert(
        self, version: int, changed: Mapping[str, LoadedTable], erased_at: int
    ) -> None:
        snapshot = self.newest.upserted(version, changed)
        snapshot.erased_at = erased_at
        self._run.last = snapshot
        self._advance()

    def _advance(self) -> None:
        snapshot = self._run.last
        if snapshot.version != self.newest.version:
            self._superseded.append((time.monotonic(), self.newest.version))
        self._readable[snapshot.version] = self._run
        self.newest = snapshot
        if self._waiting:
            self._loop.call_soon_threadsafe(self._wake)

    def expire(self) -> None:
        now = time.monotonic()
        moment, held = now - KEEP_SUPERSEDED_S, list[tuple[float, int]]()
        while self._superseded and self._superseded[0][0] < moment:
            since, version = self._superseded.popleft()
            is_read = self._read_at.get(version, -math.inf) >= moment
            if is_read and len(held) < _MAX_HELD and now < since + _LONGEST_HOLD_S:
                held.append((since, version))
            else:
                self._forget(version)
        self._superseded.extendleft(reversed(held))

    def forget_superseded(self) -> None:
        while self._superseded:
            self._forget(self._superseded.popleft()[1])

    def erase_in_held_runs(self, erased_at: int, erase: Eraser) -> None:
        """If it `holds`, has the earlier runs that a router reads, or may soon, take an erasure."""
        earlier = {v: run for v, run in self._readable.items() if run is not self._run}
        read = (earlier[version] for version in self._read_at.copy() if version in earlier)
        latest = list(dict.fromkeys(earlier.values()))[-_MOST_UNREAD_RUNS:]
        for run in {*read, *latest} if self._holds else ():
            if (changed := erase(run.last)) is not None:
                last = run.last.upserted(run.last.version, changed)
                last.erased_at, run.last = erased_at, last

    def forget_runs_without(self, erased_at: int) -> None:
        """Forgets the earlier runs that have not taken this erasure, and would show its rows."""
        for version, run in list(self._readable.items()):
            if run is not self._run and run.last.erased_at != erased_at:
                del self._readable[version]

    def _forget(self, version: int) -> None:
        self._readable.pop(version, None)
        self._read_at.pop(version, None)

    def find(self, version: int, min_version: int) -> Snapshot | None:
        """None if the version is yet to come.

        An erasure changes earlier versions too. So that its shards agree, a router gives both
        numbers, and gets `version` with just the erasures up to `min_version`.
        """
        newest = self.newest
        if not version:
            return newest if newest.version >= min_version else None
        check_versions(version, min_version)
        if run := self._readable.get(version):
            if self._holds:
                self._read_at[version] = time.monotonic()
            last = run.last
            if 0 < min_version < last.erased_at:
                message = (
                    f"version {version} has lost the rows that version {last.erased_at} erased"
                )
                raise Refusal(
                    "VERSION_EXPIRED", message, version=newest.version, erased_at=last.erased_at
                )
            return last.as_of(version) if min_version <= _reach(newest) else None
        if version < newest.version:
            message = (
                f"version {version} is no longer readable: the newest is {newest.version}, and a "
                f"superseded one is kept for {KEEP_SUPERSEDED_S:g} s"
            )
            raise Refusal("VERSION_EXPIRED", message, version=newest.version)
        return None

    async def wait_for(self, version: int, min_version: int, timeout_s: float | None) -> Snapshot:
        """Gives up a little before the caller would, so that the caller learns why."""
        reached = self._loop.create_future()
        self._waiting[reached] = version, min_version  # Before looking, or a wake-up is lost.
        try:
            if self.find(version, min_version) is None:
                patience_s = LONGEST_WAIT_S if timeout_s is None else timeout_s
                await asyncio.wait([reached], timeout=patience_s - min(0.1 * patience_s, 0.1))
        finally:
            del self._waiting[reached]
        if snapshot := self.find(version, min_version):
            return snapshot
        newest = self.newest.version
        message = (
            f"version {max(version, min_version)} was not reached in time; the newest is {newest}"
        )
        details: dict[str, object] = {"version": newest}
        if obstacle := self.obstacle:
            message += f"; {obstacle}"
            if obstacle.table is not None:
                details["table"] = obstacle.table
        raise Refusal("VERSION_NOT_REACHED", message, **details)

    def _wake(self) -> None:
        newest = self.newest
        for reached, (version, min_version) in self._waiting.items():
            least = _reach(newest) if version else newest.version
            if version <= newest.version and min_version <= least and not reached.done():
                reached.set_result(None)


def _reach(snapshot: Snapshot) -> int:
    """It has every erasure up to this version. A server that lags takes them ahead."""
    return max(snapshot.version, snapshot.erased_at)
