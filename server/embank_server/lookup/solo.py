"""Runs the step on one request, on the calling thread and with no transport.

A router does so over rows that it has fetched, and `embank_server.open` over its own tables.
"""

from collections.abc import Callable
from functools import partial
from time import monotonic_ns
from typing import Any, NamedTuple, cast

import numpy as np

from embank_server.engine.devices.device import Device
from embank_server.engine.tables.catalog import Catalog
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.limits import Limits
from embank_server.lookup.plan import Plan
from embank_server.lookup.records import Counted, Part, Request, State
from embank_server.lookup.step import Snapshots, Step
from embank_server.monitoring.metrics import ServerMetrics
from embank_server.transport.inbox import address_of, new_bytes
from embank_server.transport.interface import NO_DEADLINE, Batch, Bytes, Kind, Message

_UINT64 = 2**64 - 1


class Question(NamedTuple):
    body: Bytes  # A LookupRequest, in the form that programs send.
    versions: Snapshots
    plan: Callable[[bytes, int, Catalog], Plan]  # As `Owner.plan`.
    tag: int | None = None  # Under which the reply goes on a stream.


class Tensors(NamedTuple):
    """A reply without protobuf around it. Each tensor has memory of its own."""

    version: int
    plan: Plan
    parts: dict[tuple[int, Part], Any]  # By the position of the feature that each goes by.
    missing_counts: list[int]


class TooEarly(Exception):
    """The request's version is yet to come."""

    def __init__(self, version: int, min_version: int) -> None:
        self.version, self.min_version = version, min_version


class SoloSteps:
    """May be used from any thread. Both methods raise the request's Refusal, or TooEarly."""

    def __init__(self, device: Device, limits: Limits, metrics: ServerMetrics) -> None:
        self._new = partial(_Solo, device, limits, metrics)
        self._free: list[_Solo] = []

    def message(self, question: Question) -> bytes:
        return cast(bytes, self._answer(question, is_bare=False))

    def tensors(self, question: Question) -> Tensors:
        return cast(Tensors, self._answer(question, is_bare=True))

    def _answer(self, question: Question, is_bare: bool) -> bytes | Tensors:
        try:
            solo = self._free.pop()
        except IndexError:
            solo = self._new()
        try:
            return solo.answer(question, is_bare)
        finally:
            self._free.append(solo)


class _Solo:
    """One step, for which it acts as the owner, the versions and the batch."""

    caller = 0
    newest: Snapshot

    def __init__(self, device: Device, limits: Limits, metrics: ServerMetrics) -> None:
        self._step = Step(self, self, device, limits, metrics, takes_heavy=True)
        self._work = self._step.work
        self._arrival, self._request = self._work.messages[0], self._work.requests[0]
        self._arrival.deadline_ns = NO_DEADLINE
        self._outcome: bytes | Tensors | Exception | None = None
        self._tensors: list[Any] = []

    def answer(self, question: Question, is_bare: bool) -> bytes | Tensors:
        body, versions, self._find_plan, tag = question
        self.newest, self.find, self._work.is_bare = versions.newest, versions.find, is_bare
        arrival = self._arrival
        arrival.next, arrival.address, arrival.size_bytes = 0, address_of(body), len(body)
        arrival.kind, arrival.tag = Kind.UNARY if tag is None else Kind.TAGGED, tag or 0
        arrival.read_ns = arrival.queued_ns = monotonic_ns()
        self._step(self, 1)
        outcome, self._outcome, self._tensors = self._outcome, None, []
        del self.newest, self.find  # They keep tables alive.
        if isinstance(outcome, Exception):
            raise outcome
        assert outcome is not None
        return outcome

    def plan(self, schema: bytes, dtype: int, catalog: Catalog) -> Plan:
        self._plan = self._find_plan(schema, dtype, catalog)
        return self._plan

    def check_schema_size(self, size_bytes: int) -> None:
        pass

    def refuse(self, batch: Batch, request: Request, error: Exception | None) -> None:
        self._outcome = error

    def set_aside(self, batch: Batch, request: Request) -> None:
        assert request.state == State.EARLY
        self._outcome = TooEarly(request.key.version & _UINT64, request.key.min_version & _UINT64)

    def message(self, row: int) -> Message:
        raise AssertionError("only a step's owner asks for messages")

    def reserve(self, count: int, loan: Any = None) -> int:
        if self._work.is_bare:
            self._outcome = self._bare_reply()
        else:
            reply = self._request.reply
            self._outcome = message = new_bytes(None, reply.size_bytes)
            reply.address = address_of(message)
        return 0

    def make_tensors(self, empty: Callable[[tuple[int, ...], np.dtype[Any]], Any]) -> list[Any]:
        """A GPU calls this before it has looked, so that its tensors may turn out too long."""
        gaps = zip(self._plan.gaps, self._counts(), strict=True)
        self._tensors = [empty((count, *gap.axes), gap.dtype) for gap, count in gaps]
        return self._tensors

    def _counts(self) -> list[int]:
        """The first axis of each of the reply's tensors."""
        found, counts = self._work.tallies.array["found"], []
        for gap in self._plan.gaps:
            if gap.counted == Counted.RETURNED:
                counts.append(found["returned"].item(gap.feature))
            elif gap.counted == Counted.MISSED:
                counts.append(found["missed"].item(gap.feature))
            else:
                counts.append(self._request.batch_size if gap.counted == Counted.SAMPLES else 1)
        return counts

    def _bare_reply(self) -> Tensors:
        """On the CPU, it gives each tensor its memory, and tells the kernels where that is."""
        plan, tallies = self._plan, self._work.tallies.array
        if self._tensors:
            made = zip(self._tensors, self._counts(), strict=True)
            tensors = [each if len(each) == count else each[:count] for each, count in made]
        else:
            tensors, addresses = self.make_tensors(np.empty), tallies["parts"]
            for gap, tensor in zip(plan.gaps, tensors, strict=True):
                addresses[gap.feature, gap.part] = tensor.ctypes.data
        parts = {
            (gap.feature, gap.part): each for gap, each in zip(plan.gaps, tensors, strict=True)
        }
        missed = tallies["found"]["missed"][: len(plan.schema)].tolist()
        return Tensors(self._work.version, plan, parts, missed)
