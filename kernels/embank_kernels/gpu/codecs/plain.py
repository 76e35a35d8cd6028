"""The decoders of fp32, fp16 and bf16."""

import triton.language as tl

from embank_kernels.gpu.launching.jit import device_function


@device_function
def decode_fp32(
    words: tl.tensor, places: tl.tensor, BITS: tl.constexpr, KEEP_NAN: tl.constexpr
) -> tl.tensor:
    return words.to(tl.float32, bitcast=True)


@device_function
def decode_fp16(
    words: tl.tensor, places: tl.tensor, BITS: tl.constexpr, KEEP_NAN: tl.constexpr
) -> tl.tensor:
    return (words >> places).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@device_function
def decode_bf16(
    words: tl.tensor, places: tl.tensor, BITS: tl.constexpr, KEEP_NAN: tl.constexpr
) -> tl.tensor:
    return (words >> places << 16).to(tl.float32, bitcast=True)
