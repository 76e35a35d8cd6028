"""Lookups that write to raw addresses give the bytes of those that write one array, and no more."""

import numpy as np
import pytest

from embank_kernels import cpu
from embank_kernels.backend import ZERO_ROW
from embank_kernels.cpu.arrays import DTYPES
from embank_kernels.cpu.ops.gathering import gather_rows, split_rows
from embank_kernels.cpu.ops.pooling import NO_CODER, pool_bags
from embank_kernels.formats import BF16, FORMATS, FP16, FP32
from embank_kernels.pooling import PooledFeature, PoolLayout

DIMS = 1, 3, 33, 64, 125, 128, 200
BOUNDS = np.array([3, 3, 4, 50, 50, 90])
GAP = 67  # Odd, so that targets have every alignment.


class Targets:
    """Places for pieces, in reverse order and with gaps, and the memory expected around them."""

    def __init__(self, pieces):
        gap = b"\xa5" * GAP
        self.expected = gap + b"".join(piece.tobytes() + gap for piece in reversed(pieces))
        self.memory = np.full(len(self.expected), 0xA5, np.uint8)
        ends = np.cumsum([piece.nbytes + GAP for piece in pieces])
        self.addresses = self.memory.ctypes.data + len(self.memory) - ends


def table_and_addresses(rng, format, dim, count=100):
    table = cpu.quantize_rows(rng.normal(size=(20, dim)).astype(np.float32), format)
    addresses = table.ctypes.data + rng.integers(0, 20, count) * format.stride(dim)
    return table, np.where(rng.random(count) < 0.3, ZERO_ROW, addresses)


def runs(array):
    return np.split(array, BOUNDS)[1:-1]


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=lambda each: each.name)
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_values_go_to_their_targets(format, dtype):
    rng = np.random.default_rng(0)
    for dim in DIMS:
        _table, addresses = table_and_addresses(rng, format, dim, 200)
        rows = np.empty((200, dim), DTYPES[dtype.name])
        cpu.gather(addresses, format, rows)
        targets = Targets(runs(rows))
        rows_of = format.number, format.stride(dim), dim
        gather_rows(addresses, BOUNDS, len(BOUNDS) - 1, targets.addresses, *rows_of, dtype.number)
        assert targets.memory.tobytes() == targets.expected

        layout = PoolLayout([PooledFeature(format, dim, flag, not flag) for flag in (True, False)])
        offsets, weights = 5 + np.cumsum(rng.integers(0, 4, 45)), rng.random(200, np.float32)
        pooled = np.empty((19, 2 * dim), DTYPES[dtype.name])
        cpu.pool(addresses, offsets[:39], weights, layout, pooled)
        targets = Targets(pooled)
        where = dtype.number, targets.addresses, None, NO_CODER
        pool_bags(addresses, offsets, weights, layout.columns, len(pooled), *where)
        assert targets.memory.tobytes() == targets.expected


@pytest.mark.parametrize("with_biases", [True, False])
@pytest.mark.parametrize("name", [name for name, each in FORMATS.items() if each.header_bytes])
def test_codes_go_to_their_targets(name, with_biases):
    rng, format = np.random.default_rng(0), FORMATS[name]
    for dim in DIMS:
        _table, addresses = table_and_addresses(rng, format, dim)
        parts = np.empty((100, format.code_bytes(dim)), np.uint8), *np.empty((2, 100), np.float32)
        cpu.gather_codes(addresses, format, *parts)
        wanted = [Targets(runs(part)) for part in parts[: 2 + with_biases]]
        targets = np.zeros((len(BOUNDS) - 1, 3), np.int64)
        targets[:, : len(wanted)] = np.transpose([each.addresses for each in wanted])
        split_rows(addresses, BOUNDS, len(targets), targets, format.code_bytes(dim))
        assert all(each.memory.tobytes() == each.expected for each in wanted)
