"""The rows that training has changed, as a set that is cheap to add to in every step."""

import numpy as np
import torch
from numpy.typing import NDArray

Int64s = NDArray[np.int64]
NO_IDS: Int64s = np.empty(0, np.int64)

_BLOCK_BITS = 6


class DirtyRows:
    """A flag for each row, and one for each block of rows, so that listing skips clean blocks.

    The flags are on the table's device, and adding never waits for it.
    """

    def __init__(self, rows: int, device: torch.device) -> None:
        self._rows = rows
        blocks = (rows >> _BLOCK_BITS) + 1  # With spare flags at the end, for rows out of range.
        self._blocks = torch.zeros(blocks, dtype=torch.bool, device=device)
        self._flags = torch.zeros(blocks << _BLOCK_BITS, dtype=torch.bool, device=device)

    def add(self, rows: torch.Tensor) -> None:
        rows = rows.to(self._flags.device, torch.int64).clamp(-1, self._rows)
        self._flags.index_fill_(0, rows, True)
        self._blocks.index_fill_(0, rows.bitwise_right_shift_(_BLOCK_BITS), True)

    def rows(self) -> Int64s:
        """In ascending order."""
        blocks = self._blocks.nonzero()[:, 0]
        block, within = self._by_block()[blocks].nonzero(as_tuple=True)
        rows: Int64s = ((blocks[block] << _BLOCK_BITS) + within).cpu().numpy()
        if len(rows) and rows[-1] >= self._rows:  # FBGEMM trains row 0 for an id out of range.
            return np.union1d(rows[rows < self._rows], [0])
        return rows

    def has_all(self, rows: Int64s) -> bool:
        marked = self._flags[torch.from_numpy(rows).to(self._flags.device)]
        return bool(marked.all()) or bool(np.isin(rows, self.rows()).all())  # That may add row 0.

    def clear(self) -> None:
        blocks = self._blocks.nonzero()[:, 0]
        self._by_block().index_fill_(0, blocks, False)
        self._blocks.index_fill_(0, blocks, False)

    def _by_block(self) -> torch.Tensor:
        return self._flags.view(len(self._blocks), -1)
