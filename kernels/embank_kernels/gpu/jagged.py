"""Rebatch, pad and unpad, for values of any dtype and width.

Programs share out the result evenly, however uneven the bags are, and copy it in the widest units,
up to 16 bytes, that the size and alignment of an entry allow.
"""

import math
import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from embank_kernels import checks
from embank_kernels.backend import Keep, Side
from embank_kernels.cpu.ops.bags import sum_lengths
from embank_kernels.gpu.indexing import int64s, load_integers, places, search, store_integers
from embank_kernels.gpu.launching.calls import REPORT, Call, mark
from embank_kernels.gpu.launching.jit import (
    Pointer,
    Variants,
    device_function,
    kernel,
    programs_for,
)
from embank_kernels.gpu.offsets import ANY_TOTAL, refuse_lengths, scan, within
from embank_kernels.gpu.values import aligned, check_dtype, typed

_UNITS = tl.constexpr(1024)
_BLOCK = tl.constexpr(512)
# A unit's bytes, and the integers that it is moved as.
_UNIT_TYPES: Variants = {
    1: (tl.int8, 1),
    2: (tl.int16, 1),
    4: (tl.int32, 1),
    8: (tl.int64, 1),
    16: (tl.int64, 2),
}


def rebatch(
    values: torch.Tensor,
    lengths: torch.Tensor,
    batch_sizes: Sequence[int],
    broadcast: bool = False,
    total_length: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The bags of one feature of one request stay together, as a run. So it moves runs."""
    features = checks.check_rebatch(values.shape, lengths.shape, batch_sizes, broadcast)
    check_dtype("lengths", lengths, checks.INDEX_DTYPES)
    # Without `broadcast`, empty requests hold no bags and would only cost time for each feature.
    first_samples = [0, *accumulate(batch_sizes if broadcast else filter(None, batch_sizes))]
    call, count, requests = Call(values), values.shape[0], len(first_samples) - 1
    runs, new_lengths = requests * features, lengths.new_empty(features * first_samples[-1])
    report = call.report("rebatch got lengths that do not fit its values")
    samples = call.upload(np.array(first_samples, np.int64))
    offsets = call.scratch(3 * runs + 1)
    starts, sizes = offsets + 8 * (runs + 1), offsets + 8 * (2 * runs + 1)
    shape = samples, requests, features, int(broadcast), count
    call.launch(_sum_runs, runs, *shape, lengths, lengths.itemsize, new_lengths, sizes, report)
    promised = total_length if call.is_captured and total_length is not None else ANY_TOTAL.value
    call.launch(_place_runs, 1, *shape, promised, sizes, starts, offsets, report)

    def refuse() -> None:
        refuse_lengths(lengths, count)
        sum_lengths(new_lengths.cpu().numpy())

    total = call.total(total_length, refuse) if broadcast else count
    checks.check_total_length(total_length, total)
    out = values.new_empty((total, *values.shape[1:]))
    kind = "repeated" if broadcast else "plain"
    _concatenate(call, values, _Runs(kind, runs, offsets, starts, periods=sizes), out)
    if broadcast:
        call.run()
    else:
        call.check(refuse)
    return out, new_lengths


def pad(
    values: torch.Tensor,
    lengths: torch.Tensor,
    max_length: int,
    pad_bytes: bytes,
    keep: Keep = "first",
    side: Side = "right",
) -> torch.Tensor:
    checks.check_pad(values.shape, lengths.shape, max_length, keep, side)
    call, count, bags = Call(values), values.shape[0], lengths.shape[0]
    report = call.report("pad got lengths that do not fit its values")
    offsets = scan(call, lengths, report, total=count)
    out = values.new_empty((bags, max_length, *values.shape[1:]))
    source, unit, width = _in_units(values, math.prod(values.shape[1:]))
    call.launch(
        _pad,
        programs_for(out.nbytes, unit * _UNITS.value),
        source,
        width,
        offsets,
        bags,
        max_length,
        int(keep == "last"),
        int(side == "left"),
        *struct.unpack("<qq", pad_bytes * (16 // len(pad_bytes))),
        out,
        variant=unit,
    )
    call.check(lambda: refuse_lengths(lengths, count))
    return out


def unpad(
    dense: torch.Tensor,
    lengths: torch.Tensor,
    side: Side = "right",
    total_length: int | None = None,
) -> torch.Tensor:
    checks.check_unpad(dense.shape, lengths.shape, side)
    call, (bags, max_length) = Call(dense), dense.shape[:2]
    report = call.report("unpad got lengths that do not fit its values")
    promised = total_length if call.is_captured and total_length is not None else ANY_TOTAL.value
    offsets = scan(call, lengths, report, total=promised, longest=max_length)

    def refuse() -> None:
        given = lengths.cpu().numpy()
        sum_lengths(given)
        for bag in np.flatnonzero(given > max_length)[:1].tolist():
            raise checks.length_over_max(bag, int(given[bag]), max_length)

    total = call.total(total_length, refuse)
    checks.check_total_length(total_length, total)
    out = dense.new_empty((total, *dense.shape[2:]))
    runs = _Runs("padded", bags, offsets, pitch=max_length, pad_left=side == "left")
    _concatenate(call, dense, runs, out)
    call.run()
    return out


class _Runs(NamedTuple):
    """Pieces of a source that make up a result. Run i fills offsets[i]:offsets[i + 1].

    A "plain" run is copied from starts[i] on, and a "repeated" one starts over there every
    periods[i] entries. A "padded" one is the filled part of the source's i-th `pitch` entries.
    The three arrays are addresses.
    """

    kind: str
    runs: int
    offsets: int
    starts: int = 0
    periods: int = 0
    pitch: int = 0
    pad_left: int = 0


def _concatenate(call: Call, values: torch.Tensor, runs: _Runs, out: torch.Tensor) -> None:
    if out.numel() and runs.runs:
        source, unit, width = _in_units(values, math.prod(out.shape[1:]))
        programs, entries = programs_for(out.nbytes, unit * _UNITS.value), values.nbytes // unit
        call.launch(
            _copy,
            programs,
            source,
            entries // width,
            width,
            *runs[1:],
            len(out),
            out,
            variant=(unit, runs.kind),
        )


def _in_units(values: torch.Tensor, entry_size: int) -> tuple[torch.Tensor, int, int]:
    """The values, the bytes of a unit, which is whole elements, and the units in an entry."""
    source, entry_bytes = aligned(values, values.itemsize), entry_size * values.itemsize
    unit = math.gcd(16, entry_bytes, source.data_ptr())
    return source, unit, entry_bytes // unit


@kernel(4)
def _sum_runs(
    first_samples: Pointer,
    requests: tl.int64,
    features: tl.int64,
    broadcast: tl.int64,
    entries: tl.int64,
    lengths: Pointer,
    itemsize: tl.int64,
    new_lengths: Pointer,
    sizes: Pointer,
    report: Pointer,
) -> None:
    """A program has one run, in the result's order. It moves its lengths and adds them up."""
    run = tl.program_id(0).to(tl.int64)
    feature, request = run // requests, run % requests
    first = tl.load(int64s(first_samples) + request)
    samples = tl.load(int64s(first_samples) + request + 1) - first
    target = feature * tl.load(int64s(first_samples) + requests) + first
    bags = tl.where(broadcast != 0, 1, samples)
    source = tl.where(broadcast != 0, request, first) * features + feature * bags
    totals = tl.full([_BLOCK], 0, tl.int64)
    for block in range(0, tl.maximum(bags, samples), _BLOCK):
        index = block + tl.arange(0, _BLOCK).to(tl.int64)
        given = load_integers(lengths, itemsize, source + tl.minimum(index, bags - 1), True)
        store_integers(new_lengths, itemsize, target + index, given, index < samples)
        mark(report, given != within(given, entries))
        totals += tl.where(index < bags, within(given, entries), 0)
    tl.store(int64s(sizes) + run, tl.sum(totals))


@kernel(4)
def _place_runs(
    first_samples: Pointer,
    requests: tl.int64,
    features: tl.int64,
    broadcast: tl.int64,
    entries: tl.int64,
    total: tl.int64,
    sizes: Pointer,
    starts: Pointer,
    offsets: Pointer,
    report: Pointer,
) -> None:
    """One program adds up the runs in the source's order, for `starts`, and in the result's."""
    runs, read, written = requests * features, entries * 0, entries * 0
    for block in range((runs + _BLOCK - 1) // _BLOCK):
        index = block * _BLOCK + tl.arange(0, _BLOCK).to(tl.int64)
        live = index < runs
        request, feature = places(block + runs * 0, features, _BLOCK)
        size = tl.load(int64s(sizes) + feature * requests + request, live, other=0)
        ends = read + tl.cumsum(size)
        tl.store(int64s(starts) + feature * requests + request, ends - size, live)
        read += tl.sum(size)

        first = int64s(first_samples) + places(block + runs * 0, requests, _BLOCK)[1]
        size = tl.load(int64s(sizes) + index, live, other=0)
        size *= tl.where(broadcast != 0, tl.load(first + 1) - tl.load(first), 1)
        new_ends = written + tl.cumsum(size)
        tl.store(int64s(offsets) + index, new_ends - size, live)
        written += tl.sum(size)
        mark(report, (ends | size | new_ends) < 0)
    tl.store(int64s(offsets) + runs, written)
    tl.store(int64s(report) + REPORT.total, written)
    if (read != entries) | ((total != ANY_TOTAL) & (written != total)):
        tl.store(int64s(report) + REPORT.is_bad, 1)


@device_function
def _units(base: tl.tensor, index: tl.tensor, TYPE: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    return typed(base, (index * PARTS)[:, None] + tl.arange(0, PARTS)[None, :], TYPE, PARTS)


@kernel(
    8,
    {
        (unit, kind): (*types, kind)
        for unit, types in _UNIT_TYPES.items()
        for kind in ("plain", "repeated", "padded")
    },
)
def _copy(
    source: Pointer,
    source_entries: tl.int64,
    width: tl.int64,
    runs: tl.int64,
    offsets: Pointer,
    starts: Pointer,
    periods: Pointer,
    pitch: tl.int64,
    pad_left: tl.int64,
    count: tl.int64,
    out: Pointer,
    TYPE: tl.constexpr,
    PARTS: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """See `_Runs`. Whatever those hold, it reads only the source."""
    entries, columns = places(tl.program_id(0), width, _UNITS)
    # Once a program knows its first run and a bound on its last, its threads search only a few.
    first_unit, bounds = tl.program_id(0).to(tl.int64) * _UNITS, int64s(offsets)
    first, last_entry = search(bounds, 1, runs, first_unit // width), (first_unit + _UNITS) // width
    span = first * 0 + 1
    while (first + span < runs) & (tl.load(bounds + tl.minimum(first + span, runs)) <= last_entry):
        span *= 2
    own = first + search(bounds + first, 1, tl.minimum(span, runs - first), entries)
    origins = entries - tl.load(bounds + own)
    if KIND == "repeated":
        origins %= tl.maximum(tl.load(int64s(periods) + own), 1)
    if KIND != "padded":
        origins += tl.load(int64s(starts) + own)
    else:
        spare = pitch - (tl.load(bounds + own + 1) - tl.load(bounds + own))
        origins += own * pitch + pad_left * spare
    index = first_unit + tl.arange(0, _UNITS)
    inside = ((index < count * width) & (origins.to(tl.uint64) < source_entries.to(tl.uint64)))[
        :, None
    ]
    units = tl.load(_units(source, origins * width + columns, TYPE, PARTS), inside, other=0)
    tl.store(_units(out, index, TYPE, PARTS), units, (index < count * width)[:, None])


@kernel(8, _UNIT_TYPES)
def _pad(
    source: Pointer,
    width: tl.int64,
    offsets: Pointer,
    count: tl.int64,
    max_length: tl.int64,
    keep_last: tl.int64,
    pad_left: tl.int64,
    fill_low: tl.int64,
    fill_high: tl.int64,
    out: Pointer,
    TYPE: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    bag_units = max_length.to(tl.int64) * width
    bags, columns = places(tl.program_id(0), bag_units, _UNITS)
    live = bags < count
    starts = tl.load(int64s(offsets) + bags, live, other=0) * width
    ends = tl.load(int64s(offsets) + bags + 1, live, other=0) * width
    kept = tl.minimum(ends - starts, bag_units)
    first = tl.where(keep_last != 0, ends - kept, starts)
    place = tl.where(pad_left != 0, columns - (bag_units - kept), columns)
    inside = ((place >= 0) & (place < kept))[:, None]
    fill = tl.where(tl.arange(0, PARTS) == 0, fill_low, fill_high).to(TYPE)[None, :]
    units = tl.load(_units(source, first + place, TYPE, PARTS), inside, other=fill)
    tl.store(_units(out, bags * bag_units + columns, TYPE, PARTS), units, live[:, None])
