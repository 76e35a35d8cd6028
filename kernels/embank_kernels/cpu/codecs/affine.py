"""The codecs of unsigned integers with a scale and a bias."""

from collections.abc import Sequence

from embank_kernels.cpu.codecs.base import ScaledCodec
from embank_kernels.cpu.vectors.access import load
from embank_kernels.cpu.vectors.values import F32, I8, I16, I32, LANES, Value, joined


class AffineCodec(ScaledCodec):
    def fit(self, low: Value, high: Value, max_abs: Value) -> list[Value]:
        low, high = low + 0, high + 0  # -0.0 becomes 0.0.
        scale = self.fit_scale(high - low, low)
        # The inverse of a tiny scale would overflow. A power of two changes no rounding.
        boost = low.constant(F32, 2.0**64).where((scale > 0) & (scale < 2.0**-100), 1)
        inverse = (low.constant(F32, 1) / (scale * boost)).where(scale > 0, 0)
        # Decoding rounds, so a code's value is off its ideal place by up to this many 65,536ths of
        # a step. Draws keep as far from both ends, and such a value never moves.
        margin = (abs(low).max(abs(high)) * boost * inverse * 2.0**-8).min(32761).to(I32) + 6
        return [scale, low, boost, low * boost * -1, inverse, margin.to(F32)]

    def encode(self, values: Value, grid: Sequence[Value], draws: Value | None) -> Value:
        _, _, boost, shift, inverse, margin = grid
        above_low = values.multiply_add(boost, shift)  # Both products are exact.
        if draws is None:
            codes = (above_low * inverse).rint().to(I32)
        else:
            least = margin.to(I32).to(I16)
            draw = draws.max(least, signed=False).min(least ^ 0xFFFF, signed=False)
            codes = ((above_low * (inverse * 65536)).rint().to(I32) + draw.to(I32)) >> 16
        return self._pack(codes.saturated_bytes())

    def _pack(self, codes: Value) -> Value:
        bits = self.format.bits
        codes = codes.min(2**bits - 1, signed=False)
        while bits < 8:
            pairs = codes.view(I16)
            codes, bits = (pairs | pairs >> (8 - bits)).to(I8), 2 * bits
        return codes


class Bytes(AffineCodec):
    def decode(self, packed: Value) -> Value:
        return packed.view(I8).to(I32).to(F32)


class PackedBits(AffineCodec):
    """Codes of 4 or 2 bits."""

    def load(self, address: Value, vectors: int = 1) -> Value:
        """Loaded 32 bits at a time, each part goes from memory to all its lanes at once."""
        size = vectors * LANES * self.format.bits // 8
        return joined([load(address + offset, I32, lanes=1) for offset in range(0, size, 4)])

    def decode(self, packed: Value) -> Value:
        bits, words = self.format.bits, packed.view(I32)
        places = [divmod(lane * bits, 32) for lane in range(words.lanes * 32 // bits)]
        shifts = packed.constant(I32, [shift for _, shift in places])
        return (words[[word for word, _ in places]] >> shifts).low_bits_to_float(bits)
