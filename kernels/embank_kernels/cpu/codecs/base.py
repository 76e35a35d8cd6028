"""What a codec provides. Its methods emit vector code, so they run while a kernel compiles."""

from collections.abc import Sequence
from typing import Any

from embank_kernels.cpu.vectors.access import load
from embank_kernels.cpu.vectors.values import F32, I32, I64, LANES, Value
from embank_kernels.formats import FP32, RowFormat


class Codec:
    """Reads a format. A value is decode(codes) * factor * scale + bias, where a row has those."""

    factor = 1.0  # A power of two that `decode` leaves out, since a sum can fold it into the scale.
    vectors_at_once = 1  # How many `decode` should get, where a row has them.

    def __init__(self, format: RowFormat) -> None:
        self.format = format

    def load(self, address: Value, vectors: int = 1) -> Value:
        """The bytes of that many vectors of codes."""
        return load(address, I64, vectors * LANES * self.format.bits // 64)

    def decode(self, packed: Value) -> Value:
        """An fp32 lane for each code in those bytes, in the order that `in_order` undoes."""
        raise NotImplementedError

    def in_order(self, vector: Value) -> Value:
        """Sorts the lanes of a decoded vector by column. A sum can leave that to its end."""
        return vector

    def scale(self, row: Value) -> Value | None:
        return load(row, F32, lanes=0) if self.format.header_values > 0 else None

    def bias(self, row: Value) -> Value | None:
        return load(row + 4, F32, lanes=0) if self.format.header_values > 1 else None


class PlainCodec(Codec):
    """A format without a header. These are also the dtypes of all inputs and results."""

    element: Any  # The lanes that `encode` returns.
    overflow: float  # The smallest magnitude that rounds to infinity.

    def encode(self, values: Value) -> Value:
        raise NotImplementedError


class ScaledCodec(Codec):
    """A format whose rows have a scale."""

    def fit(self, low: Value, high: Value, max_abs: Value) -> list[Value]:
        """From each row's smallest and largest value to its grid: the scale, the bias, and what
        else `encode` needs. Each has one fp32 lane a row. An infinite scale refuses the row."""
        raise NotImplementedError

    def encode(self, values: Value, grid: Sequence[Value], draws: Value | None) -> Value:
        """The bytes of one row's codes. With 16-bit `draws`, it rounds stochastically.

        A value that equals the bias becomes zero bits, which is how rows are padded.
        """
        raise NotImplementedError

    def fit_scale(self, span: Value, low: Value | float) -> Value:
        """span / largest code, moved so that this neither falls short nor decodes to infinity."""
        largest = self.format.largest
        scale = span / largest
        falls_short = (scale < 2.0**-126) & (scale * largest < span)  # Subnormals round coarsely.
        scale = (scale.view(I32) + 1).view(F32).where(falls_short, scale)
        return (scale * (1 - 2.0**-21)).where(scale * largest + low > FP32.largest, scale)
