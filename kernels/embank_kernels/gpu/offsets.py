"""Lengths to offsets, checked on the device."""

import numpy as np
import torch
import triton.language as tl

from embank_kernels import checks
from embank_kernels.cpu.ops import bags as on_host
from embank_kernels.gpu.indexing import int64s, load_integers
from embank_kernels.gpu.launching.calls import REPORT, Call, mark
from embank_kernels.gpu.launching.jit import Pointer, device_function, kernel, programs_for
from embank_kernels.gpu.values import check_dtype

ANY_TOTAL = tl.constexpr(-1)
_NO_LIMIT = tl.constexpr(2**63 - 1)
_BLOCK = tl.constexpr(1024)
# A program of the scan reads the sums of all those before it as one block.
_MAX_PROGRAMS = _BLOCK.value


def scan(
    call: Call,
    lengths: torch.Tensor,
    report: int,
    total: int = ANY_TOTAL.value,
    longest: int = _NO_LIMIT.value,
    out: torch.Tensor | None = None,
) -> int:
    """Returns the address of the offsets. Lengths that are negative, over `longest`, or do not add
    up to `total` mark the report, and are cut so that the offsets still rise and stay in bounds."""
    check_dtype("lengths", lengths, checks.INDEX_DTYPES)
    bags, itemsize = lengths.shape[0], lengths.itemsize
    blocks_each = programs_for(bags + 1, _MAX_PROGRAMS * _BLOCK.value)
    programs = programs_for(bags + 1, blocks_each * _BLOCK.value)
    if out is None:
        sums = call.scratch(programs + bags + 1)
        offsets = sums + 8 * programs
    else:
        sums, offsets = call.scratch(programs) if programs > 1 else 0, out.data_ptr()
    if total != ANY_TOTAL.value:
        longest = min(longest, total)
    if programs > 1:
        call.launch(_sum_shares, programs - 1, lengths, itemsize, longest, blocks_each, sums)
    call.launch(
        _scan, programs, lengths, itemsize, bags, longest, total, blocks_each, sums, offsets, report
    )
    return offsets


def lengths_to_offsets(lengths: torch.Tensor) -> torch.Tensor:
    checks.check_lengths(lengths.shape)
    call, offsets = Call(lengths), lengths.new_empty(lengths.shape[0] + 1, dtype=torch.int64)
    report = call.report("lengths_to_offsets got lengths that are negative or overflow")
    scan(call, lengths, report, out=offsets)
    call.check(lambda: on_host.sum_lengths(lengths.cpu().numpy()))
    return offsets


def refuse_lengths(lengths: torch.Tensor, count: int) -> None:
    """Raises, in the words of the CPU, unless they are those of `count` values."""
    on_host.offsets_into("values", np.empty((count, 0)), lengths.cpu().numpy())


@device_function
def within(lengths: tl.tensor, longest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(lengths, 0), longest)


@kernel(8)
def _sum_shares(
    lengths: Pointer, itemsize: tl.int64, longest: tl.int64, blocks_each: tl.int64, sums: Pointer
) -> None:
    """The sum of each program's share. It is not run for the last, the only one that is partial."""
    first = tl.program_id(0).to(tl.int64) * blocks_each
    totals = tl.full([_BLOCK], 0, tl.int64)
    for block in range(blocks_each):
        bags = (first + block) * _BLOCK + tl.arange(0, _BLOCK)
        totals += within(load_integers(lengths, itemsize, bags, True), longest)
    tl.store(int64s(sums) + tl.program_id(0), tl.sum(totals))


@kernel(8)
def _scan(
    lengths: Pointer,
    itemsize: tl.int64,
    count: tl.int64,
    longest: tl.int64,
    total: tl.int64,
    blocks_each: tl.int64,
    sums: Pointer,
    offsets: Pointer,
    report: Pointer,
) -> None:
    lanes = tl.arange(0, _BLOCK)
    first = tl.program_id(0).to(tl.int64) * blocks_each
    limit = tl.where(total == ANY_TOTAL, _NO_LIMIT, total)
    before = tl.sum(tl.load(int64s(sums) + lanes, lanes < tl.program_id(0), other=0))
    for block in range(blocks_each):
        bags = (first + block) * _BLOCK + lanes
        given = load_integers(lengths, itemsize, bags, bags < count)
        sizes = within(given, longest)
        ends = before + tl.cumsum(sizes)
        tl.store(int64s(offsets) + bags, within(ends - sizes, limit), bags <= count)
        tl.store(int64s(report) + REPORT.total + bags * 0, ends, bags == count)
        misses_total = (bags == count) & (total != ANY_TOTAL) & (ends != total)
        # The first sum to overflow is negative, whatever the later ones wrap around to.
        mark(report, (given != sizes) | (ends < 0) | misses_total)
        before += tl.sum(sizes)
