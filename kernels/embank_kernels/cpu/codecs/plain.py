"""The codecs of fp32, fp16 and bf16."""

from embank_kernels.cpu.codecs.base import PlainCodec
from embank_kernels.cpu.vectors.values import F16, F32, I16, I32, Value


class Fp32(PlainCodec):
    element, overflow = F32, float("inf")

    def decode(self, packed: Value) -> Value:
        return packed.view(F32)

    def encode(self, values: Value) -> Value:
        return values


class Fp16(PlainCodec):
    element, overflow = I16, 65520.0

    def decode(self, packed: Value) -> Value:
        return packed.view(F16).to(F32)

    def encode(self, values: Value) -> Value:
        return values.to(F16).view(I16)


class Bf16(PlainCodec):
    element, overflow = I16, 2.0**128 - 2.0**119

    def decode(self, packed: Value) -> Value:
        return (packed.view(I16).to(I32) << 16).view(F32)

    def encode(self, values: Value) -> Value:
        bits = values.view(I32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return rounded.where(values.equals(values), 0x7FC0).to(I16)
