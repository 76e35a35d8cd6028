"""Finds the address of each id's row on the GPU, as `addressing.py` does on the CPU."""

import triton.language as tl

from embank_kernels.gpu.indexing import Fields, int64s
from embank_kernels.gpu.launching.jit import device_function
from embank_server.engine.tables import descriptors
from embank_server.lookup.gpu.records import Table
from embank_server.store.tables import key_index

MISSING, _EMPTY = tl.constexpr(descriptors.MISSING), tl.constexpr(key_index.EMPTY)
_TABLE, _ENTRY = Fields(Table), Fields(descriptors.Entry)
# The constants of `key_index.home_slot`, as int64.
_GAMMA = tl.constexpr(0x9E3779B97F4A7C15 - 2**64)
_FIRST_FACTOR = tl.constexpr(0xBF58476D1CE4E5B9 - 2**64)
_SECOND_FACTOR = tl.constexpr(0x94D049BB133111EB - 2**64)


@device_function
def _fold(bits: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    return bits ^ (bits.to(tl.uint64) >> SHIFT).to(tl.int64)


@device_function
def _probe(
    slots: tl.tensor,
    capacity: tl.tensor,
    ids: tl.tensor,
    wanted: tl.tensor,
    FREE: tl.constexpr,
    IS_GROWING: tl.constexpr,
) -> tl.tensor:
    """The value that a hash index has for each wanted id, or FREE. Where `slots` is 0 there is no
    index. One that IS_GROWING is read past the caches that do not see another stream's writes."""
    found = tl.full(ids.shape, FREE, tl.int64)
    searching = wanted & (slots != 0)
    if tl.max(searching.to(tl.int32)) > 0:
        mixed = _fold(_fold(ids + capacity * _GAMMA, 30) * _FIRST_FACTOR, 27) * _SECOND_FACTOR
        slot = tl.umulhi(_fold(mixed, 31).to(tl.uint64), capacity.to(tl.uint64)).to(tl.int64)
        while tl.max(searching.to(tl.int32)) > 0:
            at = int64s(slots) + 2 * slot
            value = tl.load(at + 1, searching, other=FREE, volatile=IS_GROWING)
            key = tl.load(at, searching, other=0, volatile=IS_GROWING)
            searching &= value != FREE
            found = tl.where(searching & (key == ids), value, found)
            searching &= key != ids
            slot = tl.where(slot + 1 < capacity, slot + 1, 0)
    return found


@device_function
def _updated(tables: tl.tensor, ids: tl.tensor, live: tl.tensor, version: tl.tensor) -> tl.tensor:
    """The address of each id's newest entry that is no later than `version`, or 0."""
    slots, capacity = (
        tl.load(tables + _TABLE.updates.slots),
        tl.load(tables + _TABLE.updates.capacity),
    )
    entries = _probe(slots, capacity, ids, live, FREE=0, IS_GROWING=True)
    unsure = entries != 0
    while tl.max(unsure.to(tl.int32)) > 0:
        at = int64s(entries)
        unsure &= tl.load(at + _ENTRY.version, unsure, other=0, volatile=True) > version
        earlier = tl.load(at + _ENTRY.previous, unsure, other=0, volatile=True)
        entries = tl.where(unsure, earlier, entries)
        unsure &= entries != 0
    return entries


@device_function
def find_rows(tables: tl.tensor, ids: tl.tensor, live: tl.tensor, version: tl.tensor) -> tl.tuple:
    """Each id's address or MISSING, whether that is in a cache, and whether in the base.

    `tables` points to each id's Table.
    """
    entries = _updated(tables, ids, live, version)
    at = int64s(entries) + _ENTRY.address
    addresses = tl.load(at, entries != 0, other=MISSING, volatile=True)
    left, stride = live & (entries == 0), tl.load(tables + _TABLE.stride)

    slots, capacity = (
        tl.load(tables + _TABLE.base.cache.slots),
        tl.load(tables + _TABLE.base.cache.capacity),
    )
    rows = _probe(slots, capacity, ids, left, FREE=_EMPTY, IS_GROWING=False)
    is_cached = rows != _EMPTY
    addresses = tl.where(
        is_cached, tl.load(tables + _TABLE.base.cached_rows) + rows * stride, addresses
    )
    left &= rows == _EMPTY

    slots, capacity = tl.load(tables + _TABLE.base.key_slots), tl.load(tables + _TABLE.key_capacity)
    rows = _probe(slots, capacity, ids, left, FREE=_EMPTY, IS_GROWING=False)
    rows = tl.where(slots == 0, ids, rows)
    is_in_base = left & (rows >= 0) & (rows < tl.load(tables + _TABLE.rows))
    addresses = tl.where(is_in_base, tl.load(tables + _TABLE.base.rows) + rows * stride, addresses)
    return addresses, is_cached, is_in_base
