"""Quantizes values to rows of any format. Plain formats are cast here; others use the encoder."""

import numpy as np

from embank_kernels import checks
from embank_kernels.cpu.arrays import Array, plain_format
from embank_kernels.cpu.codecs import for_codec, load_values
from embank_kernels.cpu.codecs.base import PlainCodec
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.cpu.memory import CACHE_LINE
from embank_kernels.cpu.ops.encoder import ALL_ENCODED, encode_rows, refusal
from embank_kernels.cpu.vectors.access import store
from embank_kernels.cpu.vectors.values import LANES, Flag, Int, Value, vectorized
from embank_kernels.formats import RowFormat


def quantize_rows(
    values: Array, format: RowFormat, seed: int | None = None, first_row: int = 0
) -> Array:
    checks.check_quantize_rows(values.shape, format, seed, first_row)
    dtype, values = plain_format("values", values), np.ascontiguousarray(values)
    out = _empty_table(len(values), format.stride(values.shape[1]))
    if format.kind == "plain":
        source = values, dtype.number, values.itemsize, len(values), values.shape[1]
        refused = _cast_rows(*source, out, format.number, format.bits // 8, out.shape[1])
        if refused != ALL_ENCODED:
            raise refusal(values, refused, format, first_row)
    else:
        encode_rows(values, format, seed, first_row, out)
    return out


def _empty_table(rows: int, stride: int) -> Array:
    """A table that starts on a cache line, so that a 128-byte row takes two lines, not three."""
    memory = np.empty(rows * stride + CACHE_LINE, np.uint8)
    start = _to_next_line(memory)
    return np.ndarray((rows, stride), np.uint8, memory, start)


@EntryPoint
def _to_next_line(memory: Address) -> int:
    """The bytes from an array's start to the next cache line. NumPy's own way is slower."""
    return int(-memory % CACHE_LINE)


@vectorized
def _cast(dtype: Int, source: Int, count: Int, format: Int, out: Int, room: Int) -> Flag:
    def cast(codec: PlainCodec) -> Value:
        store(out, codec.encode(values), room)
        return (abs(values) < codec.overflow).reduce(Value.__and__)

    values = load_values(dtype, source, count)
    return for_codec(format, PlainCodec, cast)


@EntryPoint
def _cast_rows(
    values: Address,
    dtype: int,
    value_bytes: int,
    count: int,
    dim: int,
    out: Address,
    format: int,
    out_bytes: int,
    stride: int,
) -> int:
    """Returns the first row that it refuses."""
    room = stride // out_bytes
    for row in range(count):
        for column in range(0, dim, LANES):
            source = values + (row * dim + column) * value_bytes
            target = out + row * stride + column * out_bytes
            if not _cast(dtype, source, dim - column, format, target, room - column):
                return row
    return ALL_ENCODED
