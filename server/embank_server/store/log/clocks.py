"""How old a commit is at least, whichever one clock is wrong.

Three clocks tell: the wall clock of each host, the clock that stamps the store's files, and the
time since a host started, which cannot be set. A span counts as the shortest that any of them
gives. So a wrong clock can make a commit seem younger than it is, but never older.
"""

import math
import re
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from embank_server.store.backends.backend import Backend
from embank_server.store.log.commits import Header

USUAL_SKEW_S = 60.0  # Clocks that differ by more are not both right.
_SEEN_NAME = re.compile(r"seen-[0-9]{12}-[0-9a-f]{16}")


class Stamp(NamedTuple):
    """One moment, by each clock."""

    wall: float  # Unix time on the host.
    stored: float  # Unix time on the disk, the file server or the bucket.
    boot: str  # Names the host, from its start to its shutdown. Empty in formats 1 and 2.
    uptime_s: float


@cache
def boot_id() -> str:
    """Where the system has none, each process counts as a host of its own."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().replace("-", "")[:16]
    return secrets.token_hex(8)


def uptime_s() -> float:
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def elapsed_s(earlier: Stamp, later: Stamp) -> float:
    """The time between two moments, at least."""
    spans = [later.wall - earlier.wall, later.stored - earlier.stored]
    if same_boot(earlier, later):
        spans.append(later.uptime_s - earlier.uptime_s)
    return max(0.0, min(spans))


def same_boot(earlier: Stamp, later: Stamp) -> bool:
    # Machines that were cloned from one snapshot have the same boot id.
    return earlier.boot == later.boot and earlier.uptime_s <= later.uptime_s


def least_ages_s(stamps: Sequence[Stamp], now: Stamp, seen: float) -> list[float]:
    """The age that each of some commits, oldest first, has at least.

    A local disk goes by its host's clock, so that clock alone tells how long the host was off.
    Such a gap therefore counts only as far as another boot has seen time go: up to its last commit,
    or to the Unix time `seen`. That is infinity for storage with a clock of its own.
    """
    seen = max([seen, *(each.wall for each in stamps if not same_boot(each, now))])

    def age_s(stamp: Stamp) -> float:
        most_s = math.inf if same_boot(stamp, now) else seen - stamp.wall + now.uptime_s
        return min(elapsed_s(stamp, now), most_s)

    # A commit is no younger than any that followed it.
    return list(accumulate(map(age_s, reversed(stamps)), max))[::-1]


class Clock:
    """The present, by every clock. It writes to the store, so it is for upkeep alone."""

    def __init__(self, backend: Backend[Any]) -> None:
        self._backend = backend
        self.now = Stamp(time.time(), backend.now(), boot_id(), uptime_s())
        self._marks = sorted(backend.names(backend.layout.history, _SEEN_NAME))
        self._last_by_others = [each for each in self._marks if not each.endswith(boot_id())][-1:]

    def ages_s(self, headers: Iterable[Header]) -> dict[int, float]:
        """By version, `least_ages_s`."""
        seen = max((float(each.split("-")[1]) for each in self._last_by_others), default=-math.inf)
        stamps = read_stamps(self._backend, headers)
        seen = math.inf if self._backend.has_own_clock else seen
        return dict(zip(stamps, least_ages_s(list(stamps.values()), self.now, seen), strict=True))

    def leave_mark(self) -> None:
        """Tells later boots how far time has gone, or a store without commits would never age."""
        if not self._backend.has_own_clock:
            mark = f"seen-{int(self.now.wall):012}-{self.now.boot}"
            outdated = {*self._marks} - {mark, *self._last_by_others}
            with suppress(OSError):
                self._backend.change_marks(self._backend.layout.history, [mark], outdated)


def read_stamps(backend: Backend[Any], headers: Iterable[Header]) -> dict[int, Stamp]:
    """By ascending version. A commit whose file has just gone is stamped as written just now."""
    stored: Mapping[int, float] = backend.commit_times()
    return {
        each.version: Stamp(each.time, stored.get(each.version, math.inf), each.boot, each.uptime_s)
        for each in sorted(headers, key=lambda header: header.version)
    }


def times_by_uptime(stamps: Mapping[int, Stamp]) -> dict[int, float]:
    """The Unix times of the versions that this host has written since it started."""
    now = Stamp(time.time(), math.inf, boot_id(), uptime_s())
    own = {version: stamp for version, stamp in stamps.items() if same_boot(stamp, now)}
    return {version: now.wall - now.uptime_s + stamp.uptime_s for version, stamp in own.items()}
