"""The metrics by caller. Only a name that the --access file has now is ever a label."""

from collections import Counter
from collections.abc import Callable

from embank_server.access.callers import Callers
from embank_server.monitoring.instruments import Labels
from embank_server.monitoring.metrics import CallMetrics


class Usage:
    """The usage counters of each caller, by its number."""

    def __init__(self) -> None:
        self.requests: Counter[int] = Counter()
        self.ids: Counter[int] = Counter()
        self.refusals: Counter[tuple[int, str]] = Counter()  # With the reason.

    def export(self, metrics: CallMetrics, callers: Callers, unread: Callable[[], "Usage"]) -> None:
        """`unread` gives what the transport has refused by itself."""

        def by_name(*counters: Counter[int]) -> dict[Labels, float]:
            names = callers.names.items()
            return {(name,): sum(each[number] for each in counters) for number, name in names}

        def refusals() -> dict[Labels, float]:
            names, counts = callers.names, self.refusals.copy() + unread().refusals
            return {(names[at], why): count for (at, why), count in counts.items() if at in names}

        metrics.caller_requests.watch(lambda: by_name(self.requests, unread().requests))
        metrics.caller_ids.watch(lambda: by_name(self.ids))
        metrics.caller_refusals.watch(refusals)
        metrics.access_problems.watch(lambda: len(callers.problems))
