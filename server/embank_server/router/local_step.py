"""Runs a server's own step in the router, over rows that were fetched from the shards.

So pooling, scores, `missing` and every error come out as on one server, by the same code.
"""

from functools import partial
from time import monotonic_ns
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank_server.engine.devices.cpu import CpuDevice
from embank_server.engine.tables.catalog import Catalog
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.limits import Limits
from embank_server.lookup import workspace as ws
from embank_server.lookup.plan import Plan
from embank_server.lookup.step import Step
from embank_server.lookup.workspace import Workspace
from embank_server.monitoring.metrics import ServerMetrics
from embank_server.router.fetching import Fetch, Sources
from embank_server.router.request import Request
from embank_server.transport import interface
from embank_server.transport.inbox import address_of, new_bytes
from embank_server.transport.interface import Batch, Message


class FetchedSnapshot(Snapshot):
    """All that a step reads of a snapshot."""

    def __init__(self, version: int, catalog: Catalog, descriptors: NDArray[np.int64]) -> None:
        self.version, self.catalog, self.descriptors = version, catalog, descriptors


class LocalPlan:
    """A schema compiled against fetched tables of certain shapes."""

    def __init__(self, sources: Sources, fetch: Fetch) -> None:
        shapes = fetch.shapes()
        self.catalog = Catalog(shapes)
        self.plan = Plan(sources.plan.features, self.catalog, sources.plan.dtype)
        self.strides = np.array([format.stride(dim) for format, dim in shapes.values()], np.int64)


class LocalSteps:
    """Answers lookups from fetched rows. May be used from any thread."""

    def __init__(self, limits: Limits) -> None:
        self._new = partial(_LocalStep, limits)
        self._free: list[_LocalStep] = []

    def answer(
        self, request: Request, tag: int | None, plan: LocalPlan, fetch: Fetch, version: int
    ) -> bytes:
        """The whole message for the caller. Raises the request's Refusal."""
        fetch.collect(plan.strides)
        try:
            step = self._free.pop()
        except IndexError:
            step = self._new()
        try:
            snapshot = FetchedSnapshot(version, plan.catalog, fetch.descriptors)
            return step.answer(request, tag, plan.plan, snapshot)
        finally:
            self._free.append(step)


class _LocalStep:
    """Runs a step on one request, acting as its owner, its versions and its batch."""

    newest: Snapshot
    caller = 0

    def __init__(self, limits: Limits) -> None:
        self._step = Step(self, self, CpuDevice(), limits, ServerMetrics(), takes_heavy=True)
        self._outcome: bytes | Exception | None = None

    def answer(self, request: Request, tag: int | None, plan: Plan, snapshot: Snapshot) -> bytes:
        self._plan, self.newest = plan, snapshot
        kind, now = interface.UNARY if tag is None else interface.TAGGED, monotonic_ns()
        body = request.row.item(ws.BODY), len(request.body)
        self._step.messages[0] = 0, *body, kind, tag or 0, False, interface.NO_DEADLINE, now, now
        self._step(self, 1)
        outcome, self._outcome = self._outcome, None
        if isinstance(outcome, bytes):
            return outcome
        assert outcome is not None
        raise outcome

    def find(self, version: int, min_version: int) -> Snapshot:
        return self.newest  # The shards have seen to the request's wishes.

    def plan(self, schema: bytes, dtype: int, catalog: Catalog) -> Plan:
        return self._plan

    def check_schema_size(self, size_bytes: int) -> None:
        pass

    def refuse(self, batch: Batch, work: Workspace, row: int, error: Exception | None) -> None:
        self._outcome = error

    def set_aside(self, batch: Batch, work: Workspace, row: int) -> None:
        raise AssertionError("the request is in the usual form, and its version is here")

    def message(self, row: int) -> Message:
        raise AssertionError("only a step's owner asks for messages")

    def reserve(self, count: int, loan: Any = None) -> int:
        request = self._step.requests[0]
        if size_bytes := request.item(interface.REPLY_BYTES):
            self._outcome = reply = new_bytes(None, size_bytes)
            request[interface.REPLY] = address_of(reply)
        return 0
