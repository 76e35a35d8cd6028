"""Codes a lookup's fp32 results in 8 bits while they are still in the cache, with the encoder that
quantizes tables. Each row gets its own scale, and its bias if the format has one."""

import numpy as np

from embank_kernels.cpu.entry import EntryPoint, subroutine
from embank_kernels.cpu.ops.draws import SPARE_DRAWS
from embank_kernels.cpu.ops.encoder import ALL_ENCODED, encode_groups
from embank_kernels.cpu.ops.tiles import TILE_ROWS
from embank_kernels.formats import FP32
from embank_kernels.records import Float32, Record, Span
from embank_kernels.seeds import FIRST_FACTOR, GAMMA, SECOND_FACTOR

NONE_REFUSED = -1
_FP32, _LARGEST = FP32.number, FP32.largest
_SMALLEST_ROOM = 1 << 13  # In values. It fits the first-level cache.


class Sink(Record):
    """Where one request's rows go. Two features of dims 4 and 8, side by side, have rows of 12
    codes, 2 scales and 2 biases. Addresses are of any alignment."""

    rows: int
    codes: int
    scales: int
    biases: int
    is_stochastic: bool
    seed: int
    refused: int  # The first feature with a value that no code stands for, or NONE_REFUSED.


class Coder(Record):
    """Belongs to one thread at a time."""

    values: Span[Float32]  # Room for TILE_ROWS rows or more.
    draws: Span[int]
    # The results in hand. Without any sinks they are not coded.
    sinks: Span[Sink]
    sink_count: int
    format: int
    code_stride: int  # In bytes, from one row to the next.
    scale_stride: int
    # The feature in hand.
    feature: int
    first_column: int
    dim: int


def make_room(coder: Coder, dim: int) -> None:
    """For rows of up to this many values."""
    size = max(TILE_ROWS * dim, _SMALLEST_ROOM)
    coder.values, coder.draws = Span.empty(Float32, size), Span.empty(int, size // 4 + SPARE_DRAWS)


@subroutine
def generator_key(seed: int) -> int:
    """`seeds.generator_key`, with both halves in one number."""
    mixed = np.uint64(seed) + np.uint64(GAMMA)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(FIRST_FACTOR)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(SECOND_FACTOR)
    return int(np.int64(mixed ^ mixed >> np.uint64(31)))


@EntryPoint
def code_rows(coder: Coder, sink: Sink, first_row: int, count: int) -> None:
    """Codes the first rows of `coder.values`, as the sink's rows from `first_row` on."""
    key, draws = generator_key(sink.seed), coder.draws.address if sink.is_stochastic else 0
    scale_at = first_row * coder.scale_stride + 4 * coder.feature
    refused = encode_groups(
        values=coder.values,
        dtype=_FP32,
        value_bytes=4,
        count=count,
        dim=coder.dim,
        first_row=first_row,
        wide=0,
        draw_scratch=draws,
        key_low=key & 0xFFFFFFFF,
        key_high=key >> 32 & 0xFFFFFFFF,
        scales=sink.scales + scale_at,
        scale_stride=coder.scale_stride,
        by_column=False,
        to_fit=True,
        max_abs=_LARGEST,
        biases=sink.biases + scale_at,
        format=coder.format,
        out=sink.codes + first_row * coder.code_stride + coder.first_column,
        stride=coder.code_stride,
        room=coder.dim,
    )
    if refused != ALL_ENCODED and sink.refused == NONE_REFUSED:
        sink.refused = coder.feature
