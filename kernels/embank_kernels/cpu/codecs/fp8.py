"""The codecs of the two FP8 formats. Both are read as fp16, which the CPU can widen."""

from collections.abc import Sequence

from embank_kernels.cpu.codecs.base import ScaledCodec
from embank_kernels.cpu.vectors.values import F16, F32, I8, I16, I32, LANES, Value


class Fp8Codec(ScaledCodec):
    dropped_bits: int  # Those of an fp32 fraction that a code lacks.
    lowest_power: int  # The smallest normal value is two to this power.

    def fit(self, low: Value, high: Value, max_abs: Value) -> list[Value]:
        span = abs(low).max(abs(high)).min(max_abs)
        return [self.fit_scale(span, 0).where(span > 0, 1), low.constant(F32, [0] * LANES)]

    def encode(self, values: Value, grid: Sequence[Value], draws: Value | None) -> Value:
        scaled, dropped, power = values / grid[0], self.dropped_bits, self.lowest_power
        size, normal_bits = abs(scaled).min(self.format.largest), (127 + power) << 23
        if draws is None:
            # Adding a number whose last place is one step of the code makes the CPU round.
            exponent = (size.view(I32) & 0x7F800000).max(normal_bits)
            steps = (size + (exponent + (dropped << 23)).view(F32)).view(I32)
            codes = (steps & 0xFF) + ((exponent - normal_bits) >> dropped)
        else:
            # This counts codes, subnormal ones too, with `dropped` bits of fraction.
            fixed = (size + size.max(2.0**power)).view(I32) - normal_bits
            codes = (fixed + (draws.to(I32) << (dropped - 16)) + (1 << (dropped - 17))) >> dropped
        return (codes | (scaled.view(I32) >> 24 & 0x80)).to(I8)


class E4M3(Fp8Codec):
    dropped_bits, lowest_power = 20, -6
    factor = 256.0  # The exponent bias of fp16 is 8 higher.
    vectors_at_once = 2  # So that the steps on 16-bit lanes fill a register.

    def decode(self, packed: Value) -> Value:
        # The shift leaves the sign in the top two bits. The second must become 0, except for the
        # NaN code: only its seven ones carry into that bit, which makes the fp16 a NaN too.
        shifted = packed.view(I8).to(I16, signed=True) << 7
        return (shifted ^ ((shifted + 0x80) & 0x4000)).view(F16).to(F32)


class E5M2(Fp8Codec):
    dropped_bits, lowest_power = 21, -14

    def decode(self, packed: Value) -> Value:
        return (packed.view(I8).to(I16) << 8).view(F16).to(F32)
