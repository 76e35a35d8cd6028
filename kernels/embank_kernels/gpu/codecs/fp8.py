"""The codecs of the two FP8 formats.

Triton's own FP8 casts need sm_89, and its interpreter rounds them wrongly. So codes are read as
fp16, and written with integer arithmetic.
"""

import triton.language as tl

from embank_kernels.gpu.codecs.scales import draw, fit_scale
from embank_kernels.gpu.launching.jit import device_function


@device_function
def decode_e4m3(
    words: tl.tensor, places: tl.tensor, BITS: tl.constexpr, KEEP_NAN: tl.constexpr
) -> tl.tensor:
    """A 256th of the value. Quantizing never writes the NaN code, so pooling saves the test."""
    tops = words << (8 - (places & 8))  # Two codes share these steps, one in each half.
    halves = (tops & ~0x7FFF7FFF) | ((tops >> 1) & 0x3F803F80)
    values = (halves >> (places & 16)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    if KEEP_NAN:
        values = tl.where(tl.abs(values) == 480 / 256, float("nan"), values)
    return values


@device_function
def decode_e5m2(
    words: tl.tensor, places: tl.tensor, BITS: tl.constexpr, KEEP_NAN: tl.constexpr
) -> tl.tensor:
    halves = (words << (8 - (places & 8))) & ~0x00FF00FF
    return (halves >> (places & 16)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@device_function
def fit(
    lowest: tl.tensor, highest: tl.tensor, max_abs_bits: tl.tensor, limits: tl.tuple
) -> tl.tuple:
    peak = tl.maximum(tl.abs(lowest), tl.abs(highest))
    peak = tl.minimum(peak, max_abs_bits.to(tl.int32).to(tl.float32, bitcast=True))
    scale = tl.where(peak == 0, 1.0, fit_scale(peak, 0.0, limits[0].to(tl.float32)))
    return scale, tl.full(scale.shape, 0.0, tl.float32)


@device_function
def encode(
    values: tl.tensor,
    grid: tl.tuple,
    limits: tl.tuple,
    stochastic: tl.tensor,
    elements: tl.tensor,
    key_low: tl.tensor,
    key_high: tl.tensor,
) -> tl.tensor:
    """Saturates."""
    largest, dropped_bits = limits[0].to(tl.float32), 23 - limits[1].to(tl.int32)
    normal_bits = (127 + limits[2].to(tl.int32)) << 23
    smallest_normal = normal_bits.to(tl.float32, bitcast=True)
    scaled = tl.div_rn(values, grid[0])
    size = tl.minimum(tl.abs(scaled), largest)
    if stochastic != 0:
        # The sum moves subnormals into the first binade and the rest up by one, so that its bits
        # count codes in fixed point.
        lifted = size + tl.maximum(size, smallest_normal)
        noise = (2 * draw(elements, key_low, key_high) + 1) << (dropped_bits - 17)
        codes = (lifted.to(tl.int32, bitcast=True) - normal_bits + noise) >> dropped_bits
    else:
        # Adding a power of two whose last place is one step of the binade rounds to that step.
        binade = tl.maximum(size.to(tl.int32, bitcast=True) & 0x7F800000, normal_bits)
        anchor = binade + (dropped_bits << 23)
        steps = (size + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
        codes = steps + ((binade - normal_bits) >> dropped_bits)
    return codes | ((scaled.to(tl.int32, bitcast=True) >> 24) & 0x80)
