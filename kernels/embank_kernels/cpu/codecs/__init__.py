"""One codec for each row format: all that the CPU kernels know about its codes."""

import functools
from collections.abc import Callable
from typing import TypeVar

from embank_kernels.cpu.codecs.affine import Bytes, PackedBits
from embank_kernels.cpu.codecs.base import Codec, PlainCodec
from embank_kernels.cpu.codecs.fp8 import E4M3, E5M2
from embank_kernels.cpu.codecs.plain import Bf16, Fp16, Fp32
from embank_kernels.cpu.vectors.access import load, store
from embank_kernels.cpu.vectors.flow import Result, switch
from embank_kernels.cpu.vectors.values import LANES, Value
from embank_kernels.formats import FORMATS

Family = TypeVar("Family", bound=Codec)

_CLASSES: dict[str, Callable[..., Codec]] = {
    "fp32": Fp32,
    "fp16": Fp16,
    "bf16": Bf16,
    "fp8_e4m3": E4M3,
    "fp8_e5m2": E5M2,
    "uint8": Bytes,
    "uint4": PackedBits,
    "uint2": PackedBits,
}
CODECS = [_CLASSES[name](format) for name, format in FORMATS.items()]


def for_codec(number: Value, family: type[Family], emit: Callable[[Family], Result]) -> Result:
    """Runs the code that `emit` writes for the format with that number, which is of `family`."""
    members = [codec for codec in CODECS if isinstance(codec, family)]
    return switch(number, {each.format.number: functools.partial(emit, each) for each in members})


def load_values(dtype: Value, address: Value, count: Value) -> Value:
    """Widens up to 16 values of the plain format with the number `dtype`."""
    return for_codec(
        dtype, PlainCodec, lambda codec: codec.decode(load(address, codec.element, LANES, count))
    )


def store_values(dtype: Value, address: Value, values: Value, count: Value) -> None:
    """Rounds up to `count` values to the plain format with the number `dtype`."""
    for_codec(dtype, PlainCodec, lambda codec: store(address, codec.encode(values), count))
