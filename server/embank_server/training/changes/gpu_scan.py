"""The scan of `fingerprints.py` on a GPU, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from embank_server.training.changes.mixing import FIRST_FACTOR, SECOND_FACTOR

_TILE_WORDS = 2048
_FIRST_FACTOR, _SECOND_FACTOR = tl.constexpr(FIRST_FACTOR), tl.constexpr(SECOND_FACTOR)


def scan(words: Tensor, salts: Tensor, fingerprints: Tensor, flags: Tensor) -> None:
    rows, width = words.shape
    tile_width = min(triton.next_power_of_2(width), _TILE_WORDS)
    tile_rows = _TILE_WORDS // tile_width
    with torch.cuda.device_of(words):
        _scan[(triton.cdiv(rows, tile_rows),)](
            words, salts, fingerprints, flags.view(torch.int8), rows, width, tile_rows, tile_width
        )


@triton.jit  # type: ignore[untyped-decorator]
def _scan(
    words: tl.tensor,
    salts: tl.tensor,
    fingerprints: tl.tensor,
    flags: tl.tensor,
    rows: tl.int64,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    totals = tl.full([tile_rows, tile_width], 0, tl.uint64)
    for first in range(0, width, tile_width):
        column = first + tl.arange(0, tile_width)
        live = (row < rows)[:, None] & (column < width)[None, :]
        word = tl.load(words + row[:, None] * width + column[None, :], live).to(tl.int64)
        bits = (word + tl.load(salts + column, column < width)[None, :]).to(tl.uint64)
        bits = (bits ^ bits >> 32) * _FIRST_FACTOR
        bits = (bits ^ bits >> 29) * _SECOND_FACTOR
        totals += tl.where(live, bits ^ bits >> 32, 0)
    found = tl.sum(totals, 1).to(tl.int64)
    changed = (row < rows) & (found != tl.load(fingerprints + row, row < rows))
    tl.store(fingerprints + row, found, changed)
    tl.store(flags + row, 1, changed)
