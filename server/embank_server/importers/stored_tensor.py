"""A tensor in a file, whose shape is known before any of it is read."""

import math
import reprlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from embank_server.importers.source import Array
from embank_server.store.errors import InvalidInput


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # NumPy's name, without the byte order.
    # Slices along the first axis, of exactly so many rows but for the last.
    slices: Callable[[int], Iterator[Array]]
    code_bits: int | None = None  # Where the file tells how many bits a packed code has.
    scales: Array | None = None  # With the biases, one for each row of torch.ao's codes.
    biases: Array | None = None
    problem: str | None = None  # Why it cannot be read.
    aside: bool = False  # Outside the model, as an optimizer's state is: a table only on request.

    @classmethod
    def of(cls, file: Path, array: Array, code_bits: int | None = None) -> "StoredTensor":
        def slices(rows: int) -> Iterator[Array]:
            whole = np.atleast_1d(array)
            return (whole[start : start + rows] for start in range(0, len(whole), rows))

        return cls(file, array.shape, array.dtype.name, slices, code_bits)

    @classmethod
    def of_ids(cls, file: Path, saved: list[Any] | dict[Any, Any]) -> "StoredTensor | None":
        """A list, or a dict between ids and their rows. None if it can hold no ids.

        Python's integers and strings stay as they are, under the dtypes `int` and `str`.
        """
        ids = saved
        if isinstance(saved, dict):
            if not {int, str} >= set(map(type, saved.values())):
                return None
            ids = _in_row_order(saved)
        kinds = set(map(type, ids))
        if not saved or kinds & {dict, bool}:
            return None
        if kinds in ({int}, {str}):
            return replace(cls.of(file, np.array(ids, object)), dtype=kinds.pop().__name__)
        if kinds == {float}:
            return cls.of(file, np.array(ids))
        problem = "is not a list of integers or of strings"
        if isinstance(saved, dict):
            problem = vocabulary_problem(saved)
        return cls.unreadable(file, (len(saved),), "object", problem)

    @classmethod
    def unreadable(
        cls, file: Path, shape: tuple[int, ...], dtype: str, problem: str | None = None
    ) -> "StoredTensor":
        """A placeholder for what is neither a table nor ids, so that errors can still list it."""
        problem = problem or f"is {dtype}, which cannot be imported"

        def slices(rows: int) -> Iterator[Array]:
            raise InvalidInput(f"{file} has a tensor that {problem}")

        return cls(file, shape, dtype, slices, problem=problem)

    @property
    def is_list(self) -> bool:
        """Whether it has one axis, or a single row or column."""
        return len(self.shape) == 1 or (len(self.shape) == 2 and 1 in self.shape)

    def whole(self) -> Array:
        return next(self.slices(max((1, *self.shape[:1]))), np.empty(self.shape, np.int64))


def _in_row_order(saved: dict[Any, Any]) -> list[Any]:
    """The ids of {id: row} or of {row: id}. Empty if it is neither, or could be both."""
    numbers = [str(row) for row in range(len(saved))]  # JSON writes them so as keys.
    readings = [
        [by_row[number] for number in numbers]
        for by_row in (
            {str(row): id for id, row in saved.items() if isinstance(row, int)},
            {str(row): id for row, id in saved.items()},
        )
        if by_row.keys() == set(numbers)
    ]
    return readings[0] if len({tuple(map(str, each)) for each in readings}) == 1 else []


def vocabulary_problem(saved: dict[Any, Any]) -> str:
    """Why a dict is neither {id: row} nor {row: id}, by the reading that has fewer bad entries."""

    def bad_entries(rows: Iterable[Any]) -> list[str]:
        free, bad = set(map(str, range(len(saved)))), []
        for row, (key, value) in zip(rows, saved.items(), strict=True):
            if row in free:
                free.remove(row)
            else:
                bad.append(f"{reprlib.repr(key)}: {reprlib.repr(value)}")
        return bad

    as_values = (str(row) if type(row) is int else None for row in saved.values())
    bad = min(bad_entries(as_values), bad_entries(map(str, saved)), key=len)
    cause = f"see the entry {bad[0]}" if bad else "either side of its entries could be the rows"
    return f"does not clearly give one id to each row from 0 to {len(saved) - 1}; {cause}"


def map_array(
    file: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], fortran: bool = False
) -> Array:
    """A read-only view of the bytes of `file` from `offset` on."""
    needed = math.prod(shape) * dtype.itemsize
    present = max(0, file.stat().st_size - offset)
    if present < needed:
        rows = shape[0] if shape else 1
        place = "" if fortran else f" in row {present * rows // needed} of {rows}"
        raise InvalidInput(f"{file} is cut off{place}: {needed - present} bytes are missing")
    if not needed:
        return np.empty(shape, dtype)
    return np.asarray(np.memmap(file, dtype, "r", offset, shape, "F" if fortran else "C"))
