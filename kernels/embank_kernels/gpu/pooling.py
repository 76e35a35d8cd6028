"""The pooled lookup, in one launch for each row format of a batch.

A thread owns one word of one bag and adds up the bag's rows in their order, so a sum depends on
its bag alone, and neighbouring threads read neighbouring words.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import triton.language as tl

from embank_kernels.formats import FORMATS
from embank_kernels.gpu.codecs import READERS
from embank_kernels.gpu.indexing import int64s, places
from embank_kernels.gpu.jit import Pointer, device_function, kernel, programs_for
from embank_kernels.gpu.maximum import pool_maxima
from embank_kernels.gpu.values import format_number
from embank_kernels.gpu.words import (
    MAX_PER_WORD,
    decode_words,
    load_words,
    split_headers,
    store_words,
    words_in_row,
)
from embank_kernels.pooling import PoolLayout

_THREADS = tl.constexpr(128)
# With 32 warps on a multiprocessor this keeps 32 KB on their way, twice what an H100's latency and
# bandwidth call for.
_ROWS_IN_FLIGHT = tl.constexpr(4)


class _Group(NamedTuple):
    """The features of one format that are summed, or that take a maximum."""

    format: str
    maximum: bool
    table: torch.Tensor  # int64 [features, 5]: index, dim, first column, mean, weighted.
    features: int
    most_words: int


# Each stream uploads its own tables, so that none has to wait for another's copy.
_groups: WeakKeyDictionary[PoolLayout, dict[object, list[_Group]]] = WeakKeyDictionary()


def pool(
    addresses: torch.Tensor,
    offsets: torch.Tensor,
    weights: torch.Tensor | None,
    layout: PoolLayout,
    out: torch.Tensor,
    ends: torch.Tensor | None = None,
) -> None:
    """With `ends`, `offsets` has only the bags' starts, and the bags may lie in any order."""
    batch = out.shape[0]
    dtype = format_number("out", out)
    by_stream = _groups.setdefault(layout, {})
    stream = torch.accelerator.current_stream(out.get_device()) if out.is_cuda else None
    if stream not in by_stream:
        by_stream[stream] = _upload_groups(layout, out.device)
    for group in by_stream[stream]:
        programs = programs_for(batch * group.most_words, _THREADS.value)
        launch = pool_maxima if group.maximum else _pool
        factors = [] if group.maximum else [addresses if weights is None else weights]
        launch(
            group.features * programs,
            addresses,
            offsets,
            offsets[1:] if ends is None else ends,
            *factors,
            group.table,
            programs,
            batch,
            out,
            dtype,
            layout.total_dim,
            variant=group.format,
        )


def _upload_groups(layout: PoolLayout, device: torch.device) -> list[_Group]:
    by_format: dict[tuple[str, bool], list[tuple[int, ...]]] = {}
    for index, feature in enumerate(layout.features):
        row = index, feature.dim, layout.column_offsets[index], feature.mean, feature.weighted
        by_format.setdefault((feature.format.name, feature.maximum), []).append(row)
    groups = []
    for (name, maximum), rows in by_format.items():
        # CUDA has staged a copy from pageable memory by the time that the call returns.
        table = torch.tensor(rows, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
        most_words = words_in_row(FORMATS[name], max(row[1] for row in rows))
        groups.append(_Group(name, maximum, table, len(rows), most_words))
    return groups


@device_function
def _load_addresses(addresses: tl.tensor, first: tl.tensor, left: tl.tensor) -> tl.tuple:
    """The next rows of each bag. Past a bag's end they are ZERO_ROW, which adds nothing."""
    loaded: tl.tuple = ()
    for ahead in tl.static_range(_ROWS_IN_FLIGHT):
        loaded += (tl.load(int64s(addresses) + first + ahead, left > ahead, other=0),)
    return loaded


@device_function
def _load_rows(
    addresses: tl.tuple,
    words: tl.tensor,
    weights: tl.tensor,
    weighted: tl.tensor,
    first: tl.tensor,
    BITS: tl.constexpr,
    HEADER_VALUES: tl.constexpr,
) -> tl.tuple:
    """The word, header and weight of each of those rows."""
    loaded: tl.tuple = ()
    for ahead in tl.static_range(_ROWS_IN_FLIGHT):
        packed, header = load_words(addresses[ahead], words, BITS, HEADER_VALUES)
        pointers = weights.to(tl.pointer_type(tl.float32)) + first + ahead
        weight = tl.load(pointers, weighted & (addresses[ahead] != 0), other=1.0)
        loaded += ((packed, header, weight),)
    return loaded


@kernel(_THREADS.value // 32, READERS)
def _pool(
    addresses: Pointer,
    offsets: Pointer,
    ends: Pointer,
    weights: Pointer,
    table: Pointer,
    programs_per_feature: tl.int64,
    batch: tl.int64,
    out: Pointer,
    dtype: tl.int64,
    total_dim: tl.int64,
    DECODE: tl.constexpr,
    FACTOR: tl.constexpr,
    BITS: tl.constexpr,
    HEADER_VALUES: tl.constexpr,
) -> None:
    PER_WORD: tl.constexpr = min(64 // BITS, MAX_PER_WORD)
    entry = int64s(table) + tl.program_id(0) // programs_per_feature * 5
    feature, dim, first_column = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    mean, weighted = tl.load(entry + 3) != 0, tl.load(entry + 4) != 0

    program = tl.program_id(0) % programs_per_feature
    samples, words = places(program, (dim + PER_WORD - 1) // PER_WORD, _THREADS)
    live = samples < batch
    bags = feature * batch + samples
    starts = tl.load(int64s(offsets) + bags, live, other=0)
    lengths = tl.load(int64s(ends) + bags, live, other=0) - starts

    sums = tl.full([_THREADS, PER_WORD], 0.0, tl.float32)
    bias_sums = tl.full([_THREADS], 0.0, tl.float32)
    left = lengths
    # Rows are loaded a round before they are added, and their addresses a round before that.
    # Within one round the assembler would move each load down to its use, one wait after another.
    upcoming = _load_addresses(addresses, starts, lengths)
    rows = _load_rows(upcoming, words, weights, weighted, starts, BITS, HEADER_VALUES)
    upcoming = _load_addresses(addresses, starts + _ROWS_IN_FLIGHT, lengths - _ROWS_IN_FLIGHT)
    for _ in range(0, tl.max(lengths), _ROWS_IN_FLIGHT):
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
        rows = _load_rows(upcoming, words, weights, weighted, starts, BITS, HEADER_VALUES)
        upcoming = _load_addresses(addresses, starts + _ROWS_IN_FLIGHT, left - _ROWS_IN_FLIGHT)

    sums += bias_sums[:, None]
    if mean:
        sums = tl.div_rn(sums, tl.maximum(lengths, 1).to(tl.float32)[:, None])
    store_words(out, dtype, total_dim, first_column, dim, samples, words, sums, live)
