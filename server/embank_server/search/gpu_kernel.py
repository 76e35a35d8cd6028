"""Bounds the scores of rows against many queries, on tensor cores; see `embank_kernels/bounds.py`.

A row that passes is listed under a key: its bound, rounded up, and below that its number. So the
highest keys are the likeliest rows, and no two are equal.
"""

import numpy as np
import triton.language as tl
from numpy.typing import NDArray

from embank_kernels import bounds
from embank_kernels.backend import COSINE, L2
from embank_kernels.formats import FORMATS, RowFormat
from embank_kernels.gpu.codecs import READERS
from embank_kernels.gpu.indexing import int64s
from embank_kernels.gpu.launching.jit import Pointer, device_function, kernel
from embank_kernels.gpu.values import typed
from embank_kernels.gpu.words import MAX_PER_WORD, decode_words, load_words, split_headers

ROWS = tl.constexpr(64)  # Of a program.
TILES = 16, 64  # The queries of a program: few, or many.
COLUMNS = tl.constexpr(64)  # A query is filled up with zeros to a multiple of these.
ROW_BITS = tl.constexpr(40)  # Of a key. They count down, so the first of equal bounds wins.
PEAK = 2047  # Of a rounded query. Whole numbers up to this are exact in fp16.
NO_KEY = -(2**63)
# The fp32 values of each query, as in `bounds.Probe`.
TERMS = "step", "lift", "total", "reach"

_COSINE, _L2 = tl.constexpr(COSINE), tl.constexpr(L2)
_SMALLEST, _LARGEST = tl.constexpr(bounds.SMALLEST), tl.constexpr(bounds.LARGEST)
_SLIP, _SLIP_PER_COLUMN = tl.constexpr(bounds.SLIP), tl.constexpr(bounds.SLIP_PER_COLUMN)
_LAST_ROW = tl.constexpr((1 << ROW_BITS.value) - 1)
_TERM_COUNT = tl.constexpr(len(TERMS))
_DROPPED_BITS = tl.constexpr(ROW_BITS.value - 32)  # Of a bound.


def _fits_fp16(format: RowFormat) -> bool:
    return format.name not in ("fp32", "bf16")


def extra_error(format: RowFormat, dim: int) -> float:
    """Tensor cores round their sums toward zero, and keep only 11 bits of an fp32."""
    return bounds.rounding_error(dim) + (0 if _fits_fp16(format) else 2.0**-9)


def rows_of(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    rows: NDArray[np.int64] = ~keys & _LAST_ROW.value
    return rows


def key_below(bars: NDArray[np.float64]) -> NDArray[np.int64]:
    """A row whose bound is not below the bar has a higher key than this."""
    with np.errstate(over="ignore"):
        bits = np.nextafter(bars.astype(np.float32), -np.inf).view(np.int32).astype(np.int64)
    rounded = ((bits ^ (bits >> 31) & 0x7FFFFFFF) >> _DROPPED_BITS.value) + 1
    keys: NDArray[np.int64] = (rounded << ROW_BITS.value) - 1
    return keys


_VARIANTS = {
    (name, tile): (*READERS[name], _fits_fp16(format), tile)
    for name, format in FORMATS.items()
    for tile in TILES
}


@device_function
def _flipped(bits: tl.tensor) -> tl.tensor:
    """Between the bits of an fp32 and an int32 that orders as it does."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@kernel(8, _VARIANTS, is_served=True)
def scan_rows(
    base: tl.int64,
    base_rows: tl.int64,
    listed: Pointer,
    stride: tl.int64,
    first_row: tl.int64,
    end_row: tl.int64,
    dim: tl.int64,
    metric: tl.int64,
    queries: Pointer,
    query_count: tl.int64,
    terms: Pointer,
    floors: Pointer,
    ceilings: Pointer,
    counts: Pointer,
    keys: Pointer,
    room: tl.int64,
    DECODE: tl.constexpr,
    FACTOR: tl.constexpr,
    BITS: tl.constexpr,
    HEADER_VALUES: tl.constexpr,
    IN_FP16: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Adds to each query's `keys` [queries, room] those between its floor and its ceiling, and
    counts them even past the room. Rows from `base_rows` on have their addresses `listed`.

    `queries` are fp16.
    """
    PER_WORD: tl.constexpr = min(64 // BITS, MAX_PER_WORD)
    WIDTH: tl.constexpr = COLUMNS if IN_FP16 else COLUMNS // 2  # Or the registers run out.
    WORDS: tl.constexpr = WIDTH // PER_WORD
    program, tiles = tl.program_id(0).to(tl.int64), (query_count + TILE - 1) // TILE
    first = first_row + program // tiles * ROWS  # Neighbours share their rows, through the cache.
    own = program % tiles * TILE + tl.arange(0, TILE)
    is_query, pitch = own < query_count, (dim + COLUMNS - 1) // COLUMNS * COLUMNS

    rows, threads = first + tl.arange(0, ROWS), tl.arange(0, ROWS * WORDS)
    starts = _addresses(base, base_rows, listed, stride, rows, end_row)
    headers = tl.load(int64s(starts), rows < end_row, other=0)
    addresses = _addresses(base, base_rows, listed, stride, first + threads // WORDS, end_row)
    products = tl.full([ROWS, TILE], 0.0, tl.float32)
    sums = tl.full([ROWS * WORDS], 0.0, tl.float32)
    squares = tl.full([ROWS * WORDS], 0.0, tl.float32)
    peaks = tl.full([ROWS * WORDS], 0.0, tl.float32)
    for column in tl.range(0, dim, WIDTH, num_stages=1):
        words = column // PER_WORD + threads % WORDS
        packed, _ = load_words(
            tl.where(words * PER_WORD < dim, addresses, 0), words, BITS, HEADER_VALUES
        )
        codes = decode_words(packed, DECODE, BITS, KEEP_NAN=False)
        if HEADER_VALUES < 2:
            peaks = tl.maximum(peaks, tl.max(tl.abs(codes), axis=1))
        if (metric == _COSINE) | (metric == _L2):
            sums += tl.sum(codes, axis=1)
            squares += tl.sum(codes * codes, axis=1)
        places = own[:, None] * pitch + column + tl.arange(0, WIDTH)[None, :]
        factors = tl.load(typed(queries, places, tl.float16, 8), is_query[:, None], other=0.0)
        tile = tl.reshape(codes, [ROWS, WIDTH])
        if IN_FP16:
            products = tl.dot(tile.to(tl.float16), tl.trans(factors), products)
        else:
            products = tl.dot(tile, tl.trans(factors.to(tl.float32)), products, "tf32")

    gain, shift = tl.full([ROWS], 1.0, tl.float32), tl.full([ROWS], 0.0, tl.float32)
    if HEADER_VALUES > 0:
        scales, biases = split_headers(headers)
        gain = scales * FACTOR
    if HEADER_VALUES > 1:
        shift, size = biases, gain * (2**BITS - 1) + tl.abs(biases)
    else:
        size = gain * tl.max(tl.reshape(peaks, [ROWS, WORDS]), axis=1)
    size *= tl.sqrt_rn(dim.to(tl.float32))
    is_usual = (((size > _SMALLEST) & (size < _LARGEST)) | (size == 0)) & (gain >= 0)

    rest = tl.full([ROWS], 0.0, tl.float32)
    if (metric == _COSINE) | (metric == _L2):
        slip = _SLIP + _SLIP_PER_COLUMN * dim.to(tl.float32)
        row_sums = tl.sum(tl.reshape(sums, [ROWS, WORDS]), axis=1)
        norm_squared = gain * tl.sum(tl.reshape(squares, [ROWS, WORDS]), axis=1) * gain
        norm_squared += (gain * row_sums * 2 + shift * dim.to(tl.float32)) * shift
        if metric == _L2:
            rest = size * size * slip - norm_squared * 0.5
        else:
            inverse = tl.where(size > 0, tl.div_rn(1.0, tl.sqrt_rn(norm_squared)), 0.0)
            gain, shift, size = gain * inverse, shift * inverse, size * inverse
            rest = size * size * slip
    rest = tl.where(is_usual, rest, float("inf"))

    floats = terms.to(tl.pointer_type(tl.float32)) + own * _TERM_COUNT
    step, lift = tl.load(floats, is_query, other=0.0), tl.load(floats + 1, is_query, other=0.0)
    total = tl.load(floats + 2, is_query, other=0.0)
    reach = tl.load(floats + 3, is_query, other=0.0)
    others = tl.fma(
        shift[:, None], total[None, :], tl.fma(size[:, None], reach[None, :], rest[:, None])
    )
    upper = tl.fma(tl.fma(products, step[None, :], lift[None, :]), gain[:, None], others)

    # No bound below this has a key that reaches the floor.
    floor = tl.load(int64s(floors) + own, is_query, other=0)
    below = ((floor >> ROW_BITS) - 1) << _DROPPED_BITS
    least = _flipped(tl.maximum(below, -0x7F800001).to(tl.int32)).to(tl.float32, bitcast=True)
    passes = ~(upper < least[None, :]) & (rows < end_row)[:, None] & is_query[None, :]
    if tl.max(passes.to(tl.int32)) != 0:
        bits = tl.where(upper == upper, upper, float("inf")).to(tl.int32, bitcast=True)
        rounded = (_flipped(bits) >> _DROPPED_BITS) + 1
        key = (rounded.to(tl.int64) << ROW_BITS) | (rows[:, None] ^ _LAST_ROW)
        ceiling = tl.load(int64s(ceilings) + own, is_query, other=0)
        passes &= (key > floor[None, :]) & (key < ceiling[None, :])
        counters = tl.broadcast_to((counts.to(tl.pointer_type(tl.int32)) + own)[None, :], key.shape)
        slots = tl.atomic_add(counters, 1, passes, sem="relaxed")
        tl.store(int64s(keys) + own[None, :] * room + slots, key, passes & (slots < room))


@device_function
def _addresses(
    base: tl.tensor,
    base_rows: tl.tensor,
    listed: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    end_row: tl.tensor,
) -> tl.tensor:
    """0 from `end_row` on."""
    is_listed = (rows >= base_rows) & (rows < end_row)
    found = tl.load(int64s(listed) + (rows - base_rows), is_listed, other=0)
    return tl.where(rows < tl.minimum(base_rows, end_row), base + rows * stride, found)
