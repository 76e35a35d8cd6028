"""Scores of rows against queries, by a kernel that writes nothing but the scores.

Eight neighbouring threads share a row and read neighbouring words of it. Its terms are added in
an order that depends on the dim alone.
"""

import torch
import triton.language as tl

from embank_kernels.backend import COSINE, DOT, L2, METRICS, Metric
from embank_kernels.formats import RowFormat
from embank_kernels.gpu.codecs import READERS
from embank_kernels.gpu.indexing import int64s, search
from embank_kernels.gpu.launching.calls import Call
from embank_kernels.gpu.launching.jit import Pointer, device_function, kernel, programs_for
from embank_kernels.gpu.values import typed
from embank_kernels.gpu.words import MAX_PER_WORD, dequantize_words, load_words
from embank_kernels.norms import LARGE_BOOST, LARGE_NORM, SMALL_BOOST, SMALL_NORM

ROWS, _WORDS = tl.constexpr(16), tl.constexpr(8)  # Of a program, which has a thread for each pair.
_COLUMNS = tl.constexpr(128)
_DOT, _COSINE, _L2 = map(tl.constexpr, (DOT, COSINE, L2))
_SMALL_NORM, _SMALL_BOOST = tl.constexpr(SMALL_NORM), tl.constexpr(SMALL_BOOST)
_LARGE_NORM, _LARGE_BOOST = tl.constexpr(LARGE_NORM), tl.constexpr(LARGE_BOOST)


def score(
    addresses: torch.Tensor,
    offsets: torch.Tensor,
    queries: torch.Tensor,
    format: RowFormat,
    metric: Metric,
    out: torch.Tensor,
) -> None:
    call, (bags, dim), count = Call(out), queries.shape, len(addresses)
    pitch, number = query_pitch(dim), METRICS.index(metric)
    prepared = call.scratch(bags * pitch // 2)
    call.launch(prepare_queries, bags, queries, dim, number, prepared, pitch)
    call.launch(
        score_rows,
        programs_for(count, ROWS.value),
        addresses,
        count,
        offsets,
        bags,
        prepared,
        pitch,
        dim,
        number,
        out,
        variant=format.name,
    )
    call.run()


def query_pitch(dim: int) -> int:
    """The values from one prepared query to the next, so that a word's part is loaded whole."""
    return programs_for(dim, MAX_PER_WORD.value) * int(MAX_PER_WORD.value)


@kernel(_COLUMNS.value // 32, is_served=True)
def prepare_queries(
    queries: Pointer, dim: tl.int64, metric: tl.int64, out: Pointer, pitch: tl.int64
) -> None:
    """A program has one query. It fills it up with zeros, and for a cosine makes its norm 1."""
    source = queries.to(tl.pointer_type(tl.float32)) + tl.program_id(0).to(tl.int64) * dim
    target = out.to(tl.pointer_type(tl.float32)) + tl.program_id(0).to(tl.int64) * pitch
    lanes = tl.arange(0, _COLUMNS).to(tl.int64)
    squares = tl.full([_COLUMNS], 0.0, tl.float64)  # In fp64, no square of an fp32 is lost.
    for first in range(0, tl.where(metric == _COSINE, dim, 0), _COLUMNS):
        values = tl.load(source + first + lanes, first + lanes < dim, other=0.0).to(tl.float64)
        squares += values * values
    norm = tl.sqrt(tl.sum(squares))
    for first in range(0, pitch, _COLUMNS):
        query = tl.load(source + first + lanes, first + lanes < dim, other=0.0)
        if norm > 0:
            query = (query.to(tl.float64) / norm).to(tl.float32)
        tl.store(target + first + lanes, query, first + lanes < pitch)


@device_function
def _sum_rows(partial_sums: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(partial_sums, [ROWS, _WORDS]), axis=1)


@kernel(ROWS.value * _WORDS.value // 32, READERS, is_served=True)
def score_rows(
    addresses: Pointer,
    count: tl.int64,
    offsets: Pointer,
    bags: tl.int64,
    queries: Pointer,
    pitch: tl.int64,
    dim: tl.int64,
    metric: tl.int64,
    out: Pointer,
    DECODE: tl.constexpr,
    FACTOR: tl.constexpr,
    BITS: tl.constexpr,
    HEADER_VALUES: tl.constexpr,
) -> None:
    PER_WORD: tl.constexpr = min(64 // BITS, MAX_PER_WORD)
    first, threads = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS * _WORDS)
    rows = first + threads // _WORDS
    own = tl.load(int64s(addresses) + rows, rows < count, other=0)
    query_starts = search(offsets, 1, bags, rows) * pitch

    boosts = tl.full([ROWS], 1.0, tl.float32)
    scores, norms = boosts, boosts
    for attempt in range(2):  # The second only if the squares of some row have left fp32's range.
        needed = tl.where(norms < _SMALL_NORM, _SMALL_BOOST, 1.0)
        needed = tl.where(norms < _LARGE_NORM, needed, _LARGE_BOOST)
        if (attempt == 0) | (tl.max((needed != 1).to(tl.int32)) != 0):
            boosts = needed
            boost = tl.reshape(tl.broadcast_to(boosts[:, None], [ROWS, _WORDS]), [ROWS * _WORDS])
            sums = tl.full([ROWS * _WORDS], 0.0, tl.float32)
            squares = tl.full([ROWS * _WORDS], 0.0, tl.float32)
            for first_word in range(0, (dim + PER_WORD - 1) // PER_WORD, _WORDS):
                words = first_word + threads % _WORDS
                inside = words * PER_WORD < dim
                packed, headers = load_words(tl.where(inside, own, 0), words, BITS, HEADER_VALUES)
                values = dequantize_words(packed, headers, DECODE, FACTOR, BITS, HEADER_VALUES)
                columns = (words * PER_WORD)[:, None] + tl.arange(0, PER_WORD)[None, :]
                values = tl.where(columns < dim, values, 0.0)
                pointers = typed(queries, query_starts[:, None] + columns, tl.float32, PER_WORD)
                query = tl.load(pointers, inside[:, None], other=0.0)
                if metric == _L2:
                    values -= query
                values *= boost[:, None]
                sums += tl.sum(values * query, axis=1)
                squares += tl.sum(values * values, axis=1)
            scores = _sum_rows(sums)
            norms = tl.where(metric == _DOT, 1.0, tl.sqrt_rn(_sum_rows(squares)))

    if metric == _COSINE:
        cosines = tl.div_rn(scores, tl.where(norms > 0, norms, 1.0))
        scores = tl.minimum(tl.maximum(cosines, -1.0), 1.0)
    elif metric == _L2:
        scores = tl.div_rn(norms, boosts)
    places = first + tl.arange(0, ROWS)
    tl.store(out.to(tl.pointer_type(tl.float32)) + places, scores, places < count)
