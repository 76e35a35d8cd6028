"""Rebatch, pad and unpad. They move bytes, so one kernel serves every dtype and width."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from embank_kernels import checks
from embank_kernels.backend import Keep, Side
from embank_kernels.cpu.arrays import Array, output
from embank_kernels.cpu.entry import Address, EntryPoint, Int64s, subroutine
from embank_kernels.cpu.memory import load_int64
from embank_kernels.cpu.ops.bags import offsets_into, sum_lengths
from embank_kernels.cpu.vectors.copying import clear_bytes, copy_bytes


def rebatch(
    values: Array,
    lengths: Array,
    batch_sizes: Sequence[int],
    broadcast: bool = False,
    total_length: int | None = None,
    out: tuple[Array | None, Array | None] = (None, None),
) -> tuple[Array, Array]:
    batch_sizes = list(map(operator.index, batch_sizes))  # The sum of NumPy integers can wrap.
    features = checks.check_rebatch(values.shape, lengths.shape, batch_sizes, broadcast)
    offsets = offsets_into("values", values, lengths)
    # Without `broadcast`, empty requests hold no bags and would only cost time for each feature.
    sizes = np.array(batch_sizes if broadcast else list(filter(None, batch_sizes)), np.int64)
    order = sizes, len(sizes), features, broadcast

    new_lengths = output(out[1], (features * sum(batch_sizes),), lengths.dtype)
    _reorder(np.ascontiguousarray(lengths), None, lengths.itemsize, *order, new_lengths)
    total = sum_lengths(new_lengths)[1] if broadcast else len(values)
    checks.check_total_length(total_length, total)
    moved = output(out[0], (total, *values.shape[1:]), values.dtype)
    _reorder(np.ascontiguousarray(values), offsets, _entry_bytes(values, 1), *order, moved)
    return moved, new_lengths


def pad(
    values: Array,
    lengths: Array,
    max_length: int,
    pad_bytes: bytes,
    keep: Keep = "first",
    side: Side = "right",
    out: Array | None = None,
) -> Array:
    checks.check_pad(values.shape, lengths.shape, max_length, keep, side)
    if len(pad_bytes) != values.itemsize:
        raise ValueError(
            f"a pad value of {values.dtype} has {values.itemsize} bytes, not {len(pad_bytes)}"
        )
    offsets, bags = offsets_into("values", values, lengths), len(lengths)
    out = output(out, (bags, max_length, *values.shape[1:]), values.dtype)
    pattern = np.frombuffer(pad_bytes, np.uint8) if any(pad_bytes) else None
    source = np.ascontiguousarray(values), offsets, bags, _entry_bytes(values, 1)
    _pad(*source, max_length, pattern, len(pad_bytes), keep == "last", side == "left", out)
    return out


def unpad(
    dense: Array, lengths: Array, side: Side = "right", total_length: int | None = None
) -> Array:
    checks.check_unpad(dense.shape, lengths.shape, side)
    offsets, total = sum_lengths(lengths)
    bags, max_length = dense.shape[:2]
    if bags and int(lengths.max()) > max_length:
        bag = int(np.argmax(lengths > max_length))
        raise checks.length_over_max(bag, int(lengths[bag]), max_length)
    checks.check_total_length(total_length, total)
    out = np.empty((total, *dense.shape[2:]), dense.dtype)
    source = np.ascontiguousarray(dense), offsets, bags, _entry_bytes(dense, 2)
    _unpad(*source, max_length, side == "left", out)
    return out


def _entry_bytes(values: Array, leading_axes: int) -> int:
    if values.dtype.hasobject:
        raise ValueError("values must be numbers, not Python objects")
    return values.itemsize * math.prod(values.shape[leading_axes:])


@subroutine
def _repeat(target: int, size: int, pattern: int, pattern_size: int) -> None:
    """Fills `size` bytes with copies of a pattern, doubling what is there at each step."""
    done = min(size, pattern_size)
    copy_bytes(target, pattern, done)
    while done < size:
        copy_bytes(target + done, target, min(done, size - done))
        done *= 2


@EntryPoint
def _reorder(
    values: Address,
    offsets: Address,
    entry_bytes: int,
    batch_sizes: Int64s,
    requests: int,
    features: int,
    broadcast: bool,
    out: Address,
) -> None:
    """Copies each request's share of a feature in one piece. Without offsets, bags have size 1."""
    written = 0
    for feature in range(features):
        request_start = 0
        for request in range(requests):
            bags = 1 if broadcast else batch_sizes[request]
            start = request_start + feature * bags
            end = start + bags
            request_start += features * bags
            if offsets != 0:
                start, end = load_int64(offsets + 8 * start), load_int64(offsets + 8 * end)
            piece = (end - start) * entry_bytes
            size = piece * batch_sizes[request] if broadcast else piece
            _repeat(out + written, size, values + start * entry_bytes, piece)
            written += size


@EntryPoint
def _pad(
    values: Address,
    offsets: Int64s,
    bags: int,
    entry_bytes: int,
    max_length: int,
    pad_value: Address,
    pad_size: int,
    keep_last: bool,
    pad_left: bool,
    out: Address,
) -> None:
    """Without a `pad_value`, pads with zero bytes."""
    pattern, pattern_size = pad_value + 0, pad_size
    for bag in range(bags):
        kept = min(offsets[bag + 1] - offsets[bag], max_length)
        start = offsets[bag + 1] - kept if keep_last else offsets[bag]
        size, gap = kept * entry_bytes, (max_length - kept) * entry_bytes
        target = out + bag * max_length * entry_bytes
        copy_bytes(target + gap if pad_left else target, values + start * entry_bytes, size)
        padding = target if pad_left else target + size
        if pad_value == 0:
            clear_bytes(padding, gap)
        else:
            _repeat(padding, gap, pattern, pattern_size)
            if gap > pattern_size:  # The longest padding so far fills most later ones in one copy.
                pattern, pattern_size = padding, gap


@EntryPoint
def _unpad(
    dense: Address,
    offsets: Int64s,
    bags: int,
    entry_bytes: int,
    max_length: int,
    pad_left: bool,
    out: Address,
) -> None:
    for bag in range(bags):
        length = offsets[bag + 1] - offsets[bag]
        start = (bag + 1) * max_length - length if pad_left else bag * max_length
        copy_bytes(
            out + offsets[bag] * entry_bytes, dense + start * entry_bytes, length * entry_bytes
        )
