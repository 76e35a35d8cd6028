"""Checks a group's lengths, and merges its bags from [request][feature] to [feature][request].

The later kernels then stay in one table at a time, which saves page-table walks, and have the ids
of the whole batch to prefetch from.
"""

from typing import Any

import numpy as np

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.memory import load_int32
from embank_server.engine.tables.addressing import Matrix, Vector
from embank_server.lookup import features as fs
from embank_server.lookup import workspace as ws
from embank_server.lookup.raw_memory import copy, load_unaligned_int64
from embank_server.lookup.workspace import Floats
from embank_server.transport import interface


@EntryPoint
def rebatch(
    requests: Matrix,
    rows: int,
    group: int,
    options: Matrix,
    order: Vector,
    members: Vector,
    tallies: Matrix,
    ids: Vector,
    weights: Floats,
    offsets: Vector,
) -> tuple[int, int]:
    """Returns the number of members, which are the group's good requests, and of their samples."""
    step = len(options) + 1
    count, samples = find_members(requests, rows, group, options, members, tallies)
    bag = at = offsets[0] = 0
    for position in range(len(order)):
        feature = order[position]
        for member in range(count):
            request, own = requests[members[member]], member * step + feature
            first, size = tallies[own, ws.ID], tallies[own + 1, ws.ID] - tallies[own, ws.ID]
            if request[ws.ID_BYTES] == 8:
                copy(np.int64(ids.ctypes.data) + 8 * at, request[ws.IDS] + 8 * first, 8 * size)
            else:
                for i in range(size):
                    ids[at + i] = load_int32(request[ws.IDS] + 4 * (first + i))
            if options[feature, fs.WEIGHTED]:
                source = request[ws.WEIGHTS] + 4 * tallies[own, ws.WEIGHT]
                copy(np.int64(weights.ctypes.data) + 4 * at, source, 4 * size)
            lengths, width = request[ws.LENGTHS], request[ws.LENGTH_BYTES]
            for index in range(tallies[own, ws.BAG], tallies[own + 1, ws.BAG]):
                at += load_int32(lengths + width * index)  # Checked, so the low half is all.
                bag += 1
                offsets[bag] = at
    return count, samples


@routine
def find_members(
    requests: Any, rows: int, group: int, options: Any, members: Any, tallies: Any
) -> tuple[int, int]:
    """Checks the group's requests, and lists the good ones. Returns what `rebatch` does."""
    step, count, samples = len(options) + 1, 0, 0
    for row in range(rows):
        request = requests[row]
        if request[ws.GROUP] == group and request[ws.STATE] == ws.OK:
            is_refused = request[interface.REPLY] == interface.REFUSED
            request[ws.STATE] = (
                ws.NO_ROOM if is_refused else check_lengths(request, options, tallies, count * step)
            )
            if request[ws.STATE] == ws.OK:
                members[count] = row
                count += 1
                samples += request[ws.BATCH_SIZE]
    return count, samples


@routine
def check_lengths(request: Any, options: Any, tallies: Any, first_tally: int) -> int:
    """Notes where each feature starts in the request's buffers, and returns the request's state."""
    lengths, is_wide = request[ws.LENGTHS], request[ws.LENGTH_BYTES] == 8
    bag = position = weight = 0
    for feature in range(len(options) + 1):
        tally = tallies[first_tally + feature]
        tally[ws.BAG], tally[ws.ID], tally[ws.WEIGHT] = bag, position, weight
        if feature == len(options):
            break
        end = bag + (1 if options[feature, fs.SHARED] else request[ws.BATCH_SIZE])
        if end > request[ws.LENGTH_COUNT]:
            return ws.BAD_LENGTHS
        total = bits = 0
        for index in range(bag, end):
            length = (
                load_unaligned_int64(lengths + 8 * index)
                if is_wide
                else load_int32(lengths + 4 * index)
            )
            total += length & 0xFFFFFFFF
            bits |= length
        if bits >> 31:  # One is negative, or more than a message can hold.
            return ws.BAD_LENGTHS
        bag, position = end, position + total
        weight += total * options[feature, fs.WEIGHTED]
    if bag != request[ws.LENGTH_COUNT] or position != request[ws.ID_COUNT]:
        return ws.BAD_LENGTHS
    request[ws.DETAIL] = weight
    return ws.OK if weight == request[ws.WEIGHT_COUNT] else ws.BAD_WEIGHT_COUNT
