"""Which versions pruning keeps. This is a pure function: it reads no file and no clock."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from embank_server.store.erasure.pending import forget_due_at
from embank_server.store.log.history import DAY_S, History, Retention

_ROLLOUTS = "import", "drop", "rollback", "restore", "alias", "expire"
_MINUTE_S, _HOUR_S = 60, 3600
_LEAST_LIFE = 4 / 7  # Of the days. It costs an erasure no time unless its sweep is a day late.
# Up to which age points in time are how far apart. A week has about 25 of them.
_SPACINGS_S: dict[float, float] = {
    5 * _MINUTE_S: _MINUTE_S,
    15 * _MINUTE_S: 5 * _MINUTE_S,
    _HOUR_S: 15 * _MINUTE_S,
    4 * _HOUR_S: _HOUR_S,
    DAY_S: 4 * _HOUR_S,
    math.inf: DAY_S,
}


class Version(NamedTuple):
    """What the choice rests on, for one version that the store still has."""

    number: int
    action: str
    time: float  # By its writer's clock. It only spaces the points in time.
    age_s: float  # At least; see `clocks.py`.
    generations: Mapping[str, int]  # Of its tables.
    # The age of the first erasure whose rows this version may hold, and the newest does not.
    erasure_age_s: float = -math.inf


def choose(versions: Sequence[Version], keep: Retention) -> History:
    """`versions` ascend, and the last is the store's newest."""
    points, overdue = _points_in_time(versions, keep), _overdue(versions, keep)
    imports = _Imports(keep.imports)
    imports.admit(versions[-1])
    oldest, compactions, landmarks = versions[-1].number, 0, []
    for version, successor in reversed(list(pairwise(versions))):
        if successor.age_s >= keep.days * DAY_S:  # The successor's age is how long ago it ended.
            break
        compactions += successor.action == "compact"
        is_recent = compactions < keep.compactions
        is_before_rollout = successor.action in _ROLLOUTS and successor.number == version.number + 1
        # This shows it too, and still does when the rollout's commit is damaged or forgotten.
        is_before_rollout |= _loses_a_generation(version, successor)
        is_landmark = is_before_rollout or version.action in _ROLLOUTS or version.number in points
        if (is_recent or is_landmark) and version.number not in overdue and imports.admit(version):
            if is_recent and version.number == oldest - 1:
                oldest = version.number
            else:
                landmarks.append(version.number)
    return History(oldest, tuple(reversed(landmarks)))


def _overdue(versions: Sequence[Version], keep: Retention) -> set[int]:
    """Those that must go early, as they may hold erased rows.

    However late the sweep was, a version stays for most of its days. That does not hold for rows
    that a rollback has brought back, or it would put their deadline off.
    """
    due_s, overdue, youngest_s = forget_due_at(0, keep), set(), math.inf
    for version, successor in pairwise(versions):
        has_lived = successor.age_s >= keep.days * DAY_S * _LEAST_LIFE
        if version.erasure_age_s >= due_s and (has_lived or youngest_s < version.erasure_age_s):
            overdue.add(version.number)
        youngest_s = min(youngest_s, version.erasure_age_s)
    return overdue


def _loses_a_generation(version: Version, successor: Version) -> bool:
    own, later = version.generations, successor.generations
    return own is not later and not own.items() <= later.items()


def _points_in_time(versions: Sequence[Version], keep: Retention) -> set[int]:
    """One version for each slot of time: the last, which was in force when the slot ended.

    If upserts went straight on, the slot's last compaction stands in, as it needs no commits.
    """
    slots: dict[tuple[float, float], list[tuple[Version, float]]] = defaultdict(list)
    for version, superseded_s, stood_s in _lives(versions):
        spacing_s = next(each for age_s, each in _SPACINGS_S.items() if superseded_s < age_s)
        spacing_s = max(spacing_s, keep.spacing_s)
        slots[spacing_s, version.time // spacing_s].append((version, stood_s))
    points = set()
    for (spacing_s, _), slot in slots.items():
        last, stood_s = slot[-1]
        compactions = [each for each, _ in slot if each.action == "compact"]
        points.add((compactions[-1] if compactions and stood_s < spacing_s else last).number)
    return points


def _lives(versions: Sequence[Version]) -> Iterator[tuple[Version, float, float]]:
    """Each version, how long ago it was superseded, and for how long it stood."""
    for version, successor in pairwise(versions):
        yield version, successor.age_s, successor.time - version.time
    yield versions[-1], 0.0, math.inf


class _Imports:
    """Counts each table's generations. It is asked about versions from the newest down."""

    def __init__(self, most: int | None) -> None:
        self._most = most
        self._seen: dict[str, set[int]] = defaultdict(set)
        self._admitted: Mapping[str, int] | None = None  # Most versions have their neighbour's.

    def admit(self, version: Version) -> bool:
        if self._most is None or version.generations is self._admitted:
            return True
        generations = version.generations.items()
        if any(len(self._seen[name] | {each}) > self._most for name, each in generations):
            return False
        for name, each in generations:
            self._seen[name].add(each)
        self._admitted = version.generations
        return True
