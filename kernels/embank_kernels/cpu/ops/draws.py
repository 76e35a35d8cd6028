"""The generator behind stochastic rounding: 16 random bits for each (key, element index).

Two neighbouring elements share one 32-bit hash. The key picks an arithmetic sequence, and Chris
Wellons's `lowbias32` mixes its terms.
"""

from embank_kernels.cpu.entry import subroutine
from embank_kernels.cpu.vectors.access import store
from embank_kernels.cpu.vectors.values import I32, LANES, Int, vectorized

# Scratch for `count` draws needs this many more.
SPARE_DRAWS = 4 * LANES

_PERIOD = 2**32  # After this many pairs, the sequence changes.


@vectorized
def _store_pairs(target: Int, pair: Int, key_low: Int, key_high: Int) -> None:
    shift = (pair >> 32).to(I32) * 0x9E3779B9
    step = (key_high.to(I32) + shift) | 1
    first = pair.to(I32) * step + key_low.to(I32) + shift
    mixed = pair.constant(I32, list(range(LANES))) * step + first
    mixed = (mixed ^ mixed >> 16) * 0x7FEB352D
    mixed = (mixed ^ mixed >> 15) * 0x846CA68B
    store(target, mixed ^ mixed >> 16)


@subroutine
def fill_draws(scratch: int, element: int, count: int, key_low: int, key_high: int) -> int:
    """Writes uint16 draws for `count` elements, and returns the address of the first one's."""
    first, end = element >> 1, (element + count + 1) >> 1
    pair = first
    while pair < end:
        period = pair & -_PERIOD
        stop = min(end - period, _PERIOD)
        for low in range(pair - period, stop, LANES):
            target = scratch + 4 * (period + low - first)
            _store_pairs(target, period | low & (_PERIOD - 1), key_low, key_high)
        pair = period + stop
    return scratch + 2 * (element & 1)
