"""A new lookup works on every format without a decoder of its own."""

import numpy as np
import pytest

from embank_kernels import cpu
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.cpu.ops.blocks import block_width, for_block
from embank_kernels.cpu.vectors.access import load
from embank_kernels.cpu.vectors.values import F32, I64, LANES, Flag, Float, Int, Value, vectorized
from embank_kernels.formats import FORMATS, FP32


@vectorized
def reduce_block(row: Int, query: Int, number: Int, column: Int, width: Int, dot: Flag) -> Float:
    def reduce(block):
        products = row.constant(F32, [0] * LANES)
        largest = row.constant(F32, [-np.inf] * LANES)
        for position, values in enumerate(block.values(row)):
            first = position * LANES
            inside = row.constant(I64, list(range(first, first + LANES))) < width
            products += values.where(inside, 0) * load(query + (column + first) * 4, F32)
            largest = largest.max(values.where(inside, -np.inf))
        return [products, largest]

    products, largest = for_block(number, column, width, reduce)
    return products.reduce(Value.__add__).where(dot, largest.reduce(Value.max))


@EntryPoint
def reduce_row(row: Address, query: Address, format: int, dim: int, dot: bool) -> float:
    result, column = 0.0 if dot else -np.inf, 0
    while column < dim:
        width = block_width(dim - column)
        part = reduce_block(row, query, format, column, width, dot)
        result = result + part if dot else max(result, part)
        column += width
    return result


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_a_maximum_and_a_dot_product(format):
    rng = np.random.default_rng(0)
    for dim in 1, 17, 40, 63, 64, 128, 203:
        row = cpu.quantize_rows(rng.standard_normal((1, dim), np.float32) - 5, format)
        (values,) = cpu.dequantize_rows(row, format, dim, FP32)
        query = rng.random(dim + LANES, np.float32)
        assert reduce_row(row, query, format.number, dim, False) == values.max()
        dot = reduce_row(row, query, format.number, dim, True)
        assert dot == pytest.approx(values @ query[:dim], rel=1e-5)
