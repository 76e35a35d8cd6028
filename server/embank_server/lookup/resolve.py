"""Turns a batch's ids into row addresses, and applies `padding_id`, `missing` and `max_length`.

No address that has not passed through here reaches a kernel.
"""

from embank_kernels.backend import ZERO_ROW
from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.records import stack_ints, zero
from embank_kernels.records import Span
from embank_server.engine.tables.addressing import find_addresses
from embank_server.engine.tables.descriptors import MISSING, Descriptor
from embank_server.lookup.records import Options, Padding, PlanRecord, Policy, Tally, Work
from embank_server.lookup.rules import (
    LEFT_OUT,
    is_erased,
    is_padding,
    kept_length,
    returned_length,
    size,
    stand_in,
)


@EntryPoint
def resolve(work: Work, plan: PlanRecord, tables: Span[Descriptor]) -> None:
    """Fills `work.addresses` and the members' findings, and closes the gaps that dropped ids leave
    in `ids`, `weights` and `offsets`. The addresses are of no use if a member then fails."""
    members, offsets, scratch = work.members[: work.member_count], work.offsets, stack_ints()
    bag = source = kept = listed = 0  # Ids move down from `source` to `kept`.
    for position in plan.order:
        feature = plan.features[position]
        table, fallback, end = tables[feature.table], ZERO_ROW, source
        if feature.missing == Policy.FALLBACK:
            scratch[0] = feature.fallback_id
            find_addresses(table, work.version, scratch[0:1], scratch[1:2])
            fallback = scratch[1]
        for request in members:
            end += size(request.tallies[position].ids)
        ids, addresses = work.ids[source:end], work.addresses[source:end]
        needs_stand_ins = find_addresses(table, work.version, ids, addresses) or feature.padding

        for request in members:
            tally = request.tallies[position]
            found, count, bags = tally.found, size(tally.ids), size(tally.bags)
            zero(found)
            found.lacks_fallback, tally.first_missing = fallback == MISSING, listed
            left_out = _stand_in(work, feature, tally, source, fallback) if needs_stand_ins else 0
            first_kept, has_gaps = kept, left_out > 0 or source != kept
            if has_gaps or feature.max_length:
                for index in range(bag + 1, bag + bags + 1):
                    length = offsets[index] - source
                    if has_gaps or source != kept or length > feature.max_length:
                        kept = _keep(work, feature, source, length, kept)
                    else:
                        kept += length
                    source, offsets[index] = source + length, kept
            else:
                source, kept = source + count, kept + count
            found.returned = kept - first_kept
            found.truncated = count - left_out - found.returned
            for index in range(bag, bag + bags if feature.top_k else bag):
                length = offsets[index + 1] - offsets[index]
                found.returned -= length - returned_length(feature, length)
            bag, listed = bag + bags, listed + found.missed


@routine
def _stand_in(work: Work, feature: Options, tally: Tally, first: int, fallback: int) -> int:
    """Replaces the addresses of padding and of missing ids. Returns how many are LEFT_OUT."""
    ids, addresses, found, left_out = work.ids, work.addresses, tally.found, 0
    for i in range(first, first + size(tally.ids)):
        if is_padding(feature, ids[i]):
            addresses[i] = LEFT_OUT if feature.padding == Padding.LEFT_OUT else ZERO_ROW
        elif addresses[i] == MISSING:
            addresses[i] = stand_in(feature, ids[i], fallback)
            work.missing_ids[tally.first_missing + found.missed] = ids[i]
            found.missed += 1
            if not (found.has_unknown or is_erased(feature, ids[i])):
                found.has_unknown, found.first_unknown_id = True, ids[i]
        left_out += addresses[i] == LEFT_OUT
    return left_out


@routine
def _keep(work: Work, feature: Options, source: int, length: int, kept: int) -> int:
    """Moves a bag down to `kept`, less what is LEFT_OUT or past max_length. Returns its end."""
    ids, addresses, weights, present = work.ids, work.addresses, work.weights, 0
    for address in addresses[source : source + length]:
        present += address != LEFT_OUT
    end = kept + kept_length(feature, present)
    to_pass = present - (end - kept) if feature.keeps_last else 0
    while kept < end:
        if addresses[source] != LEFT_OUT:
            if to_pass:
                to_pass -= 1
            else:
                ids[kept], addresses[kept] = ids[source], addresses[source]
                if feature.is_weighted:
                    weights[kept] = weights[source]
                kept += 1
        source += 1
    return kept
