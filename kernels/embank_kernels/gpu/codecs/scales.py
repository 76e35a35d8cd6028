"""What the encoders share. Each step is one IEEE operation, in the order that the CPU back end
takes them, so that both give the same bytes. Triton's `/` is approximate: divide with `div_rn`."""

import triton.language as tl

from embank_kernels import formats
from embank_kernels.gpu.launching.jit import device_function
from embank_kernels.seeds import generator_key

_LARGEST_FP32 = tl.constexpr(formats.FP32.largest)


def rounding_arguments(seed: int | None) -> tuple[int, int, int]:
    """A kernel's `stochastic`, `key_low` and `key_high`."""
    return (0, 0, 0) if seed is None else (1, *generator_key(seed))


@device_function
def draw(elements: tl.tensor, key_low: tl.tensor, key_high: tl.tensor) -> tl.tensor:
    """16 random bits for each int64 element index. Two neighbours share one 32-bit hash."""
    epoch = (elements >> 33).to(tl.uint32) * 0x9E3779B9
    hashed = (elements >> 1).to(tl.uint32) * ((key_high.to(tl.uint32) + epoch) | 1)
    hashed += key_low.to(tl.uint32) + epoch
    hashed = (hashed ^ (hashed >> 16)) * 0x7FEB352D
    hashed = (hashed ^ (hashed >> 15)) * 0x846CA68B
    hashed ^= hashed >> 16
    return tl.where(elements & 1 == 0, hashed & 0xFFFF, hashed >> 16).to(tl.int32)


@device_function
def fit_scale(span: tl.tensor, lowest: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """The scale at which the largest code covers `span` and still decodes to a finite value."""
    scale = tl.div_rn(span, largest)
    falls_short = (scale < 2.0**-126) & (scale * largest < span)
    bits = scale.to(tl.int32, bitcast=True) + falls_short.to(tl.int32)
    scale = bits.to(tl.float32, bitcast=True)
    return tl.where(scale * largest + lowest > _LARGEST_FP32, scale * (1 - 2.0**-21), scale)
