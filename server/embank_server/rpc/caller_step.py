"""The step of a server with --access: each turn belongs to one caller, and sees only its tables."""

from dataclasses import dataclass, field
from time import monotonic_ns

from embank_server.access.callers import Callers
from embank_server.access.usage import Usage
from embank_server.engine.tables.catalog import Catalog
from embank_server.lookup.step import Step
from embank_server.lookup.workspace import MAX_REQUESTS
from embank_server.transport.interface import Batch

# A caller waits for the turn that is under way. So for some time after two callers have met, turns
# are cut to about this length, or to one request.
_SHORT_TURN_NS = 250_000
_SHARED_FOR_NS = 10 * 10**9
_MAX_MESSAGES = 64  # Those that a short turn does not come to are handed back, which takes time.


@dataclass
class Traffic:
    """What the steps of a process have seen of its callers."""

    last_caller: int = -1
    shared_until_ns: int = 0
    # By caller, how many of its requests fill a short turn.
    fitting: dict[int, int] = field(default_factory=dict)


class CallerStep:
    """Runs a step with the rights of the batch's caller, and counts that caller's usage.

    Without `traffic`, turns keep their length, as a GPU needs large batches.
    """

    def __init__(self, step: Step, callers: Callers, usage: Usage, traffic: Traffic | None) -> None:
        self.messages = step.messages[:_MAX_MESSAGES] if traffic else step.messages
        self.replies = step.replies
        self._step = step
        self._callers = callers
        self._usage = usage
        self._traffic = traffic or Traffic()
        self._shortens = traffic is not None
        self._caller = -1

    def __call__(self, batch: Batch, count: int) -> None:
        caller, started, most = batch.caller, monotonic_ns(), MAX_REQUESTS
        traffic = self._traffic
        if self._shortens and traffic.last_caller not in (caller, -1):
            traffic.shared_until_ns = started + _SHARED_FOR_NS
        if started < traffic.shared_until_ns:
            most = traffic.fitting.get(caller, 1)
        self._caller = traffic.last_caller = caller
        if rows := self._step(batch, count, most, self._visible):
            traffic.fitting[caller] = max(rows * _SHORT_TURN_NS // (monotonic_ns() - started), 1)
            self._usage.requests[caller] += self._step.work.answered
            self._usage.ids[caller] += self._step.work.answered_ids

    def _visible(self, catalog: Catalog) -> Catalog:
        return self._callers.rights(self._caller).visible(catalog)
