"""Rows by address, dequantized or as their codes. Padding is the address ZERO_ROW."""

import torch
import triton.language as tl

from embank_kernels import checks
from embank_kernels.formats import FORMATS, ROW_ALIGNMENT, RowFormat
from embank_kernels.gpu.codecs import READERS
from embank_kernels.gpu.indexing import int64s, places
from embank_kernels.gpu.jit import Pointer, kernel, programs_for
from embank_kernels.gpu.values import aligned, check_dtype, format_number
from embank_kernels.gpu.words import (
    dequantize_words,
    load_words,
    split_headers,
    store_words,
    words_in_row,
)

# Words a program. Narrower codes decode to more values, which take more registers.
_WORDS = {32: 512, 16: 512, 8: 256, 4: 128, 2: 128}
_CODE_WORDS = tl.constexpr(256)


def gather(addresses: torch.Tensor, format: RowFormat, out: torch.Tensor) -> None:
    count, dim = out.shape
    dtype = format_number("out", out)
    words = words_in_row(format, dim)
    programs = programs_for(count * words, _WORDS[format.bits])
    _gather(programs, addresses, count, words, out, dtype, dim, variant=format.name)


def gather_codes(
    addresses: torch.Tensor,
    format: RowFormat,
    codes: torch.Tensor,
    scales: torch.Tensor,
    biases: torch.Tensor,
) -> None:
    count, code_bytes = codes.shape
    programs = programs_for(count * programs_for(code_bytes, 8), _CODE_WORDS.value)
    _gather_codes(programs, addresses, count, code_bytes, codes, scales, biases)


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


@kernel(4, {name: (*READERS[name], _WORDS[f.bits]) for name, f in FORMATS.items()})
def _gather(
    addresses: Pointer,
    count: tl.int64,
    words_per_row: tl.int64,
    out: Pointer,
    dtype: tl.int64,
    dim: tl.int64,
    DECODE: tl.constexpr,
    FACTOR: tl.constexpr,
    BITS: tl.constexpr,
    HEADER_VALUES: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    rows, words = places(tl.program_id(0), words_per_row, WORDS)
    live = rows < count
    starts = tl.load(int64s(addresses) + rows, live, other=0)
    packed, headers = load_words(starts, words, BITS, HEADER_VALUES)
    values = dequantize_words(packed, headers, DECODE, FACTOR, BITS, HEADER_VALUES)
    store_words(out, dtype, dim, 0, dim, rows, words, values, live)


@kernel(4)
def _gather_codes(
    addresses: Pointer,
    count: tl.int64,
    code_bytes: tl.int64,
    codes: Pointer,
    scales: Pointer,
    biases: Pointer,
) -> None:
    rows, words = places(tl.program_id(0), (code_bytes + 7) // 8, _CODE_WORDS)
    live = rows < count
    starts = tl.load(int64s(addresses) + rows, live, other=0)
    packed, headers = load_words(starts, words, BITS=8, HEADER_VALUES=2)
    row_scales, row_biases = split_headers(headers)
    tl.store(scales.to(tl.pointer_type(tl.float32)) + rows, row_scales, live & (words == 0))
    tl.store(biases.to(tl.pointer_type(tl.float32)) + rows, row_biases, live & (words == 0))
    targets = codes.to(tl.pointer_type(tl.int8)) + rows * code_bytes + words * 8
    if (codes.to(tl.int64) | code_bytes) % 8 == 0:
        tl.store(int64s(targets), packed, live)
    else:
        for byte in tl.static_range(8):
            inside = live & (words * 8 + byte < code_bytes)
            tl.store(targets + byte, (packed >> 8 * byte).to(tl.int8), inside)
