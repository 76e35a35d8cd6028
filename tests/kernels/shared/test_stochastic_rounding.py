"""Every statistic is held to five standard errors, which seeded draws meet or miss for good."""

import itertools

import pytest
import torch

import embank_kernels as ek
from embank_kernels import reference
from embank_kernels.formats import FORMATS
from tests.kernels.shared.backend import DEVICE, call_kernel, run, sized
from tests.kernels.shared.samples import (
    AFFINE,
    FP8,
    QUANTIZED,
    assert_same_bytes,
    embeddings,
    rounding,
)

SIGMAS = 5


def fp8_grid(format):
    """Every finite value that is not negative, in order."""
    grid = torch.arange(128, dtype=torch.uint8).view(FP8[format]).float()
    return grid[grid.isfinite()]


def round_fp8(values, format, seed):
    return run(ek.to_fp8, values, format, scale=1.0, **rounding(seed))[0].float()


def round_rows(values, format, seed):
    rows = run(ek.quantize_rows, values, format, **rounding(seed))
    return reference.dequantize_rows(rows, format, values.shape[1])


def coin_flips(format, seed, rows, dim):
    """-1 or 1, for values halfway between two codes. The last columns make the scale 1."""
    values = torch.full(
        (rows, dim), 1.5 if format not in FP8 else 8 + 4 * torch.finfo(FP8[format]).eps
    )
    values[:, -2:] = torch.tensor([0, FORMATS[format].largest])
    return (round_rows(values, format, seed) - values)[:, :-2].sign()


def assert_unbiased(rounded, values, below, above):
    """Each column of `rounded` holds trials of one of `values`."""
    assert ((rounded == below) | (rounded == above)).all()
    chance = ((values - below) / (above - below)).double()
    excess = (rounded == above).double().mean(0) - chance
    errors = excess / (chance * (1 - chance) / len(rounded)).sqrt()
    assert errors.abs().max() < SIGMAS
    # A small bias that all values share shows in their sum.
    assert errors.sum().abs() < SIGMAS * len(errors) ** 0.5


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("format", FP8)
def test_fp8_is_unbiased_between_every_two_codes(format, sign):
    grid = sign * fp8_grid(format)
    below, above = grid[:-1], grid[1:]
    values = below + (above - below) * (0.1 + 0.8 * torch.rand(len(below)))
    rounded = round_fp8(values.repeat(sized(20_000, 100), 1), format, seed=11)
    assert_unbiased(rounded, values, below, above)


@pytest.mark.parametrize("value", [2.0**-10, 2.0**-14])
def test_fp8_is_unbiased_below_its_smallest_value(value):
    values = torch.tensor([value])
    rounded = round_fp8(values.repeat(sized(8000, 50), 64), "fp8_e4m3", seed=12)
    assert_unbiased(rounded.view(-1, 1), values, 0, 2.0**-9)


@pytest.mark.parametrize("format", AFFINE)
def test_integer_formats_are_unbiased_between_every_two_codes(format):
    grid = torch.arange(FORMATS[format].largest + 1) / 4 - 3
    below, above = grid[:-1], grid[1:]
    values = below + (0.1 + 0.8 * torch.rand(len(below))) / 4
    row = torch.cat([values, grid[[0, -1]]])
    rounded = round_rows(row.repeat(sized(10_000, 60), 1), format, seed=13)
    assert_unbiased(rounded[:, :-2], values, below, above)


@pytest.mark.parametrize("format", FP8)
def test_an_fp8_value_never_moves(format):
    values = torch.cat([fp8_grid(format), -fp8_grid(format)]).repeat(sized(4000, 10), 1)
    assert_same_bytes(round_fp8(values, format, seed=14), values)


@pytest.mark.parametrize("format", QUANTIZED)
def test_values_that_a_row_decodes_to_keep_their_codes(format):
    values = embeddings(sized(20_000, 40), 67)
    values[::2] += 20 * values[::2].std(1, keepdim=True)  # Far from zero, decoding rounds most.
    rows = reference.quantize_rows(values, format)
    decoded = reference.dequantize_rows(rows, format, 67)
    again = run(ek.quantize_rows, decoded, format, **rounding(15))
    assert_same_bytes(again[:, 8:], rows[:, 8:])


@pytest.mark.parametrize("format", QUANTIZED)
def test_elements_are_independent(format):
    flips = coin_flips(format, 16, sized(4000, 40), 130)
    assert (flips.abs() == 1).all()
    for rows, columns in itertools.product([0, 1, 2, 32], [0, 1, 2, 3, 4, 8, 16, 32]):
        shifted = flips.roll((rows, columns), (0, 1))
        products = flips * shifted if rows or columns else flips
        assert products.sum().abs() < SIGMAS * flips.numel() ** 0.5, (rows, columns)


@pytest.mark.parametrize("format", ["uint8", "fp8_e4m3"])
def test_seeds_are_independent_and_use_all_64_bits(format):
    seeds = [0, 1, 2, 2**32, 2**32 + 1, 2**63, 2**64 - 1]
    flips = [coin_flips(format, seed, sized(1000, 10), 129) for seed in seeds]
    for (first, second), shift in itertools.product(itertools.combinations(flips, 2), range(-2, 3)):
        assert (first * second.roll(shift, 1)).sum().abs() < SIGMAS * first.numel() ** 0.5


def test_a_call_without_a_seed_draws_a_fresh_one():
    values = embeddings(4, 64)
    first, second = (run(ek.quantize_rows, values, "uint8", "stochastic") for _ in range(2))
    assert not torch.equal(first, second)
    first, second = (run(ek.to_fp8, values, "fp8_e4m3", rounding="stochastic") for _ in range(2))
    assert not torch.equal(first[0].float(), second[0].float())


@pytest.mark.parametrize("format", QUANTIZED)
def test_a_seed_gives_the_same_bytes_however_the_rows_are_chunked(format):
    values = embeddings(12, 33).to(DEVICE)
    chunks = [
        call_kernel("quantize_rows", values[start:end], FORMATS[format], 17, start)
        for start, end in itertools.pairwise([0, 1, 6, 12])
    ]
    assert_same_bytes(torch.cat(chunks), run(ek.quantize_rows, values, format, **rounding(17)))


@pytest.mark.parametrize("format", ["uint4", "fp8_e5m2"])
def test_draws_count_elements_in_64_bits(format):
    values = embeddings(4, 67)
    for first_row in [2**31 // 67 - 1, 2**32 // 67 - 1, 2**33 // 67 - 1, 2**45 + 1]:
        rows = call_kernel("quantize_rows", values.to(DEVICE), FORMATS[format], 18, first_row)
        assert_same_bytes(rows, reference.quantize_rows(values, format, 18, first_row))
