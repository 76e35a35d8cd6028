"""Which versions a store still has, and how much pruning is to keep."""

import operator
import re
from dataclasses import asdict, dataclass

from embank_server.store.files import (
    encode_record,
    parsing,
    read_record,
    replace_durably,
    sync_folder,
)
from embank_server.store.layout import Layout, names_in

DAY_S = 86_400
_MARK_NAME = re.compile(r"(oldest|landmark)-[0-9]{16}")


@dataclass(frozen=True)
class Retention:
    """A version is kept for `days` after it is superseded if it is next to an import, drop or
    rollback, or if fewer than `compactions` compactions have followed it. It goes sooner if it
    has a table of which `imports` newer generations are kept."""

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


def read_history(layout: Layout) -> History:
    marks = [name.split("-") for name in sorted(names_in(layout.history, _MARK_NAME))]
    oldest = max((int(version) for kind, version in marks if kind == "oldest"), default=1)
    landmarks = [int(version) for kind, version in marks if kind == "landmark"]
    return History(oldest, tuple(version for version in landmarks if version < oldest))


def write_history(layout: Layout, history: History) -> None:
    """For the holder of the commit lock. After any step, all that the marks promise is there.

    They are names of empty files, so that pruning works when it is needed most: on a full disk.
    """
    layout.history.mkdir(exist_ok=True)
    marks = [f"landmark-{version:016}" for version in history.landmarks]
    marks.append(f"oldest-{history.oldest:016}")
    before = names_in(layout.history, _MARK_NAME)
    for name in marks:
        if name not in before:
            (layout.history / name).touch()
    for name in set(before) - set(marks):
        (layout.history / name).unlink(missing_ok=True)
    sync_folder(layout.history)


def read_retention(layout: Layout) -> Retention:
    try:
        with layout.retention.open("rb") as file:
            record = read_record(file)
    except FileNotFoundError:
        return Retention()
    with parsing(layout.retention):
        days, compactions = record["days"], operator.index(record["compactions"])
        if days < 0 or compactions < 0:
            raise ValueError(f"it keeps {days} days and {compactions} compactions")
        if (imports := record.get("imports")) is not None and operator.index(imports) < 1:
            raise ValueError(f"it keeps {imports} imports")
    return Retention(days, compactions, imports)


def write_retention(layout: Layout, retention: Retention) -> None:
    replace_durably(layout.root, layout.retention, encode_record(asdict(retention)))
