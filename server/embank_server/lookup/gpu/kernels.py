"""The GPU's resolve, rebatch and pad, and the kernel that puts tensors into their replies.

Their arguments are addresses of the areas in `columns.py`. An id that fails its request gets the
address ZERO_ROW, so every address that a later kernel reads has been checked.
"""

import triton.language as tl

from embank_kernels.backend import ZERO_ROW
from embank_kernels.gpu.indexing import int64s, load_integers, search
from embank_kernels.gpu.jit import device_function, kernel
from embank_kernels.gpu.values import INFINITY_BITS, magnitude_bits
from embank_server.engine.tables import addressing
from embank_server.lookup import features as fs
from embank_server.lookup.gpu import columns as cs
from embank_server.lookup.gpu.probing import MISSING, find_rows

IDS, SLOTS, WORDS = tl.constexpr(128), tl.constexpr(512), tl.constexpr(512)  # Of one program.
_BLOCK = tl.constexpr(256)
_ZERO_ROW, _LEFT_OUT = tl.constexpr(ZERO_ROW), tl.constexpr(-2)

# Triton's cache does not notice when a constant of another module changes, so they are a variant.
_CONSTANTS = [v for m in (cs, fs, addressing) for v in vars(m).values() if isinstance(v, int)]
_LAYOUT = {None: (hash(tuple(_CONSTANTS)),)}


@device_function
def _int32s(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int32))


@device_function
def _floats(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.float32))


@device_function
def _count(counters: tl.tensor, mask: tl.tensor) -> None:
    tl.atomic_add(counters, tl.full(mask.shape, 1, tl.int64), mask, sem="relaxed")


@kernel(4, _LAYOUT)
def find(
    features: tl.int64,
    feature_count: tl.int64,
    segments: tl.int64,
    segment_count: tl.int64,
    id_count: tl.int64,
    version: tl.int64,
    addresses: tl.int64,
    wide_ids: tl.int64,
    factors: tl.int64,
    LAYOUT: tl.constexpr,
) -> None:
    """A thread has one id. It writes its address, MISSING or _LEFT_OUT, and checks its weight."""
    index = tl.program_id(0).to(tl.int64) * IDS + tl.arange(0, IDS)
    live = index < id_count
    number = search(segments, cs.SEGMENT_COLUMNS, segment_count + feature_count, index)
    segment = int64s(segments) + number * cs.SEGMENT_COLUMNS
    position = number.to(tl.int32) % feature_count.to(tl.int32)
    feature = int64s(features) + position * cs.FEATURE_COLUMNS
    within, is_sent = index - tl.load(segment + cs.FIRST_ID), live & (number < segment_count)

    source, is_wide = tl.load(segment + cs.IDS), tl.load(segment + cs.ID_BYTES) == 8
    ids = tl.load(int64s(source) + within, live & is_wide, other=0)
    ids += tl.load(_int32s(source) + within, live & ~is_wide, other=0).to(tl.int64)
    padding = tl.load(feature + fs.PADDING)
    is_padding = is_sent & (padding != 0) & (ids == tl.load(feature + fs.PADDING_ID))
    found, is_cached, is_in_base = find_rows(feature, ids, live & ~is_padding, version)
    found = tl.where(is_padding, tl.where(padding == fs.LEFT_OUT, _LEFT_OUT, _ZERO_ROW), found)
    tl.store(int64s(addresses) + index, found, live)
    tl.store(int64s(wide_ids) + index, ids, live)
    _count(segment + cs.MISSED, live & (found == MISSING))
    _count(segment + cs.CACHE_HITS, is_cached)
    _count(segment + cs.CACHE_MISSES, is_in_base & (tl.load(feature + cs.IS_ON_HOST) != 0))

    is_weighted = is_sent & (tl.load(feature + fs.WEIGHTED) != 0)
    weights = tl.load(_floats(tl.load(segment + cs.WEIGHTS)) + within, is_weighted, other=0.0)
    tl.store(_floats(factors) + index, weights, is_weighted)
    is_bad = magnitude_bits(weights) >= INFINITY_BITS
    tl.atomic_min(segment + cs.BAD_WEIGHT, within, is_bad, sem="relaxed")


@device_function
def _sift(
    segment: tl.tensor,
    count: tl.tensor,
    substitute: tl.tensor,
    is_weighted: tl.tensor,
    addresses: tl.tensor,
    ids: tl.tensor,
    factors: tl.tensor,
    ranks: tl.tensor,
    missing_ids: tl.tensor,
) -> tl.tensor:
    """Lists a segment's missing ids and gives them the `substitute`, and then moves the ids that
    have an address to its front. Returns their number."""
    present, listed = count * 0, count * 0
    for first in range(0, count, _BLOCK):
        index = first + tl.arange(0, _BLOCK).to(tl.int64)
        live = index < count
        found = tl.load(addresses + index, live, other=_LEFT_OUT)
        own_ids = tl.load(ids + index, live, other=0)
        weights = tl.load(factors + index, live & is_weighted, other=0.0)
        tl.debug_barrier()  # Other threads write where these were read.

        is_missing = found == MISSING
        places = listed + tl.cumsum(is_missing.to(tl.int32)) - 1
        tl.store(missing_ids + places, own_ids, is_missing)
        tl.store(segment + cs.FIRST_MISSING_ID + places * 0, own_ids, is_missing & (places == 0))
        listed += tl.sum(is_missing.to(tl.int32))

        found = tl.where(is_missing, substitute, found)
        stays = found >= 0
        places = present + tl.cumsum(stays.to(tl.int32)) - stays.to(tl.int32)
        tl.store(ranks + index, places, live)
        tl.store(addresses + places, found, stays)
        tl.store(ids + places, own_ids, stays)
        tl.store(factors + places, weights, stays & is_weighted)
        present += tl.sum(stays.to(tl.int32))
    tl.debug_barrier()  # Other threads read the ranks.
    return present


@kernel(4, _LAYOUT)
def rebatch(
    features: tl.int64,
    feature_count: tl.int64,
    segments: tl.int64,
    segment_count: tl.int64,
    addresses: tl.int64,
    wide_ids: tl.int64,
    factors: tl.int64,
    ranks: tl.int64,
    missing_ids: tl.int64,
    starts: tl.int64,
    ends: tl.int64,
    first_slots: tl.int64,
    kept_lengths: tl.int64,
    LAYOUT: tl.constexpr,
) -> None:
    """A program has one segment. It applies `missing` and `max_length`, and writes where each bag
    starts and ends at the bag's place in the batch. So the ids need not move to be rebatched."""
    number = tl.program_id(0).to(tl.int64)
    position = number % feature_count
    segment = int64s(segments) + number * cs.SEGMENT_COLUMNS
    feature = int64s(features) + position * cs.FEATURE_COLUMNS
    first_id, count = tl.load(segment + cs.FIRST_ID), tl.load(segment + cs.ID_COUNT)
    own_ranks, present = int64s(ranks) + first_id, count
    if (tl.load(segment + cs.MISSED) != 0) | (tl.load(feature + fs.PADDING) == fs.LEFT_OUT):
        policy = tl.load(feature + fs.POLICY)
        fallback = int64s(segments) + (segment_count + position) * cs.SEGMENT_COLUMNS
        at = int64s(addresses) + tl.load(fallback + cs.FIRST_ID)
        substitute = tl.maximum(tl.load(at, policy == fs.FALLBACK, other=MISSING), _ZERO_ROW)
        present = _sift(
            segment,
            count,
            tl.where(policy == fs.SKIP, _LEFT_OUT, substitute),
            tl.load(feature + fs.WEIGHTED) != 0,
            int64s(addresses) + first_id,
            int64s(wide_ids) + first_id,
            _floats(factors) + first_id,
            own_ranks,
            int64s(missing_ids) + first_id,
        )

    lengths, width = tl.load(segment + cs.LENGTHS), tl.load(segment + cs.LENGTH_BYTES)
    first_bag, bags = tl.load(segment + cs.FIRST_BAG), tl.load(segment + cs.BAG_COUNT)
    longest, top_k = tl.load(feature + fs.MAX_LENGTH), tl.load(feature + fs.TOP_K)
    keeps_last, pads_left = tl.load(feature + fs.KEEP_LAST), tl.load(feature + cs.PADS_LEFT)
    padded, has_slots = tl.load(feature + cs.PADDED_LENGTH), tl.load(feature + cs.HAS_SLOTS)
    first_slot = tl.load(segment + cs.FIRST_SLOT)
    passed, all_kept, returned = count * 0, count * 0, count * 0
    for first in range(0, bags, _BLOCK):
        index = first + tl.arange(0, _BLOCK).to(tl.int64)
        live = index < bags
        sizes = load_integers(lengths, width, index, live)
        end = passed + tl.cumsum(sizes)
        start = end - sizes
        passed += tl.sum(sizes)
        if present < count:
            start = tl.load(own_ranks + start, start < count, other=present)
            end = tl.load(own_ranks + end, end < count, other=present)
        kept = tl.where(longest > 0, tl.minimum(end - start, longest), end - start)
        start = first_id + start + keeps_last * (end - start - kept)
        slot = all_kept + tl.cumsum(kept) - kept
        slot = tl.where(padded > 0, index * padded + pads_left * (padded - kept), slot)
        all_kept += tl.sum(kept)
        returned += tl.sum(tl.where(top_k > 0, tl.minimum(kept, top_k), kept))
        bag = first_bag + index
        tl.store(int64s(starts) + bag, start, live)
        tl.store(int64s(ends) + bag, start + kept, live)
        tl.store(int64s(first_slots) + bag, first_slot + has_slots * slot, live)
        tl.store(_int32s(kept_lengths) + bag, (has_slots * kept).to(tl.int32), live)
    tl.store(segment + cs.PRESENT, present)
    tl.store(segment + cs.KEPT, all_kept)
    tl.store(segment + cs.RETURNED, returned)


@kernel(4)
def pad(
    starts: tl.int64,
    first_slots: tl.int64,
    kept_lengths: tl.int64,
    bag_count: tl.int64,
    values: tl.int64,
    slots: tl.int64,
    slot_count: tl.int64,
) -> None:
    """A thread has one slot. It gets the value of the id that belongs there, or else 0."""
    index = tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)
    bag = search(first_slots, 1, bag_count, index)
    within = index - tl.load(int64s(first_slots) + bag)
    is_filled = (within >= 0) & (within < tl.load(_int32s(kept_lengths) + bag))
    source = int64s(values) + tl.load(int64s(starts) + bag) + within
    tl.store(int64s(slots) + index, tl.load(source, is_filled, other=0), index < slot_count)


@kernel(4, _LAYOUT)
def move(moves: tl.int64, move_count: tl.int64, word_count: tl.int64, LAYOUT: tl.constexpr) -> None:
    """A thread has one word. A tensor starts at any byte of its reply, and a GPU cannot store at
    just any byte. So whole words are written, and what spills over a tensor's ends falls on
    protobuf's headers, which are at least a word long and which the host writes afterwards."""
    index = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    live = index < word_count
    row = int64s(moves) + search(moves, cs.MOVE_COLUMNS, move_count, index) * cs.MOVE_COLUMNS
    target = tl.load(row + cs.TARGET)
    offset = (index - tl.load(row + cs.FIRST_WORD)) * 8 - (target & 7)
    source = tl.load(row + cs.SOURCE) + offset
    shift, words = ((source & 7) * 8).to(tl.uint64), int64s(source - (source & 7))
    low = tl.load(words, live, other=0).to(tl.uint64)
    high = tl.load(words + 1, live, other=0).to(tl.uint64)
    word = (low >> shift) | ((high << 1) << (63 - shift))
    tl.store(int64s(target + offset), word.to(tl.int64), live)
