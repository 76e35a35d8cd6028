"""Counters, gauges and histograms that are cheap to update and can be merged across processes.

prometheus_client's own take a lock and cost microseconds, several times in every request. These
rely on the GIL, and prometheus_client only renders them.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal

from prometheus_client import Metric
from prometheus_client.utils import floatToGoString

Labels = tuple[str, ...]
Merge = Callable[[Iterable[float]], float]
Series = Mapping[Labels, Sequence[float]]


@dataclass(frozen=True)
class Reading:
    """One metric at one moment. A histogram's values are its bucket counts, then its sum."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    meaning: str
    label_names: Labels
    series: Series
    merge: Merge = sum
    bounds: Sequence[float] = ()

    def family(self) -> Metric:
        family = Metric(self.name.removesuffix("_total"), self.meaning, self.kind)
        for label_values, values in sorted(self.series.items()):
            labels = dict(zip(self.label_names, label_values, strict=True))
            if self.kind != "histogram":
                family.add_sample(self.name, labels, values[0])
                continue
            counts = list(accumulate(values[:-1]))
            for bound, count in zip([*self.bounds, float("inf")], counts, strict=True):
                bucket = {**labels, "le": floatToGoString(bound)}
                family.add_sample(f"{self.name}_bucket", bucket, count)
            family.add_sample(f"{self.name}_count", labels, counts[-1])
            family.add_sample(f"{self.name}_sum", labels, values[-1])
        return family


def merged(readings: Iterable[Reading]) -> Iterator[Reading]:
    """One reading for each name, from those of several processes."""
    by_name: dict[str, list[Reading]] = defaultdict(list)
    for reading in readings:
        by_name[reading.name].append(reading)
    for alike in by_name.values():
        found: dict[Labels, list[Sequence[float]]] = defaultdict(list)
        for reading in alike:
            for labels, values in reading.series.items():
                found[labels].append(values)
        series = {
            labels: [alike[0].merge(column) for column in zip(*values, strict=True)]
            for labels, values in found.items()
        }
        yield replace(alike[0], series=series)


class _Instrument:
    def __init__(self, empty: Reading) -> None:
        self._empty = empty
        self._others: list[Callable[[], Series]] = []

    def include(self, source: Callable[[], Series]) -> None:
        """Adds, at every scrape, what is counted elsewhere: by a kernel or by the transport."""
        self._others.append(source)

    def _reading(self, own: Series) -> Reading:
        every = [own, *(source() for source in self._others)]
        return next(merged(replace(self._empty, series=series) for series in every))


class Scalar(_Instrument):
    """A counter, if its name ends in `_total`, or else a gauge.

    Either write to `values`, or `watch` a function that is asked at every scrape.
    """

    def __init__(self, name: str, meaning: str, *label_names: str, merge: Merge = sum) -> None:
        kind: Any = "counter" if name.endswith("_total") else "gauge"
        super().__init__(Reading(name, kind, meaning, label_names, {}, merge))
        self.values: dict[Labels, float] = defaultdict(float)
        self._source: Callable[[], Mapping[Labels, float] | float] = self.values.copy

    def watch(self, source: Callable[[], Mapping[Labels, float] | float]) -> None:
        self._source = source

    def read(self) -> Reading:
        values = self._source()
        by_labels = values if isinstance(values, Mapping) else {(): values}
        return self._reading({key: [float(v)] for key, v in by_labels.items()})


class Buckets:
    """The counts of a histogram for one set of labels."""

    __slots__ = ("_bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self.total += value


class Histogram(_Instrument):
    def __init__(self, name: str, meaning: str, bounds: Sequence[float], *label_names: str) -> None:
        super().__init__(Reading(name, "histogram", meaning, label_names, {}, bounds=bounds))
        self._series: dict[Labels, Buckets] = defaultdict(lambda: Buckets(bounds))

    def labels(self, *values: str) -> Buckets:
        return self._series[values]

    def read(self) -> Reading:
        series = {key: [*each.counts, each.total] for key, each in self._series.copy().items()}
        return self._reading(series)
