"""Rows by address, dequantized or as their codes. Padding is the address ZERO_ROW."""

from typing import NamedTuple

import torch
import triton.language as tl

from embank_kernels import checks
from embank_kernels.formats import FORMATS, ROW_ALIGNMENT, RowFormat
from embank_kernels.gpu.codecs import READERS
from embank_kernels.gpu.indexing import Fields, int64s, places, search
from embank_kernels.gpu.launching.calls import Call
from embank_kernels.gpu.launching.jit import Pointer, device_function, kernel, programs_for
from embank_kernels.gpu.values import aligned, check_dtype, format_number
from embank_kernels.gpu.words import (
    MAX_PER_WORD,
    dequantize_words,
    load_words,
    split_headers,
    store_words,
    words_in_row,
)
from embank_kernels.records import Record

# Words a program. Narrower codes decode to more values, which take more registers.
_WORDS = {32: 512, 16: 512, 8: 256, 4: 128, 2: 128}
_CODE_WORDS = tl.constexpr(256)


class Job(Record):
    """One of the many gathers that a launch can do."""

    first_program: int
    addresses: int
    count: int
    width: int  # The dim, or else the bytes of a row's codes.
    out: int
    scales: int  # Only for codes, as is `biases`, which is 0 for a format without them.
    biases: int


_JOB = Fields(Job)


class JobShape(NamedTuple):
    row_words: int
    program_words: int
    width: int


def job_shape(format: RowFormat, dim: int, as_codes: bool) -> JobShape:
    if as_codes:
        code_bytes = format.code_bytes(dim)
        return JobShape(programs_for(code_bytes, 8), _CODE_WORDS.value, code_bytes)
    return JobShape(words_in_row(format, dim), _WORDS[format.bits], dim)


def gather(addresses: torch.Tensor, format: RowFormat, out: torch.Tensor) -> None:
    _gather(addresses, 0, format, out)


def _gather(source: torch.Tensor, stride: int, format: RowFormat, out: torch.Tensor) -> None:
    call, (count, dim), dtype = Call(out), out.shape, format_number("out", out)
    programs = programs_for(count * words_in_row(format, dim), _WORDS[format.bits])
    call.launch(
        gather_values, programs, 0, 0, source, stride, count, dim, out, dtype, variant=format.name
    )
    call.run()


def gather_codes(
    addresses: torch.Tensor,
    format: RowFormat,
    codes: torch.Tensor,
    scales: torch.Tensor,
    biases: torch.Tensor,
) -> None:
    call, (count, code_bytes) = Call(codes), codes.shape
    programs = programs_for(count * programs_for(code_bytes, 8), _CODE_WORDS.value)
    call.launch(gather_stored, programs, 0, 0, addresses, count, code_bytes, codes, scales, biases)
    call.run()


def dequantize_rows(
    rows: torch.Tensor, format: RowFormat, dim: int, dtype: RowFormat
) -> torch.Tensor:
    checks.check_dequantize_rows(rows.shape, format, dim, dtype)
    check_dtype("rows", rows, ("uint8",))
    count, stride = rows.shape
    out = rows.new_empty((count, dim), dtype=getattr(torch, dtype.dtype))
    _gather(aligned(rows, ROW_ALIGNMENT), stride, format, out)
    return out


@device_function
def _own_job(jobs: tl.tensor, job_count: tl.tensor) -> tl.tuple:
    """This program's job, and its number among the job's programs."""
    program, firsts = tl.program_id(0).to(tl.int64), int64s(jobs) + _JOB.first_program
    job = int64s(jobs) + _JOB.words * search(firsts, _JOB.words, job_count, program)
    return job, program - tl.load(job + _JOB.first_program)


@kernel(4, {name: (*READERS[name], _WORDS[f.bits]) for name, f in FORMATS.items()}, is_served=True)
def gather_values(
    jobs: Pointer,
    job_count: tl.int64,
    addresses: Pointer,
    stride: tl.int64,
    count: tl.int64,
    dim: tl.int64,
    out: Pointer,
    value_format: tl.int64,
    DECODE: tl.constexpr,
    FACTOR: tl.constexpr,
    BITS: tl.constexpr,
    HEADER_VALUES: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """Does the `jobs` or, if there are none, the one that its parameters describe. With a
    `stride`, `addresses` is where the first row is, and the others follow it."""
    PER_WORD: tl.constexpr = min(64 // BITS, MAX_PER_WORD)
    program = tl.program_id(0).to(tl.int64)
    if job_count != 0:
        job, program = _own_job(jobs, job_count)
        addresses = tl.load(job + _JOB.addresses).to(addresses.dtype)
        count, dim = tl.load(job + _JOB.count), tl.load(job + _JOB.width)
        out = tl.load(job + _JOB.out).to(out.dtype)
    rows, words = places(program, (dim + PER_WORD - 1) // PER_WORD, WORDS)
    live = rows < count
    starts = tl.load(int64s(addresses) + rows, live & (stride == 0), other=0)
    starts = tl.where(live & (stride != 0), addresses.to(tl.int64) + rows * stride, starts)
    packed, headers = load_words(starts, words, BITS, HEADER_VALUES)
    values = dequantize_words(packed, headers, DECODE, FACTOR, BITS, HEADER_VALUES)
    store_words(out, value_format, dim, 0, dim, rows, words, values, live)


@kernel(4, is_served=True)
def gather_stored(
    jobs: Pointer,
    job_count: tl.int64,
    addresses: Pointer,
    count: tl.int64,
    code_bytes: tl.int64,
    codes: Pointer,
    scales: Pointer,
    biases: Pointer,
) -> None:
    """Splits rows into their codes, scales and biases. Takes jobs as `gather_values` does."""
    program = tl.program_id(0).to(tl.int64)
    if job_count != 0:
        job, program = _own_job(jobs, job_count)
        addresses = tl.load(job + _JOB.addresses).to(addresses.dtype)
        count, code_bytes = tl.load(job + _JOB.count), tl.load(job + _JOB.width)
        codes = tl.load(job + _JOB.out).to(codes.dtype)
        scales = tl.load(job + _JOB.scales).to(scales.dtype)
        biases = tl.load(job + _JOB.biases).to(biases.dtype)
    rows, words = places(program, (code_bytes + 7) // 8, _CODE_WORDS)
    live = rows < count
    starts = tl.load(int64s(addresses) + rows, live, other=0)
    packed, headers = load_words(starts, words, BITS=8, HEADER_VALUES=2)
    row_scales, row_biases = split_headers(headers)
    tl.store(scales.to(tl.pointer_type(tl.float32)) + rows, row_scales, live & (words == 0))
    if biases.to(tl.int64) != 0:
        tl.store(biases.to(tl.pointer_type(tl.float32)) + rows, row_biases, live & (words == 0))
    targets = codes.to(tl.pointer_type(tl.int8)) + rows * code_bytes + words * 8
    if (codes.to(tl.int64) | code_bytes) % 8 == 0:
        tl.store(int64s(targets), packed, live)
    else:
        for byte in tl.static_range(8):
            inside = live & (words * 8 + byte < code_bytes)
            tl.store(targets + byte, (packed >> 8 * byte).to(tl.int8), inside)
