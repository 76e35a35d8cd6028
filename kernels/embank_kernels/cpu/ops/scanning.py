"""Bounds the scores of 64 rows at a time against many queries; see `embank_kernels/bounds.py`.

The rows are transposed once, into planes that have a lane of 32 bits for each row. A query then
costs one instruction for each 16 rows of a plane, and no sum across lanes. With VNNI, a lane holds
four affine codes and the query is rounded to bytes. Otherwise it holds one code, as fp32.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import NDArray

from embank_kernels import bounds
from embank_kernels.backend import COSINE, DOT, L2, METRICS
from embank_kernels.bounds import LARGEST, SMALLEST, Probe
from embank_kernels.cpu.codecs import for_codec
from embank_kernels.cpu.codecs.base import Codec
from embank_kernels.cpu.entry import EntryPoint, subroutine
from embank_kernels.cpu.memory import CACHE_LINE
from embank_kernels.cpu.processor import _target, has_avx512
from embank_kernels.cpu.vectors.access import load, prefetch_line, store
from embank_kernels.cpu.vectors.flow import branch, loop
from embank_kernels.cpu.vectors.values import (
    F32,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Float,
    Int,
    Value,
    _intrinsic,
    joined,
    vectorized,
)
from embank_kernels.formats import FORMATS, RowFormat
from embank_kernels.records import Byte, Record, Span

ROWS = 4 * LANES
AHEAD = 2 * ROWS  # Rows are prefetched this far on, so `unpack` reads that many more addresses.
TOGETHER = 4  # The queries that `multiply` takes at once.

_PLANE_BYTES = 4 * ROWS
_TERMS_BYTES = 4 * _PLANE_BYTES  # Gain, shift, size and rest.
_UINT8 = FORMATS["uint8"].number


@cache
def _in_bytes(format: RowFormat) -> bool:
    return format.kind == "affine" and has_avx512() and "+avx512vnni" in _target()[2].split(",")


def _planes_per_word(format: RowFormat) -> int:
    return (8 if _in_bytes(format) else 32) // format.bits


class Layout(Record):
    """What a scan knows of its rows and queries. Its threads share it."""

    format: int
    dim: int
    header_bytes: int
    code_bytes: int  # With their padding.
    words: int  # Of 32 bits, that hold codes.
    planes: int
    in_bytes: bool
    slip: float
    metrics: int  # A bit for each that some query has.
    probes: Span[Probe]
    factors: Span[Byte]  # For each query, 32 bits to multiply each plane by.


class Sieve(Record):
    """One thread's memory for the rows in hand. Each field is the address of planes."""

    headers: int  # The scales, then the biases.
    terms: int  # Four for each metric.
    products: int  # One for each of TOGETHER queries.
    words: int
    planes: int


def layout_of(
    format: RowFormat, queries: NDArray[np.float32], metrics: NDArray[np.int64]
) -> Layout:
    (count, dim), in_bytes, per_word = queries.shape, _in_bytes(format), _planes_per_word(format)
    words = -(-format.code_bytes(dim) // 4)
    pitch, peak = words * 32 // format.bits, 127 if in_bytes else 1 << 22
    probes, rounded = bounds.make_probes(queries, metrics, format, pitch, peak)
    factors: NDArray[Any] = rounded
    if in_bytes:  # A plane has the same bits of each of a word's bytes.
        factors = rounded.astype(np.int8).reshape(count, words, 4, per_word).swapaxes(2, 3)
    return Layout(
        format=format.number,
        dim=dim,
        header_bytes=format.header_bytes,
        code_bytes=format.stride(dim) - format.header_bytes,
        words=words,
        planes=words * per_word,
        in_bytes=in_bytes,
        slip=bounds.SLIP + (0 if in_bytes else dim * bounds.SLIP_PER_COLUMN),
        metrics=sum(1 << each for each in set(metrics.tolist())),
        probes=probes,
        factors=Span(factors.ravel().view(np.uint8)),
    )


def new_sieve(layout: Layout) -> Sieve:
    counts = {
        "headers": 2,
        "terms": 4 * len(METRICS),
        "products": TOGETHER,
        "words": layout.words + LANES,
        "planes": layout.planes * (layout.planes > layout.words),
    }
    memory, sieve = np.empty(sum(counts.values()) * _PLANE_BYTES + CACHE_LINE, np.uint8), Sieve()
    vars(sieve)["memory"], address = memory, memory.ctypes.data
    address += -address % CACHE_LINE
    for name, count in counts.items():
        setattr(sieve, name, address)
        address += count * _PLANE_BYTES
    if not counts["planes"]:  # Each word is decoded where it lies.
        sieve.planes = sieve.words
    return sieve


@EntryPoint
def unpack(layout: Layout, sieve: Sieve, addresses: int) -> None:
    """Takes in hand the ROWS rows whose addresses are listed there."""
    _transpose(addresses, layout.header_bytes, layout.code_bytes, sieve.headers, sieve.words)
    are_planes = layout.format == _UINT8 and layout.in_bytes and layout.metrics == 1 << DOT
    _decode(
        layout.format,
        0 if are_planes else layout.words,
        sieve.words,
        sieve.planes,
        sieve.headers,
        np.float32(layout.dim),
        np.float32(layout.slip),
        layout.metrics,
        sieve.terms,
    )


@subroutine
def multiply(layout: Layout, sieve: Sieve, first: int, count: int) -> None:
    """Works out the products of up to TOGETHER queries with the rows in hand."""
    factors = layout.factors.address + 4 * layout.planes * first
    _multiply(sieve.planes, layout.planes, factors, count, int(layout.in_bytes), sieve.products)


@subroutine
def passing(sieve: Sieve, probe: Probe, place: int) -> int:
    """A bit for each row whose bound is not below the bar. `place` is among those multiplied."""
    products, terms = (
        sieve.products + place * _PLANE_BYTES,
        sieve.terms + probe.metric * _TERMS_BYTES,
    )
    return int(
        _passing(products, terms, probe.step, probe.lift, probe.total, probe.reach, probe.bar)
    )


def _plane(address: Value, number: Value | int = 0, element: Any = F32) -> Value:
    return load(address + number * _PLANE_BYTES, element, ROWS)


def _load_line(address: Value, is_inside: Value) -> Value:
    """Up to eight words of 64 bits. The others are zero, and their memory is not touched."""
    builder, zeros = address.builder, address.constant(I64, [0] * 8).llvm
    arguments = [builder.inttoptr(address.llvm, zeros.type.as_pointer()), I32(1), is_inside.llvm]
    signature = ir.FunctionType(zeros.type, [each.type for each in (*arguments, zeros)])
    function = cgutils.get_or_insert_function(
        builder.module, signature, "llvm.masked.load.v8i64.p0"
    )
    return Value(builder, builder.call(function, [*arguments, zeros])).view(I32)


def _transposed(vectors: Sequence[Value]) -> list[Value]:
    result = list(vectors)
    for step in 8, 4, 2, 1:
        kept = [lane + (LANES - step if lane & step else 0) for lane in range(LANES)]
        for n in (n for n in range(LANES) if not n & step):
            first, second = result[n], result[n + step]
            result[n] = first.join(second, kept)
            result[n + step] = first.join(second, [lane + step for lane in kept])
    return result


@vectorized
def _transpose(
    addresses: Int, header_bytes: Int, code_bytes: Int, headers: Int, words: Int
) -> None:
    def transpose_tile(tile: Value, _: list[Value]) -> list[Value]:
        def starts(ahead: int = 0) -> list[Value]:
            first = addresses + tile * (8 * LANES) + 8 * ahead
            return [load(first + 8 * row, I64, lanes=0) for row in range(LANES)]

        def transpose_line(line: Value, _: list[Value]) -> list[Value]:
            offset = line * CACHE_LINE
            is_inside = offset.constant(I64, list(range(0, CACHE_LINE, 8))) < code_bytes - offset
            vectors = [_load_line(row + (header_bytes + offset), is_inside) for row in starts()]
            for row in starts(AHEAD):
                prefetch_line(row + offset)
            for n, vector in enumerate(_transposed(vectors)):
                store(words + (line * LANES + n) * _PLANE_BYTES + tile * (4 * LANES), vector)
            return []

        for row in starts(AHEAD):
            prefetch_line(row + (header_bytes + code_bytes - 8))
        pairs = joined([load(row, I64, lanes=1) for row in starts()]).view(F32)
        for n in 0, 1:
            store(headers + n * _PLANE_BYTES + tile * (4 * LANES), pairs[range(n, 2 * LANES, 2)])
        loop(0, (code_bytes + (CACHE_LINE - 1)) // CACHE_LINE, [], transpose_line)
        return []

    loop(0, addresses.constant(I64, ROWS // LANES), [], transpose_tile)


def _add_bytes(sums: Value, unsigned: Value, signed: Value) -> Value:
    """Adds to each lane the products of its four bytes."""
    parts = zip(sums.split(), unsigned.split(), signed.split(), strict=True)
    return joined([_intrinsic("x86.avx512.vpdpbusd.512", p[0].llvm.type, *p) for p in parts])


def _codes(codec: Codec, word: Value, number: int) -> Value:
    """One of the planes that a word makes, without the codec's factor."""
    format = codec.format
    shifted, mask = word >> number * format.bits, (1 << format.bits) - 1
    if _in_bytes(format):
        return shifted if format.bits == 8 else shifted & mask * 0x01010101
    if format.kind == "affine":
        return (shifted & mask).to(F32)
    return codec.decode(word if format.bits == 32 else shifted.to(I8 if format.bits == 8 else I16))


def _decode_words(codec: Codec, count: Value, words: Value, planes: Value) -> list[Value]:
    """Writes the planes. Returns each row's sum of codes, sum of squares, and largest code."""
    format, per_word = codec.format, _planes_per_word(codec.format)
    in_bytes, zeros = _in_bytes(format), count.constant(F32, [0] * ROWS)

    def decode_word(n: Value, state: list[Value]) -> list[Value]:
        word, (sums, squares, peaks) = _plane(words, n, I32), state
        for number in range(per_word):
            codes = _codes(codec, word, number)
            store(planes + (n * per_word + number) * _PLANE_BYTES, codes)
            if in_bytes:  # One factor has a sign, so these are code * (code - 128).
                sums = _add_bytes(sums, codes, n.constant(I32, [0x01010101] * ROWS))
                squares = _add_bytes(squares, codes, codes ^ 0x80808080)
                continue
            squares = codes.multiply_add(codes, squares)
            if format.kind == "affine":
                sums += codes
            else:
                peaks = abs(codes).max(peaks)
        return [sums, squares, peaks]

    first = zeros.view(I32) if in_bytes else zeros
    sums, squares, peaks = loop(0, count, [first, first, zeros], decode_word)
    if in_bytes:
        sums, squares = sums.to(F32), (squares + (sums << 7)).to(I64).to(F32)
    return [sums, squares, zeros + format.largest if format.kind == "affine" else peaks]


@vectorized
def _decode(
    number: Int,
    count: Int,
    words: Int,
    planes: Int,
    headers: Int,
    dim: Float,
    slip: Float,
    metrics: Int,
    terms: Int,
) -> None:
    """Makes planes of `count` words, and writes the rows' terms."""
    zeros = number.constant(F32, [0] * ROWS)

    def decode(codec: Codec) -> list[Value]:
        header_values = codec.format.header_values
        scale = _plane(headers) * codec.factor if header_values else zeros + 1
        bias = _plane(headers, 1) if header_values > 1 else zeros
        return [scale, bias, *_decode_words(codec, count, words, planes)]

    scale, bias, sums, squares, peaks = for_codec(number, Codec, decode)
    size = (scale * peaks + abs(bias)) * dim.sqrt()
    is_usual = (((size > SMALLEST) & (size < LARGEST)) | size.equals(0)) & abs(scale).equals(scale)

    def write(metric: int) -> None:
        norm_squared = scale * squares * scale + (scale * sums * 2 + bias * dim) * bias
        own = [scale, bias, size, zeros]
        if metric == L2:
            own[3] = size * size * slip - norm_squared * 0.5
        if metric == COSINE:
            inverse = ((zeros + 1) / norm_squared.sqrt()).where(size > 0, 0)
            own = [each * inverse for each in own]
            own[3] = own[2] * own[2] * slip
        own[3] = own[3].where(is_usual, math.inf)
        for n, each in enumerate(own):
            store(terms + metric * _TERMS_BYTES + n * _PLANE_BYTES, each)

    for metric in DOT, COSINE, L2:
        branch((metrics & 1 << metric) > 0, partial(write, metric), lambda: None)


@vectorized
def _multiply(
    planes: Int, plane_count: Int, factors: Int, count: Int, in_bytes: Int, products: Int
) -> None:
    def multiply(element: Any, queries: int, first: Value, _: list[Value]) -> list[Value]:
        def add_plane(n: Value, sums: list[Value]) -> list[Value]:
            plane = _plane(planes, n, element)
            places = (factors + ((first + query) * plane_count + n) * 4 for query in range(queries))
            pairs = zip(sums, (load(at, element, 0).spread(ROWS) for at in places), strict=True)
            if element == I32:
                return [_add_bytes(own, plane, factor) for own, factor in pairs]
            return [plane.multiply_add(factor, own) for own, factor in pairs]

        zeros = first.constant(element, [0] * ROWS)
        for query, sums in enumerate(loop(0, plane_count, [zeros] * queries, add_plane)):
            values = sums.to(F32) if element == I32 else sums
            store(products + (first + query) * _PLANE_BYTES, values)
        return []

    def multiply_all(element: Any) -> list[Value]:
        singly = partial(loop, 0, count, [], partial(multiply, element, 1))
        if not has_avx512():  # One query's sums take half of the registers.
            return singly()
        together = partial(multiply, element, TOGETHER, count * 0, [])
        return branch(count.equals(TOGETHER), together, singly)

    if _in_bytes(FORMATS["uint8"]):
        branch(in_bytes > 0, partial(multiply_all, I32), partial(multiply_all, F32))
    else:
        multiply_all(F32)


@vectorized
def _passing(
    products: Int, terms: Int, step: Float, lift: Float, total: Float, reach: Float, bar: Float
) -> Int:
    gain, shift, size, rest = (_plane(terms, n) for n in range(4))
    others = shift.multiply_add(total, size.multiply_add(reach, rest))
    is_below = _plane(products).multiply_add(step, lift).multiply_add(gain, others) < bar
    return Value(products.builder, products.builder.bitcast(is_below.llvm, I64)) ^ -1
