"""The pooled lookup, in one launch for each row format of a batch.

A thread owns one word of one bag and adds up the bag's rows in their order, so a sum depends on
its bag alone, and neighbouring threads read neighbouring words.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

from embank_kernels import checks
from embank_kernels.cpu.ops import bags as on_host
from embank_kernels.formats import FORMATS
from embank_kernels.gpu.codecs import READERS
from embank_kernels.gpu.indexing import Fields, int64s, places
from embank_kernels.gpu.launching.calls import Call, mark
from embank_kernels.gpu.launching.jit import Kernel, Pointer, device_function, kernel, programs_for
from embank_kernels.gpu.offsets import scan
from embank_kernels.gpu.values import check_dtype, format_number
from embank_kernels.gpu.words import (
    MAX_PER_WORD,
    decode_words,
    dequantize_words,
    load_words,
    split_headers,
    store_words,
    words_in_row,
)
from embank_kernels.pooling import PoolLayout
from embank_kernels.records import Record

THREADS = tl.constexpr(128)
# With 32 warps on a multiprocessor this keeps 32 KB on their way, twice what an H100's latency and
# bandwidth call for.
_ROWS_IN_FLIGHT = tl.constexpr(4)


class Entry(Record):
    """A feature of a launch."""

    feature: int  # Its place in the layout, and so among the bags.
    dim: int
    first_column: int
    mean: bool
    weighted: bool


class _Table(Record):
    """A row of the `tables` of `pool_ids`."""

    address: int
    rows: int
    stride: int


_ENTRY, _TABLE = Fields(Entry), Fields(_Table)


class Group(NamedTuple):
    """One launch: the features of one format that are summed, or that take a maximum."""

    kernel: Kernel
    format: str
    first_entry: int
    features: int
    most_words: int


class Launches(NamedTuple):
    groups: list[Group]
    entries: NDArray[Any]


_launches: WeakKeyDictionary[PoolLayout, Launches] = WeakKeyDictionary()


def launches_of(layout: PoolLayout) -> Launches:
    if known := _launches.get(layout):
        return known
    alike: dict[tuple[Kernel, str], list[int]] = {}
    for index, feature in enumerate(layout.features):
        own = pool_maxima if feature.maximum else pool_sums
        alike.setdefault((own, feature.format.name), []).append(index)
    groups: list[Group] = []
    entries: list[tuple[int, ...]] = []
    for (own, format), indices in alike.items():
        most_words = words_in_row(FORMATS[format], max(layout.features[i].dim for i in indices))
        groups.append(Group(own, format, len(entries), len(indices), most_words))
        for index in indices:
            each = layout.features[index]
            entries.append(
                (index, each.dim, layout.column_offsets[index], each.mean, each.weighted)
            )
    return _launches.setdefault(layout, Launches(groups, np.array(entries, Entry.dtype)))


def pool(
    addresses: torch.Tensor,
    offsets: torch.Tensor,
    weights: torch.Tensor | None,
    layout: PoolLayout,
    out: torch.Tensor,
) -> None:
    call, launches = Call(out), launches_of(layout)
    batch, dtype, entries = len(out), format_number("out", out), call.upload(launches.entries)
    for group in launches.groups:
        each = programs_for(batch * group.most_words, THREADS.value)
        call.launch(
            group.kernel,
            group.features * each,
            addresses,
            offsets,
            offsets.data_ptr() + 8,
            0 if weights is None else weights,
            entries + Entry.dtype.itemsize * group.first_entry,
            each,
            batch,
            out,
            dtype,
            layout.total_dim,
            variant=group.format,
        )
    call.run()


def pool_ids(
    ids: torch.Tensor,
    lengths: torch.Tensor,
    weights: torch.Tensor | None,
    tables: NDArray[np.int64],
    layout: PoolLayout,
    out: torch.Tensor,
) -> None:
    batch = checks.check_bags(ids.shape, lengths.shape, len(tables))
    check_dtype("ids", ids, checks.INDEX_DTYPES)
    call, launches, dtype = Call(ids), launches_of(layout), format_number("out", out)
    report = call.report("EmbeddingBags got an id outside its table, or lengths that do not fit")
    entries = call.upload(np.frombuffer(launches.entries.tobytes() + tables.tobytes(), np.int64))
    offsets = scan(call, lengths, report, total=ids.shape[0])
    for group in launches.groups:
        assert group.kernel is pool_sums, "only a server takes maxima"
        each = programs_for(batch * group.most_words, THREADS.value)
        call.launch(
            _pool_ids,
            group.features * each,
            ids,
            offsets,
            0 if weights is None else weights,
            entries + launches.entries.nbytes,
            entries + Entry.dtype.itemsize * group.first_entry,
            each,
            batch,
            out,
            dtype,
            layout.total_dim,
            report,
            variant=(group.format, ids.itemsize),
        )
    call.check(lambda: on_host.row_addresses(ids.cpu().numpy(), lengths.cpu().numpy(), tables))


@device_function
def _own_bags(
    starts: tl.tensor,
    ends: tl.tensor,
    entries: tl.tensor,
    programs_per_feature: tl.tensor,
    batch: tl.tensor,
    BITS: tl.constexpr,
) -> tl.tuple:
    """This program's entry, and each thread's sample, word, first row and number of rows."""
    PER_WORD: tl.constexpr = min(64 // BITS, MAX_PER_WORD)
    entry = int64s(entries) + tl.program_id(0) // programs_per_feature * _ENTRY.words
    width = (tl.load(entry + _ENTRY.dim) + PER_WORD - 1) // PER_WORD
    samples, words = places(tl.program_id(0) % programs_per_feature, width, THREADS)
    bags = tl.load(entry + _ENTRY.feature) * batch + samples
    first = tl.load(int64s(starts) + bags, samples < batch, other=0)
    lengths = tl.load(int64s(ends) + bags, samples < batch, other=0) - first
    return entry, samples, words, first, lengths


@device_function
def _load_keys(keys: tl.tensor, first: tl.tensor, left: tl.tensor) -> tl.tuple:
    """The addresses or ids of the next rows of each bag, and 0 past its end."""
    loaded: tl.tuple = ()
    for ahead in tl.static_range(_ROWS_IN_FLIGHT):
        loaded += (tl.load(keys + first + ahead, left > ahead, other=0),)
    return loaded


@device_function
def _to_addresses(ids: tl.tuple, left: tl.tensor, table: tl.tuple, is_bad: tl.tensor) -> tl.tuple:
    """An id outside its table gets ZERO_ROW, which adds nothing, as does one past a bag's end."""
    addresses: tl.tuple = ()
    first_row, rows, stride = table
    for ahead in tl.static_range(_ROWS_IN_FLIGHT):
        row = ids[ahead].to(tl.int64)
        is_inside = row.to(tl.uint64) < rows.to(tl.uint64)
        addresses += (tl.where((left > ahead) & is_inside, first_row + row * stride, 0),)
        is_bad |= (left > ahead) & ~is_inside
    return addresses, is_bad


@device_function
def _load_rows(
    addresses: tl.tuple,
    words: tl.tensor,
    weights: tl.tensor,
    weighted: tl.tensor,
    BITS: tl.constexpr,
    HEADER_VALUES: tl.constexpr,
) -> tl.tuple:
    """The word, header and weight of each of those rows."""
    loaded: tl.tuple = ()
    for ahead in tl.static_range(_ROWS_IN_FLIGHT):
        packed, header = load_words(addresses[ahead], words, BITS, HEADER_VALUES)
        weight = tl.load(weights + ahead, weighted & (addresses[ahead] != 0), other=1.0)
        loaded += ((packed, header, weight),)
    return loaded


@device_function
def _sum_bags(
    keys: tl.tensor,
    weights: tl.tensor,
    bags: tl.tuple,
    table: tl.tuple,
    DECODE: tl.constexpr,
    FACTOR: tl.constexpr,
    BITS: tl.constexpr,
    HEADER_VALUES: tl.constexpr,
) -> tl.tuple:
    """The sums or means of `_own_bags`, and which threads met a bad id. `keys` points to addresses
    or, if `table` is not empty, to ids of that table."""
    PER_WORD: tl.constexpr = min(64 // BITS, MAX_PER_WORD)
    entry, _, words, starts, lengths = bags
    weighted, weights = (
        tl.load(entry + _ENTRY.weighted) != 0,
        weights.to(tl.pointer_type(tl.float32)),
    )
    sums = tl.full([THREADS, PER_WORD], 0.0, tl.float32)
    bias_sums = tl.full([THREADS], 0.0, tl.float32)
    left, is_bad = lengths, tl.full([THREADS], 0, tl.int1)
    # Rows are loaded a round before they are added, and their keys a round before that. Within
    # one round the assembler would move each load down to its use, one wait after another.
    addresses = _load_keys(keys, starts, lengths)
    if len(table) > 0:
        addresses, is_bad = _to_addresses(addresses, left, table, is_bad)
    rows = _load_rows(addresses, words, weights + starts, weighted, BITS, HEADER_VALUES)
    upcoming = _load_keys(keys, starts + _ROWS_IN_FLIGHT, lengths - _ROWS_IN_FLIGHT)
    for _round in range(0, tl.max(lengths), _ROWS_IN_FLIGHT):
        for row in tl.static_range(_ROWS_IN_FLIGHT):
            packed, header, weight = rows[row]
            scale, bias = split_headers(header)
            codes = decode_words(packed, DECODE, BITS, KEEP_NAN=False)
            factor = weight * scale if HEADER_VALUES > 0 else weight
            if FACTOR != 1:
                factor *= FACTOR
            sums = tl.fma(codes, tl.broadcast_to(factor[:, None], codes.shape), sums)
            if HEADER_VALUES > 1:
                bias_sums = tl.fma(weight, bias, bias_sums)
        starts += _ROWS_IN_FLIGHT
        left -= _ROWS_IN_FLIGHT
        found = upcoming
        if len(table) > 0:
            found, is_bad = _to_addresses(upcoming, left, table, is_bad)
        rows = _load_rows(found, words, weights + starts, weighted, BITS, HEADER_VALUES)
        upcoming = _load_keys(keys, starts + _ROWS_IN_FLIGHT, left - _ROWS_IN_FLIGHT)

    sums += bias_sums[:, None]
    if tl.load(entry + _ENTRY.mean) != 0:
        sums = tl.div_rn(sums, tl.maximum(lengths, 1).to(tl.float32)[:, None])
    return sums, is_bad


@device_function
def _store_bags(
    values: tl.tensor,
    bags: tl.tuple,
    batch: tl.tensor,
    out: tl.tensor,
    dtype: tl.tensor,
    total_dim: tl.tensor,
) -> None:
    entry, samples, words = bags[0], bags[1], bags[2]
    first_column, dim = tl.load(entry + _ENTRY.first_column), tl.load(entry + _ENTRY.dim)
    store_words(out, dtype, total_dim, first_column, dim, samples, words, values, samples < batch)


@kernel(THREADS.value // 32, READERS, is_served=True)
def pool_sums(
    addresses: Pointer,
    starts: Pointer,
    ends: Pointer,
    weights: Pointer,
    entries: Pointer,
    programs_per_feature: tl.int64,
    batch: tl.int64,
    out: Pointer,
    value_format: tl.int64,
    total_dim: tl.int64,
    DECODE: tl.constexpr,
    FACTOR: tl.constexpr,
    BITS: tl.constexpr,
    HEADER_VALUES: tl.constexpr,
) -> None:
    """Bag i is addresses[starts[i]:ends[i]], so the bags may lie in any order."""
    bags = _own_bags(starts, ends, entries, programs_per_feature, batch, BITS)
    sums, _ = _sum_bags(int64s(addresses), weights, bags, (), DECODE, FACTOR, BITS, HEADER_VALUES)
    _store_bags(sums, bags, batch, out, value_format, total_dim)


@kernel(
    THREADS.value // 32,
    {
        (format, ids.primitive_bitwidth // 8): (*reader, ids)
        for format, reader in READERS.items()
        for ids in (tl.int32, tl.int64)
    },
)
def _pool_ids(
    ids: Pointer,
    offsets: Pointer,
    weights: Pointer,
    tables: Pointer,
    entries: Pointer,
    programs_per_feature: tl.int64,
    batch: tl.int64,
    out: Pointer,
    value_format: tl.int64,
    total_dim: tl.int64,
    report: Pointer,
    DECODE: tl.constexpr,
    FACTOR: tl.constexpr,
    BITS: tl.constexpr,
    HEADER_VALUES: tl.constexpr,
    ID: tl.constexpr,
) -> None:
    bags = _own_bags(offsets, int64s(offsets) + 1, entries, programs_per_feature, batch, BITS)
    own = int64s(tables) + tl.load(bags[0] + _ENTRY.feature) * _TABLE.words
    table = tl.load(own + _TABLE.address), tl.load(own + _TABLE.rows), tl.load(own + _TABLE.stride)
    keys = ids.to(tl.pointer_type(ID))
    sums, is_bad = _sum_bags(keys, weights, bags, table, DECODE, FACTOR, BITS, HEADER_VALUES)
    _store_bags(sums, bags, batch, out, value_format, total_dim)
    mark(report, is_bad)


@kernel(THREADS.value // 32, READERS, is_served=True)
def pool_maxima(
    addresses: Pointer,
    starts: Pointer,
    ends: Pointer,
    weights: Pointer,
    entries: Pointer,
    programs_per_feature: tl.int64,
    batch: tl.int64,
    out: Pointer,
    value_format: tl.int64,
    total_dim: tl.int64,
    DECODE: tl.constexpr,
    FACTOR: tl.constexpr,
    BITS: tl.constexpr,
    HEADER_VALUES: tl.constexpr,
) -> None:
    """Is launched like `pool_sums`, and reads no weights."""
    bags = _own_bags(starts, ends, entries, programs_per_feature, batch, BITS)
    words, own, lengths = bags[2], int64s(addresses) + bags[3], bags[4]
    # A row is loaded a round before it is used, and its address a round before that.
    PER_WORD: tl.constexpr = min(64 // BITS, MAX_PER_WORD)
    largest = tl.full([THREADS, PER_WORD], 0.0, tl.float32)
    packed, headers = load_words(tl.load(own, lengths > 0, other=0), words, BITS, HEADER_VALUES)
    upcoming = tl.load(own + 1, lengths > 1, other=0)
    for row in range(tl.max(lengths)):
        values = dequantize_words(packed, headers, DECODE, FACTOR, BITS, HEADER_VALUES)
        wins = (lengths > row)[:, None] & ((values > largest) | (row == 0))
        largest = tl.where(wins, values, largest)
        packed, headers = load_words(upcoming, words, BITS, HEADER_VALUES)
        upcoming = tl.load(own + row + 2, lengths > row + 2, other=0)
    _store_bags(largest, bags, batch, out, value_format, total_dim)
