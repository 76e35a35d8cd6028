"""The files of a table that was saved as a folder of parts, and the order of their rows."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from embank_server.store.errors import InvalidInput

_NUMBER = re.compile(r"([0-9]+)")
_COUNTS_FROM_ZERO = re.compile(r"part[-.]([0-9]+)")  # Spark, Dask and Arrow.
_TOTAL = re.compile(r"[0-9]-of-([0-9]+)")  # Hugging Face and Beam.


def part_files(path: Path) -> list[Path]:
    """The file itself, or a folder's data files in the order of their numbers.

    The markers and checksums of Spark are left out.
    """
    if not path.is_dir():
        return [path]
    if (path / "_delta_log").exists():
        raise InvalidInput(
            f"{path} is a Delta table, whose folder also holds overwritten rows; "
            "write it out as plain Parquet"
        )
    found = (
        part
        for part in path.rglob("*")
        if not part.is_dir() and not any(name[0] in "_." for name in part.relative_to(path).parts)
    )
    return sorted(found, key=lambda part: (_pieces(part, path), part))


def partition_columns(path: Path) -> list[str]:
    """The columns whose values are in the names of subfolders, such as `day` of day=7/."""
    folders = (name for part in part_files(path) for name in part.relative_to(path).parts[:-1])
    return sorted({name.partition("=")[0] for name in folders if "=" in name})


def check_order(folder: Path) -> None:
    """Where a row's position gives its id, a part that is out of place or lost shifts all ids."""
    if not folder.is_dir():
        return
    if problem := _disorder(part_files(folder), folder):
        raise InvalidInput(
            f"{folder}: rows get their ids by position, but {problem}; save the ids in a column, "
            "or name all the parts alike and number them from 0"
        )


def _disorder(parts: Sequence[Path], folder: Path) -> str | None:
    if columns := partition_columns(folder):
        return f"they were regrouped by {columns[0]}, which only the names of subfolders hold"
    pieces = [_pieces(part, folder) for part in parts]
    names = [part.relative_to(folder) for part in parts]
    for name, own in zip(names, pieces, strict=True):
        if own[0] != pieces[0][0]:
            return f"it is unclear whether {names[0]} or {name} comes first"
    varying = [each for each in zip(*(own[1] for own in pieces), strict=True) if len(set(each)) > 1]
    counters = list(zip(*varying, strict=True)) or [()] * len(parts)
    first = _COUNTS_FROM_ZERO.match(parts[0].name)
    if (first and int(first[1])) or max(counters[0], default=0) > 1:
        return f"a part before {names[0]} is missing"
    for at, (before, after) in enumerate(itertools.pairwise(counters)):
        # One number goes up by one, and those to its right start again.
        successors = [
            (*before[:place], before[place] + 1, *counters[0][place + 1 :])
            for place in range(len(before))
        ]
        if after not in successors:
            return f"{names[at + 1]} does not directly follow {names[at]}"
    if (total := _TOTAL.search(parts[0].name)) and int(total[1]) != len(parts):
        return f"there are {len(parts)} of {int(total[1])} parts"
    return None


def _pieces(part: Path, folder: Path) -> tuple[list[str], list[int]]:
    """The texts of a part's name, and the numbers between them."""
    pieces = _NUMBER.split(part.relative_to(folder).as_posix())
    return pieces[::2], list(map(int, pieces[1::2]))
