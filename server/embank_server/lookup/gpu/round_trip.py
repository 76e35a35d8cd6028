"""The commands of a batch's round trip: one copy in, the launches, one copy out and one wait."""

from embank_kernels.cpu.entry import EntryPoint, subroutine
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.records import spanner, viewer
from embank_kernels.gpu import coding, gathering, pooling, scoring
from embank_kernels.gpu.launching.commands import (
    COPY_WORDS,
    WAIT_WORDS,
    Binary,
    Kind,
    copy_at,
    launch_at,
    run_commands,
    wait_at,
)
from embank_server.lookup.gpu import kernels
from embank_server.lookup.gpu.coding import stage_coding
from embank_server.lookup.gpu.memory import (
    ENTRY_BYTES,
    JOB_BYTES,
    features_of,
    jobs_of,
    on_host,
    segments_of,
    slots_of,
)
from embank_server.lookup.gpu.records import GpuPlanRecord, Lane, Trip
from embank_server.lookup.raw_memory import clear
from embank_server.lookup.records import Part, PlanRecord, Work
from embank_server.lookup.rules import size

_trips = spanner(Trip)
_IDS, _SLOTS, _WORDS = kernels.IDS.value, kernels.SLOTS.value, kernels.WORDS.value
_POOLED_WORDS, _SCORED_ROWS = pooling.THREADS.value, scoring.ROWS.value

_find, _rebatch = viewer(kernels.find.command), viewer(kernels.rebatch.command)
_pad, _move = viewer(kernels.pad.command), viewer(kernels.move.command)
_pool, _code = viewer(pooling.pool_sums.command), viewer(coding.code_rows.command)
_gather_values = viewer(gathering.gather_values.command)
_gather_stored = viewer(gathering.gather_stored.command)
_prepare, _score = viewer(scoring.prepare_queries.command), viewer(scoring.score_rows.command)
assert pooling.pool_maxima.command.dtype == pooling.pool_sums.command.dtype


@EntryPoint
def make_trip(lane: Lane, work: Work, plan: PlanRecord, own: GpuPlanRecord) -> int:
    """Returns the driver's status. If that is 0, the findings and replies are in pinned memory."""
    trip, areas, start = lane.trip, lane.trip.areas, lane.device.address
    _trips(lane.pinned.address, 1)[0] = trip
    lane.command_words = 0
    _copy(lane, start, lane.pinned.address, lane.sent_bytes)
    _find(_launch(lane, own.find, _programs(trip.id_count, _IDS))).trip = start
    _rebatch(_launch(lane, own.rebatch, trip.member_count * trip.feature_count)).trip = start
    if trip.has_outputs:
        _add_poolings(lane, work, own)
        _add_pad(lane, own, areas.addresses, areas.slots)
        _add_gatherings(lane, work, plan, own)
        if own.query_pitch and trip.slot_count:
            _add_scores(lane, work, plan, own)
        if len(own.coded):
            _add_coding(lane, work, own)
        _move(_launch(lane, own.move, _programs(trip.word_count, _WORDS))).trip = start
    received_bytes = start + lane.pinned_bytes - areas.segments
    _copy(lane, on_host(lane, areas.segments), areas.segments, received_bytes)
    wait = wait_at(_add(lane, WAIT_WORDS))
    wait.kind = Kind.SPIN if lane.pinned_bytes < lane.spin_bytes else Kind.SLEEP
    wait.words, wait.event = WAIT_WORDS, lane.event
    first = lane.commands.address
    return run_commands(lane.driver, first, first + 8 * lane.command_words, lane.stream)


@subroutine
def _programs(count: int, each: int) -> int:
    return (count + each - 1) // each


@subroutine
def _add(lane: Lane, words: int) -> int:
    """The address of a new command, all zeros."""
    address = lane.commands[lane.command_words : lane.command_words + words].address
    lane.command_words += words
    clear(address, 8 * words)
    return address


@routine
def _copy(lane: Lane, target: int, source: int, size_bytes: int) -> None:
    command = copy_at(_add(lane, COPY_WORDS))
    command.kind, command.words = Kind.COPY, COPY_WORDS
    command.target, command.source, command.size_bytes = target, source, size_bytes


@routine
def _launch(lane: Lane, binary: Binary, programs: int) -> int:
    """The address of a new launch, whose parameters are still to be set."""
    address = _add(lane, binary.words)
    launch = launch_at(address)
    launch.binary, launch.programs = binary, programs
    return address


@routine
def _add_poolings(lane: Lane, work: Work, own: GpuPlanRecord) -> None:
    areas = lane.trip.areas
    for each in own.poolings:
        feature, first_bag = (
            features_of(lane)[each.first],
            segments_of(lane, 0)[each.first].first_bag,
        )
        batch = work.member_count if feature.options.is_shared else work.samples
        programs = _programs(batch * each.most_words, _POOLED_WORDS)
        pool = _pool(_launch(lane, each.binary, size(each.entries) * programs))
        pool.addresses, pool.weights = areas.addresses, areas.weights
        pool.starts, pool.ends = areas.starts + 8 * first_bag, areas.ends + 8 * first_bag
        pool.entries = areas.pool_entries + each.entries.start * ENTRY_BYTES
        pool.programs_per_feature, pool.batch = programs, batch
        pool.out, pool.total_dim = feature.values, each.total_dim
        pool.value_format = each.value_format


@routine
def _add_pad(lane: Lane, own: GpuPlanRecord, values: int, slots: int) -> None:
    pad = _pad(_launch(lane, own.pad, _programs(lane.trip.slot_count, _SLOTS)))
    pad.trip, pad.values, pad.slots = lane.device.address, values, slots


@routine
def _add_gatherings(lane: Lane, work: Work, plan: PlanRecord, own: GpuPlanRecord) -> None:
    areas = lane.trip.areas
    for each in own.gatherings:
        programs = 0
        for number in range(each.features.start, each.features.end):
            gathered, job = own.gathered[number], jobs_of(lane, own)[number]
            position, outputs = gathered.position, features_of(lane)[gathered.position].outputs
            job.first_program, job.count, job.width = programs, 0, gathered.width
            job.addresses = areas.slots + 8 * segments_of(lane, 0)[position].first_slot
            job.out = features_of(lane)[position].values
            job.scales, job.biases = outputs[Part.SCALES], outputs[Part.BIASES]
            for request in work.members[: work.member_count]:
                job.count += slots_of(plan.features[position], request.tallies[position])
            programs += _programs(job.count * gathered.row_words, gathered.program_words)
        jobs, at = (
            areas.jobs + each.features.start * JOB_BYTES,
            _launch(lane, each.binary, programs),
        )
        if each.keeps_codes:
            codes = _gather_stored(at)
            codes.jobs, codes.job_count = jobs, size(each.features)
        else:
            values = _gather_values(at)
            values.jobs, values.job_count, values.value_format = (
                jobs,
                size(each.features),
                each.value_format,
            )


@routine
def _add_coding(lane: Lane, work: Work, own: GpuPlanRecord) -> None:
    code, limits = _code(_launch(lane, own.code, stage_coding(lane, work, own))), own.limits
    code.jobs, code.job_count = lane.trip.areas.coding_jobs, len(own.coded) * work.member_count
    code.largest, code.fraction_bits = limits.largest, limits.fraction_bits
    code.lowest_power = limits.lowest_power


@routine
def _add_scores(lane: Lane, work: Work, plan: PlanRecord, own: GpuPlanRecord) -> None:
    trip, areas, feature = lane.trip, lane.trip.areas, plan.features[0]
    _add_pad(lane, own, areas.ids, areas.scored_ids)
    prepare = _prepare(_launch(lane, own.prepare_queries, work.samples))
    prepare.queries = areas.queries if plan.query_dim else features_of(lane)[1].values
    prepare.dim, prepare.metric = feature.dim, feature.metric
    prepare.out, prepare.pitch = areas.prepared_queries, own.query_pitch
    score = _score(_launch(lane, own.score, _programs(trip.slot_count, _SCORED_ROWS)))
    score.addresses, score.count = areas.slots, trip.slot_count
    score.offsets, score.bags = (
        areas.first_slots + 8 * segments_of(lane, 0)[0].first_bag,
        work.samples,
    )
    score.queries, score.pitch = areas.prepared_queries, own.query_pitch
    score.dim, score.metric, score.out = feature.dim, feature.metric, areas.scores
