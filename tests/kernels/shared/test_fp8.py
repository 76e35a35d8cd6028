import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import embank_kernels as ek
from embank_kernels import reference
from embank_kernels.formats import FORMATS
from tests.kernels.shared.backend import NAME, run, sized
from tests.kernels.shared.samples import (
    FLOATS,
    FP8,
    assert_same_bytes,
    assert_same_floats,
    embeddings,
    every_bf16,
    rounding,
)

SCALINGS = ["row", "column", "tensor"]
SHAPES = sized(
    [(0, 5), (1, 1), (7, 3), (33, 16), (5, 63), (300, 65), (3, 4099), (5001, 2)],
    [(0, 5), (7, 3), (9, 131)],
)
formats = pytest.mark.parametrize("format", FP8)


@pytest.mark.parametrize("scaling", ["column", "tensor"])
@pytest.mark.parametrize("shape", [(701, 5), (19, 517)])
def test_the_largest_magnitude_is_found_wherever_it_is(shape, scaling, monkeypatch):
    if NAME != "numba":  # So that each program takes several rounds.
        monkeypatch.setattr("embank_kernels.gpu.fp8._MAX_PEAK_PROGRAMS", 1)
    for place in (0, 0), (shape[0] // 2, 3), (-1, -1):
        values = torch.rand(shape)
        values[place] = -7
        scale = run(ek.to_fp8, values, "fp8_e4m3", scaling)[1]
        assert_same_bytes(scale, reference.to_fp8(values, "fp8_e4m3", scaling)[1])


@formats
def test_every_finite_bf16_value_rounds_as_torch_and_ml_dtypes_do(format):
    values = every_bf16().view(256, 256)
    values = values.where(values.isfinite(), 0)
    largest = FORMATS[format].largest
    saturated = values.float().clamp(-largest, largest)

    codes, _ = run(ek.to_fp8, values, format, scale=1.0)

    assert_same_bytes(codes, saturated.to(FP8[format]))
    theirs = saturated.numpy().astype(getattr(ml_dtypes, FORMATS[format].dtype))
    assert np.array_equal(codes.view(torch.uint8).numpy(), theirs.view(np.uint8))


def test_every_other_bf16_value_is_refused():
    others = every_bf16()[~every_bf16().isfinite()]
    assert len(others) == 256
    for value in others[:: sized(1, 64)]:
        with pytest.raises(ValueError, match="row 0 holds NaN or infinity"):
            run(ek.to_fp8, value.view(1, 1), "fp8_e4m3", scale=1.0)


@formats
def test_fp32_values_beside_a_tie_are_rounded_once(format):
    grid = torch.arange(128, dtype=torch.uint8).view(FP8[format]).float()
    grid = grid[grid.isfinite()]
    ties = (grid[:-1] + grid[1:]) / 2
    values = torch.stack([ties.nextafter(grid[:-1]), ties, ties.nextafter(grid[1:])])
    values = torch.cat([values, -values])
    assert_same_bytes(run(ek.to_fp8, values, format, scale=1.0)[0], values.to(FP8[format]))


@pytest.mark.parametrize("dtype", FLOATS)
@formats
def test_every_code_decodes_as_torch_does(format, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(FP8[format]).view(2, 128)
    assert_same_floats(run(ek.from_fp8, codes, 1.0, dtype), codes.float().to(dtype))


@pytest.mark.parametrize("seed", [None, 2**64 - 1])
@pytest.mark.parametrize("scaling", SCALINGS)
@formats
def test_codes_and_scales_have_the_reference_bytes(format, scaling, seed):
    for shape, dtype in zip(SHAPES, itertools.cycle(FLOATS)):
        values = embeddings(*shape).to(dtype)
        codes, scale = run(ek.to_fp8, values, format, scaling, **rounding(seed))
        expected_codes, expected_scale = reference.to_fp8(values, format, scaling, seed=seed)
        assert_same_bytes(scale, expected_scale)
        assert_same_bytes(codes, expected_codes)
        if seed is None:
            decoded = run(ek.from_fp8, codes, scale, dtype)
            assert_same_bytes(decoded, reference.from_fp8(codes, scale, dtype))


@pytest.mark.parametrize(
    ("scaling", "axes"), [("row", [2]), ("column", [0, 1]), ("tensor", [0, 1, 2])]
)
def test_a_scale_broadcasts_and_gives_the_largest_value_the_largest_code(scaling, axes):
    values = torch.randn(2, 3, 5)
    codes, scale = run(ek.to_fp8, values, "fp8_e4m3", scaling)
    assert_same_bytes(scale, values.abs().amax(axes, keepdim=True) / 448)
    assert_same_bytes(run(ek.from_fp8, codes, scale), codes.float() * scale)
    torch.testing.assert_close(codes.float() * scale, values, rtol=2**-4, atol=1e-5)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_zero_tiny_and_huge_values_get_a_usable_scale(scaling):
    for size in [0.0, 2.0**-149, 1e-40, torch.finfo(torch.float32).max]:
        values = torch.tensor([[size, -size]])
        codes, scale = run(ek.to_fp8, values, "fp8_e5m2", scaling)
        assert_same_bytes(scale, reference.to_fp8(values, "fp8_e5m2", scaling)[1])
        assert (scale > 0).all()
        torch.testing.assert_close(codes.float() * scale, values, rtol=2**-3, atol=0)


@pytest.mark.parametrize(
    ("shape", "scaling", "returned"),
    [
        ((), None, (1, 1)),
        ((1, 1), "tensor", (1, 1)),
        ((4, 1), None, (4, 1)),
        ((19,), None, (1, 19)),
        ((1, 19), "column", (1, 19)),
        ((), "row", (4, 1)),
    ],
)
def test_a_fixed_scale_is_used_and_returned(shape, scaling, returned):
    values, fixed = embeddings(4, 19), torch.rand(shape) / 100 + 0.001
    codes, scale = run(ek.to_fp8, values, "fp8_e4m3", scaling, fixed)
    assert_same_bytes(scale, fixed.expand(returned))
    assert_same_bytes(codes, reference.to_fp8(values, "fp8_e4m3", scale=fixed)[0])


@pytest.mark.parametrize("seed", [None, 1])
@formats
def test_values_beyond_a_fixed_scale_saturate(format, seed):
    largest = FORMATS[format].largest
    values = torch.tensor([[largest * 465 / 448, -largest * 1.2, 3e38, -3e38]])
    for scale in [1.0, 1e-30]:
        codes, _ = run(ek.to_fp8, values, format, scale=scale, **rounding(seed))
        assert codes.float().tolist() == [[largest, -largest, largest, -largest]]


@pytest.mark.parametrize(
    ("scaling", "scales"), [("row", [2, 0.5]), ("column", [2, 0.25]), ("tensor", [2])]
)
def test_max_abs_bounds_only_the_scales_that_would_exceed_it(scaling, scales):
    values = torch.tensor([[-1e6, 8.0], [224.0, 112.0]])
    codes, scale = run(ek.to_fp8, values, "fp8_e4m3", scaling, max_abs=896.0)
    assert scale.flatten().tolist() == scales
    assert (codes.float() * scale).tolist() == [[-896.0, 8.0], [224.0, 112.0]]
    assert_same_bytes(codes, reference.to_fp8(values, "fp8_e4m3", scaling, max_abs=896.0)[0])


@pytest.mark.parametrize("max_abs", [None, 1.0])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_nan_and_infinity_are_refused_with_their_row(scaling, max_abs):
    for bad in [torch.nan, -torch.inf]:
        values = torch.randn(5, 19)
        values[3, 18] = bad
        with pytest.raises(ValueError, match="row 3 holds NaN or infinity"):
            run(ek.to_fp8, values, "fp8_e4m3", scaling, max_abs=max_abs)


@pytest.mark.parametrize("bad", [0.0, -1.0, torch.inf, torch.nan])
def test_a_scale_or_bound_that_is_not_positive_and_finite_is_refused(bad):
    with pytest.raises(ValueError, match="scale must be positive and finite"):
        run(ek.to_fp8, torch.ones(2, 2), "fp8_e4m3", scale=torch.tensor([[1.0], [bad]]))
    with pytest.raises(ValueError, match="max_abs must be positive and finite"):
        run(ek.to_fp8, torch.ones(2, 2), "fp8_e4m3", max_abs=bad)


@pytest.mark.parametrize("shape", [(3, 1), (1, 5)])
def test_a_learned_scale_comes_back_without_a_gradient(shape):
    values, scale = (torch.ones(each, requires_grad=True) for each in ((3, 5), shape))
    assert not [each for each in run(ek.to_fp8, values, "fp8_e4m3", scale=scale) if each.grad_fn]
