"""Repacks rows that TorchRec or PyTorch quantized into our row formats, without loss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from embank_kernels.formats import FP16, HEADER_BYTES, UINT2, UINT4, UINT8, RowFormat
from embank_server.importers.source import Array, block_rows
from embank_server.importers.stored_tensor import StoredTensor
from embank_server.store.errors import InvalidInput

_TORCHREC_ROW_ALIGNMENT = 16


@dataclass(frozen=True)
class Layout:
    """A row of codes, the earlier ones in the low bits, and of a scale and a bias."""

    name: str
    bits: int
    format: RowFormat
    producer: Literal["torchrec", "torch"]  # TorchRec puts the codes last and pads; torch, first.
    scale_bytes: int


LAYOUTS = {
    each.name: each
    for each in (
        Layout("torchrec-int8", 8, UINT8, "torchrec", 2),
        Layout("torchrec-int4", 4, UINT4, "torchrec", 2),
        Layout("torchrec-int2", 2, UINT2, "torchrec", 2),
        Layout("torchrec-fp16", 16, FP16, "torchrec", 0),
        Layout("fused-8bit", 8, UINT8, "torch", 4),
        Layout("fused-4bit", 4, UINT4, "torch", 2),
    )
}


@dataclass(frozen=True)
class PackedTensor:
    """`split` is TorchRec's `weight_qscale` and `weight_qbias`, or empty if the rows hold them."""

    place: str
    tensor: StoredTensor
    split: Sequence[StoredTensor]
    layout: Layout

    def checked_dim(self, dim: int | None) -> int:
        layout, (rows, width) = self.layout, self.tensor.shape
        if self.tensor.code_bits not in (None, layout.bits):
            raise InvalidInput(
                f"{self.place} holds {self.tensor.code_bits}-bit codes, so it is not {layout.name}"
            )
        if self.split and (layout.producer != "torchrec" or not layout.scale_bytes):
            raise InvalidInput(f"{self.place} has a weight_qscale, so it is not {layout.name}")
        if any(each.shape not in ((rows,), (rows, 1)) for each in self.split):
            raise InvalidInput(f"{self.place} has {rows} rows, but not as many scales and biases")
        padded = layout.producer == "torchrec" and not self.split
        if dim is None and padded:
            raise InvalidInput(f"{self.place}: TorchRec pads its rows, so pass --dim as well")
        if dim is None:
            dim = max(1, (width - self._header_bytes) * 8 // layout.bits)
        used = self._header_bytes + self._code_bytes(dim)
        expected = used + -used % _TORCHREC_ROW_ALIGNMENT if padded else used
        if width not in (used, expected):
            raise InvalidInput(
                f"{self.place} has {width} bytes a row, but {layout.name} rows of dim {dim} have "
                f"{expected}; check --layout and --dim"
            )
        return dim

    def blocks(self, dim: int) -> Iterator[Array]:
        """Blocks of rows in our format or, for fp16, of values."""
        rows = block_rows(dim)
        parts = zip(*(each.slices(rows) for each in (self.tensor, *self.split)), strict=True)
        for number, (packed, *split) in enumerate(parts):
            if self.layout.producer == "torchrec":
                header, codes = np.hsplit(packed, [self._header_bytes])
                codes, padding = np.hsplit(codes, [self._code_bytes(dim)])
                self._refuse_first(
                    np.count_nonzero(padding, axis=1) > 0,
                    number * rows,
                    f"has data beyond dim {dim}; check --layout and --dim",
                )
            else:
                codes, header = np.hsplit(packed, [self._code_bytes(dim)])
            if self.layout.format is FP16:
                yield np.ascontiguousarray(codes).view("<f2")
                continue
            if split:
                header = np.column_stack(split)
            else:
                header = np.ascontiguousarray(header).view(f"<f{self.layout.scale_bytes}")
            self._refuse_first(
                ~np.isfinite(header).all(axis=1),
                number * rows,
                "has a scale or a bias that is NaN or infinity; check --layout",
            )
            yield self._assemble(header, codes, dim)

    @property
    def _header_bytes(self) -> int:
        return 0 if self.split else 2 * self.layout.scale_bytes

    def _code_bytes(self, dim: int) -> int:
        return (dim * self.layout.bits + 7) // 8

    def _assemble(self, header: Array, codes: Array, dim: int) -> Array:
        format = self.layout.format
        rows = np.zeros((len(codes), format.stride(dim)), np.uint8)
        rows.view(np.float32)[:, :2] = header
        rows[:, HEADER_BYTES : HEADER_BYTES + codes.shape[1]] = codes
        return rows

    def _refuse_first(self, bad: Array, first_row: int, problem: str) -> None:
        if bad.any():
            raise InvalidInput(f"{self.place}, row {first_row + bad.argmax()} {problem}")
