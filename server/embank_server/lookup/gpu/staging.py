"""The host's work before a batch goes to the GPU. It copies ids, and reads only lengths.

A reply's size depends on what the GPU finds. So the host lays each out as if no id were skipped
and every reported one were missing, with room around it for the headers to grow.
"""

from typing import Any

import numpy as np

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.memory import load_int32
from embank_kernels.gpu.gathering import JOB_COLUMNS
from embank_server.engine.devices.cuda import bases as cuda_bases
from embank_server.engine.tables import addressing
from embank_server.engine.tables.addressing import Matrix, Vector
from embank_server.lookup import features as fs
from embank_server.lookup import workspace as ws
from embank_server.lookup.gpu import columns as cs
from embank_server.lookup.gpu import plan as gp
from embank_server.lookup.protobuf import template as tp
from embank_server.lookup.raw_memory import copy, load_unaligned_int64
from embank_server.lookup.rebatch import find_members
from embank_server.transport import interface

ALIGNMENT = 256
# `places` has a row for each of the tallies: where the GPU puts its tensors, as the host's
# addresses, or else 0. The row after a member's features has the bounds of its reply's room.
PARTS = ws.TALLY_COLUMNS - ws.PAYLOAD
SEGMENT, PLACE_COLUMNS = PARTS, PARTS + 1
ROOM_START, ROOM_END = range(2)
_HEAD_BYTES = 32


@EntryPoint
def forecast(
    requests: Matrix,
    rows: int,
    group: int,
    options: Matrix,
    features: Matrix,
    members: Vector,
    tallies: Matrix,
) -> int:
    """Finds the group's members, and sets their tallies to the most that they can be."""
    count, step = (
        find_members(requests, rows, group, options, members, tallies)[0],
        len(options) + 1,
    )
    for member in range(count):
        request = requests[members[member]]
        lengths, width = request[ws.LENGTHS], request[ws.LENGTH_BYTES]
        for feature in range(step - 1):
            own = member * step + feature
            kept = ids = tallies[own + 1, ws.ID] - tallies[own, ws.ID]
            most = options[feature, fs.MAX_LENGTH] + options[feature, fs.TOP_K]
            if most and features[feature, cs.HAS_SLOTS]:
                kept = 0
                for bag in range(tallies[own, ws.BAG], tallies[own + 1, ws.BAG]):
                    kept += min(load_int32(lengths + width * bag), most)
            tallies[own, ws.KEPT] = kept
            tallies[own, ws.MISSED] = ids * options[feature, fs.REPORT_MISSING]
    return count


@routine
def _aligned(size_bytes: int) -> int:
    return (size_bytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


@routine
def _room_bytes(request: Any, features: int) -> int:
    """The counts of missing ids may come to 5 bytes each."""
    return _aligned(_HEAD_BYTES + request[interface.REPLY_BYTES] + 5 * features + 32)


@routine
def _slots(feature: Any, tallies: Any, own: int) -> Any:
    if feature[cs.PADDED_LENGTH]:
        return (tallies[own + 1, ws.BAG] - tallies[own, ws.BAG]) * feature[cs.PADDED_LENGTH]
    if feature[fs.TOP_K]:
        return tallies[own + 1, ws.ID] - tallies[own, ws.ID]
    return tallies[own, ws.KEPT] * feature[cs.HAS_SLOTS]


@routine
def tensor_bytes(tensor: Any, request: Any, tallies: Any, first_tally: int) -> Any:
    """`tensor` is a row of `GpuPlan.tensors`."""
    source = tensor[gp.COUNTED_BY]
    if source >= 0:
        return tallies[first_tally + source, tensor[gp.TALLY_COLUMN]] * tensor[gp.UNIT_BYTES]
    return (1 if source == tp.ONE else request[ws.BATCH_SIZE]) * tensor[gp.UNIT_BYTES]


@EntryPoint
def measure(
    requests: Matrix,
    members: Vector,
    count: int,
    features: Matrix,
    tallies: Matrix,
    tensors: int,
    has_scores: bool,
    max_reply_bytes: int,
    areas: Vector,
) -> tuple[int, int, int, bool]:
    """Sets `areas` to where each starts. Returns the number of samples, of bags and of slots, and
    whether the batch has outputs. It has none if a reply may be too large."""
    width = len(features)
    ids, bags, samples, slots, sent, queries, replies, largest = width, 0, 0, 0, 0, 0, 0, 0
    for member in range(count):
        largest = max(largest, requests[members[member], interface.REPLY_BYTES])
    has_outputs = largest <= max_reply_bytes
    for member in range(count):
        request = requests[members[member]]
        ids, bags = ids + request[ws.ID_COUNT], bags + request[ws.LENGTH_COUNT]
        samples, queries = samples + request[ws.BATCH_SIZE], queries + request[ws.QUERY_COUNT]
        for tensor in (ws.IDS, ws.LENGTHS, ws.WEIGHTS):
            sent += _aligned(request[tensor + 1] * request[tensor + 2])
        if has_outputs:
            replies += _room_bytes(request, width)
            for feature in range(width):
                slots += _slots(features[feature], tallies, member * (width + 1) + feature)

    areas[cs.FEATURES], areas[cs.JOBS] = 8 * features.size, 8 * width * JOB_COLUMNS
    areas[cs.MOVES] = 8 * count * tensors * cs.MOVE_COLUMNS
    areas[cs.BUFFERS], areas[cs.QUERIES] = sent, 4 * queries
    areas[cs.SEGMENTS] = 8 * (count + 1) * width * cs.SEGMENT_COLUMNS
    areas[cs.SCORES], areas[cs.SCORED_IDS] = 4 * slots * has_scores, 8 * slots * has_scores
    areas[cs.SCORED_LENGTHS], areas[cs.REPLIES] = 4 * samples * has_scores, replies
    areas[cs.ADDRESSES] = areas[cs.WIDE_IDS] = areas[cs.RANKS] = areas[cs.MISSING_IDS] = 8 * ids
    areas[cs.STARTS] = areas[cs.ENDS] = areas[cs.FIRST_SLOTS] = 8 * bags
    areas[cs.FACTORS], areas[cs.KEPT_LENGTHS], areas[cs.SLOTS] = 4 * ids, 4 * bags, 8 * slots
    areas[cs.TENSORS], areas[cs.AREAS] = replies + (tensors + 1) * ALIGNMENT, 0
    at = 0
    for area in range(cs.AREAS + 1):
        areas[area], at = at, at + _aligned(areas[area])
    return samples, bags, slots, has_outputs


@EntryPoint
def describe_features(
    options: Matrix, descriptors: Matrix, directory: Matrix, features: Matrix
) -> bool:
    """Adds their tables to the plan's `options`. Returns whether any of those is on the host."""
    is_any_on_host = False
    for position in range(len(options)):
        row, table = features[position], descriptors[options[position, fs.TABLE]]
        for column in range(cs.BASE_NUMBER):
            row[column] = options[position, column]
        low, high = 0, len(directory) - 1
        while low < high:
            middle = (low + high) // 2
            is_later = directory[middle, cuda_bases.NUMBER] < table[addressing.BASE]
            low, high = (middle + 1, high) if is_later else (low, middle)
        location = directory[low]
        if location[cuda_bases.NUMBER] != table[addressing.BASE]:
            raise AssertionError("a snapshot has a base that the GPU does not know")
        row[cs.BASE_NUMBER], row[cs.ROWS] = location[cuda_bases.NUMBER], location[cuda_bases.ROWS]
        row[cs.ROW_COUNT], row[cs.STRIDE] = table[addressing.BASE_ROWS], table[addressing.STRIDE]
        row[cs.KEY_SLOTS] = location[cuda_bases.KEY_SLOTS]
        row[cs.KEY_CAPACITY] = table[addressing.KEY_CAPACITY]
        row[cs.UPDATE_SLOTS] = table[addressing.MIRROR_SLOTS]
        row[cs.UPDATE_CAPACITY] = table[addressing.UPDATE_CAPACITY]
        row[cs.CACHED_ROWS] = location[cuda_bases.CACHED_ROWS]
        row[cs.CACHE_SLOTS] = location[cuda_bases.CACHE_SLOTS]
        row[cs.CACHE_CAPACITY] = location[cuda_bases.CACHE_CAPACITY]
        row[cs.IS_ON_HOST] = location[cuda_bases.IS_ON_HOST]
        is_any_on_host |= row[cs.IS_ON_HOST] != 0
    return is_any_on_host


@EntryPoint
def stage_requests(
    requests: Matrix,
    members: Vector,
    count: int,
    features: Matrix,
    order: Vector,
    tallies: Matrix,
    areas: Vector,
    host: int,
    device: int,
    segments: Matrix,
) -> int:
    """Copies the requests' buffers to pinned memory, and fills in `segments`. Returns the number
    of ids. `host` and `device` are the addresses of the batch's memory on either side."""
    width, at, queries, first_id = len(features), areas[cs.BUFFERS], areas[cs.QUERIES], 0
    for row in range(len(segments)):
        for column in range(cs.SEGMENT_COLUMNS):
            segments[row, column] = 0
    for member in range(count):
        request = requests[members[member]]
        ids, at = device + at, _stage(request, ws.IDS, host, at)
        lengths, at = device + at, _stage(request, ws.LENGTHS, host, at)
        weights, at = device + at, _stage(request, ws.WEIGHTS, host, at)
        copy(host + queries, request[ws.QUERIES], 4 * request[ws.QUERY_COUNT])
        queries += 4 * request[ws.QUERY_COUNT]
        for feature in range(width):
            own, row = member * (width + 1) + feature, member * width + feature
            size = tallies[own + 1, ws.ID] - tallies[own, ws.ID]
            segments[row, cs.FIRST_ID] = first_id + tallies[own, ws.ID]
            segments[row, cs.ID_COUNT] = segments[row, cs.BAD_WEIGHT] = size
            segments[row, cs.IDS] = ids + tallies[own, ws.ID] * request[ws.ID_BYTES]
            segments[row, cs.ID_BYTES] = request[ws.ID_BYTES]
            segments[row, cs.WEIGHTS] = weights + 4 * tallies[own, ws.WEIGHT]
            segments[row, cs.LENGTHS] = lengths + tallies[own, ws.BAG] * request[ws.LENGTH_BYTES]
            segments[row, cs.LENGTH_BYTES] = request[ws.LENGTH_BYTES]
            segments[row, cs.BAG_COUNT] = tallies[own + 1, ws.BAG] - tallies[own, ws.BAG]
        first_id += request[ws.ID_COUNT]

    bag = slot = 0
    for feature in range(width):
        row, place = count * width + feature, feature * cs.FEATURE_COLUMNS + fs.FALLBACK_ID
        segments[row, cs.FIRST_ID], segments[row, cs.ID_BYTES] = first_id, 8
        segments[row, cs.IDS] = device + areas[cs.FEATURES] + 8 * place
        first_id += features[feature, fs.POLICY] == fs.FALLBACK
        for member in range(count):
            row, own = member * width + order[feature], member * (width + 1) + order[feature]
            segments[row, cs.FIRST_BAG], segments[row, cs.FIRST_SLOT] = bag, slot
            bag += segments[row, cs.BAG_COUNT]
            slot += _slots(features[order[feature]], tallies, own)
    return first_id


@routine
def _stage(request: Any, tensor: int, host: int, at: int) -> int:
    size_bytes = request[tensor + 1] * request[tensor + 2]
    copy(host + at, request[tensor], size_bytes)
    return at + _aligned(size_bytes)


@EntryPoint
def stage_replies(
    requests: Matrix,
    members: Vector,
    count: int,
    tensors: Matrix,
    tallies: Matrix,
    segments: Matrix,
    areas: Vector,
    host: int,
    device: int,
    places: Matrix,
    outputs: Matrix,
    moves: Matrix,
) -> tuple[int, int]:
    """Fills in `places` and `moves`, and notes in `outputs` where each part of each feature goes in
    TENSORS. The tallies are those of a dry `frame`. Returns the number of moves and of words."""
    width, at = len(outputs), host + areas[cs.REPLIES]
    for member in range(count):
        for own in range(member * (width + 1), (member + 1) * (width + 1)):
            for part in range(PARTS):
                places[own, part] = 0
            places[own, SEGMENT] = own - member
        last = member * (width + 1) + width
        places[last, ROOM_START] = at
        at = places[last, ROOM_END] = at + _room_bytes(requests[members[member]], width)

    at, moved, words = areas[cs.TENSORS], 0, 0
    for number in range(len(tensors)):
        tensor, at = tensors[number], _aligned(at)
        feature, part, origin = tensor[gp.FEATURE], tensor[gp.PART], tensor[gp.ORIGIN]
        outputs[feature, part] = at
        for member in range(count):
            request, first = requests[members[member]], member * (width + 1)
            size_bytes = tensor_bytes(tensor, request, tallies, first)
            if origin == cs.FROM_HOST or size_bytes == 0:
                continue
            if origin == cs.KEPT_LENGTHS:
                source = areas[origin] + 4 * segments[member * width + feature, cs.FIRST_BAG]
            elif origin == cs.MISSING_IDS:
                source = areas[origin] + 8 * segments[member * width + feature, cs.FIRST_ID]
            else:
                source, at = at, at + size_bytes
            end = places[first + width, ROOM_START] + _HEAD_BYTES + request[interface.REPLY_BYTES]
            target = places[first + feature, part] = (
                end + tallies[first + feature, ws.PAYLOAD + part]
            )
            target += device - host
            moves[moved, cs.FIRST_WORD], moves[moved, cs.SOURCE] = words, device + source
            moves[moved, cs.TARGET] = target
            moved, words = moved + 1, words + ((target & 7) + size_bytes + 7) // 8
    return moved, words


@EntryPoint
def stage_gathers(
    gathers: Matrix,
    count: int,
    features: Matrix,
    tallies: Matrix,
    segments: Matrix,
    outputs: Matrix,
    slots: int,
    device: int,
    jobs: Matrix,
    programs: Vector,
) -> None:
    """Fills in the `jobs` of `embank_kernels.gpu.gathering`, and each launch's `programs`."""
    for number in range(len(gathers)):
        gather, job, rows = gathers[number], jobs[number], 0
        feature, launch = gather[gp.POSITION], gather[gp.LAUNCH]
        for own in range(feature, count * (len(features) + 1), len(features) + 1):
            rows += _slots(features[feature], tallies, own)
        job[0], job[1] = programs[launch], slots + 8 * segments[feature, cs.FIRST_SLOT]
        job[2], job[3] = rows, gather[gp.WIDTH]
        for part in range(3):
            job[4 + part] = device + outputs[feature, part] if outputs[feature, part] else 0
        each = gather[gp.PROGRAM_WORDS]
        programs[launch] += (rows * gather[gp.ROW_WORDS] + each - 1) // each


@EntryPoint
def sample_ids(features: Matrix, segments: Matrix, to_host: int, sample: Matrix) -> int:
    """Notes (base, id) for ids of tables on the host, while there is room. Returns how many."""
    taken = 0
    for row in range(len(segments) - len(features)):
        feature, segment = features[row % len(features)], segments[row]
        ids, is_wide = segment[cs.IDS] + to_host, segment[cs.ID_BYTES] == 8
        for i in range(min(segment[cs.ID_COUNT] * feature[cs.IS_ON_HOST], len(sample) - taken)):
            id = load_unaligned_int64(ids + 8 * i) if is_wide else np.int64(load_int32(ids + 4 * i))
            sample[taken, 0], sample[taken, 1] = feature[cs.BASE_NUMBER], id
            taken += 1
    return taken
