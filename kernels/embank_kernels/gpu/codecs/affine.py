"""The codec of unsigned integers with a scale and a bias."""

import triton.language as tl

from embank_kernels.gpu.codecs.scales import draw, fit_scale
from embank_kernels.gpu.launching.jit import device_function


@device_function
def decode(
    words: tl.tensor, places: tl.tensor, BITS: tl.constexpr, KEEP_NAN: tl.constexpr
) -> tl.tensor:
    """Makes the code part of the fraction of a power of two in which it counts ones, and subtracts
    that power. This takes no conversion, which is slow, and one shift for a whole word."""
    within = places & 15
    power = 0x4B000000 - (within << 23)
    # With the exponent all ones, one mask leaves both the code and its power.
    bits = ((words >> (places & 16)) | 0x7F800000) & (power | (((1 << BITS) - 1) << within))
    return bits.to(tl.float32, bitcast=True) - power.to(tl.float32, bitcast=True)


@device_function
def fit(
    lowest: tl.tensor, highest: tl.tensor, max_abs_bits: tl.tensor, limits: tl.tuple
) -> tl.tuple:
    # Adding zero turns -0.0 into 0.0, whichever of the two a reduction happened to keep.
    lowest, highest = lowest + 0.0, highest + 0.0
    scale = fit_scale(highest - lowest, lowest, limits[0].to(tl.float32))
    # The inverse of a tiny scale would overflow.
    boost = tl.where((scale > 0) & (scale < 2.0**-100), 2.0**64, 1.0)
    inverse = tl.where(scale == 0, 0.0, tl.div_rn(1.0, scale * boost))
    # Draws stay further from the ends than decoding errs, so a code's own value never moves.
    reach = tl.maximum(tl.abs(lowest), tl.abs(highest)) * boost * inverse
    margin = tl.minimum(reach * 2.0**-8, 32761.0).to(tl.int32) + 6
    return scale, lowest, boost, inverse, margin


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
    _, lowest, boost, inverse, margin = grid
    steps = (values - lowest) * boost * inverse
    if stochastic != 0:
        noise = tl.minimum(tl.maximum(draw(elements, key_low, key_high), margin), 65535 - margin)
        codes = (_nearest_integer(steps * 65536.0) + noise) >> 16
    else:
        codes = _nearest_integer(steps)
    return tl.minimum(codes, limits[0].to(tl.int32))


@device_function
def _nearest_integer(positive: tl.tensor) -> tl.tensor:
    """Ties go to even. From 2**23 up, every fp32 is whole."""
    return tl.where(positive < 2.0**23, positive + 2.0**23 - 2.0**23, positive).to(tl.int32)
