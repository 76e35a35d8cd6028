"""The step answers a batch of waiting messages. Python runs once for the whole batch."""

import ctypes
from collections.abc import Callable
from time import monotonic_ns
from typing import Protocol

import numpy as np

from embank_server.engine.devices.device import Device
from embank_server.engine.tables.catalog import Catalog
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.limits import Limits
from embank_server.lookup.admit import admit
from embank_server.lookup.counting import new_histograms
from embank_server.lookup.errors import explain
from embank_server.lookup.plan import Plan
from embank_server.lookup.protobuf.decode import decode
from embank_server.lookup.records import NO_GROUP, Request, State
from embank_server.lookup.stages import CpuStages, Stages
from embank_server.lookup.workspace import MAX_REQUESTS, new_work, resize
from embank_server.monitoring.metrics import ServerMetrics
from embank_server.transport.interface import Batch

Visible = Callable[[Catalog], Catalog] | None  # Leaves out the tables that a batch may not read.
_Way = tuple[Plan, Snapshot] | None  # How a group is answered, unless it is not.
_UINT64 = 2**64 - 1


class Owner(Protocol):
    """Runs the step, and does for it what needs Python: plans, refusals and slow requests.

    A `request` is a view that holds until the step's next turn.
    """

    def plan(self, schema: bytes, dtype: int, catalog: Catalog) -> Plan | None:
        """None if it has not been compiled. Its requests are then set aside as UNPLANNED, and
        of a stream's message no later one is taken."""

    def check_schema_size(self, size_bytes: int) -> None: ...

    def refuse(self, batch: Batch, request: Request, error: Exception | None) -> None:
        """Without an error, the request's caller has gone."""

    def set_aside(self, batch: Batch, request: Request) -> None: ...


class Snapshots(Protocol):
    """The part of `engine.tables.versions.Versions` that a step uses."""

    @property
    def newest(self) -> Snapshot: ...

    def find(self, version: int, min_version: int) -> Snapshot | None: ...


def stages_for(device: Device) -> type[Stages]:
    """Imports torch only for a GPU."""
    if device.name == "cpu":
        return CpuStages
    from embank_server.lookup.gpu.stages import GpuStages

    return GpuStages


class Step:
    """Decodes, admits and answers a batch. If it `takes_heavy` requests, it takes one at a time.

    Any thread may run it, but only one at a time. After a turn, `work` says what it has answered.
    """

    def __init__(
        self,
        owner: Owner,
        versions: Snapshots,
        device: Device,
        limits: Limits,
        metrics: ServerMetrics,
        takes_heavy: bool = False,
    ) -> None:
        self._owner = owner
        self._versions = versions
        self._limits = limits
        self.takes_heavy = takes_heavy
        stages = stages_for(device)
        self.work = work = new_work(limits, stages.turn, takes_heavy)
        self._stages = stages(device, work, new_histograms(metrics))
        self._groups = [(group, group.key) for group in work.groups]  # Views take time to make.
        self._requests = list(work.requests)
        self._failures: dict[int, Exception] = {}  # By group.
        self.messages, self.replies = work.messages.array, work.requests.array["reply"]
        self.busy_since_ns: int | None = None

    def __call__(
        self, batch: Batch, count: int, most: int = MAX_REQUESTS, visible: Visible = None
    ) -> int:
        """Takes up to `most` requests from `count` messages, and returns their number."""
        work, newest = self.work, self._versions.newest
        self.busy_since_ns = work.started_ns = monotonic_ns()
        work.message_count, work.most_requests, work.newest_version = count, most, newest.version
        ways = [self._prepare(number, newest, visible) for number in range(decode.compiled(work))]
        for number, way in enumerate(ways):
            if way:
                self._answer(batch, number, way)
        if work.answered < work.request_count:
            self._finish_others(batch, ways)
            ways, way = [], None  # An error's traceback keeps this frame, and so the snapshots.
        self._failures.clear()
        self.busy_since_ns = None
        return work.request_count

    def _prepare(self, number: int, snapshot: Snapshot | None, visible: Visible) -> _Way:
        """Finds a group's plan and snapshot, and tells `admit` what its requests cost."""
        group, key = self._groups[number]
        try:
            if key.version or key.min_version:
                snapshot = self._versions.find(key.version & _UINT64, key.min_version & _UINT64)
            if snapshot is None:
                group.state = State.EARLY
                return None
            schema = key.schema
            self._owner.check_schema_size(schema.count)
            catalog = visible(snapshot.catalog) if visible else snapshot.catalog
            schema_bytes = ctypes.string_at(schema.address, schema.count)
            if (plan := self._owner.plan(schema_bytes, key.reply_dtype, catalog)) is None:
                group.state = State.UNPLANNED
                return None
        except Exception as error:
            group.state, self._failures[number] = State.GROUP_FAILED, error
            return None
        if plan.is_search:
            group.state = State.SEARCH
            return None
        group.costs = plan.costs
        return plan, snapshot

    def _answer(self, batch: Batch, group: int, way: tuple[Plan, Snapshot]) -> None:
        """Answers the good requests of one group. If that fails, takes back their replies."""
        work, (plan, snapshot), answered = self.work, way, self.work.answered
        work.group, work.version, work.is_counted = group, snapshot.version, False
        work.erased_at = snapshot.later_erasure
        try:
            if self.takes_heavy:
                self._answer_heavy(batch, plan, snapshot)
            else:
                self._stages.answer(batch, plan, snapshot)
        except Exception as error:
            self._failures[group], work.answered = error, answered
            for request in work.requests[: work.request_count]:
                if request.group == group and request.state == State.OK:
                    request.state, request.reply.size_bytes = State.GROUP_FAILED, 0

    def _answer_heavy(self, batch: Batch, plan: Plan, snapshot: Snapshot) -> None:
        """Memory that the request needs beyond a turn's is given back afterwards."""
        work, request, usual = self.work, self._requests[0], self.work.turn.entries
        ids, bags, tallies = request.ids.count, request.lengths.count, len(plan.schema)
        if max(ids, bags, tallies) <= usual:
            self._stages.answer(batch, plan, snapshot)
            return
        try:
            resize(work, ids=ids, bags=bags, tallies=tallies)
            self._stages.answer(batch, plan, snapshot)
        finally:
            resize(work, ids=usual, bags=usual, tallies=usual)

    def _finish_others(self, batch: Batch, ways: list[_Way]) -> None:
        work = self.work
        admit.compiled(work)  # If no group has come so far.
        for row in np.flatnonzero(work.requests.array["state"][: work.request_count]).tolist():
            request = self._requests[row]
            if (state := request.state).is_set_aside:
                self._owner.set_aside(batch, request)
            elif state == State.GROUP_FAILED:
                self._owner.refuse(batch, request, self._failures[request.group])
            else:
                way = None if request.group == NO_GROUP else ways[request.group]
                self._owner.refuse(batch, request, explain(request, way and way[0], self._limits))
