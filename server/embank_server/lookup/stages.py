"""The part of the step that differs by device: from a group's requests to their replies."""

from time import monotonic_ns
from typing import ClassVar, NamedTuple, Protocol

from embank_server.engine.devices.device import Device
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.limits import Limits
from embank_server.lookup.plan import Plan
from embank_server.lookup.protobuf.frame import frame
from embank_server.lookup.rebatch import rebatch
from embank_server.lookup.resolve import resolve
from embank_server.lookup.workspace import Workspace
from embank_server.transport.interface import Batch

# When a group was started, rebatched, resolved and framed, how long it padded, and when it ended.
Moments = tuple[int, int, int, int, int, int]


class Turn(NamedTuple):
    """The limits of one turn of the step. A request that is alone may exceed them."""

    work_bytes: int  # Those that the kernels touch.
    entries: int  # Ids, bags and features.
    reply_bytes: int
    message_bytes: int


class Stages(Protocol):
    turn: ClassVar[Turn]

    def __init__(self, device: Device, work: Workspace, limits: Limits) -> None: ...

    def answer(
        self, batch: Batch, rows: int, group: int, plan: Plan, snapshot: Snapshot
    ) -> Moments:
        """Answers the good requests of one group, and leaves them as the workspace's members."""


def stages_for(device: Device) -> type[Stages]:
    """Imports torch only for a GPU."""
    if device.name == "cpu":
        return CpuStages
    from embank_server.lookup.gpu.stages import GpuStages

    return GpuStages


class CpuStages:
    # A turn takes a few milliseconds at most, so that the sockets are served in between and its
    # replies are still in the cache when they are written.
    turn: ClassVar = Turn(
        work_bytes=8 << 20, entries=1 << 18, reply_bytes=8 << 20, message_bytes=1 << 20
    )

    def __init__(self, device: Device, work: Workspace, limits: Limits) -> None:
        self._work, self._max_reply_bytes = work, limits.max_reply_bytes

    def answer(
        self, batch: Batch, rows: int, group: int, plan: Plan, snapshot: Snapshot
    ) -> Moments:
        work, template, version = self._work, plan.template, snapshot.version
        messages, requests, members = work.messages, work.requests, work.members
        tallies, schema = work.tallies, (plan.options, plan.order)
        started, is_first = monotonic_ns(), True
        while True:  # Requests seldom fail, so the others then simply start over.
            count, work.samples = rebatch.compiled(
                *(requests, rows, group, *schema, members, tallies),
                *(work.ids, work.weights, work.offsets),
            )
            work.count = count
            if not count:
                return 0, 0, 0, 0, 0, 0
            rebatched = monotonic_ns()
            failed = resolve.compiled(
                *(requests, members, count, *schema, snapshot.descriptors, version, tallies),
                *(work.ids, work.missing_ids, work.addresses, work.weights, work.offsets, is_first),
            )
            resolved = monotonic_ns()
            replies = (
                *(messages, requests, members, count, len(plan.features), tallies),
                *(template.program, template.literals, version, self._max_reply_bytes),
            )
            if not failed + frame.compiled(*replies, True) + batch.reserve(rows):
                break
            is_first = False
        frame.compiled(*replies, False)
        framed, work.pad_ns = monotonic_ns(), 0
        for output in plan.outputs:
            output.launch(work, snapshot.descriptors)
        return started, rebatched, resolved, framed, work.pad_ns, monotonic_ns()
