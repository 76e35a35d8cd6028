"""Runs a server's own step in the router, over rows that were fetched from the shards.

So pooling, scores, `missing` and every error come out as on one server, by the same code.
"""

from functools import partial
from time import monotonic_ns
from typing import Any

from embank_kernels.records import Span
from embank_server.engine.devices.cpu import CpuDevice
from embank_server.engine.tables.catalog import Catalog
from embank_server.engine.tables.descriptors import Descriptor
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.limits import Limits
from embank_server.lookup.plan import Plan
from embank_server.lookup.records import Request
from embank_server.lookup.step import Step
from embank_server.monitoring.metrics import ServerMetrics
from embank_server.router.fetching import Fetch, Sources
from embank_server.transport.inbox import address_of, new_bytes
from embank_server.transport.interface import NO_DEADLINE, Batch, Kind, Message


class FetchedSnapshot(Snapshot):
    """All that a step reads of a snapshot."""

    def __init__(self, version: int, catalog: Catalog, descriptors: Span[Descriptor]) -> None:
        self.version, self.catalog, self.descriptors = version, catalog, descriptors


class LocalPlan:
    """A schema compiled against fetched tables of certain shapes."""

    def __init__(self, sources: Sources, fetch: Fetch) -> None:
        shapes = fetch.shapes()
        self.catalog = Catalog(shapes)
        self.plan = Plan(sources.plan.schema, self.catalog, sources.plan.value_dtype)
        strides = [each.format.stride(each.dim) for each in shapes.values()]
        self.strides, self.widest_stride = Span.of(int, strides), max(strides)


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
        self._message, self._reply = self._step.work.messages[0], self._step.work.requests[0].reply
        self._outcome: bytes | Exception | None = None

    def answer(self, request: Request, tag: int | None, plan: Plan, snapshot: Snapshot) -> bytes:
        self._plan, self.newest = plan, snapshot
        message, body = self._message, request.body
        message.next, message.address, message.size_bytes = 0, body.address, body.count
        message.kind, message.tag = Kind.UNARY if tag is None else Kind.TAGGED, tag or 0
        message.deadline_ns = NO_DEADLINE
        message.read_ns = message.queued_ns = monotonic_ns()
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

    def refuse(self, batch: Batch, request: Request, error: Exception | None) -> None:
        self._outcome = error

    def set_aside(self, batch: Batch, request: Request) -> None:
        raise AssertionError("the request is in the usual form, and its version is here")

    def message(self, row: int) -> Message:
        raise AssertionError("only a step's owner asks for messages")

    def reserve(self, count: int, loan: Any = None) -> int:
        self._outcome = reply = new_bytes(None, self._reply.size_bytes)
        self._reply.address = address_of(reply)
        return 0
