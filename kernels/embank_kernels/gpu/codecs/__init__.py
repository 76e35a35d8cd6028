"""One codec for each row format: all that the GPU kernels know about its codes.

A codec is device functions, which a kernel takes as the constexpr arguments of a variant:

- `decode(words, places, BITS, KEEP_NAN)` gives the fp32 number of the code that starts at bit
  `places` of each 32-bit word. Callers pass places that the compiler knows.
- `fit(lowest, highest, max_abs_bits, limits)` gives each row's grid: its scale, its bias, and what
  else `encode` needs.
- `encode(values, grid, limits, stochastic, elements, key_low, key_high)` gives int32 codes.
"""

import functools
import math
from typing import Any, NamedTuple

import torch

from embank_kernels.formats import FORMATS, RowFormat
from embank_kernels.gpu.codecs import affine, fp8, plain


class Codec(NamedTuple):
    decode: Any
    fit: Any = None  # A plain format has neither: `values.store_values` rounds to those.
    encode: Any = None
    factor: float = 1.0  # What `decode` leaves out, since a sum can fold it into the scale.


_AFFINE = Codec(affine.decode, affine.fit, affine.encode)
CODECS = {
    "fp32": Codec(plain.decode_fp32),
    "fp16": Codec(plain.decode_fp16),
    "bf16": Codec(plain.decode_bf16),
    "fp8_e4m3": Codec(fp8.decode_e4m3, fp8.fit, fp8.encode, factor=256.0),
    "fp8_e5m2": Codec(fp8.decode_e5m2, fp8.fit, fp8.encode),
    "uint8": _AFFINE,
    "uint4": _AFFINE,
    "uint2": _AFFINE,
}

# The variants of a kernel that reads rows: DECODE, FACTOR, BITS and HEADER_VALUES.
READERS = {
    name: (CODECS[name].decode, CODECS[name].factor, format.bits, format.header_values)
    for name, format in FORMATS.items()
}


@functools.cache
def code_limits(format: RowFormat) -> tuple[int, int, int]:
    """An encoder's `limits`, which let formats share a binary: the largest code's value and, for
    FP8, the bits of its fraction and the power of two of its smallest normal value."""
    if format.kind != "fp8":
        return int(format.largest), 0, 0
    info = torch.finfo(getattr(torch, format.dtype))
    return int(format.largest), -int(math.log2(info.eps)), int(math.log2(info.smallest_normal))
