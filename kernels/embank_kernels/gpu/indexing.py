"""How a program finds its share of the work. Every index that reaches memory has 64 bits."""

from collections import namedtuple
from typing import TYPE_CHECKING, Any

import numpy as np
import triton.language as tl

from embank_kernels.gpu.launching.jit import device_function
from embank_kernels.records import Record


class Fields(tl.constexpr):  # type: ignore[misc]
    """Where the fields of a record are, for kernels. With `ROW = Fields(Row)`, the
    `dim` of row i is at `int64s(rows) + i * ROW.words + ROW.dim`. A field that is itself a
    record starts at `ROW.range.at`, and has its own fields, such as `ROW.range.end`.

    Triton's cache notices when a constexpr changes, and not when a module's constant does.
    """

    def __init__(self, record: type[Record]) -> None:
        super().__init__(_word_offsets(record.dtype, 0))
        for name, offset in self.value._asdict().items():  # The interpreter does not look inside.
            setattr(self, name, offset)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def _word_offsets(dtype: np.dtype[Any], first_byte: int) -> Any:
    if dtype.fields is None:
        return first_byte // 8
    found = {name: _word_offsets(at[0], first_byte + at[1]) for name, at in dtype.fields.items()}
    found |= {"at": first_byte // 8, "words": dtype.itemsize // 8}
    declare: Any = namedtuple
    return declare("offsets", found)(**found)


@device_function
def places(program: tl.tensor, width: tl.tensor, ITEMS: tl.constexpr) -> tl.tuple:
    """The rows and columns of a program's ITEMS consecutive items of a matrix `width` wide.

    Counting items across rows keeps every thread busy at any width, with one binary.
    """
    first = program.to(tl.int64) * ITEMS
    columns = first % width + tl.arange(0, ITEMS)
    # A GPU has no 64-bit divider, so the columns of a very wide matrix are counted from near its
    # right edge, which gives the same quotients in 32 bits.
    near = tl.minimum(width, 2**30)
    wraps = tl.maximum(first % width - (width - near), 0) + tl.arange(0, ITEMS)
    wraps = (wraps.to(tl.uint32) // near.to(tl.uint32)).to(tl.int64)
    return first // width + wraps, columns - wraps * width


@device_function
def search(bounds: tl.tensor, step: tl.tensor, count: tl.tensor, targets: tl.tensor) -> tl.tensor:
    """For each target, the last i below `count` with bounds[i * step] <= target, or else 0."""
    found = tl.full(targets.shape, 0, tl.int64)
    left = count
    while left > 1:
        probes = found + left // 2
        found = tl.where(tl.load(int64s(bounds) + probes * step) <= targets, probes, found)
        left -= left // 2
    return found


@device_function
def int64s(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.pointer_type(tl.int64))


@device_function
def load_integers(
    source: tl.tensor, itemsize: tl.tensor, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Reads int32 or int64 as int64, and 0 where masked."""
    if itemsize == 8:
        integers = tl.load(int64s(source) + index, mask, other=0)
    else:
        integers = tl.load(source.to(tl.pointer_type(tl.int32)) + index, mask, other=0).to(tl.int64)
    return integers


@device_function
def store_integers(
    out: tl.tensor, itemsize: tl.tensor, index: tl.tensor, integers: tl.tensor, mask: tl.tensor
) -> None:
    if itemsize == 8:
        tl.store(int64s(out) + index, integers, mask)
    else:
        tl.store(out.to(tl.pointer_type(tl.int32)) + index, integers.to(tl.int32), mask)
