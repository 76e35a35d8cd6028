"""Rows by address, dequantized or as their codes. Padding is the address ZERO_ROW."""

import torch
import triton.language as tl

from embank_kernels import checks
from embank_kernels.formats import FORMATS, ROW_ALIGNMENT, RowFormat
from embank_kernels.gpu.codecs import READERS
from embank_kernels.gpu.indexing import int64s, places, search
from embank_kernels.gpu.jit import Pointer, device_function, kernel, programs_for
from embank_kernels.gpu.values import aligned, check_dtype, format_number
from embank_kernels.gpu.words import (
    MAX_PER_WORD,
    dequantize_words,
    load_words,
    split_headers,
    store_words,
    words_in_row,
)

# Words a program. Narrower codes decode to more values, which take more registers.
_WORDS = {32: 512, 16: 512, 8: 256, 4: 128, 2: 128}
_CODE_WORDS = tl.constexpr(256)

# One launch can do many gathers, each a job: its first program, the address of its row addresses,
# their number, the dim or else the bytes of codes, and the addresses of up to three outputs.
JOB_COLUMNS = 7
_JOB_COLUMNS = tl.constexpr(JOB_COLUMNS)


def gather(addresses: torch.Tensor, format: RowFormat, out: torch.Tensor) -> None:
    count, dim = out.shape
    dtype = format_number("out", out)
    programs = programs_for(count * words_in_row(format, dim), _WORDS[format.bits])
    _gather(programs, addresses, 0, count, dim, out, dtype, variant=format.name)


def gather_codes(
    addresses: torch.Tensor,
    format: RowFormat,
    codes: torch.Tensor,
    scales: torch.Tensor,
    biases: torch.Tensor,
) -> None:
    count, code_bytes = codes.shape
    programs = programs_for(count * programs_for(code_bytes, 8), _CODE_WORDS.value)
    _gather_codes(programs, addresses, 0, count, code_bytes, codes, scales, biases)


def job_words(format: RowFormat, dim: int, as_codes: bool) -> tuple[int, int, int]:
    """The words of a job's row, those of one of its programs, and the job's fourth column."""
    if as_codes:
        return programs_for(format.code_bytes(dim), 8), _CODE_WORDS.value, format.code_bytes(dim)
    return words_in_row(format, dim), _WORDS[format.bits], dim


def gather_jobs(
    jobs: torch.Tensor, count: int, programs: int, format: RowFormat | None, dtype: RowFormat
) -> None:
    """Runs `count` jobs on rows of one format or, without one, jobs that gather codes."""
    if format is None:
        _gather_codes(programs, jobs, count, 0, 0, jobs, jobs, jobs)
    else:
        _gather(programs, jobs, count, 0, 0, jobs, dtype.number, variant=format.name)


def dequantize_rows(
    rows: torch.Tensor, format: RowFormat, dim: int, dtype: RowFormat
) -> torch.Tensor:
    checks.check_dequantize_rows(rows.shape, format, dim, dtype)
    check_dtype("rows", rows, ("uint8",))
    rows = aligned(rows, ROW_ALIGNMENT)
    start = rows.data_ptr()
    addresses = torch.arange(start, start + rows.numel(), rows.shape[1], device=rows.device)
    out = rows.new_empty((len(rows), dim), dtype=getattr(torch, dtype.dtype))
    gather(addresses, format, out)
    return out


@device_function
def _own_job(jobs: tl.tensor, job_count: tl.tensor) -> tl.tuple:
    """This program's job, and its number among the job's programs."""
    program = tl.program_id(0).to(tl.int64)
    job = int64s(jobs) + _JOB_COLUMNS * search(jobs, _JOB_COLUMNS, job_count, program)
    return job, program - tl.load(job)


@kernel(4, {name: (*READERS[name], _WORDS[f.bits]) for name, f in FORMATS.items()})
def _gather(
    addresses: Pointer,
    job_count: tl.int64,
    count: tl.int64,
    dim: tl.int64,
    out: Pointer,
    dtype: tl.int64,
    DECODE: tl.constexpr,
    FACTOR: tl.constexpr,
    BITS: tl.constexpr,
    HEADER_VALUES: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """With a `job_count`, `addresses` is the table of jobs, which overrides what follows it."""
    PER_WORD: tl.constexpr = min(64 // BITS, MAX_PER_WORD)
    program = tl.program_id(0).to(tl.int64)
    if job_count != 0:
        job, program = _own_job(addresses, job_count)
        addresses, out = tl.load(job + 1).to(addresses.dtype), tl.load(job + 4).to(out.dtype)
        count, dim = tl.load(job + 2), tl.load(job + 3)
    rows, words = places(program, (dim + PER_WORD - 1) // PER_WORD, WORDS)
    live = rows < count
    starts = tl.load(int64s(addresses) + rows, live, other=0)
    packed, headers = load_words(starts, words, BITS, HEADER_VALUES)
    values = dequantize_words(packed, headers, DECODE, FACTOR, BITS, HEADER_VALUES)
    store_words(out, dtype, dim, 0, dim, rows, words, values, live)


@kernel(4)
def _gather_codes(
    addresses: Pointer,
    job_count: tl.int64,
    count: tl.int64,
    code_bytes: tl.int64,
    codes: Pointer,
    scales: Pointer,
    biases: Pointer,
) -> None:
    """Takes jobs as `_gather` does. Those for rows without a bias have 0 for `biases`."""
    program = tl.program_id(0).to(tl.int64)
    if job_count != 0:
        job, program = _own_job(addresses, job_count)
        addresses, codes = tl.load(job + 1).to(addresses.dtype), tl.load(job + 4).to(codes.dtype)
        count, code_bytes = tl.load(job + 2), tl.load(job + 3)
        scales, biases = tl.load(job + 5).to(scales.dtype), tl.load(job + 6).to(biases.dtype)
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
