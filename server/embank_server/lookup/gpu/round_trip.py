"""One batch's round trip to the GPU. Its launches depend only on formats and kinds of output."""

from typing import Any

import numpy as np
import torch

from embank_kernels import gpu
from embank_kernels.gpu import gathering
from embank_kernels.gpu.jit import programs_for
from embank_server.engine.devices.cuda.device import CudaDevice
from embank_server.engine.devices.cuda.streams import Stream, typed
from embank_server.engine.devices.device import Int64s
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.lookup.gpu import columns as cs
from embank_server.lookup.gpu import kernels, staging
from embank_server.lookup.gpu.plan import GpuPlan
from embank_server.lookup.outputs.scores import Scores
from embank_server.lookup.plan import Plan
from embank_server.lookup.workspace import Workspace

_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)


class RoundTrip:
    """Stages one batch, copies it in, launches its kernels and copies the replies out.

    Making one lays out the members' replies, which a dry `frame` has sized. If one may be over
    `max_reply_bytes`, the trip has no outputs, and only finds their true sizes.
    """

    def __init__(
        self, stream: Stream, work: Workspace, plan: Plan, own: GpuPlan, max_reply_bytes: int
    ) -> None:
        self._stream, self._work, self._plan, self._own = stream, work, plan, own
        self._members = work.requests, work.members, work.count
        self.areas = np.empty(cs.AREAS + 1, np.int64)
        work.samples, self._bags, self._slots, self.has_outputs = staging.measure.compiled(
            *(*self._members, own.features, work.tallies, len(own.tensors)),
            *(plan.has_scores, max_reply_bytes, self.areas),
        )
        self._offsets: list[int] = self.areas.tolist()
        self.pinned, self._memory = stream.buffers(self._offsets[cs.REPLIES + 1], self._offsets[-1])
        self._sides = self.pinned.address, self._memory.data_ptr()
        self._at = [self._sides[1] + offset for offset in self._offsets]
        width = len(plan.features)
        self.segments = self._table(cs.SEGMENTS, (work.count + 1) * width, cs.SEGMENT_COLUMNS)

    @property
    def reply_bytes(self) -> int:
        return self._offsets[cs.REPLIES + 1] - self._offsets[cs.REPLIES]

    def stage(self, device: CudaDevice, snapshot: Snapshot, places: Int64s) -> None:
        work, own, areas, segments = self._work, self._own, self.areas, self.segments
        self._directory = device.bases.directory  # It keeps the tables' memory until the end.
        features = self._table(cs.FEATURES, *own.features.shape)
        reads_host = staging.describe_features.compiled(
            own.features, snapshot.descriptors, self._directory.columns, features
        )
        self._ids = staging.stage_requests.compiled(
            *self._members, features, self._plan.order, work.tallies, areas, *self._sides, segments
        )
        if reads_host and (wanted := device.hot_rows.wanted) > 0:
            sample = np.empty((min(wanted, self._ids), 2), np.int64)
            to_host = self._sides[0] - self._sides[1]
            taken = staging.sample_ids.compiled(features, segments, to_host, sample)
            device.hot_rows.add_sample(sample[:taken].copy())
        if not self.has_outputs:
            return
        self._outputs = np.zeros((len(features), staging.PARTS), np.int64)
        moves = self._table(cs.MOVES, work.count * len(own.tensors), cs.MOVE_COLUMNS)
        self._moves, self._words = staging.stage_replies.compiled(
            *(*self._members, own.tensors, work.tallies, segments, areas, *self._sides),
            *(places, self._outputs, moves),
        )
        if own.launches:
            self._programs = np.zeros(len(own.launches), np.int64)
            jobs = self._table(cs.JOBS, len(own.gathers), gathering.JOB_COLUMNS)
            staging.stage_gathers.compiled(
                *(own.gathers, work.count, features, work.tallies, segments, self._outputs),
                *(self._at[cs.SLOTS], self._sides[1], jobs, self._programs),
            )

    def run(self, version: int) -> None:
        """Returns when the reports and the replies are in pinned memory."""
        stream, pinned, memory, at = self._stream, self.pinned.tensor, self._memory, self._at
        sent = slice(self._offsets[cs.SEGMENTS + 1])
        received = slice(self._offsets[cs.SEGMENTS], self._offsets[cs.REPLIES + 1])
        width = len(self._plan.features)
        batch = at[cs.FEATURES], width, at[cs.SEGMENTS], self._work.count * width

        stream.copy(memory[sent], pinned[sent])
        programs = programs_for(self._ids, kernels.IDS.value)
        kernels.find(programs, *batch, self._ids, version, *at[cs.ADDRESSES : cs.FACTORS + 1])
        kernels.rebatch(batch[-1], *batch, *at[cs.ADDRESSES : cs.KEPT_LENGTHS + 1])
        if self.has_outputs:
            self._pool()
            self._pad(cs.ADDRESSES, cs.SLOTS)
            self._gather()
            if self._own.scores is not None:
                self._score(self._own.scores)
            programs = programs_for(self._words, kernels.WORDS.value)
            kernels.move(programs, at[cs.MOVES], self._moves, self._words)
        stream.copy(pinned[received], memory[received])
        stream.wait()

    def _pool(self) -> None:
        memory, offsets = self._memory, self._offsets
        for output in self._own.pooled:
            first, bags = output.source.bags(self._work)
            start = self._outputs.item(output.source.position, 0)
            gpu.pool(
                memory[offsets[cs.ADDRESSES] :],
                memory[offsets[cs.STARTS] + 8 * first :],
                memory[offsets[cs.FACTORS] :],
                output.layout,
                typed(memory, start, (bags, output.layout.total_dim), self._plan.dtype),
                ends=memory[offsets[cs.ENDS] + 8 * first :],
            )

    def _pad(self, values: int, slots: int) -> None:
        if self._slots:
            at, programs = self._at, programs_for(self._slots, kernels.SLOTS.value)
            bags = at[cs.STARTS], at[cs.FIRST_SLOTS], at[cs.KEPT_LENGTHS], self._bags
            kernels.pad(programs, *bags, at[values], at[slots], self._slots)

    def _gather(self) -> None:
        for number, (format, dtype, first_job, jobs) in enumerate(self._own.launches):
            table = self._memory[self._offsets[cs.JOBS] + 8 * gathering.JOB_COLUMNS * first_job :]
            gathering.gather_jobs(table, jobs, self._programs.item(number), format, dtype)

    def _score(self, output: Scores) -> None:
        feature, (_, format, dim) = output.source[:2]
        first, bags = output.source.bags(self._work)
        is_pooled = len(self._plan.features) > 1
        queries = self._outputs.item(1, 0) if is_pooled else self._offsets[cs.QUERIES]
        if self._slots:
            self._pad(cs.WIDE_IDS, cs.SCORED_IDS)
            gpu.score(
                self._view(cs.SLOTS, 0, self._slots, _INT64),
                self._view(cs.FIRST_SLOTS, first, bags, _INT64),
                typed(self._memory, queries, (bags, dim), _FLOAT32),
                format,
                feature.metric or "dot",
                self._view(cs.SCORES, 0, self._slots, _FLOAT32),
            )
        lengths = self._view(cs.KEPT_LENGTHS, first, bags, np.dtype(np.int32))
        self._view(cs.SCORED_LENGTHS, 0, bags, np.dtype(np.int32)).copy_(lengths)

    def _table(self, area: int, rows: int, columns: int) -> Int64s:
        return np.ndarray((rows, columns), _INT64, self.pinned.array, self._offsets[area])

    def _view(self, area: int, first: int, count: int, dtype: np.dtype[Any]) -> torch.Tensor:
        return typed(self._memory, self._offsets[area] + first * dtype.itemsize, (count,), dtype)
