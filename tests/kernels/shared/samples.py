"""Inputs that many kernel tests draw, and exact comparison."""

import torch

from embank_kernels.formats import FORMATS

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
AFFINE = [name for name, format in FORMATS.items() if format.kind == "affine"]
QUANTIZED = [name for name, format in FORMATS.items() if format.kind != "plain"]


def rounding(seed):
    """The public ops' options for the reference's `seed`."""
    return {} if seed is None else {"rounding": "stochastic", "seed": seed}


def embeddings(rows, dim):
    """Rows that differ in magnitude and centre, so that none works with another's header."""
    return (torch.randn(rows, dim) + torch.randn(rows, 1)) * 4 ** torch.randn(rows, 1).clamp(-3, 3)


def ragged_lengths(bags, longest, dtype=torch.int32):
    """A quarter of the bags, or more, are empty."""
    return (torch.randint(longest + 1, (bags,)) * (torch.rand(bags) > 0.25)).to(dtype)


def random_bits(shape, dtype):
    """Any bit patterns, NaNs included: an op that moves values must not compute with them."""
    if dtype == torch.bool:
        return torch.rand(shape) > 0.5
    return torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8).view(dtype)[..., 0]


def every_bf16():
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)


def assert_same_bytes(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    torch.testing.assert_close(_bytes(actual), _bytes(expected), rtol=0, atol=0)


def assert_same_floats(actual, expected):
    """The same bytes, but for those of a NaN, which hardware is free to choose."""
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same_bytes(*(each.masked_fill(each.isnan(), 0) for each in (actual, expected)))


def _bytes(tensor):
    return tensor.cpu().unsqueeze(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
