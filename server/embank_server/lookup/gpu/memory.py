"""Lays out a batch's memory, and lets the host see the records in it.

A reply's size depends on what the GPU finds. So each is laid out as if no id were left out and
every reported one were missing, with room around it for its headers to grow.
"""

from embank_kernels.cpu.entry import EntryPoint, subroutine
from embank_kernels.cpu.records import spanner, zero
from embank_kernels.gpu.coding import CodingJob
from embank_kernels.gpu.gathering import Job
from embank_kernels.gpu.indexing import Fields
from embank_kernels.gpu.pooling import Entry as PoolEntry
from embank_kernels.records import Span
from embank_server.lookup.gpu.records import Feature, GpuPlanRecord, Lane, Move, Segment, Trip
from embank_server.lookup.records import Buffer, Options, OutputKind, PlanRecord, Tally, Work
from embank_server.lookup.rules import size

HEAD_BYTES = 32  # Of a reply's room, before the reply as it is forecast.
_TAIL_BYTES, _COUNT_BYTES = 32, 5  # After it: its counts of missing ids.
_ALIGNMENT = 256
_TRIP_BYTES, FEATURE_BYTES = Trip.dtype.itemsize, Feature.dtype.itemsize
ENTRY_BYTES, JOB_BYTES = PoolEntry.dtype.itemsize, Job.dtype.itemsize
_SEGMENT_BYTES, _MOVE_BYTES = Segment.dtype.itemsize, Move.dtype.itemsize
_features, _segments = spanner(Feature), spanner(Segment)
_FLAG_AT = 8 * Fields(Segment).is_out_of_range
_CODING_BYTES = CodingJob.dtype.itemsize
_moves, _jobs, _coding_jobs = spanner(Move), spanner(Job), spanner(CodingJob)


@subroutine
def on_host(lane: Lane, address: int) -> int:
    """Where the pinned memory has what the GPU has at `address`."""
    return address - lane.device.address + lane.pinned.address


@subroutine
def features_of(lane: Lane) -> Span[Feature]:
    return _features(on_host(lane, lane.trip.areas.features), lane.trip.feature_count)


@subroutine
def segments_of(lane: Lane, seat: int) -> Span[Segment]:
    """The seat after the last has the fallback ids."""
    count = lane.trip.feature_count
    return _segments(on_host(lane, lane.trip.areas.segments) + seat * count * _SEGMENT_BYTES, count)


@subroutine
def flag_of(lane: Lane, seat: int, position: int) -> int:
    """The address of a segment's `is_out_of_range`."""
    number = seat * lane.trip.feature_count + position
    return lane.trip.areas.segments + number * _SEGMENT_BYTES + int(_FLAG_AT)


@subroutine
def moves_of(lane: Lane) -> Span[Move]:
    return _moves(on_host(lane, lane.trip.areas.moves), lane.trip.move_count)


@subroutine
def jobs_of(lane: Lane, own: GpuPlanRecord) -> Span[Job]:
    return _jobs(on_host(lane, lane.trip.areas.jobs), len(own.gathered))


@subroutine
def coding_jobs_of(lane: Lane, own: GpuPlanRecord) -> Span[CodingJob]:
    trip = lane.trip
    return _coding_jobs(on_host(lane, trip.areas.coding_jobs), len(own.coded) * trip.member_count)


@subroutine
def aligned(size_bytes: int) -> int:
    return (size_bytes + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


@subroutine
def bytes_of(buffer: Buffer) -> int:
    return buffer.count * buffer.item_bytes


@subroutine
def slots_of(feature: Options, tally: Tally) -> int:
    if feature.kind == OutputKind.POOLED:
        return 0
    if feature.kind == OutputKind.SCORES:
        return size(tally.ids)
    return size(tally.bags) * feature.padded_length or tally.found.returned


@subroutine
def _take(lane: Lane, size_bytes: int) -> int:
    address = lane.device.address + lane.device_bytes
    lane.device_bytes += aligned(size_bytes)
    return address


@EntryPoint
def lay_out(lane: Lane, work: Work, plan: PlanRecord, own: GpuPlanRecord) -> bool:
    """Starts the trip of the members, whose replies are sized. False if its memory is too small."""
    trip, members, width = lane.trip, work.members[: work.member_count], len(plan.features)
    zero(trip)
    trip.version, trip.feature_count, trip.member_count = work.version, width, len(members)
    trip.has_outputs, buffer_bytes, queries = True, 0, 0
    for request in members:
        trip.has_outputs &= request.tensor_bytes <= work.max_reply_bytes
        trip.id_count += request.ids.count
        trip.bag_count += request.lengths.count
        buffer_bytes += aligned(bytes_of(request.ids)) + aligned(bytes_of(request.lengths))
        buffer_bytes += aligned(bytes_of(request.weights))
        queries += request.queries.count
    for request in members[: len(members) * trip.has_outputs]:
        trip.move_count += len(own.tensors)
        for position, feature in enumerate(plan.features):
            trip.slot_count += slots_of(feature, request.tallies[position])
    areas, ids, bags, slots = trip.areas, trip.id_count + width, trip.bag_count, trip.slot_count

    lane.device_bytes = aligned(_TRIP_BYTES)
    areas.features = _take(lane, width * FEATURE_BYTES)
    areas.pool_entries = _take(lane, len(own.pool_entries) * ENTRY_BYTES)
    areas.jobs = _take(lane, len(own.gathered) * JOB_BYTES)
    areas.coding_jobs = _take(lane, len(own.coded) * len(members) * _CODING_BYTES)
    areas.moves = _take(lane, trip.move_count * _MOVE_BYTES)
    areas.buffers, areas.queries = _take(lane, buffer_bytes), _take(lane, 4 * queries)
    areas.segments = _take(lane, (len(members) + 1) * width * _SEGMENT_BYTES)
    lane.sent_bytes = lane.device_bytes

    if own.query_pitch:
        areas.kept_lengths, areas.slots = _take(lane, 4 * bags), _take(lane, 8 * slots)
        areas.scored_ids, areas.scores = _take(lane, 8 * slots), _take(lane, 4 * slots)
    areas.replies, has_rooms, output_bytes = (
        _take(lane, 0),
        trip.has_outputs and not work.is_bare,
        0,
    )
    for number, request in enumerate(members):
        room_bytes = HEAD_BYTES + request.reply.size_bytes + width * _COUNT_BYTES + _TAIL_BYTES
        seat = lane.seats[request.row]
        seat.number, seat.room.start = number, _take(lane, room_bytes * has_rooms)
        seat.room.end = _take(lane, 0)
        output_bytes += room_bytes * trip.has_outputs
    lane.pinned_bytes, lane.reply_bytes = lane.device_bytes, _take(lane, 0) - areas.replies

    if not own.query_pitch:
        areas.kept_lengths, areas.slots = _take(lane, 4 * bags), _take(lane, 8 * slots)
    areas.addresses, areas.ids = _take(lane, 8 * ids), _take(lane, 8 * ids)
    areas.ranks, areas.missing_ids = _take(lane, 8 * ids), _take(lane, 8 * ids)
    areas.weights, areas.first_slots = _take(lane, 4 * ids), _take(lane, 8 * bags)
    areas.starts, areas.ends = _take(lane, 8 * bags), _take(lane, 8 * bags)
    areas.prepared_queries = _take(lane, 4 * work.samples * own.query_pitch * trip.has_outputs)
    # Each tensor is aligned, and a move reads a word past its end.
    spare_bytes = (len(own.tensors) + 1) * _ALIGNMENT
    areas.uncoded = _take(lane, (4 * output_bytes + spare_bytes) * plan.is_coded)
    areas.outputs = _take(lane, output_bytes * has_rooms + spare_bytes)
    fits_pinned = lane.pinned_bytes <= lane.pinned.size_bytes
    return fits_pinned and lane.device_bytes <= lane.device.size_bytes
