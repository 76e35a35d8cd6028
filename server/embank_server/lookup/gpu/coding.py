"""Replies in 8 bits. The kernels write fp32 beside the outputs, and one more launch codes that."""

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.ops.coding import generator_key
from embank_kernels.gpu import coding
from embank_server.lookup.gpu.memory import (
    coding_jobs_of,
    features_of,
    flag_of,
    slots_of,
)
from embank_server.lookup.gpu.records import GpuPlanRecord, Lane
from embank_server.lookup.records import OutputKind, Part, Work
from embank_server.lookup.rules import size

_ROWS = coding.ROWS.value


@EntryPoint
def stage_coding(lane: Lane, work: Work, own: GpuPlanRecord) -> int:
    """Fills in a job for each coded feature of each member, and returns their programs."""
    trip, jobs, programs = lane.trip, coding_jobs_of(lane, own), 0
    for number, coded in enumerate(own.coded):
        first, feature = features_of(lane)[coded.first], features_of(lane)[coded.position].options
        outputs, row = first.outputs, 0
        for seat, request in enumerate(work.members[: work.member_count]):
            job, tally = jobs[number * trip.member_count + seat], request.tallies[coded.position]
            is_pooled = feature.kind == OutputKind.POOLED
            job.first_program, job.dim = programs, feature.dim
            job.rows = size(tally.bags) if is_pooled else slots_of(feature, tally)
            job.pitch = first.options.row_bytes[Part.VALUES]
            job.scale_pitch = first.options.row_bytes[Part.SCALES] // 4
            at, scale_at = (
                row * job.pitch + coded.column,
                row * job.scale_pitch + coded.scale_column,
            )
            job.values, job.codes = first.values + 4 * at, outputs[Part.VALUES] + at
            job.scales = outputs[Part.SCALES] + 4 * scale_at
            job.biases = outputs[Part.BIASES] + 4 * scale_at if outputs[Part.BIASES] else 0
            job.is_stochastic, job.key = request.has_seed, generator_key(request.seed)
            job.flag = flag_of(lane, seat, coded.position)
            row, programs = row + job.rows, programs + (job.rows + _ROWS - 1) // _ROWS
    return programs
