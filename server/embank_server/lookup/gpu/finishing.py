"""The host's work when a batch is back from the GPU: its findings, counters and replies."""

from embank_kernels.cpu.entry import EntryPoint, subroutine
from embank_kernels.cpu.memory import load_int32
from embank_kernels.records import Span
from embank_server.engine.tables.descriptors import Counter, Descriptor, add_to_counter
from embank_server.lookup.gpu.memory import moves_of, on_host, segments_of
from embank_server.lookup.gpu.records import GpuPlanRecord, Lane
from embank_server.lookup.outputs.scores import write_scores
from embank_server.lookup.outputs.sequences import count_padding
from embank_server.lookup.protobuf.frame import count_of
from embank_server.lookup.raw_memory import copy
from embank_server.lookup.records import PlanRecord, Request, State, Work
from embank_server.lookup.rules import size


@EntryPoint
def take_findings(lane: Lane, work: Work, plan: PlanRecord, tables: Span[Descriptor]) -> None:
    """Leaves the tallies as `resolve` does on the CPU, and counts the cache's hits."""
    for position, feature in enumerate(plan.features):
        hits = misses = 0
        for seat, request in enumerate(work.members[: work.member_count]):
            segment = segments_of(lane, seat)[position]
            request.tallies[position].found = segment.found
            hits, misses = hits + segment.cache_hits, misses + segment.cache_misses
        if not work.is_counted:
            add_to_counter(tables[feature.table], Counter.CACHE_HITS, hits)
            add_to_counter(tables[feature.table], Counter.CACHE_MISSES, misses)


@EntryPoint
def refuse_out_of_range(lane: Lane, work: Work, plan: PlanRecord, own: GpuPlanRecord) -> None:
    """Fails the members that have a value which the reply's dtype cannot hold."""
    for seat, request in enumerate(work.members[: work.member_count]):
        segments = segments_of(lane, seat)
        for coded in own.coded:
            if request.state == State.OK and segments[coded.position].is_out_of_range:
                request.state, request.fault.feature = State.NO_CODE, coded.position
        for segment in segments[: len(segments) * plan.is_fp16]:
            if request.state == State.OK and segment.is_out_of_range:
                request.state = State.PAST_FP16


@subroutine
def _arrived_at(lane: Lane, request: Request, tensor: int) -> int:
    """The host's address of one of a member's tensors, or 0 if the GPU has not written it."""
    target = moves_of(lane)[tensor * lane.trip.member_count + lane.seats[request.row].number].target
    return on_host(lane, target) if target else 0


@EntryPoint
def offer_replies(lane: Lane, work: Work, own: GpuPlanRecord) -> None:
    """Fills in the loan: each reply whose tensors lie as its final, dry `frame` wants them."""
    for row in range(work.request_count):
        lane.loan[1 + row] = 0
    for request in work.members[: work.member_count]:
        end, fits = 0, True
        for number, tensor in enumerate(own.tensors):
            piece, address = tensor.piece, _arrived_at(lane, request, number)
            if count_of(request, piece) * piece.unit_bytes:
                own_end = address - request.tallies[piece.feature].parts[piece.part]
                fits &= address != 0 and (end == 0 or end == own_end)
                end = own_end
        start, room = end - request.reply.size_bytes, lane.seats[request.row].room
        if fits and on_host(lane, room.start) <= start and end <= on_host(lane, room.end):
            lane.loan[1 + request.row] = start


@EntryPoint
def copy_tensors(lane: Lane, work: Work, own: GpuPlanRecord) -> None:
    """Fills the framed replies that are not sent from where they arrived."""
    for request in work.members[: work.member_count]:
        for number, tensor in enumerate(own.tensors):
            piece, source = tensor.piece, _arrived_at(lane, request, number)
            target = request.tallies[piece.feature].parts[piece.part]
            if source and source != target:
                copy(target, source, count_of(request, piece) * piece.unit_bytes)


@EntryPoint
def count_slots(work: Work, plan: PlanRecord, tables: Span[Descriptor]) -> None:
    for position, feature in enumerate(plan.features):
        if feature.padded_length:
            bags = filled = 0
            for request in work.members[: work.member_count]:
                bags += size(request.tallies[position].bags)
                filled += request.tallies[position].found.returned
            count_padding(tables[feature.table], bags * feature.padded_length, filled)


@EntryPoint
def collect_scores(lane: Lane, work: Work, plan: PlanRecord) -> None:
    """Puts the members' candidates end to end, as the CPU has them, and writes their scores."""
    areas, bounds = lane.trip.areas, work.offsets
    bag = at = bounds[0] = 0
    for request in work.members[: work.member_count]:
        segment = segments_of(lane, lane.seats[request.row].number)[0]
        first, kept = segment.first_slot, segment.kept
        copy(work.scores[at : at + kept].address, on_host(lane, areas.scores) + 4 * first, 4 * kept)
        copy(work.ids[at:].address, on_host(lane, areas.scored_ids) + 8 * first, 8 * kept)
        copy(work.addresses[at:].address, on_host(lane, areas.slots) + 8 * first, 8 * kept)
        for own in range(segment.first_bag, segment.first_bag + segment.lengths.count):
            at, bag = at + load_int32(on_host(lane, areas.kept_lengths) + 4 * own), bag + 1
            bounds[bag] = at
    write_scores(work, plan.features[0], bounds[: bag + 1])
