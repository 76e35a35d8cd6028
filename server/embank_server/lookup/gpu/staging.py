"""Fills the pinned memory that goes to the GPU. The host copies ids, and does not look them up."""

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.records import zero
from embank_kernels.gpu.indexing import Fields
from embank_kernels.records import Span
from embank_server.engine.devices.cuda.bases import Whereabouts
from embank_server.engine.tables.descriptors import Descriptor
from embank_server.lookup.gpu.memory import (
    ENTRY_BYTES,
    FEATURE_BYTES,
    HEAD_BYTES,
    aligned,
    bytes_of,
    features_of,
    flag_of,
    moves_of,
    on_host,
    segments_of,
    slots_of,
)
from embank_server.lookup.gpu.records import Feature, GpuPlanRecord, Lane, Origin, Tensor
from embank_server.lookup.outputs.overflow import may_overflow
from embank_server.lookup.protobuf.frame import count_of
from embank_server.lookup.raw_memory import copy
from embank_server.lookup.records import Buffer, OutputKind, Part, PlanRecord, Policy, Work
from embank_server.lookup.rules import integer_at, size

_FALLBACK_ID_AT = Fields(Feature).options.fallback_id * 8


@EntryPoint
def stage_features(
    lane: Lane, plan: PlanRecord, tables: Span[Descriptor], bases: Span[Whereabouts]
) -> None:
    for position, feature in enumerate(features_of(lane)):
        zero(feature)
        feature.options = plan.features[position]
        table, described = feature.table, tables[feature.options.table]
        table.base = _find_base(bases, described.base)
        table.rows, table.stride = described.base_rows, described.stride
        table.key_capacity = described.keys.capacity
        table.updates.slots = described.mirror_slots
        table.updates.capacity = described.updates.capacity


@routine
def _find_base(bases: Span[Whereabouts], number: int) -> Whereabouts:
    low, high = 0, len(bases) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if bases[middle].number < number else (low, middle)
    if high < 0 or bases[low].number != number:
        raise AssertionError("a snapshot has a base that the GPU does not know")
    return bases[low]


@routine
def _stage(lane: Lane, buffer: Buffer, address: int) -> int:
    """Returns the address for the next buffer."""
    copy(on_host(lane, address), buffer.address, bytes_of(buffer))
    return address + aligned(bytes_of(buffer))


@EntryPoint
def stage_requests(lane: Lane, work: Work, plan: PlanRecord) -> None:
    """Copies the members' buffers, and fills in the segments."""
    trip, members = lane.trip, work.members[: work.member_count]
    free, queries, first_id = trip.areas.buffers, on_host(lane, trip.areas.queries), 0
    for seat, request in enumerate(members):
        ids = free
        lengths = _stage(lane, request.ids, ids)
        weights = _stage(lane, request.lengths, lengths)
        free = _stage(lane, request.weights, weights)
        copy(queries, request.queries.address, bytes_of(request.queries))
        queries += bytes_of(request.queries)
        for position, segment in enumerate(segments_of(lane, seat)):
            tally = request.tallies[position]
            zero(segment)
            segment.first_id = first_id + tally.ids.start
            segment.ids.address = ids + tally.ids.start * request.ids.item_bytes
            segment.ids.count, segment.ids.item_bytes = size(tally.ids), request.ids.item_bytes
            segment.weights = weights + 4 * tally.first_weight
            segment.lengths.address = lengths + tally.bags.start * request.lengths.item_bytes
            segment.lengths.count = size(tally.bags)
            segment.lengths.item_bytes = request.lengths.item_bytes
        first_id += request.ids.count

    for position, segment in enumerate(segments_of(lane, len(members))):
        zero(segment)
        segment.first_id, segment.ids.item_bytes = trip.id_count, 8
        segment.ids.address = trip.areas.features + position * FEATURE_BYTES + _FALLBACK_ID_AT
        trip.id_count += plan.features[position].missing == Policy.FALLBACK

    bag = slot = 0
    for position in plan.order:
        for seat, request in enumerate(members):
            segment = segments_of(lane, seat)[position]
            segment.first_bag, segment.first_slot = bag, slot
            bag += segment.lengths.count
            slot += slots_of(plan.features[position], request.tallies[position])


@EntryPoint
def stage_outputs(lane: Lane, work: Work, plan: PlanRecord, own: GpuPlanRecord) -> None:
    """Gives each output its place, and fills in the moves from there into the replies."""
    areas, entries = lane.trip.areas, own.pool_entries
    copy(on_host(lane, areas.pool_entries), entries.address, len(entries) * ENTRY_BYTES)
    free, free_uncoded = areas.outputs, areas.uncoded
    for number, tensor in enumerate(own.tensors):
        place, part = lane.bare_tensors[number] if work.is_bare else free, tensor.piece.part
        size_bytes = _stage_moves(lane, work, plan, tensor, number, place)
        if tensor.origin != Origin.OUTPUTS:
            continue
        feature, free = features_of(lane)[tensor.piece.feature], free + aligned(size_bytes)
        feature.outputs[part], kind = place, feature.options.kind
        is_coded = plan.is_coded and (kind == OutputKind.POOLED or kind == OutputKind.RECODED)
        if part == Part.VALUES:
            feature.values = free_uncoded if is_coded else place
            free_uncoded += aligned(4 * size_bytes) * is_coded


@routine
def _stage_moves(
    lane: Lane, work: Work, plan: PlanRecord, tensor: Tensor, number: int, place: int
) -> int:
    """Returns the bytes of all members' parts of the tensor. A bare one is to end up at `place`."""
    trip, piece, total_bytes = lane.trip, tensor.piece, 0
    for seat, request in enumerate(work.members[: work.member_count]):
        move, segment = moves_of(lane)[number * trip.member_count + seat], segments_of(lane, seat)
        move.first_word, move.source, move.target = trip.word_count, place + total_bytes, 0
        size_bytes = count_of(request, piece) * piece.unit_bytes
        total_bytes += size_bytes
        if tensor.origin == Origin.KEPT_LENGTHS:
            move.source = trip.areas.kept_lengths + 4 * segment[piece.feature].first_bag
        elif tensor.origin == Origin.MISSING_IDS:
            move.source = trip.areas.missing_ids + 8 * segment[piece.feature].first_id
        # A dry `frame` has counted the parts back from the reply's end.
        end = lane.seats[request.row].room.start + HEAD_BYTES + request.reply.size_bytes
        target = place if work.is_bare else end + request.tallies[piece.feature].parts[piece.part]
        move.checked_bytes = size_bytes * may_overflow(plan, piece)
        move.flag = flag_of(lane, seat, piece.feature)
        is_needed = target != move.source or move.checked_bytes != 0
        if size_bytes and tensor.origin != Origin.HOST and is_needed:
            move.target = target
            trip.word_count += (target % 8 + size_bytes + 7) // 8
    return total_bytes


@EntryPoint
def sample_ids(lane: Lane, work: Work) -> None:
    """Notes the ids of tables on the host, as long as the hot-row cache wants them."""
    samples, most = lane.samples, min(lane.samples_wanted, len(lane.samples) // 2)
    for position, feature in enumerate(features_of(lane)):
        base = feature.table.base
        for request in work.members[: work.member_count * base.is_on_host]:
            ids = request.tallies[position].ids
            for at in range(ids.start, min(ids.end, ids.start + most - lane.sampled)):
                samples[2 * lane.sampled] = base.number
                samples[2 * lane.sampled + 1] = integer_at(request.ids, at)
                lane.sampled += 1
