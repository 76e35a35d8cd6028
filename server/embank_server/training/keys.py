"""The ids that a user gives for the rows of a table, in `Publisher(keys=...)`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from embank.inputs.arrays import as_array
from embank.inputs.ids import ids_of_one_kind
from embank_server.store.tables.arrays import naming_table
from embank_server.training.owners import RowIds


class Keys(NamedTuple):
    by_row: RowIds
    are_strings: bool | None  # Unknown while there are none.


def read_keys(table: str, given: Any, rows: int, padding_row: int | None) -> Keys:
    """`padding_row` is one that an EmbeddingBag leaves out of its bags."""
    with naming_table(table):
        keys, places = _keys_and_rows(given() if callable(given) else given, rows)
        ids, are_strings = ids_of_one_kind(keys, "keys")
        if (twice := _repeated(ids)) is not None:
            first, second = places[ids == ids[twice]][:2]
            raise ValueError(
                f"rows {first} and {second} both have the key {_shown(keys[twice])}; give None for "
                "a row that has no id"
            )
        by_row, owned = np.zeros(rows, np.int64), np.zeros(rows, np.bool_)
        by_row[places], owned[places] = ids, True
        if padding_row is not None and ((ids == padding_row) != (places == padding_row)).any():
            raise ValueError(
                f"its EmbeddingBag has padding_idx {padding_row}, so once it is offloaded it "
                f"leaves out the id {padding_row}; give no other row that key, and row "
                f"{padding_row} that key or None"
            )
    row_ids = RowIds(torch.from_numpy(by_row), torch.from_numpy(owned))
    return Keys(row_ids, are_strings if len(ids) else None)


def _keys_and_rows(given: Any, rows: int) -> tuple[Any, Any]:
    keys: Any
    if isinstance(given, Mapping):
        keys, places = list(given), as_array(list(given.values()), "the rows in keys")
        if keys and (places.dtype.kind not in "iu" or places.ndim != 1):
            raise ValueError("a dict of keys must lead from each id to the number of its row")
        places = places.astype(np.int64)
        if len(outside := places[(places < 0) | (places >= rows)]):
            raise ValueError(f"keys name row {outside[0]}, and it has {rows} rows")
        if (twice := _repeated(places)) is not None:
            raise ValueError(f"keys give row {places[twice]} several ids")
        return keys, places
    keys = given if isinstance(given, list | tuple) else as_array(given, "keys")
    if getattr(keys, "ndim", 1) != 1:
        raise ValueError("keys must be a list, an array with one axis, a dict or a function")
    if len(keys) != rows:
        raise ValueError(
            f"it has {len(keys)} keys for {rows} rows; give None for each row that has no id, or a "
            "dict from ids to rows"
        )
    if isinstance(keys, np.ndarray) and keys.dtype != object:
        return keys, np.arange(rows)
    used = [row for row, key in enumerate(keys) if key is not None]
    return [keys[row] for row in used], np.array(used, np.int64)


def _repeated(numbers: Any) -> int | None:
    """The place of a number that occurs twice."""
    ordered = np.sort(numbers)
    twice = ordered[1:][ordered[1:] == ordered[:-1]]
    return int(np.argmax(numbers == twice[0])) if len(twice) else None


def _shown(key: Any) -> str:
    return repr(key.item() if isinstance(key, np.generic) else key)
