"""Checks the lengths and ids of bags, and turns them into offsets and row addresses."""

import operator

import numpy as np

from embank_kernels import checks
from embank_kernels.cpu.arrays import Array, contiguous, index_bytes
from embank_kernels.cpu.entry import Address, EntryPoint, Int64s
from embank_kernels.cpu.memory import load_int32, load_int64
from embank_kernels.cpu.vectors.access import load, store
from embank_kernels.cpu.vectors.flow import branch, loop
from embank_kernels.cpu.vectors.values import I32, I64, Flag, Int, Value, vectorized

_IDS_AT_ONCE = 8


def lengths_to_offsets(lengths: Array) -> Array:
    return sum_lengths(lengths)[0]


def sum_lengths(lengths: Array) -> tuple[Array, int]:
    """The offsets and the total. Kernels read these offsets, never the caller's lengths."""
    checks.check_lengths(lengths.shape)
    size, bags = index_bytes("lengths", lengths), len(lengths)
    offsets = np.empty(bags + 1, np.int64)
    total = _add_up(np.ascontiguousarray(lengths), size, bags, offsets)
    if total < 0:
        bag = int(np.argmax(lengths < 0))
        if lengths[bag] < 0:
            raise checks.negative_length(bag, int(lengths[bag]))
        raise checks.lengths_overflow()
    return offsets, total


def offsets_into(name: str, entries: Array, lengths: Array) -> Array:
    offsets, total = sum_lengths(lengths)
    if total != len(entries):
        raise checks.wrong_total(total, len(entries), name)
    return offsets


def row_addresses(ids: Array, lengths: Array, tables: Array) -> tuple[Array, Array]:
    tables, features = contiguous("tables", tables, "int64"), len(tables)
    batch = checks.check_bags(ids.shape, lengths.shape, features)
    size = index_bytes("ids", ids)
    offsets = offsets_into("ids", ids, lengths)
    addresses = np.empty(len(ids), np.int64)
    bad = _resolve(np.ascontiguousarray(ids), size, offsets, batch, tables, features, addresses)
    if bad >= 0:
        own, rows = ids[offsets[bad * batch] : offsets[(bad + 1) * batch]], tables[bad, 1]
        raise checks.id_out_of_range(bad, int(own[np.argmax((own < 0) | (own >= rows))]), int(rows))
    return addresses, offsets


@EntryPoint
def _add_up(lengths: Address, size: int, bags: int, offsets: Int64s) -> int:
    """Returns the total, or -1 if a length or a partial sum is negative."""
    total = signs = offsets[0] = 0
    for bag in range(bags):
        length = load_int32(lengths + 4 * bag) if size == 4 else load_int64(lengths + 8 * bag)
        total = int(np.int64(np.uint64(total) + np.uint64(length)))  # Unsigned sums may wrap.
        signs |= length | total
        offsets[bag + 1] = total
    return -1 if signs < 0 else total


@vectorized
def _locate(ids: Int, size: Int, count: Int, start: Int, rows: Int, stride: Int, out: Int) -> Flag:
    """Stores the address of each id's row, and returns whether all ids are in range."""

    def locate(i: Value, lanes: int, signs: Value) -> list[Value]:
        id = branch(
            size.equals(4),
            lambda: load(ids + i * 4, I32, lanes).to(I64, signed=True),
            lambda: load(ids + i * 8, I64, lanes),
        )
        store(out + i * 8, id * stride + start)
        return [signs | id | (rows - 1 - id)]

    zeros = count.constant(I64, [0] * _IDS_AT_ONCE)
    vectors = count // _IDS_AT_ONCE
    (signs,) = loop(0, vectors, [zeros], lambda n, s: locate(n * _IDS_AT_ONCE, _IDS_AT_ONCE, *s))
    (signs,) = loop(vectors * _IDS_AT_ONCE, count, [signs], lambda i, s: locate(i, 0, *s))
    return signs.reduce(operator.or_) > -1


@EntryPoint
def _resolve(
    ids: Address,
    size: int,
    offsets: Int64s,
    batch: int,
    tables: Int64s,
    features: int,
    addresses: Address,
) -> int:
    """Returns the first feature with an id out of range, or -1."""
    for feature in range(features):
        start, rows, stride = tables[3 * feature], tables[3 * feature + 1], tables[3 * feature + 2]
        first, end = offsets[feature * batch], offsets[(feature + 1) * batch]
        own = ids + first * size
        if not _locate(own, size, end - first, start, rows, stride, addresses + 8 * first):
            return feature
    return -1
