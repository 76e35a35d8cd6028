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
from embank_server.lookup import workspace as ws
from embank_server.lookup.admit import admit
from embank_server.lookup.counting import count_answers, new_histograms
from embank_server.lookup.errors import explain
from embank_server.lookup.plan import Plan
from embank_server.lookup.protobuf.decode import decode_requests, split_messages
from embank_server.lookup.shard_check import check_shares
from embank_server.lookup.stages import stages_for
from embank_server.lookup.workspace import Workspace
from embank_server.monitoring.metrics import ServerMetrics
from embank_server.transport import interface
from embank_server.transport.interface import Batch

Group = tuple[Plan, Snapshot] | Exception | None  # None if its version is yet to come.
Visible = Callable[[Catalog], Catalog] | None  # Leaves out the tables that a batch may not read.
_UINT64 = 2**64 - 1


class Owner(Protocol):
    """Runs the step, and does for it what needs Python: plans, refusals and slow requests."""

    def plan(self, schema: bytes, dtype: int, catalog: Catalog) -> Plan: ...

    def check_schema_size(self, size_bytes: int) -> None: ...

    def refuse(self, batch: Batch, work: Workspace, row: int, error: Exception | None) -> None:
        """Without an error, the request's caller has gone."""

    def set_aside(self, batch: Batch, work: Workspace, row: int) -> None: ...


class Snapshots(Protocol):
    """The part of `engine.tables.versions.Versions` that a step uses."""

    newest: Snapshot

    def find(self, version: int, min_version: int) -> Snapshot | None: ...


class Step:
    """Decodes, admits and answers a batch. If it `takes_heavy` requests, it takes one at a time."""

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
        self._histograms = new_histograms(metrics)
        self._work = work = Workspace(1 if takes_heavy else ws.MAX_REQUESTS)
        self._stages = stages_for(device)(device, work, limits)
        work_bytes, entries, reply_bytes, _ = self._stages.turn
        turn = work_bytes, entries, min(reply_bytes, limits.stream_bytes)
        self._policy = limits.max_queue_wait_ms * 10**6, limits.max_ids, *turn, takes_heavy
        if not takes_heavy:
            work.resize(entries, entries, entries)
        self.messages, self.requests = (
            work.messages.view(interface.Arrival.dtype)[:, 0],
            work.requests,
        )
        self.replies = work.requests[:, :4].view(interface.Reply.dtype)[:, 0]
        self.busy_since_ns: int | None = None

    def __call__(
        self, batch: Batch, count: int, most: int = ws.MAX_REQUESTS, visible: Visible = None
    ) -> int:
        """Takes up to `most` requests from `count` messages, and returns their number."""
        work, newest = self._work, self._versions.newest
        self.busy_since_ns = started = monotonic_ns()
        rows = split_messages.compiled(work.messages, count, work.requests[:most])
        rows, found = decode_requests.compiled(
            work.messages, work.requests, rows, work.leaders, newest.version
        )
        groups = [self._prepare(number, newest, visible) for number in range(found)]
        rows = admit.compiled(
            work.messages, work.requests, rows, work.costs, started, *self._policy
        )
        decode_ns = (monotonic_ns() - started) // (rows or 1)
        answered = 0
        for number, group in enumerate(groups):
            if isinstance(group, tuple):
                try:
                    answered += self._answer(batch, rows, number, *group, decode_ns)
                except Exception as error:
                    groups[number] = error
                    self._withdraw(rows, number)
        if answered < rows:
            self._finish_others(batch, rows, groups)
            # An error's traceback would keep this frame, and so the snapshots.
            groups, group = [], None
        if self.takes_heavy:
            work.resize(0, 0, 0)
        self.busy_since_ns = None
        return int(rows)

    def _answer(
        self, batch: Batch, rows: int, group: int, plan: Plan, snapshot: Snapshot, decode_ns: int
    ) -> int:
        """Answers the good requests of one group, and returns their number."""
        work = self._work
        if self.takes_heavy:
            ids, bags = work.requests[0, [ws.ID_COUNT, ws.LENGTH_COUNT]].tolist()
            work.resize(ids, bags, len(plan.features) + 1)
        if plan.shares is not None:
            check_shares.compiled(
                work.requests, rows, group, plan.options, plan.shares, work.tallies
            )
        moments = self._stages.answer(batch, rows, group, plan, snapshot)
        if work.count:
            members = work.messages, work.requests, work.members, work.count
            count_answers.compiled(*members, plan.has_scores, self._histograms, decode_ns, *moments)
        return work.count

    def _prepare(self, group: int, snapshot: Snapshot | None, visible: Visible) -> Group:
        """Finds a group's plan and snapshot, and tells `admit` what its requests cost."""
        work = self._work
        key = work.requests[work.leaders[group], ws.SCHEMA : ws.MIN_VERSION + 1].tolist()
        address, size_bytes, dtype, version, min_version = key
        try:
            if version or min_version:
                snapshot = self._versions.find(version & _UINT64, min_version & _UINT64)
            if snapshot is None:
                work.costs[group, ws.GROUP_STATE] = ws.EARLY
                return None
            self._owner.check_schema_size(size_bytes)
            catalog = visible(snapshot.catalog) if visible else snapshot.catalog
            plan = self._owner.plan(ctypes.string_at(address, size_bytes), dtype, catalog)
        except Exception as error:
            work.costs[group, ws.GROUP_STATE] = ws.GROUP_FAILED
            return error
        work.costs[group] = plan.costs
        return plan, snapshot

    def _withdraw(self, rows: int, group: int) -> None:
        """Takes back the replies of a group whose launch has failed."""
        requests = self._work.requests[:rows]
        state = requests[:, ws.STATE]  # Those from BAD_LENGTHS on need the plan to be explained.
        own = (requests[:, ws.GROUP] == group) & ((state == ws.OK) | (state >= ws.BAD_LENGTHS))
        requests[own, ws.STATE], requests[own, interface.REPLY_BYTES] = ws.GROUP_FAILED, 0

    def _finish_others(self, batch: Batch, rows: int, groups: list[Group]) -> None:
        work = self._work
        for row in np.flatnonzero(work.requests[:rows, ws.STATE]).tolist():
            request = work.requests[row].tolist()
            if request[ws.STATE] <= ws.HEAVY:
                self._owner.set_aside(batch, work, row)
                continue
            group = groups[request[ws.GROUP]] if request[ws.GROUP] >= 0 else None
            if request[ws.STATE] == ws.GROUP_FAILED:
                assert isinstance(group, Exception)
                self._owner.refuse(batch, work, row, group)
            else:
                plan = group[0] if isinstance(group, tuple) else None
                self._owner.refuse(batch, work, row, explain(request, plan, self._limits))
