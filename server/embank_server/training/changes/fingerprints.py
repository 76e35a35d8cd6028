"""Finds the rows that have changed, whatever changed them, by a 64-bit fingerprint of each row.

A row is read as integer words. Its fingerprint is the sum of `mix(word + salt)` over them, where
each column has its own salt. `mix` is one-to-one, so a change to a single word always shows.
"""

from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

from embank_server.training.changes import cpu_scan
from embank_server.training.changes.dirty_rows import Int64s
from embank_server.training.changes.mixing import FIRST_FACTOR, SALT, SECOND_FACTOR

# Takes words [rows, width], salts [width], fingerprints [rows] and flags [rows], all contiguous.
# It updates the fingerprints, and sets the flag of each one that was different.
Scan = Callable[[Tensor, Tensor, Tensor, Tensor], None]

_COPIED_WORDS = 1 << 20  # At a time, where a table cannot be scanned in place.


class Fingerprints:
    """Each row's fingerprint at the last scan, and a flag if the store may lack the row.

    Both are on the table's device. A flag outlives a failed flush, which may have been committed.
    """

    missed_a_write = False

    def __init__(self) -> None:
        self._fingerprints = torch.empty(0, dtype=torch.int64, device="cpu")
        self._flags = torch.empty(0, dtype=torch.bool, device="cpu")

    def refresh(self, weights: Tensor) -> None:
        rows, device = len(weights), weights.device
        self._fingerprints = resized(self._fingerprints.to(device), rows, 0)
        self._flags = resized(self._flags.to(device), rows, True)
        scan = _scan_for(device)
        in_place = weights.is_contiguous() and scan is not scan_with_torch
        step = max(1, rows if in_place else _COPIED_WORDS // weights.shape[1])
        for start in range(0, rows, step):
            span = slice(start, start + step)
            words = as_words(weights.detach()[span].contiguous())
            salts = torch.arange(1, words.shape[1] + 1, device=device) * SALT
            scan(words, salts, self._fingerprints[span], self._flags[span])

    def add(self, rows: Tensor) -> None:
        self._flags[rows.to(self._flags.device)] = True

    def rows(self) -> Int64s:
        if self._flags.is_cpu:  # NumPy skips clean stretches many times faster.
            return self._flags.numpy().nonzero()[0]
        rows: Int64s = self._flags.nonzero()[:, 0].cpu().numpy()
        return rows

    def mark_served(self) -> None:
        self._flags.zero_()

    def close(self) -> None:
        pass


def resized(values: Tensor, length: int, fill: int) -> Tensor:
    """Cut, or lengthened with `fill`."""
    if length <= len(values):
        return values[:length]
    return torch.cat([values, values.new_full([length - len(values)], fill)])


def as_words(rows: Tensor) -> Tensor:
    """A view of contiguous rows, as the widest integers that their size and place allow."""
    row_bytes, start = rows.shape[1] * rows.itemsize, rows.storage_offset() * rows.itemsize
    widths = torch.int64, torch.int32, torch.int16, torch.int8
    word = next(each for each in widths if row_bytes % each.itemsize == start % each.itemsize == 0)
    return rows.view(-1).view(word).view(len(rows), -1)


def scan_with_torch(words: Tensor, salts: Tensor, fingerprints: Tensor, flags: Tensor) -> None:
    """The definition, and the scan for devices that have no kernel. It makes many passes."""

    def fold(bits: Tensor, shift: int) -> Tensor:
        return bits ^ ((bits >> shift) & ((1 << (64 - shift)) - 1))  # torch's shift keeps the sign.

    mixed = fold(fold(fold(words + salts, 32) * FIRST_FACTOR, 29) * SECOND_FACTOR, 32)
    found = mixed.sum(1)
    flags |= found != fingerprints
    fingerprints.copy_(found)


def _scan_for(device: torch.device) -> Scan:
    if device.type == "cpu":
        return cpu_scan.scan
    if device.type == "cuda" and find_spec("triton"):
        from embank_server.training.changes import gpu_scan

        return gpu_scan.scan
    return scan_with_torch
