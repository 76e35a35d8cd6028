"""The GPU's resolve, rebatch and pad, and the kernel that puts tensors into their replies.

Each takes the address of a `Trip`. They apply `lookup/rules.py` to many ids at once, and the tests
hold both to one model. An id that fails its request gets the address ZERO_ROW, so every address
that a later kernel reads has been checked.
"""

import triton.language as tl

from embank_kernels.backend import ZERO_ROW
from embank_kernels.gpu.indexing import Fields, int64s, load_integers, search
from embank_kernels.gpu.launching.jit import Pointer, device_function, kernel
from embank_server.lookup.gpu.probing import MISSING, find_rows
from embank_server.lookup.gpu.records import Feature, Move, Segment, Trip
from embank_server.lookup.records import Options, OutputKind, Padding, Policy
from embank_server.lookup.rules import LEFT_OUT

IDS, SLOTS, WORDS = tl.constexpr(128), tl.constexpr(512), tl.constexpr(512)  # Of one program.
_BLOCK = tl.constexpr(256)
_TRIP, _FEATURE, _OPTIONS, _SEGMENT, _MOVE = map(Fields, (Trip, Feature, Options, Segment, Move))
_ZERO_ROW, _LEFT_OUT = tl.constexpr(ZERO_ROW), tl.constexpr(LEFT_OUT)
_NO_PADDING, _PADDING_LEFT_OUT = (tl.constexpr(p.value) for p in (Padding.UNSET, Padding.LEFT_OUT))
_SKIP, _FALLBACK = tl.constexpr(Policy.SKIP.value), tl.constexpr(Policy.FALLBACK.value)
_POOLED = tl.constexpr(OutputKind.POOLED.value)


@device_function
def _read(trip: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(int64s(trip) + FIELD)


@device_function
def _area(trip: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return int64s(_read(trip, FIELD))


@device_function
def _int32s(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int32))


@device_function
def _count(counters: tl.tensor, mask: tl.tensor) -> None:
    tl.atomic_add(counters, tl.full(mask.shape, 1, tl.int64), mask, sem="relaxed")


@kernel(4, is_served=True)
def find(trip: Pointer) -> None:
    """A thread has one id. It writes the id's address, MISSING or LEFT_OUT, and its weight."""
    index = tl.program_id(0).to(tl.int64) * IDS + tl.arange(0, IDS)
    live = index < _read(trip, _TRIP.id_count)
    segments, width = _area(trip, _TRIP.areas.segments), _read(trip, _TRIP.feature_count)
    sent_segments = _read(trip, _TRIP.member_count) * width
    number = search(segments + _SEGMENT.first_id, _SEGMENT.words, sent_segments + width, index)
    segment, is_sent = segments + number * _SEGMENT.words, live & (number < sent_segments)
    position = number.to(tl.int32) % width.to(tl.int32)
    feature = _area(trip, _TRIP.areas.features) + position * _FEATURE.words
    options, within = feature + _FEATURE.options.at, index - tl.load(segment + _SEGMENT.first_id)

    source = tl.load(segment + _SEGMENT.ids.address)
    is_wide = tl.load(segment + _SEGMENT.ids.item_bytes) == 8
    ids = tl.load(int64s(source) + within, live & is_wide, other=0)
    ids += tl.load(_int32s(source) + within, live & ~is_wide, other=0).to(tl.int64)
    padding, padding_id = (
        tl.load(options + _OPTIONS.padding),
        tl.load(options + _OPTIONS.padding_id),
    )
    is_padding = is_sent & (padding != _NO_PADDING) & (ids == padding_id)
    table, version = feature + _FEATURE.table.at, _read(trip, _TRIP.version)
    found, is_cached, is_in_base = find_rows(table, ids, live & ~is_padding, version)
    found = tl.where(
        is_padding, tl.where(padding == _PADDING_LEFT_OUT, _LEFT_OUT, _ZERO_ROW), found
    )
    tl.store(_area(trip, _TRIP.areas.addresses) + index, found, live)
    tl.store(_area(trip, _TRIP.areas.ids) + index, ids, live)
    is_on_host = tl.load(feature + _FEATURE.table.base.is_on_host) != 0
    _count(segment + _SEGMENT.found.missed, live & (found == MISSING))
    _count(segment + _SEGMENT.cache_hits, is_cached)
    _count(segment + _SEGMENT.cache_misses, is_in_base & is_on_host)

    is_weighted = is_sent & (tl.load(options + _OPTIONS.is_weighted) != 0)
    weights = tl.load(_int32s(tl.load(segment + _SEGMENT.weights)) + within, is_weighted, other=0)
    tl.store(_int32s(_read(trip, _TRIP.areas.weights)) + index, weights, is_weighted)


@device_function
def _sift(
    trip: tl.tensor, segment: tl.tensor, options: tl.tensor, fallback: tl.tensor
) -> tl.tensor:
    """Lists a segment's missing ids and gives them their stand-ins, and then moves the ids that are
    not left out to its front. Returns their number."""
    first_id, count = tl.load(segment + _SEGMENT.first_id), tl.load(segment + _SEGMENT.ids.count)
    addresses = _area(trip, _TRIP.areas.addresses) + first_id
    ids, ranks = _area(trip, _TRIP.areas.ids) + first_id, _area(trip, _TRIP.areas.ranks) + first_id
    missing_ids = _area(trip, _TRIP.areas.missing_ids) + first_id
    weights = _int32s(_read(trip, _TRIP.areas.weights)) + first_id
    policy, dense_rows = tl.load(options + _OPTIONS.missing), tl.load(options + _OPTIONS.dense_rows)
    is_weighted = tl.load(options + _OPTIONS.is_weighted) != 0
    is_ranked = tl.load(options + _OPTIONS.top_k) != 0
    present, listed, first_unknown = count * 0, count * 0, count
    for first in range(0, count, _BLOCK):
        index = first + tl.arange(0, _BLOCK).to(tl.int64)
        live = index < count
        found = tl.load(addresses + index, live, other=_LEFT_OUT)
        own_ids = tl.load(ids + index, live, other=0)
        own_weights = tl.load(weights + index, live & is_weighted, other=0)
        tl.debug_barrier()  # Other threads write where these were read.

        is_missing = found == MISSING
        tl.store(missing_ids + listed + tl.cumsum(is_missing.to(tl.int32)) - 1, own_ids, is_missing)
        listed += tl.sum(is_missing.to(tl.int32))
        is_erased = (own_ids >= 0) & (own_ids < dense_rows)
        unknown = tl.where(is_missing & ~is_erased, index, count)
        first_unknown = tl.minimum(first_unknown, tl.min(unknown))
        is_first = live & (index == first_unknown)
        tl.store(segment + _SEGMENT.found.first_unknown_id + index * 0, own_ids, is_first)

        stand_in = tl.where((policy == _SKIP) | (is_ranked & is_erased), _LEFT_OUT, _ZERO_ROW)
        found = tl.where(is_missing, tl.where(policy == _FALLBACK, fallback, stand_in), found)
        stays = found != _LEFT_OUT
        places = present + tl.cumsum(stays.to(tl.int32)) - stays.to(tl.int32)
        tl.store(ranks + index, places, live)
        tl.store(addresses + places, found, stays)
        tl.store(ids + places, own_ids, stays)
        tl.store(weights + places, own_weights, stays & is_weighted)
        present += tl.sum(stays.to(tl.int32))
    tl.store(segment + _SEGMENT.found.has_unknown, (first_unknown < count).to(tl.int64))
    tl.debug_barrier()  # Other threads read the ranks.
    return present


@kernel(4, is_served=True)
def rebatch(trip: Pointer) -> None:
    """A program has one segment. It applies `missing` and `max_length`, and writes where each bag
    starts and ends at the bag's place in the batch. So the ids need not move to be rebatched."""
    number, width = tl.program_id(0).to(tl.int64), _read(trip, _TRIP.feature_count)
    position, segments = number % width, _area(trip, _TRIP.areas.segments)
    segment = segments + number * _SEGMENT.words
    options = _area(trip, _TRIP.areas.features) + position * _FEATURE.words + _FEATURE.options.at
    first_id, count = tl.load(segment + _SEGMENT.first_id), tl.load(segment + _SEGMENT.ids.count)

    last = segments + (_read(trip, _TRIP.member_count) * width + position) * _SEGMENT.words
    fallback_at = _area(trip, _TRIP.areas.addresses) + tl.load(last + _SEGMENT.first_id)
    has_fallback = tl.load(options + _OPTIONS.missing) == _FALLBACK
    fallback = tl.load(fallback_at, has_fallback, other=_ZERO_ROW)
    tl.store(segment + _SEGMENT.found.lacks_fallback, (fallback == MISSING).to(tl.int64))
    present, loses_padding = count, tl.load(options + _OPTIONS.padding) == _PADDING_LEFT_OUT
    if (tl.load(segment + _SEGMENT.found.missed) != 0) | loses_padding:
        present = _sift(trip, segment, options, tl.where(fallback == MISSING, _ZERO_ROW, fallback))

    lengths = tl.load(segment + _SEGMENT.lengths.address)
    item_bytes = tl.load(segment + _SEGMENT.lengths.item_bytes)
    bags, first_bag = (
        tl.load(segment + _SEGMENT.lengths.count),
        tl.load(segment + _SEGMENT.first_bag),
    )
    longest, top_k = tl.load(options + _OPTIONS.max_length), tl.load(options + _OPTIONS.top_k)
    keeps_last = tl.load(options + _OPTIONS.keeps_last)
    padded, pads_left = (
        tl.load(options + _OPTIONS.padded_length),
        tl.load(options + _OPTIONS.pads_left),
    )
    has_slots = (tl.load(options + _OPTIONS.kind) != _POOLED).to(tl.int64)
    first_slot, ranks = (
        tl.load(segment + _SEGMENT.first_slot),
        _area(trip, _TRIP.areas.ranks) + first_id,
    )
    starts, ends = _area(trip, _TRIP.areas.starts), _area(trip, _TRIP.areas.ends)
    first_slots = _area(trip, _TRIP.areas.first_slots)
    kept_lengths = _int32s(_read(trip, _TRIP.areas.kept_lengths))
    passed, all_kept, returned = count * 0, count * 0, count * 0
    for first in range(0, bags, _BLOCK):
        index = first + tl.arange(0, _BLOCK).to(tl.int64)
        live = index < bags
        sizes = load_integers(lengths, item_bytes, index, live)
        end = passed + tl.cumsum(sizes)
        start = end - sizes
        passed += tl.sum(sizes)
        if present < count:
            start = tl.load(ranks + start, start < count, other=present)
            end = tl.load(ranks + end, end < count, other=present)
        kept = tl.where(longest > 0, tl.minimum(end - start, longest), end - start)
        start = first_id + start + keeps_last * (end - start - kept)
        slot = all_kept + tl.cumsum(kept) - kept
        slot = tl.where(padded > 0, index * padded + pads_left * (padded - kept), slot)
        all_kept += tl.sum(kept)
        returned += tl.sum(tl.where(top_k > 0, tl.minimum(kept, top_k), kept))
        bag = first_bag + index
        tl.store(starts + bag, start, live)
        tl.store(ends + bag, start + kept, live)
        tl.store(first_slots + bag, first_slot + has_slots * slot, live)
        tl.store(kept_lengths + bag, (has_slots * kept).to(tl.int32), live)
    tl.store(segment + _SEGMENT.kept, all_kept)
    tl.store(segment + _SEGMENT.found.truncated, present - all_kept)
    tl.store(segment + _SEGMENT.found.returned, returned)


@kernel(4, is_served=True)
def pad(trip: Pointer, values: Pointer, slots: Pointer) -> None:
    """A thread has one slot. It gets the value of the id that belongs there, or else 0."""
    index = tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)
    first_slots = _area(trip, _TRIP.areas.first_slots)
    bag = search(first_slots, 1, _read(trip, _TRIP.bag_count), index)
    within = index - tl.load(first_slots + bag)
    kept = tl.load(_int32s(_read(trip, _TRIP.areas.kept_lengths)) + bag)
    source = int64s(values) + tl.load(_area(trip, _TRIP.areas.starts) + bag) + within
    value = tl.load(source, (within >= 0) & (within < kept), other=0)
    tl.store(int64s(slots) + index, value, index < _read(trip, _TRIP.slot_count))


@device_function
def _has_overflow(word: tl.tensor, at: tl.tensor, size_bytes: tl.tensor) -> tl.tensor:
    """Whether a word has an fp16 with a full exponent. It lies at byte `at` of a tensor."""
    found = tl.full(word.shape, 0, tl.int1)
    for half in tl.static_range(4):
        is_inside = (at + 2 * half >= 0) & (at + 2 * half < size_bytes)
        found |= is_inside & ((word >> (16 * half + 10)) & 0x1F == 0x1F)
    return found


@kernel(4, is_served=True)
def move(trip: Pointer) -> None:
    """A thread has one word. A tensor starts at any byte of its reply, and a GPU cannot store at
    just any byte. So whole words are written, and what spills over a tensor's ends falls on
    protobuf's headers, which are at least a word long and which the host writes afterwards."""
    index = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    live, moves = index < _read(trip, _TRIP.word_count), _area(trip, _TRIP.areas.moves)
    number = search(moves + _MOVE.first_word, _MOVE.words, _read(trip, _TRIP.move_count), index)
    own = moves + number * _MOVE.words
    target = tl.load(own + _MOVE.target)
    offset = (index - tl.load(own + _MOVE.first_word)) * 8 - (target & 7)
    start = tl.load(own + _MOVE.source)
    source = start + offset
    shift, words = ((source & 7) * 8).to(tl.uint64), int64s(source - (source & 7))
    low = tl.load(words, live, other=0).to(tl.uint64)
    high = tl.load(words + 1, live, other=0).to(tl.uint64)
    word = (low >> shift) | ((high << 1) << (63 - shift))
    tl.store(int64s(target + offset), word.to(tl.int64), live & (target != start))
    at, checked_bytes = offset - (source & 7), tl.load(own + _MOVE.checked_bytes)
    overflows = _has_overflow(low, at, checked_bytes) | _has_overflow(high, at + 8, checked_bytes)
    tl.store(int64s(tl.load(own + _MOVE.flag)), tl.full([WORDS], 1, tl.int64), live & overflows)
