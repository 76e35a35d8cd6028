"""`Source`, which every reader returns: a table that can be read once, block by block."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank_kernels.formats import RowFormat
from embank_server.importers.options import IdKind

Array = NDArray[Any]

# Small enough to stay in the cache from reading, through quantizing, to measuring the error.
_BLOCK_VALUES = 1 << 18
_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a table, and the share of the table that has been read with them.

    values: floats [n, dim] in any byte order and strides, or, where the source is quantized
    already, finished rows as uint8 [n, stride]. keys: int64 [n].
    """

    values: Array
    keys: NDArray[np.int64] | None
    progress: float


@dataclass(frozen=True)
class Source:
    """One table of a file. `format` stores its values unchanged, and is the default."""

    name: str
    dim: int
    format: RowFormat
    ids: IdKind
    rows: int | None
    blocks: Iterator[Block]
    locate: Callable[[int], str]  # The file and the place in it of a row that has been read.
    tensor: str | None = None  # Its name in the file, where it has one.
    id_column: str | None = None


class BadValue(Exception):
    """Raised by code that sees only an array, for its caller to name the place."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = int(index)


def block_rows(dim: int) -> int:
    return max(1, _BLOCK_VALUES // dim)


def listing(names: Iterable[str]) -> str:
    every: Sequence[str] = list(names)
    more = f" and {len(every) - _NAMES_SHOWN} more" if len(every) > _NAMES_SHOWN else ""
    return ", ".join(every[:_NAMES_SHOWN]) + more
