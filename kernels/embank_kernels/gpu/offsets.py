"""Lengths to offsets and dense ids to row addresses, both checked on the device."""

import torch
import triton.language as tl

from embank_kernels import checks
from embank_kernels.gpu.indexing import (
    NONE_BAD,
    int64s,
    load_integers,
    new_report,
    report,
    search,
)
from embank_kernels.gpu.jit import Pointer, kernel, programs_for
from embank_kernels.gpu.values import check_dtype

_BLOCK = tl.constexpr(1024)
# A program of the scan reads the sums of all those before it as one block.
_MAX_PROGRAMS = _BLOCK.value


def scan(lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The offsets, and a report of the first bag that is negative or overflows. Does not wait."""
    bags = len(lengths)
    blocks_each = programs_for(bags + 1, _MAX_PROGRAMS * _BLOCK.value)
    programs = programs_for(bags + 1, blocks_each * _BLOCK.value)
    sums = lengths.new_empty(programs, dtype=torch.int64)
    offsets = lengths.new_empty(bags + 1, dtype=torch.int64)
    first_bad = new_report(lengths.device)
    _sum_shares(programs - 1, lengths, lengths.itemsize, blocks_each, sums)
    _scan(programs, lengths, lengths.itemsize, bags, blocks_each, sums, offsets, first_bad)
    return offsets, first_bad


def lengths_to_offsets(lengths: torch.Tensor) -> torch.Tensor:
    checks.check_lengths(lengths.shape)
    check_dtype("lengths", lengths, checks.INDEX_DTYPES)
    offsets, first_bad = scan(lengths)
    if int(first_bad) == NONE_BAD:
        return offsets
    negative = (lengths < 0).nonzero()
    if len(negative):
        bag = int(negative[0])
        raise checks.negative_length(bag, int(lengths[bag]))
    raise checks.lengths_overflow()


def offsets_into(name: str, count: int, lengths: torch.Tensor) -> torch.Tensor:
    """The offsets of bags that must add up to the `count` entries of `name`."""
    offsets = lengths_to_offsets(lengths)
    total = int(offsets[-1])
    if total != count:
        raise checks.wrong_total(total, count, name)
    return offsets


def row_addresses(
    ids: torch.Tensor, lengths: torch.Tensor, tables: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    features = len(tables)
    batch = checks.check_bags(ids.shape, lengths.shape, features)
    check_dtype("ids", ids, checks.INDEX_DTYPES)
    count = len(ids)
    offsets = offsets_into("ids", count, lengths)
    addresses = ids.new_empty(count, dtype=torch.int64)
    first_bad = new_report(ids.device)
    programs = programs_for(count, _BLOCK.value)
    _address(
        programs, ids, ids.itemsize, count, offsets, batch, tables, features, addresses, first_bad
    )
    bad = int(first_bad)
    if bad != NONE_BAD:
        feature = int((offsets[batch::batch] <= bad).sum())
        raise checks.id_out_of_range(feature, int(ids[bad]), int(tables[feature, 1]))
    return addresses, offsets


@kernel(8)
def _sum_shares(lengths: Pointer, itemsize: tl.int64, blocks_each: tl.int64, sums: Pointer) -> None:
    """The sum of each program's share. It is not run for the last, the only one that is partial."""
    first = tl.program_id(0).to(tl.int64) * blocks_each
    totals = tl.full([_BLOCK], 0, tl.int64)
    for block in range(blocks_each):
        bags = (first + block) * _BLOCK + tl.arange(0, _BLOCK)
        totals += load_integers(lengths, itemsize, bags, True)
    tl.store(int64s(sums) + tl.program_id(0), tl.sum(totals))


@kernel(8)
def _scan(
    lengths: Pointer,
    itemsize: tl.int64,
    count: tl.int64,
    blocks_each: tl.int64,
    sums: Pointer,
    offsets: Pointer,
    first_bad: Pointer,
) -> None:
    within = tl.arange(0, _BLOCK)
    first = tl.program_id(0).to(tl.int64) * blocks_each
    before = tl.sum(tl.load(int64s(sums) + within, within < tl.program_id(0), other=0))
    for block in range(blocks_each):
        bags = (first + block) * _BLOCK + within
        sizes = load_integers(lengths, itemsize, bags, bags < count)
        ends = before + tl.cumsum(sizes)
        tl.store(int64s(offsets) + bags, ends - sizes, bags <= count)
        # The first sum to overflow is negative, whatever the later ones wrap around to.
        report(first_bad, bags, (sizes | ends) < 0)
        before += tl.sum(sizes)


@kernel(8)
def _address(
    ids: Pointer,
    itemsize: tl.int64,
    count: tl.int64,
    offsets: Pointer,
    batch: tl.int64,
    tables: Pointer,
    features: tl.int64,
    addresses: Pointer,
    first_bad: Pointer,
) -> None:
    index = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    live = index < count
    rows = load_integers(ids, itemsize, index, live)
    table = int64s(tables) + 3 * search(offsets, batch, features, index)
    tl.store(int64s(addresses) + index, tl.load(table) + rows * tl.load(table + 2), live)
    report(first_bad, index, live & ((rows < 0) | (rows >= tl.load(table + 1))))
