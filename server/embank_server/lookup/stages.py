"""The part of the step that differs by device: from a group's requests to their replies."""

from typing import ClassVar, Protocol

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.ops.coding import Coder, Sink, make_room
from embank_kernels.records import Span
from embank_server.engine.devices.device import Device
from embank_server.engine.tables.descriptors import Descriptor
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.lookup.admit import drop_failed, enlist
from embank_server.lookup.checks import judge
from embank_server.lookup.counting import Histograms, count_answers
from embank_server.lookup.outputs.missing import list_missing_ids
from embank_server.lookup.outputs.overflow import refuse_overflows
from embank_server.lookup.outputs.pooled import pool
from embank_server.lookup.outputs.scores import score
from embank_server.lookup.outputs.sequences import gather
from embank_server.lookup.plan import Plan
from embank_server.lookup.protobuf.frame import frame_replies, size_replies
from embank_server.lookup.raw_memory import now_ns
from embank_server.lookup.rebatch import rebatch
from embank_server.lookup.records import OutputKind, PlanRecord, Turn, Work
from embank_server.lookup.resolve import resolve
from embank_server.transport.interface import Batch


class Stages(Protocol):
    """Belongs to one step. Every compiled call gives up the GIL and must win it back, so `answer`
    makes two: one before the transport reserves the replies, and one after."""

    turn: ClassVar[Turn]

    def __init__(self, device: Device, work: Work, histograms: Histograms) -> None: ...

    def answer(self, batch: Batch, plan: Plan, snapshot: Snapshot) -> None:
        """Answers the good requests of `work.group`, from `enlist` to `count_answers`."""


class CpuStages:
    # A turn takes a few milliseconds at most, so that the sockets are served in between and its
    # replies are still in the cache when they are written.
    turn: ClassVar = Turn(
        work_bytes=8 << 20, entries=1 << 18, reply_bytes=8 << 20, message_bytes=1 << 20
    )

    def __init__(self, device: Device, work: Work, histograms: Histograms) -> None:
        self._work, self._histograms = work, histograms
        self._coder = work.coder = Coder(sinks=Span.zeros(Sink, len(work.members)))
        self._coded_dim = 0  # The coder has room for rows this wide.

    def answer(self, batch: Batch, plan: Plan, snapshot: Snapshot) -> None:
        work, tables = self._work, snapshot.descriptors
        if plan.is_coded and plan.widest_dim > self._coded_dim:
            make_room(self._coder, plan.widest_dim)
            self._coded_dim = plan.widest_dim
        while _find_rows.compiled(work, plan, tables):
            if not batch.reserve(work.request_count):
                _write_replies.compiled(work, plan, tables, self._histograms)
                return


@EntryPoint
def _find_rows(work: Work, plan: PlanRecord, tables: Span[Descriptor]) -> bool:
    """False if no member is left. Requests seldom fail, so the others then simply start over."""
    enlist(work, plan)
    while work.member_count:
        rebatch(work, plan)
        work.moments.rebatched = now_ns()
        resolve(work, plan, tables)
        judge(work, plan, tables)
        work.moments.resolved = now_ns()
        size_replies(work, plan)
        if not drop_failed(work):
            return True
    return False


@EntryPoint
def _write_replies(
    work: Work, plan: PlanRecord, tables: Span[Descriptor], histograms: Histograms
) -> None:
    if not work.is_bare:
        frame_replies(work, plan)
    work.moments.framed, work.moments.pad_ns, work.past_fp16 = now_ns(), 0, 0
    pool(work, plan)  # First, as it may give the scores their queries.
    for position, feature in enumerate(plan.features):
        if feature.kind == OutputKind.SCORES:
            score(work, plan)
        elif feature.kind != OutputKind.POOLED:
            gather(work, feature, position, tables[feature.table])
        if feature.reports_missing:
            list_missing_ids(work, position)
    if plan.is_coded:
        drop_failed(work)
    if plan.is_fp16 and work.past_fp16:
        refuse_overflows(work, plan)
    if work.member_count:
        count_answers(work, plan, histograms)
