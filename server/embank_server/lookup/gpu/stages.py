"""Answers a group's requests on a GPU, with no torch op and no launcher of Triton's on the way."""

from collections.abc import Callable
from enum import IntEnum, auto
from typing import Any, ClassVar, NoReturn, Protocol, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.gpu.launching import driver
from embank_kernels.records import Span
from embank_server.engine.devices.cuda.bases import Whereabouts
from embank_server.engine.devices.cuda.device import CudaDevice
from embank_server.engine.devices.cuda.streams import PinnedBuffer, Stream
from embank_server.engine.devices.device import Device
from embank_server.engine.tables.descriptors import Descriptor
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.lookup.admit import drop_failed, enlist
from embank_server.lookup.checks import judge
from embank_server.lookup.counting import Histograms, count_answers
from embank_server.lookup.gpu.finishing import (
    collect_scores,
    copy_tensors,
    count_slots,
    offer_replies,
    refuse_out_of_range,
    take_findings,
)
from embank_server.lookup.gpu.memory import lay_out
from embank_server.lookup.gpu.plan import COMMAND_WORDS, GpuPlan
from embank_server.lookup.gpu.records import GpuPlanRecord, Lane, Memory, Seat
from embank_server.lookup.gpu.round_trip import make_trip
from embank_server.lookup.gpu.staging import (
    sample_ids,
    stage_features,
    stage_outputs,
    stage_requests,
)
from embank_server.lookup.plan import Plan
from embank_server.lookup.protobuf.frame import forecast, frame_replies, size_replies
from embank_server.lookup.raw_memory import now_ns
from embank_server.lookup.records import PlanRecord, Turn, Work
from embank_server.transport.interface import Batch

_MIN_LENT = 1 / 128  # Of a buffer. Fewer bytes are copied, and do not keep a whole one in use.
_NO_TENSORS = Span.zeros(int, 0)

_plans: WeakKeyDictionary[Device, WeakKeyDictionary[Plan, GpuPlan]] = WeakKeyDictionary()


class BareBatch(Protocol):
    """The batch of a `Work` that `is_bare`."""

    def make_tensors(self, empty: Callable[[tuple[int, ...], np.dtype[Any]], Any]) -> list[Any]:
        """One for each of the plan's gaps, as large as the request's findings make it."""


class _Outcome(IntEnum):
    BACK = 0
    NO_MEMBERS = auto()
    NEEDS_MEMORY = auto()
    NEEDS_TENSORS = auto()
    FAILED = auto()


class GpuStages:
    """Keeps a stream and its buffers. A step for heavy requests borrows them for each."""

    # A launch costs as much as a small batch, so a turn is far larger than on the CPU.
    turn: ClassVar = Turn(
        work_bytes=64 << 20, entries=1 << 20, reply_bytes=16 << 20, message_bytes=8 << 20
    )

    def __init__(self, device: Device, work: Work, histograms: Histograms) -> None:
        assert isinstance(device, CudaDevice)
        self._device, self._work, self._histograms = device, work, histograms
        self._lane = Lane(
            spin_bytes=4 << 20,
            commands=Span.zeros(int, COMMAND_WORDS),
            seats=Span.zeros(Seat, len(work.requests)),
            samples=Span.empty(int, 2 * self.turn.entries),
        )
        self._stream: Stream | None = None
        self._tensors: list[torch.Tensor] = []  # Of a bare reply, until they are handed over.

    @staticmethod
    def prepare(device: Device, plan: Plan) -> GpuPlan:
        """Takes time for each feature, so whoever makes a plan calls this off the step."""
        assert isinstance(device, CudaDevice)
        plans = _plans.get(device) or _plans.setdefault(device, WeakKeyDictionary())
        return plans.get(plan) or plans.setdefault(plan, GpuPlan(plan, device.load_kernel))

    def answer(self, batch: Batch, plan: Plan, snapshot: Snapshot) -> None:
        streams = self._device.streams
        if self._work.takes_heavy:
            self._answer_on_any_stream(batch, plan, snapshot)
            return
        streams.enter()
        if self._stream is None:
            self._stream = streams.keep(self)
            self._attach(self._stream)
        self._answer(batch, plan, snapshot, self._stream)

    def _answer_on_any_stream(self, batch: Batch, plan: Plan, snapshot: Snapshot) -> None:
        """Leaves the calling thread with the device and the stream that it had."""
        streams = self._device.streams
        try:
            with streams.use(patience=None) as stream:  # The watchdog sees the step.
                self._attach(stream)
                self._answer(batch, plan, snapshot, stream)
            streams.hand_over(self._tensors)
        finally:
            self._tensors, self._lane.bare_tensors = [], _NO_TENSORS

    def _attach(self, stream: Stream) -> None:
        lane = self._lane
        lane.driver, lane.stream, lane.event = driver.current().functions, stream.raw, stream.event
        self._use_memory(stream.pinned, stream.memory)

    def _use_memory(self, pinned: PinnedBuffer, memory: torch.Tensor) -> None:
        lane = self._lane
        lane.pinned = Memory(address=pinned.address, size_bytes=pinned.array.size)
        lane.device = Memory(address=memory.data_ptr(), size_bytes=memory.numel())
        lane.loan = Span(pinned.loan)

    def _answer(self, batch: Batch, plan: Plan, snapshot: Snapshot, stream: Stream) -> None:
        lane, work, tables = self._lane, self._work, snapshot.descriptors
        own, hot_rows = self.prepare(self._device, plan), self._device.hot_rows
        directory = self._device.bases.directory  # It keeps the tables' memory until the end.
        lane.samples_wanted, larger = hot_rows.wanted, None
        try:
            while outcome := _go.compiled(lane, work, plan, own, tables, directory.whereabouts):
                if outcome == _Outcome.NO_MEMBERS:
                    return
                if outcome == _Outcome.FAILED:
                    self._fail(stream)
                elif outcome == _Outcome.NEEDS_TENSORS:
                    assert not plan.has_scores, "the host ranks them, so they come in a message"
                    self._tensors = cast(BareBatch, batch).make_tensors(stream.empty)
                    lane.bare_tensors = Span.of(int, [each.data_ptr() for each in self._tensors])
                else:
                    with self._device.streams.use(patience=None):
                        larger = stream.buffers(lane.pinned_bytes, lane.device_bytes)
                    self._use_memory(pinned=larger[0], memory=larger[1])
            if lane.sampled:
                hot_rows.add_sample(lane.samples.array[: 2 * lane.sampled].reshape(-1, 2).copy())
            self._reserve(batch, stream)
            _write_replies.compiled(lane, work, plan, own, tables, self._histograms)
        finally:
            if larger or lane.pinned.address != stream.pinned.address:  # Or it has been lent.
                self._use_memory(stream.pinned, stream.memory)

    def _fail(self, stream: Stream) -> NoReturn:
        """Waits for what was queued before the failure. That tells if the context is dead."""
        with self._device.streams.use(patience=None):
            stream.wait()
            raise driver.current().error(self._lane.status)

    def _reserve(self, batch: Batch, stream: Stream) -> None:
        """Lends the transport the stream's buffer, if there is a spare one to take its place."""
        streams, buffer, rows = self._device.streams, stream.pinned, self._work.request_count
        is_own = self._lane.pinned.address == buffer.address
        is_worth_it = is_own and self._lane.reply_bytes >= buffer.array.size * _MIN_LENT
        if not is_worth_it or (spare := streams.take_spare()) is None:
            batch.reserve(rows)
            return
        try:
            batch.reserve(rows, buffer.loan)
        finally:
            if buffer.loan[0]:  # It stays so until the replies are sent, which is after the step.
                stream.pinned, spare = spare, buffer
            streams.give_spare(spare)


@EntryPoint
def _go(
    lane: Lane,
    work: Work,
    plan: PlanRecord,
    own: GpuPlanRecord,
    tables: Span[Descriptor],
    bases: Span[Whereabouts],
) -> int:
    """Takes the group to the GPU and back, and sizes its replies. Returns an _Outcome.

    Only if a reply may be too large is there a second trip, with the true sizes.
    """
    enlist(work, plan)
    for request in work.members[: work.member_count]:
        forecast(request, plan, work.version)
    if work.is_bare and work.member_count and not len(lane.bare_tensors):
        return _Outcome.NEEDS_TENSORS.value
    while work.member_count:
        if not lay_out(lane, work, plan, own):
            return _Outcome.NEEDS_MEMORY.value
        stage_features(lane, plan, tables, bases)
        stage_requests(lane, work, plan)
        if lane.trip.has_outputs:
            stage_outputs(lane, work, plan, own)
        lane.sampled = 0
        sample_ids(lane, work)
        work.moments.rebatched = now_ns()
        lane.status = make_trip(lane, work, plan, own)
        if lane.status:
            return _Outcome.FAILED.value
        lane.returned_ns = now_ns()
        take_findings(lane, work, plan, tables)
        judge(work, plan, tables)
        size_replies(work, plan)
        refuse_out_of_range(lane, work, plan, own)
        drop_failed(work)
        if lane.trip.has_outputs and work.member_count:
            offer_replies(lane, work, own)
            return _Outcome.BACK.value
    return _Outcome.NO_MEMBERS.value


@EntryPoint
def _write_replies(
    lane: Lane,
    work: Work,
    plan: PlanRecord,
    own: GpuPlanRecord,
    tables: Span[Descriptor],
    histograms: Histograms,
) -> None:
    drop_failed(work)  # Those for whose reply the transport has no room.
    if not work.member_count:
        return
    if not work.is_bare:
        frame_replies(work, plan)
        copy_tensors(lane, work, own)
    count_slots(work, plan, tables)
    if own.query_pitch:
        collect_scores(lane, work, plan)
    # The stages are counted as if the host's finishing came before the trip, as its framing does.
    at = work.moments
    at.resolved, at.pad_ns = at.rebatched, 0
    at.framed = at.resolved + now_ns() - lane.returned_ns
    count_answers(work, plan, histograms)
