"""Which versions a store still has, and how much pruning is to keep."""

import operator
import re
from dataclasses import asdict, dataclass
from typing import Any

from embank_server.store.backends.backend import Backend
from embank_server.store.files import encode_record, parsing, read_record

DAY_S = 86_400
_MARK_NAME = re.compile(r"(oldest|landmark)-[0-9]{16}")
_COPIED_NAME = re.compile(r"copied-[0-9]{16}")


@dataclass(frozen=True)
class Retention:
    """How much pruning keeps.

    A version is kept for `days` after it is superseded if it is next to an import, drop or
    rollback, or if fewer than `compactions` compactions have followed it. It goes sooner if it
    has a table of which `imports` newer generations are kept.
    """

    days: float = 7.0
    compactions: int = 3
    imports: int | None = None


@dataclass(frozen=True)
class History:
    """Every version from `oldest` on can be read, and of the earlier ones, the `landmarks`."""

    oldest: int
    landmarks: tuple[int, ...]

    def keeps(self, version: int) -> bool:
        return version >= self.oldest or version in self.landmarks

    def versions(self, head: int) -> list[int]:
        return [*self.landmarks, *range(self.oldest, head + 1)]


def read_history(backend: Backend[Any]) -> History:
    marks = [name.split("-") for name in sorted(backend.names(backend.layout.history, _MARK_NAME))]
    oldest = max((int(version) for kind, version in marks if kind == "oldest"), default=1)
    landmarks = [int(version) for kind, version in marks if kind == "landmark"]
    return History(oldest, tuple(version for version in landmarks if version < oldest))


def write_history(backend: Backend[Any], history: History) -> None:
    """For the holder of the commit lock. After any step, all that the marks promise is there.

    They are names of empty files, so that pruning works when it is needed most: on a full disk.
    """
    marks = [f"landmark-{version:016}" for version in history.landmarks]
    marks.append(f"oldest-{history.oldest:016}")
    before = backend.names(backend.layout.history, _MARK_NAME)
    # A later oldest version is from a pruning that overtook this one, and has to stand.
    outdated = [name for name in before if name not in marks and name < marks[-1]]
    backend.change_marks(backend.layout.history, [m for m in marks if m not in before], outdated)


def read_copied(backend: Backend[Any]) -> int:
    """The newest version that `copy` has brought here, or 0."""
    marks = backend.names(backend.layout.history, _COPIED_NAME)
    return max((int(name.removeprefix("copied-")) for name in marks), default=0)


def write_copied(backend: Backend[Any], version: int) -> None:
    mark, before = f"copied-{version:016}", backend.names(backend.layout.history, _COPIED_NAME)
    backend.change_marks(backend.layout.history, [mark], [each for each in before if each < mark])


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
    return Retention(days, compactions, imports)


def write_retention(backend: Backend[Any], retention: Retention) -> None:
    backend.replace(backend.layout.retention, encode_record(asdict(retention)))
    backend.move_up(backend.read_identity())
