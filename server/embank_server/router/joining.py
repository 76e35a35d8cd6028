"""The shards' replies, joined into the very bytes that one server would send.

Each is read by the plan of its own features, and the whole is framed by the plan of them all. Each
tensor is copied once, straight to its place.
"""

from collections.abc import Iterator, Sequence
from typing import cast

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.records import Record, Span
from embank_server.lookup.plan import Plan
from embank_server.lookup.protobuf.frame import count_of, frame, unframe, write_times
from embank_server.lookup.protobuf.template import Gap
from embank_server.lookup.raw_memory import copy
from embank_server.lookup.records import Part, Piece, PlanRecord, Request, Tally
from embank_server.router.fan_out import Answer
from embank_server.router.route import Route
from embank_server.transport.inbox import address_of, new_bytes


class _Copy(Record):
    """Neighbouring columns of one shard's tensor, and where they go in each row of the whole."""

    target: Piece
    target_offset: int
    source_feature: int  # The position in the whole schema of the one whose tally has the tensor.
    source_unit_bytes: int
    source_offset: int
    size_bytes: int


class _Join(Record):
    shard: Request  # As the shard in hand has answered it.
    sources: Span[Tally]  # By the whole schema, what the shards' replies have. Then room for one's.
    copies: Span[_Copy]
    version: int


class Joiner:
    """Joins the replies of one route's shards. May be used from any thread."""

    def __init__(self, route: Route) -> None:
        self.route, whole = route, route.plan
        self._parts: list[tuple[Plan, Span[int]]] = []
        for part in route.parts if len(route.parts) > 1 else ():
            plan = Plan(
                [whole.schema[at] for at in part.features], route.catalog, whole.value_dtype
            )
            self._parts.append((plan, Span.of(int, part.features)))
        self._copies = Span.of(_Copy, _copies(whole, self._parts) if self._parts else [])

    def join(self, answers: Sequence[Answer], request: Request, tag: int | None) -> bytes | None:
        """The whole message for the caller. `answers` are in the order of the route's parts.

        None if one has another form, as when a table has been replaced since it was listed.
        """
        join, whole = _Join(), self.route.plan
        join.sources, join.copies = Span.empty(Tally, 2 * len(whole.schema)), self._copies
        join.version, reply = answers[0].version, join.shard.reply
        for answer, (plan, positions) in zip(answers, self._parts, strict=True):
            reply.address, reply.size_bytes = answer.address, len(answer.reply)
            if not _read(join, request, plan, positions):
                return None
        request.is_tagged, request.tag = tag is not None, tag or 0
        request.erased_at = answers[0].erased_at
        frame(request, whole, join.version, True)
        message = new_bytes(None, request.reply.size_bytes)
        request.reply.address = address_of(message)
        _write(join, request, whole)
        return cast(bytes, message)


def _columns(gap: Gap) -> Iterator[tuple[int, int, int]]:
    """The position, the offset and the bytes of each feature in a row."""
    offset = 0
    for feature, size_bytes in gap.columns or [(gap.feature, gap.unit_bytes)]:
        yield feature, offset, size_bytes
        offset += size_bytes


def _copies(whole: Plan, parts: Sequence[tuple[Plan, Span[int]]]) -> list[_Copy]:
    found: dict[tuple[int, Part], tuple[int, int, int]] = {}
    for plan, positions in parts:
        for gap in plan.gaps:
            for feature, offset, _ in _columns(gap):
                found[positions[feature], gap.part] = positions[gap.feature], gap.unit_bytes, offset
    copies: list[_Copy] = []
    for gap in whole.gaps:
        for feature, offset, size_bytes in _columns(gap):
            holder, unit_bytes, source_offset = found[feature, gap.part]
            if offset and copies[-1].source_feature == holder:
                copies[-1].size_bytes += size_bytes
                continue
            source = {"source_feature": holder, "source_unit_bytes": unit_bytes}
            where = {"source_offset": source_offset, "target_offset": offset}
            copies.append(_Copy(target=gap.piece(), size_bytes=size_bytes, **source, **where))
    return copies


@EntryPoint
def _read(join: _Join, request: Request, plan: PlanRecord, positions: Span[int]) -> bool:
    shard, room = join.shard, join.sources[len(request.tallies) :]
    shard.batch_size, shard.wants_times = request.batch_size, request.wants_times
    shard.tallies = room[: len(positions)]
    if not unframe(shard, plan):
        return False
    for number, position in enumerate(positions):
        join.sources[position] = room[number]
        request.tallies[position].found = room[number].found
    # Shards work side by side, so the longest time of each stage is the one that counts.
    seconds, own = request.seconds, shard.seconds
    seconds.decode, seconds.queue = max(seconds.decode, own.decode), max(seconds.queue, own.queue)
    seconds.resolve = max(seconds.resolve, own.resolve)
    seconds.lookup = max(seconds.lookup, own.lookup)
    return True


@EntryPoint
def _write(join: _Join, request: Request, plan: PlanRecord) -> None:
    frame(request, plan, join.version, is_dry=False)
    if request.wants_times:
        write_times(request)
    for each in join.copies:
        gap, rows, size_bytes = each.target, count_of(request, each.target), each.size_bytes
        target = request.tallies[gap.feature].parts[gap.part] + each.target_offset
        source = join.sources[each.source_feature].parts[gap.part] + each.source_offset
        if size_bytes == gap.unit_bytes == each.source_unit_bytes:
            rows, size_bytes = 1, rows * size_bytes
        for row in range(rows):
            copy(target + row * gap.unit_bytes, source + row * each.source_unit_bytes, size_bytes)
