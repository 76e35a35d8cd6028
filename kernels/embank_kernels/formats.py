"""The row formats: the one description of how a row of values is laid out in bytes."""

from dataclasses import dataclass
from typing import Literal

HEADER_BYTES = 8
ROW_ALIGNMENT = 8


@dataclass(frozen=True)
class RowFormat:
    """A row is an optional header (fp32 scale, fp32 bias), its codes, then zeros up to the stride.

    An `affine` row decodes as code * scale + bias, an `fp8` row as code * scale, and a `plain`
    row has no header. Codes of under 8 bits share bytes, the earlier ones in the low bits.
    """

    name: str
    number: int  # What kernels switch on.
    kind: Literal["plain", "fp8", "affine"]
    bits: int
    dtype: str  # The name that NumPy (with ml_dtypes) and torch both give the codes' type.
    largest: float  # The largest finite value of a code.

    @property
    def header_bytes(self) -> int:
        return 0 if self.kind == "plain" else HEADER_BYTES

    @property
    def header_values(self) -> int:
        """How many of the scale and the bias take part in decoding."""
        return {"plain": 0, "fp8": 1, "affine": 2}[self.kind]

    def code_bytes(self, dim: int) -> int:
        return (dim * self.bits + 7) // 8

    def stride(self, dim: int) -> int:
        """The bytes from one row to the next."""
        used = self.header_bytes + self.code_bytes(dim)
        return (used + ROW_ALIGNMENT - 1) // ROW_ALIGNMENT * ROW_ALIGNMENT


FP32 = RowFormat("fp32", 0, "plain", 32, "float32", 3.4028234663852886e38)
FP16 = RowFormat("fp16", 1, "plain", 16, "float16", 65504.0)
BF16 = RowFormat("bf16", 2, "plain", 16, "bfloat16", 3.3895313892515355e38)
FP8_E4M3 = RowFormat("fp8_e4m3", 3, "fp8", 8, "float8_e4m3fn", 448.0)
FP8_E5M2 = RowFormat("fp8_e5m2", 4, "fp8", 8, "float8_e5m2", 57344.0)
UINT8 = RowFormat("uint8", 5, "affine", 8, "uint8", 255.0)
UINT4 = RowFormat("uint4", 6, "affine", 4, "uint8", 15.0)
UINT2 = RowFormat("uint2", 7, "affine", 2, "uint8", 3.0)

FORMATS = {each.name: each for each in (FP32, FP16, BF16, FP8_E4M3, FP8_E5M2, UINT8, UINT4, UINT2)}


def row_format(name: str) -> RowFormat:
    if name not in FORMATS:
        raise ValueError(f"unknown row format {name!r}; use one of {', '.join(FORMATS)}")
    return FORMATS[name]
