"""Picks the best scores of a bag, with a heap that has the worst of them on top."""

from embank_kernels.cpu.entry import subroutine
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.memory import load_int32
from embank_kernels.records import Span

_INFINITY, _MAGNITUDE = 0x7F800000, 0x7FFFFFFF  # Bits of an fp32.


@subroutine
def order_of(bits: int, is_least_best: bool) -> int:
    """Of the fp32 score with these bits: a number of 32 bits that is lowest for the best."""
    magnitude = bits & _MAGNITUDE
    order = -magnitude if (bits < 0) == is_least_best else magnitude
    return _MAGNITUDE if magnitude > _INFINITY else order


@routine
def rank(scores: int, length: int, top_k: int, is_least_best: bool, places: Span[int]) -> int:
    """Writes the places of the best fp32 scores, best first, and returns how many they are.

    Ties keep their order, and NaN comes last.
    """
    size = min(length, top_k)
    for place in range(size):
        places[place] = 2**63 - 1
    for place in range(length):
        key = order_of(load_int32(scores + 4 * place), is_least_best) << 32 | place
        if key < places[0]:
            _replace_top(places, size, key)
    for last in range(size - 1, -1, -1):
        worst = places[0]
        _replace_top(places, last, places[last])
        places[last] = worst & 0xFFFFFFFF
    return size


@routine
def _replace_top(heap: Span[int], size: int, key: int) -> None:
    at, child = 0, 1
    while child < size:
        child += heap[min(child + 1, size - 1)] > heap[child]
        if heap[child] <= key:
            break
        heap[at] = heap[child]
        at, child = child, 2 * child + 1
    heap[at] = key
