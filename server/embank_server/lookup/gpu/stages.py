"""Answers a group's requests on a GPU. The host does nothing for each id."""

from functools import partial
from time import monotonic_ns
from typing import ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from embank_server.engine.devices.cuda.device import CudaDevice
from embank_server.engine.devices.cuda.streams import Stream
from embank_server.engine.devices.device import Device, Int64s
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.limits import Limits
from embank_server.lookup.gpu import finishing, staging
from embank_server.lookup.gpu.plan import GpuPlan
from embank_server.lookup.gpu.round_trip import RoundTrip
from embank_server.lookup.plan import Plan
from embank_server.lookup.protobuf.frame import frame
from embank_server.lookup.stages import Moments, Turn
from embank_server.lookup.workspace import Workspace
from embank_server.transport.interface import Batch

_NO_LIMIT = 2**62
_MIN_LENT = 1 / 128  # Of a buffer. Fewer bytes are copied, and do not keep a whole one in use.

_plans: WeakKeyDictionary[Plan, GpuPlan] = WeakKeyDictionary()


class GpuStages:
    # A launch costs as much as a small batch, so a turn is far larger than on the CPU.
    turn: ClassVar = Turn(
        work_bytes=64 << 20, entries=1 << 20, reply_bytes=16 << 20, message_bytes=8 << 20
    )

    def __init__(self, device: Device, work: Workspace, limits: Limits) -> None:
        assert isinstance(device, CudaDevice)
        self._device, self._work, self._max_reply_bytes = device, work, limits.max_reply_bytes

    def answer(
        self, batch: Batch, rows: int, group: int, plan: Plan, snapshot: Snapshot
    ) -> Moments:
        work, step, started = self._work, len(plan.features) + 1, monotonic_ns()
        own = _plans.get(plan) or _plans.setdefault(plan, GpuPlan(plan))
        work.count = staging.forecast.compiled(
            work.requests, rows, group, plan.options, own.features, work.members, work.tallies
        )
        places = np.empty((work.count * step, staging.PLACE_COLUMNS), np.int64)
        size_replies = partial(self._size_replies, plan, snapshot, places)
        size_replies(_NO_LIMIT)
        with self._device.streams.use(patience=None) as stream:  # The watchdog sees the step.
            # Only if a reply may be too large is there a second trip, with the true sizes.
            for limit in self._max_reply_bytes, _NO_LIMIT:
                if not work.count:
                    return 0, 0, 0, 0, 0, 0
                trip = RoundTrip(stream, work, plan, own, limit)
                trip.stage(self._device, snapshot, places)
                staged = monotonic_ns()
                trip.run(snapshot.version)
                returned = monotonic_ns()
                finishing.judge.compiled(
                    *(work.requests, work.members, work.count, plan.options, plan.order),
                    *(snapshot.descriptors, trip.segments, work.tallies, limit != _NO_LIMIT),
                )
                size_replies(self._max_reply_bytes)
                if trip.has_outputs:
                    break
            if self._reserve(batch, rows, step, own, stream, trip, places):
                self._drop_failed(step, places)
            self._write(plan, own, snapshot, trip, places)
        ended = monotonic_ns()
        return started, staged, staged, staged + ended - returned, 0, ended

    def _frame(self, plan: Plan, snapshot: Snapshot, max_reply_bytes: int, is_dry: bool) -> None:
        work, template = self._work, plan.template
        frame.compiled(
            *(work.messages, work.requests, work.members, work.count, len(plan.features)),
            *(work.tallies, template.program, template.literals, snapshot.version),
            *(max_reply_bytes, is_dry),
        )

    def _size_replies(self, plan: Plan, snapshot: Snapshot, places: Int64s, limit: int) -> None:
        self._frame(plan, snapshot, limit, is_dry=True)
        self._drop_failed(len(plan.features) + 1, places)

    def _drop_failed(self, step: int, places: Int64s) -> None:
        work = self._work
        work.count = finishing.drop_failed.compiled(
            work.requests, work.members, work.count, step, work.tallies, places
        )

    def _reserve(
        self,
        batch: Batch,
        rows: int,
        step: int,
        own: GpuPlan,
        stream: Stream,
        trip: RoundTrip,
        places: Int64s,
    ) -> int:
        """Lends the transport the stream's buffer, if there is a spare one to take its place."""
        work, streams, buffer = self._work, self._device.streams, trip.pinned
        is_worth_it = buffer is stream.pinned and trip.reply_bytes >= buffer.array.size * _MIN_LENT
        if not is_worth_it or (spare := streams.take_spare()) is None:
            return batch.reserve(rows)
        try:
            finishing.offer_replies.compiled(
                *(work.requests, work.members, work.count, step, own.tensors),
                *(work.tallies, places, buffer.loan),
            )
            return batch.reserve(rows, buffer.loan)
        finally:
            if buffer.loan[0]:  # It stays so until the replies are sent, which is after the step.
                stream.pinned, spare = spare, buffer
            streams.give_spare(spare)

    def _write(
        self, plan: Plan, own: GpuPlan, snapshot: Snapshot, trip: RoundTrip, places: Int64s
    ) -> None:
        work = self._work
        self._frame(plan, snapshot, self._max_reply_bytes, is_dry=False)
        finishing.copy_tensors.compiled(
            *(work.requests, work.members, work.count, own.features, snapshot.descriptors),
            *(own.tensors, work.tallies, places),
        )
        if own.scores is not None:
            finishing.collect_scores.compiled(
                *(work.count, len(plan.features) + 1, places, trip.segments, trip.areas),
                *(trip.pinned.address, work.offsets, work.scores, work.ids),
            )
            own.scores.write(work, work.offsets)
