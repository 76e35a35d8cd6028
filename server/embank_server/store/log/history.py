"""Which versions a store still has, and how much pruning is to keep."""

import operator
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from embank_server.store.backends.backend import Backend
from embank_server.store.files import encode_record, parsing, read_record

DAY_S = 86_400
_MARK_NAME = re.compile(r"(oldest|landmark(-[0-9]{16})?)-[0-9]{16}")
_COPIED_NAME = re.compile(r"copied-[0-9]{16}")


@dataclass(frozen=True)
class Retention:
    """How much pruning keeps.

    A version is kept for `days` after it is superseded if fewer than `compactions` compactions
    have followed it, if it is next to an import, drop or rollback, or if it is one of the points in
    time, which are `spacing_s` apart or more. It goes sooner if it has a table of which `imports`
    newer generations are kept.
    """

    days: float = 7.0
    compactions: int = 3
    imports: int | None = None
    spacing_s: float = 60.0


@dataclass(frozen=True)
class History:
    """Every version from `oldest` on can be read, and of the earlier ones, the `landmarks`."""

    oldest: int
    landmarks: tuple[int, ...]

    def keeps(self, version: int) -> bool:
        return version >= self.oldest or version in self.landmarks

    def versions(self, head: int) -> list[int]:
        return [*self.landmarks, *range(self.oldest, head + 1)]

    def following(self, before: "History") -> "History":
        """The same versions, with an `oldest` that has not gone down, as the marks require."""
        oldest = max(self.oldest, before.oldest)
        return History(oldest, tuple(self.versions(oldest - 1)))


def read_history(backend: Backend[Any]) -> History:
    marks = [name.split("-") for name in backend.names(backend.layout.history, _MARK_NAME)]
    oldest = max((int(mark[1]) for mark in marks if mark[0] == "oldest"), default=1)
    runs = (
        range(int(mark[1]), min(int(mark[-1]) + 1, oldest)) for mark in marks if mark[0] != "oldest"
    )
    return History(oldest, tuple(sorted({version for run in runs for version in run})))


def write_history(backend: Backend[Any], history: History) -> None:
    """For the holder of the commit lock. After any step, all that the marks promise is there.

    They are names of empty files, so that pruning works when it is needed most: on a full disk.
    """
    marks = []
    for _, pairs in groupby(enumerate(history.landmarks), lambda pair: pair[1] - pair[0]):
        run = [version for _, version in pairs]
        marks.append(f"landmark-{run[0]:016}-{run[-1]:016}")
    marks.append(f"oldest-{history.oldest:016}")
    before = backend.names(backend.layout.history, _MARK_NAME)
    # A later oldest version is from a pruning that overtook this one, and has to stand.
    outdated = [name for name in before if name not in marks and name < marks[-1]]
    backend.change_marks(backend.layout.history, [m for m in marks if m not in before], outdated)


def read_copied(backend: Backend[Any]) -> list[int]:
    """The newest version that `copy` has brought here whole, and then those that it has begun."""
    marks = backend.names(backend.layout.history, _COPIED_NAME)
    return sorted(int(name.removeprefix("copied-")) for name in marks)


def is_backup(backend: Backend[Any], head: int) -> bool:
    """Whether it is a copy with no commit of its own. After one, `copy` would refuse it."""
    return head in read_copied(backend)


def write_copied(backend: Backend[Any], versions: Collection[int]) -> None:
    marks = [f"copied-{version:016}" for version in sorted(versions)]
    before = backend.names(backend.layout.history, _COPIED_NAME)
    backend.change_marks(backend.layout.history, marks, sorted({*before} - {*marks}))


def read_retention(backend: Backend[Any]) -> Retention:
    place = backend.layout.retention
    try:
        with backend.open(place) as file:
            record = read_record(file, place)
    except FileNotFoundError:
        return Retention()
    with parsing(place):
        days, compactions = record["days"], operator.index(record["compactions"])
        if days < 0 or compactions < 0:
            raise ValueError(f"it keeps {days} days and {compactions} compactions")
        if (imports := record.get("imports")) is not None and operator.index(imports) < 1:
            raise ValueError(f"it keeps {imports} imports")
        if not (spacing_s := record.get("spacing_s", Retention.spacing_s)) > 0:
            raise ValueError(f"it keeps points {spacing_s} s apart")
    return Retention(days, compactions, imports, spacing_s)


def write_retention(backend: Backend[Any], retention: Retention) -> None:
    backend.replace(backend.layout.retention, encode_record(asdict(retention)))
    backend.move_up(backend.read_identity())
