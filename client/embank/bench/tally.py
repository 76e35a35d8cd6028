"""What a run counts, in a form that stays small however long it is and adds up over processes."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from embank.errors import EmbankError

_BUCKET_GROWTH = 1.005
_BUCKETS_PER_LOG = 1 / math.log(_BUCKET_GROWTH)
_SHORTEST_S = 1e-7

# A generator that works this much of the time makes answers wait for it.
BUSY_LIMIT = 0.8
# Running later than this, and for half of the latency or more, is not the usual noise of timers.
LATE_LIMIT_S = 0.002


class Histogram:
    """Durations, to within half a percent. HdrHistogram would be a dependency for 20 lines."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def __len__(self) -> int:
        return self._counts.total()

    def add(self, seconds: float) -> None:
        self._counts[math.ceil(math.log(max(seconds, _SHORTEST_S)) * _BUCKETS_PER_LOG)] += 1

    def add_all(self, seconds: NDArray[np.float64]) -> None:
        exact = np.log(np.maximum(seconds, _SHORTEST_S)) * _BUCKETS_PER_LOG
        buckets, counts = np.unique(np.ceil(exact).astype(int), return_counts=True)
        self._counts.update(dict(zip(buckets.tolist(), counts.tolist(), strict=True)))

    def merge(self, other: "Histogram") -> None:
        self._counts.update(other._counts)

    def percentile(self, percent: float) -> float:
        """In seconds, rounded up; NaN if there are no durations."""
        rank = len(self) * percent / 100
        below = 0
        for bucket in sorted(self._counts):
            below += self._counts[bucket]
            if below >= rank:
                return _BUCKET_GROWTH**bucket
        return math.nan


@dataclass
class Tally:
    """The requests that were due after the warm-up and before the end.

    Attributes:
        answered: How many good answers arrived in that time, whenever they were asked for.
        latency: Of those that succeeded, from when each was due.
        lateness: How long after it was due each was sent; in a closed loop, that of a timer.
        errors: The failures, by status code.
        stages: The server's own times, from the requests that asked for them.
        busy: The share of the time that the busiest generator spent on the CPU.
    """

    duration_s: float
    answered: int = 0
    latency: Histogram = field(default_factory=Histogram)
    lateness: Histogram = field(default_factory=Histogram)
    errors: Counter[str] = field(default_factory=Counter)
    stages: defaultdict[str, Histogram] = field(default_factory=lambda: defaultdict(Histogram))
    busy: float = 0.0

    @property
    def throughput(self) -> float:
        return self.answered / self.duration_s

    @property
    def generator_limit(self) -> str | None:
        """Why the figures say more about the generator than about the server, if they do."""
        if self.busy >= BUSY_LIMIT:
            return f"it was busy {self.busy:.0%} of the time"
        late_s = self.lateness.percentile(99)
        if late_s > LATE_LIMIT_S and late_s > self.latency.percentile(99) / 2:
            return f"it ran {late_s * 1e3:.1f} ms late at p99"
        return None

    def add_failures(self, error: EmbankError, count: int = 1) -> None:
        self.errors[error.code.name + (f" ({error.reason})" if error.reason else "")] += count

    def within(self, p99_s: float) -> bool:
        return not self.errors and self.latency.percentile(99) <= p99_s

    def merge(self, other: "Tally") -> None:
        """Adds what another generator counted over the same time."""
        self.answered += other.answered
        self.latency.merge(other.latency)
        self.lateness.merge(other.lateness)
        self.errors.update(other.errors)
        for stage, times in other.stages.items():
            self.stages[stage].merge(times)
        self.busy = max(self.busy, other.busy)
