"""The host's work when a batch is back from the GPU: errors, counters and replies."""

from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.cpu.memory import load_int32
from embank_server.engine.tables import table
from embank_server.engine.tables.addressing import COUNTERS, Matrix, Vector
from embank_server.lookup import features as fs
from embank_server.lookup import workspace as ws
from embank_server.lookup.gpu import columns as cs
from embank_server.lookup.gpu import plan as gp
from embank_server.lookup.gpu.staging import ROOM_END, ROOM_START, SEGMENT, tensor_bytes
from embank_server.lookup.raw_memory import copy
from embank_server.lookup.resolve import add_to_counter
from embank_server.transport import interface


@EntryPoint
def judge(
    requests: Matrix,
    members: Vector,
    count: int,
    options: Matrix,
    order: Vector,
    descriptors: Matrix,
    segments: Matrix,
    tallies: Matrix,
    is_counted: bool,
) -> None:
    """Turns the GPU's reports into tallies, states and counters, as `resolve` gives them."""
    width = len(options)
    for position in range(width):
        feature = order[position]
        option, lacks_fallback = options[feature], segments[count * width + feature, cs.MISSED]
        sent = missed = truncated = hits = misses = 0
        for member in range(count):
            request, segment = requests[members[member]], segments[member * width + feature]
            tally = tallies[member * (width + 1) + feature]
            tally[ws.MISSED], tally[ws.KEPT] = segment[cs.MISSED], segment[cs.RETURNED]
            hits, misses = hits + segment[cs.CACHE_HITS], misses + segment[cs.CACHE_MISSES]
            if request[ws.STATE] != ws.OK:
                continue
            sent, missed = sent + segment[cs.ID_COUNT], missed + segment[cs.MISSED]
            if segment[cs.BAD_WEIGHT] < segment[cs.ID_COUNT]:
                state, detail = ws.BAD_WEIGHT, tally[ws.WEIGHT] + segment[cs.BAD_WEIGHT]
            elif lacks_fallback:
                state, detail = ws.UNKNOWN_FALLBACK, option[fs.FALLBACK_ID]
            elif segment[cs.MISSED] and option[fs.POLICY] == fs.ERROR:
                state, detail = ws.UNKNOWN_ID, segment[cs.FIRST_MISSING_ID]
            else:
                truncated += segment[cs.PRESENT] - segment[cs.KEPT]
                continue
            request[ws.STATE], request[ws.DETAIL], request[ws.DETAIL_2] = state, feature, detail
        if is_counted:
            counters = descriptors[option[fs.TABLE], COUNTERS]
            add_to_counter(counters, table.IDS, sent)
            if missed or truncated:
                add_to_counter(counters, table.MISSING_IDS, missed)
                add_to_counter(counters, table.TRUNCATED_IDS, truncated)
            if hits or misses:
                add_to_counter(counters, table.CACHE_HITS, hits)
                add_to_counter(counters, table.CACHE_MISSES, misses)


@EntryPoint
def drop_failed(
    requests: Matrix, members: Vector, count: int, step: int, tallies: Matrix, places: Matrix
) -> int:
    """Takes the members that have failed out, with their `step` rows each. Returns the rest."""
    good = 0
    for member in range(count):
        request = requests[members[member]]
        if request[interface.REPLY] == interface.REFUSED:
            request[ws.STATE] = ws.NO_ROOM
        if request[ws.STATE] != ws.OK:
            request[interface.REPLY_BYTES] = 0
            continue
        members[good] = members[member]
        for row in range(step if good < member else 0):
            for column in range(tallies.shape[1]):
                tallies[good * step + row, column] = tallies[member * step + row, column]
            for column in range(places.shape[1]):
                places[good * step + row, column] = places[member * step + row, column]
        good += 1
    return good


@EntryPoint
def offer_replies(
    requests: Matrix,
    members: Vector,
    count: int,
    step: int,
    tensors: Matrix,
    tallies: Matrix,
    places: Matrix,
    loan: Vector,
) -> None:
    """Offers the transport each reply whose tensors lie as its final, dry `frame` wants them."""
    for row in range(1, len(loan)):
        loan[row] = 0
    for member in range(count):
        request, first, end, fits = requests[members[member]], member * step, 0, True
        for number in range(len(tensors)):
            own, part = first + tensors[number, gp.FEATURE], tensors[number, gp.PART]
            if tensor_bytes(tensors[number], request, tallies, first):
                own_end = places[own, part] - tallies[own, ws.PAYLOAD + part]
                fits &= places[own, part] != 0 and (end == 0 or end == own_end)
                end = own_end
        start, room = end - request[interface.REPLY_BYTES], places[first + step - 1]
        if fits and room[ROOM_START] <= start and end <= room[ROOM_END]:
            loan[1 + members[member]] = start


@EntryPoint
def copy_tensors(
    requests: Matrix,
    members: Vector,
    count: int,
    features: Matrix,
    descriptors: Matrix,
    tensors: Matrix,
    tallies: Matrix,
    places: Matrix,
) -> None:
    """Fills the replies that are not sent from where they arrived, and counts the padding."""
    step = len(features) + 1
    for member in range(count):
        request, first = requests[members[member]], member * step
        for number in range(len(tensors)):
            own, part = first + tensors[number, gp.FEATURE], tensors[number, gp.PART]
            source, target = places[own, part], tallies[own, ws.PAYLOAD + part]
            if source and source != target:
                copy(target, source, tensor_bytes(tensors[number], request, tallies, first))
    for feature in range(len(features)):
        padded_length = features[feature, cs.PADDED_LENGTH]
        if padded_length:
            slots = kept = 0
            for own in range(feature, count * step, step):
                slots += (tallies[own + 1, ws.BAG] - tallies[own, ws.BAG]) * padded_length
                kept += tallies[own, ws.KEPT]
            counters = descriptors[features[feature, fs.TABLE], COUNTERS]
            add_to_counter(counters, table.PADDED_SLOTS, slots)
            add_to_counter(counters, table.EMPTY_SLOTS, slots - kept)


@EntryPoint
def collect_scores(
    count: int,
    step: int,
    places: Matrix,
    segments: Matrix,
    areas: Vector,
    host: int,
    bounds: Vector,
    scores: Address,
    ids: Address,
) -> None:
    """Puts the members' scores and candidates end to end, as `Scores.write` takes them."""
    bag = at = bounds[0] = 0
    for member in range(count):
        segment = segments[places[member * step, SEGMENT]]
        first, kept = segment[cs.FIRST_SLOT], segment[cs.KEPT]
        copy(scores + 4 * at, host + areas[cs.SCORES] + 4 * first, 4 * kept)
        copy(ids + 8 * at, host + areas[cs.SCORED_IDS] + 8 * first, 8 * kept)
        sample = segment[cs.FIRST_BAG] - segments[0, cs.FIRST_BAG]
        for i in range(sample, sample + segment[cs.BAG_COUNT]):
            at, bag = at + load_int32(host + areas[cs.SCORED_LENGTHS] + 4 * i), bag + 1
            bounds[bag] = at
