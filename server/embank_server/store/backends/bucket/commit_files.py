"""The commits in a bucket: finding the newest without a listing, and deleting old ones safely.

Create-if-absent stops a slow writer only while the name of its version is taken. So a name stays
taken for at least `GRACE_S`: pruning empties a commit that is younger, and deletes it later. What a
process has known about the newest version for much less than that is thus safe to go on from.
Only lengths of time matter, so clocks need not agree.
"""

import io
import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

from embank_server.store.backends.bucket.s3 import S3, Entry
from embank_server.store.errors import OutcomeUnknown
from embank_server.store.layout import COMMIT_NAME, Layout, Url
from embank_server.store.parallel import in_parallel

GRACE_S = 900.0
_FIRST_BYTES = 256 << 10  # Of a commit. The rest is fetched only if it is read.
_READ_AHEAD = 16
_KEPT_STARTS, _KEPT_S = 64, 5.0


class _Moment(NamedTuple):
    """A time by two clocks, since the steady one can stop while a machine is suspended."""

    steady: float = -math.inf
    unix: float = -math.inf

    @classmethod
    def now(cls) -> "_Moment":
        return cls(time.monotonic(), time.time())

    @property
    def age_s(self) -> float:
        return max(time.monotonic() - self.steady, time.time() - self.unix)


class _Start(NamedTuple):
    """The first bytes of a commit, kept from when it was found."""

    data: bytes
    size_bytes: int
    read_at: float


class CommitFiles:
    def __init__(self, s3: S3, layout: Layout[Url]) -> None:
        self._s3, self._layout = s3, layout
        self._newest = 0, _Moment()  # And when it still was.
        self._starts: dict[int, _Start] = {}

    def newest(self) -> int:
        (known, since), now = self._newest, _Moment.now()
        found = self._search_from(known) if known and since.age_s < GRACE_S / 3 else None
        if found is None or since.age_s > GRACE_S * 2 / 3:
            listed = self._entries(after=self._layout.commit(known - 1).name if known else "")
            listed = listed or (self._entries() if known else [])
            found = max((int(each.name[:16]) for each in listed if each.size_bytes), default=0)
        self._newest = found, now
        return found

    def _search_from(self, known: int) -> int | None:
        """One request if nothing is new. None if pruning has overtaken us."""
        start, step, absent = known, 1, math.inf
        while known + 1 < absent:
            version = known + step if absent == math.inf else int(known + absent) // 2
            try:  # Not HEAD, whose errors come without their cause.
                if not self._s3.read(self._layout.commit(version), 0, 1)[0]:
                    return None
            except FileNotFoundError:
                absent = version
            else:
                known, step = version, step * 2 if known != start else 1
        return known

    def doubt_newest(self) -> None:
        """For when a commit has gone. If the newest has, the store may be an older copy now."""
        self._starts = {}
        if self._s3.entry(self._layout.commit(self._newest[0])) is None:
            self._newest = 0, _Moment()

    def skip_to(self, version: int) -> None:
        """Tells those who wait for the next version that there is a gap before this one."""
        known, since = self._newest
        if 0 < known < version:
            self._s3.create(self._layout.commit(known + 1), b"")
        self._newest = max(known, version), since

    def listed(self) -> list[str]:
        return [each.name for each in self._entries() if each.size_bytes]

    def times(self) -> dict[int, float]:
        return {int(each.name[:16]): each.time for each in self._entries() if each.size_bytes}

    def _entries(self, after: str = "") -> list[Entry]:
        entries = self._s3.entries(self._layout.commits, after)
        return [each for each in entries if COMMIT_NAME.fullmatch(each.name)]

    def create(self, version: int, content: bytes, is_kept: Callable[[int], bool]) -> bool:
        if self._newest[1].age_s > GRACE_S / 3:
            self.newest()
        (known, since), url = self._newest, self._layout.commit(version)
        if known >= version or not self._s3.create(url, content):
            return False
        if since.age_s > GRACE_S * 2 / 3 and not is_kept(version):
            raise OutcomeUnknown(
                url, f"the write took {since.age_s:.0f} s, and pruning overtook it"
            )
        self._newest = version, since
        self._keep(version, content[:_FIRST_BYTES], len(content))
        return True

    def open(self, version: int) -> BinaryIO:
        if (start := self._recent(version)) is None:
            wanted = [version]
            if self._recent(version - 1):  # They are being read in order.
                wanted += range(version + 1, min(version + _READ_AHEAD, self._newest[0] + 1))
            elif self._recent(version + 1) and self._recent(version + 2):
                wanted += range(version - 1, max(version - _READ_AHEAD, 0), -1)
            found: dict[int, _Start | None] = {}
            in_parallel(lambda each: found.update({each: self._fetch(each)}), wanted, _READ_AHEAD)
            start = found[version]
        if start is None:
            raise FileNotFoundError(str(self._layout.commit(version)))
        if len(start.data) == start.size_bytes:
            return io.BytesIO(start.data)
        return io.BufferedReader(_LargeCommit(self._s3, self._layout.commit(version), start))

    def forget(self, version: int) -> None:
        self._starts.pop(version, None)

    def _recent(self, version: int) -> _Start | None:
        start = self._starts.get(version)
        return start if start and time.monotonic() < start.read_at + _KEPT_S else None

    def _fetch(self, version: int) -> _Start | None:
        with suppress(FileNotFoundError):
            data, size_bytes = self._s3.read(self._layout.commit(version), 0, _FIRST_BYTES)
            if data:
                return self._keep(version, data, size_bytes)
        return None

    def _keep(self, version: int, data: bytes, size_bytes: int) -> _Start:
        self.forget(version)
        self._starts[version] = start = _Start(data, size_bytes, time.monotonic())
        for oldest in list(self._starts)[:-_KEPT_STARTS]:
            self.forget(oldest)
        return start

    def delete(self, names: Collection[str], now: float | None) -> int:
        """Returns their bytes. `now` is the bucket's time; without it, nothing is deleted."""
        gone = [each for each in self._entries() if each.name in names or not each.size_bytes]
        if now is not None:
            folder = self._layout.commits
            young = [each for each in gone if each.size_bytes and now - each.time <= GRACE_S]
            in_parallel(lambda each: self._s3.write(folder / each.name, b""), young)
            self._s3.delete(folder / each.name for each in gone if now - each.time > GRACE_S)
            self._starts = {}
        return sum(each.size_bytes for each in gone)


class _LargeCommit(io.RawIOBase):
    """A commit that is downloaded as it is read.

    It ends early if it is pruned meanwhile, and then fails its checksum.
    """

    def __init__(self, s3: S3, url: Url, start: _Start) -> None:
        self._s3, self._url, self._size_bytes = s3, url, start.size_bytes
        self._fetched, self._unread = len(start.data), io.BytesIO(start.data)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._unread.readinto(buffer) or self._fetch_rest().readinto(buffer)

    def readall(self) -> bytes:
        return self._unread.read() + self._fetch_rest().read()

    def _fetch_rest(self) -> io.BytesIO:
        start, self._fetched = self._fetched, self._size_bytes
        if start < self._size_bytes:
            with suppress(FileNotFoundError):
                self._unread = io.BytesIO(self._s3.read(self._url, start, self._size_bytes)[0])
        return self._unread
