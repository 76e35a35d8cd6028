"""Merges a group's bags from [request][feature] to [feature][request].

The later kernels then stay in one table at a time, which saves page-table walks, and have the ids
of the whole batch to prefetch from.
"""

from embank_kernels.cpu.entry import EntryPoint, subroutine
from embank_kernels.cpu.memory import load_int32
from embank_kernels.records import Span
from embank_server.lookup.raw_memory import copy
from embank_server.lookup.records import Options, PlanRecord, Work
from embank_server.lookup.rules import size


@EntryPoint
def rebatch(work: Work, plan: PlanRecord) -> None:
    """Fills `work.offsets`, `work.ids` and `work.weights`."""
    offsets = work.offsets
    bag = at = offsets[0] = 0
    for position in plan.order:
        is_weighted = plan.features[position].is_weighted
        for request in work.members[: work.member_count]:
            tally = request.tallies[position]
            count, width = size(tally.ids), request.ids.item_bytes
            ids, source = work.ids[at : at + count], request.ids.address + width * tally.ids.start
            if width == 8:
                copy(ids.address, source, 8 * count)
            else:
                for i in range(count):
                    ids[i] = load_int32(source + 4 * i)
            if is_weighted:
                source = request.weights.address + 4 * tally.first_weight
                copy(work.weights[at : at + count].address, source, 4 * count)
            lengths, width = request.lengths.address, request.lengths.item_bytes
            for index in range(tally.bags.start, tally.bags.end):
                at += load_int32(lengths + width * index)  # Checked, so the low half is all.
                bag += 1
                offsets[bag] = at


@subroutine
def bounds_of(work: Work, feature: Options) -> Span[int]:
    """Where each of a feature's bags starts in the batch, and then where the last one ends."""
    first = feature.per_sample_ahead * work.samples + feature.shared_ahead * work.member_count
    bags = work.member_count if feature.is_shared else work.samples
    return work.offsets[first : first + bags + 1]
