"""Turns a batch's ids into row addresses, and applies `padding_id`, `missing` and `max_length`.

No address that has not passed through here reaches a kernel.
"""

from typing import Any

import numpy as np
from numba import types

from embank_kernels.backend import ZERO_ROW
from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.memory import instruction
from embank_server.engine.tables import table
from embank_server.engine.tables.addressing import COUNTERS, MISSING, Matrix, Vector, find_addresses
from embank_server.lookup import features as fs
from embank_server.lookup import workspace as ws
from embank_server.lookup.workspace import Floats


@instruction(types.void, types.int64, types.int64, types.int64)
def add_to_counter(builder: Any, counters: Any, field: Any, amount: Any) -> None:
    """Atomic, since several threads may run steps."""
    first = builder.inttoptr(counters, amount.type.as_pointer())
    builder.atomic_rmw("add", builder.gep(first, [field]), amount, "monotonic")


@EntryPoint
def resolve(
    requests: Matrix,
    members: Vector,
    count: int,
    options: Matrix,
    order: Vector,
    descriptors: Matrix,
    version: int,
    tallies: Matrix,
    ids: Vector,
    missing_ids: Vector,
    addresses: Vector,
    weights: Floats,
    offsets: Vector,
    is_counted: bool,
) -> int:
    """Closes the gaps that dropped ids leave in `ids`, `weights` and `offsets`. Returns how many
    members have failed; the addresses are of no use unless that is 0."""
    step = len(options) + 1
    bag = source = kept = listed = failed = 0
    for position in range(len(order)):
        feature = order[position]
        option = options[feature]
        descriptor, policy = descriptors[option[fs.TABLE]], option[fs.POLICY]
        end = source
        for own in range(feature, count * step, step):
            end += tallies[own + 1, ws.ID] - tallies[own, ws.ID]
        substitute = ZERO_ROW if policy == fs.ZERO else MISSING
        if policy == fs.FALLBACK:
            found = tallies[feature][ws.MISSED :]
            find_addresses(descriptor, version, option[fs.FALLBACK_ID :][:1], found)
            substitute = found[0]
        has_missing = find_addresses(descriptor, version, ids[source:end], addresses[source:end])
        padding = option[fs.PADDING]

        sent = all_missed = truncated = 0
        for member in range(count):
            request, own = requests[members[member]], member * step + feature
            size = tallies[own + 1, ws.ID] - tallies[own, ws.ID]
            bags = tallies[own + 1, ws.BAG] - tallies[own, ws.BAG]
            state, detail, missed, skipped, first_kept = ws.OK, 0, 0, 0, kept
            for i in range(source, source + size if has_missing or padding else source):
                if padding and ids[i] == option[fs.PADDING_ID]:
                    addresses[i] = MISSING if padding == fs.LEFT_OUT else ZERO_ROW
                    skipped += padding == fs.LEFT_OUT
                elif addresses[i] == MISSING:
                    addresses[i], missing_ids[listed + missed] = substitute, ids[i]
                    missed += 1
            if missed and policy == fs.ERROR:
                state, detail = ws.UNKNOWN_ID, missing_ids[listed]
            if policy == fs.FALLBACK and substitute == MISSING:
                state, detail = ws.UNKNOWN_FALLBACK, option[fs.FALLBACK_ID]
            for i in range(size * option[fs.WEIGHTED] - 1, -1, -1):
                if not np.isfinite(weights[source + i]):
                    state, detail = ws.BAD_WEIGHT, tallies[own, ws.WEIGHT] + i

            skipped += missed if policy == fs.SKIP else 0
            if skipped or source != kept or option[fs.MAX_LENGTH]:
                for index in range(bag + 1, bag + bags + 1):
                    length = offsets[index] - source
                    if skipped or source != kept or length > option[fs.MAX_LENGTH]:
                        kept = _keep(ids, addresses, weights, option, source, length, kept)
                    else:
                        kept += length
                    source += length
                    offsets[index] = kept
            else:
                source, kept = source + size, kept + size
            returned = kept - first_kept
            for index in range(bag, bag + bags if option[fs.TOP_K] else bag):
                returned -= max(offsets[index + 1] - offsets[index] - option[fs.TOP_K], 0)
            tallies[own, ws.MISSED], tallies[own, ws.KEPT] = missed, returned
            tallies[own, ws.MISSED_AT] = listed
            bag, listed = bag + bags, listed + missed

            if request[ws.STATE] == ws.OK:
                sent, all_missed = sent + size, all_missed + missed
                if state == ws.OK:
                    truncated += size - skipped - (kept - first_kept)
                else:
                    request[ws.STATE], request[ws.DETAIL] = state, feature
                    request[ws.DETAIL_2] = detail
                    failed += 1
        if is_counted:
            add_to_counter(descriptor[COUNTERS], table.IDS, sent)
            if all_missed or truncated:
                add_to_counter(descriptor[COUNTERS], table.MISSING_IDS, all_missed)
                add_to_counter(descriptor[COUNTERS], table.TRUNCATED_IDS, truncated)
    return failed


@routine
def _keep(
    ids: Any, addresses: Any, weights: Any, option: Any, source: int, length: int, kept: int
) -> int:
    """Moves a bag down to `kept`, without its MISSING addresses and those past its max_length."""
    present = 0
    for i in range(source, source + length):
        present += addresses[i] != MISSING
    wanted = min(present, option[fs.MAX_LENGTH]) if option[fs.MAX_LENGTH] else present
    to_pass = present - wanted if option[fs.KEEP_LAST] else 0
    end = kept + wanted
    while kept < end:
        if addresses[source] != MISSING:
            if to_pass:
                to_pass -= 1
            else:
                ids[kept], addresses[kept] = ids[source], addresses[source]
                if option[fs.WEIGHTED]:
                    weights[kept] = weights[source]
                kept += 1
        source += 1
    return kept
