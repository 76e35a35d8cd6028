"""From stored rows to fp32. A thread owns one word of a row.

A word is 8 bytes: the widest load that the alignment of rows allows, and one that never reaches
past a row's stride. For 2-bit codes it is 4, since 32 values a thread take too many registers.
"""

import triton.language as tl

from embank_kernels.backend import ZERO_ROW
from embank_kernels.formats import RowFormat
from embank_kernels.gpu.indexing import int64s
from embank_kernels.gpu.launching.jit import device_function, programs_for
from embank_kernels.gpu.values import store_values

MAX_PER_WORD = tl.constexpr(16)
_ZERO_ROW = tl.constexpr(ZERO_ROW)


def words_in_row(format: RowFormat, dim: int) -> int:
    return programs_for(dim, min(64 // format.bits, MAX_PER_WORD.value))


@device_function
def load_words(
    addresses: tl.tensor, words: tl.tensor, BITS: tl.constexpr, HEADER_VALUES: tl.constexpr
) -> tl.tuple:
    """One word of codes from each row, and the row's header."""
    rows = int64s(addresses)
    present = addresses != _ZERO_ROW
    WORD: tl.constexpr = tl.int64 if 64 // BITS <= MAX_PER_WORD else tl.int32
    codes = (rows + min(HEADER_VALUES, 1)).to(tl.pointer_type(WORD))
    packed = tl.load(codes + words, present, other=0)
    if HEADER_VALUES == 0:
        headers = tl.full(words.shape, 0, tl.int64)
    else:
        headers = tl.load(rows, present, other=0)
    return packed, headers


@device_function
def split_headers(headers: tl.tensor) -> tl.tuple:
    """Scales and biases."""
    scales = headers.to(tl.int32).to(tl.float32, bitcast=True)
    return scales, (headers >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@device_function
def decode_words(
    packed: tl.tensor, DECODE: tl.constexpr, BITS: tl.constexpr, KEEP_NAN: tl.constexpr
) -> tl.tensor:
    """Words [n] to fp32 [n, codes in a word], before any factor, scale or bias.

    A join leaves the codes in the thread that loaded them, where a broadcast might not.
    """
    words = packed
    if packed.dtype == tl.int64:
        words = tl.join(packed.to(tl.int32), (packed >> 32).to(tl.int32))
    places = tl.full(words.shape, 0, tl.int32)
    for halving in tl.static_range(4):
        if 16 >> halving >= BITS:
            words, places = tl.join(words, words), tl.join(places, places + (16 >> halving))
    PER_WORD: tl.constexpr = min(64 // BITS, MAX_PER_WORD)
    return tl.reshape(DECODE(words, places, BITS, KEEP_NAN), [packed.shape[0], PER_WORD])


@device_function
def dequantize_words(
    packed: tl.tensor,
    headers: tl.tensor,
    DECODE: tl.constexpr,
    FACTOR: tl.constexpr,
    BITS: tl.constexpr,
    HEADER_VALUES: tl.constexpr,
) -> tl.tensor:
    """The values of those words, bit for bit as the CPU gives them."""
    values = decode_words(packed, DECODE, BITS, KEEP_NAN=True)
    scales, biases = split_headers(headers)
    if FACTOR != 1:
        values *= FACTOR
    if HEADER_VALUES > 0:
        values *= scales[:, None]
    if HEADER_VALUES > 1:
        values += biases[:, None]
    return values


@device_function
def store_words(
    out: tl.tensor,
    dtype: tl.tensor,
    pitch: tl.tensor,
    first_column: tl.tensor,
    dim: tl.tensor,
    rows: tl.tensor,
    words: tl.tensor,
    values: tl.tensor,
    live: tl.tensor,
) -> None:
    """Writes decoded words into the `dim` columns from `first_column` of rows `pitch` wide."""
    PER_WORD: tl.constexpr = values.shape[1]
    within = tl.arange(0, PER_WORD)[None, :]
    starts = rows * pitch + first_column + words * PER_WORD
    if ((pitch | first_column | dim) % PER_WORD == 0) & (out.to(tl.int64) % 16 == 0):
        store_values(out, dtype, starts[:, None] + within, values, live[:, None], PER_WORD)
    else:
        # Here other threads store a word's values. The gather moves nothing, but makes the compiler
        # hand them its start and count: working those out for each value doubles the registers.
        counts = tl.where(live, tl.minimum(dim - words * PER_WORD, PER_WORD), 0)
        both = tl.gather(starts * 32 + counts, tl.arange(0, values.shape[0]), 0)[:, None]
        store_values(out, dtype, (both >> 5) + within, values, within < (both & 31).to(tl.int32), 1)
