"""The codecs of unsigned integers with a scale and a bias."""

from collections.abc import Sequence

from embank_kernels.cpu.codecs.base import ScaledCodec
from embank_kernels.cpu.processor import has_avx512
from embank_kernels.cpu.vectors.access import load
from embank_kernels.cpu.vectors.values import F32, I8, I16, I32, I64, LANES, Value, joined
from embank_kernels.formats import RowFormat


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
    """Codes of 4 or 2 bits. A 32-bit word of them goes to many lanes, which each shift it."""

    def __init__(self, format: RowFormat) -> None:
        super().__init__(format)
        self._words, self._columns = LANES * format.bits // 32, list(range(LANES))
        if has_avx512():  # One load can fill a whole register with the words, if they alternate.
            self._columns.sort(key=lambda column: column % (32 // format.bits))

    def load(self, address: Value, vectors: int = 1) -> Value:
        if has_avx512():
            return load(address, I64 if self._words == 2 else I32, lanes=1)
        return joined([load(address + 4 * word, I32, lanes=1) for word in range(self._words)])

    def decode(self, packed: Value) -> Value:
        places = [divmod(column * self.format.bits, 32) for column in self._columns]
        words = packed.view(I32)[[word for word, _ in places]]
        shifted = words >> packed.constant(I32, [shift for _, shift in places])
        return shifted.low_bits_to_float(self.format.bits)

    def in_order(self, vector: Value) -> Value:
        return vector[[self._columns.index(column) for column in range(LANES)]]
