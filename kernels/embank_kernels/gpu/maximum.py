"""Max pooling. As for a sum, a thread owns one word of one bag and walks the bag's rows."""

import triton.language as tl

from embank_kernels.gpu.codecs import READERS
from embank_kernels.gpu.indexing import int64s, places
from embank_kernels.gpu.jit import Pointer, kernel
from embank_kernels.gpu.words import MAX_PER_WORD, dequantize_words, load_words, store_words

_THREADS = tl.constexpr(128)


@kernel(_THREADS.value // 32, READERS)
def pool_maxima(
    addresses: Pointer,
    offsets: Pointer,
    ends: Pointer,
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
    """Takes the table and the grid of the kernel in `pooling.py`."""
    PER_WORD: tl.constexpr = min(64 // BITS, MAX_PER_WORD)
    entry = int64s(table) + tl.program_id(0) // programs_per_feature * 5
    feature, dim, first_column = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)

    program = tl.program_id(0) % programs_per_feature
    samples, words = places(program, (dim + PER_WORD - 1) // PER_WORD, _THREADS)
    live = samples < batch
    bags = feature * batch + samples
    starts = tl.load(int64s(offsets) + bags, live, other=0)
    lengths = tl.load(int64s(ends) + bags, live, other=0) - starts
    own = int64s(addresses) + starts

    # A row is loaded a round before it is used, and its address a round before that.
    largest = tl.full([_THREADS, PER_WORD], 0.0, tl.float32)
    packed, headers = load_words(tl.load(own, lengths > 0, other=0), words, BITS, HEADER_VALUES)
    upcoming = tl.load(own + 1, lengths > 1, other=0)
    for row in range(tl.max(lengths)):
        values = dequantize_words(packed, headers, DECODE, FACTOR, BITS, HEADER_VALUES)
        wins = (lengths > row)[:, None] & ((values > largest) | (row == 0))
        largest = tl.where(wins, values, largest)
        packed, headers = load_words(upcoming, words, BITS, HEADER_VALUES)
        upcoming = tl.load(own + row + 2, lengths > row + 2, other=0)
    store_words(out, dtype, total_dim, first_column, dim, samples, words, largest, live)
