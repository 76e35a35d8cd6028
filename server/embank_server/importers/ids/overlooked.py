"""Spots data that may be a table's ids, when the user named none.

Serving a keyed table by row number would answer with the wrong rows and no error.
"""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from embank_server.importers.source import Array
from embank_server.importers.stored_tensor import StoredTensor

_IDS_NAME = re.compile(
    r"(?i:(.*[\W_])?(ids?|keys?|index|indices|vocab(ulary)?|words|tokens|names|labels))"
    r"|.*[a-z]I[dD]s?"
)
_MAP_NAME = re.compile(
    r"(?i).*(map(ping)?s?|lookup|perm(utation)?|offsets|(2|to_)(idx|index|row)s?)(?![a-z]).*"
)
_TORCHREC_MAPS = ("index_remappings_array", "address_lookup")  # Of its pruned tables.
_SLICE_ENTRIES = 1 << 16


def could_map_ids(name: str, tensor: StoredTensor, rows: int, in_torchrec: bool) -> bool:
    """Whether it may give each id its row: a list of row numbers that is called so, or is longer
    than the table, as when several ids share a row."""
    named, count = bool(_MAP_NAME.fullmatch(name)), math.prod(tensor.shape)
    if not tensor.is_list or (in_torchrec and not name.endswith(_TORCHREC_MAPS)):
        return False
    if tensor.problem:  # Such as a dict that gives several tokens one row.
        return count > rows and (named or bool(_IDS_NAME.fullmatch(name)))
    is_longer = count > rows and tensor.dtype != "uint8"  # A generator's state is bytes.
    if not (tensor.dtype.startswith(("int", "uint")) and (named or is_longer)):
        return False
    # A pruned id has the row -1.
    if not all(
        each.min() >= -1 and each.max() < rows
        for each in tensor.slices(_SLICE_ENTRIES)
        if each.size
    ):
        return False
    numbers = tensor.whole().reshape(-1)
    return bool(numbers.any()) and not np.array_equal(numbers, np.arange(count))


def could_be_ids(name: str, tensor: StoredTensor, rows: int, by_name_only: bool = False) -> bool:
    named = bool(_IDS_NAME.fullmatch(name))
    count = math.prod(tensor.shape)
    if tensor.dtype == "object" and not tensor.shape:  # A pickle in an .npz, such as a dict.
        return named or bool(re.search("(?i)id|vocab|map", name))
    if not tensor.is_list or (by_name_only and not (named and count == rows)):
        return False
    if count != rows and not (named and rows / 2 <= count <= 2 * rows):  # A padding row has no id.
        return False
    if tensor.problem or not tensor.dtype.startswith(("int", "uint", "float", "bfloat")):
        return tensor.dtype != "bool"
    if "float" in tensor.dtype:
        return named or looks_like_ids(tensor.whole())
    # BERT keeps its position_ids so.
    return len(tensor.shape) == 1 or not np.array_equal(tensor.whole(), [np.arange(count)])


def looks_like_ids(floats: Array) -> bool:
    """Whether these are whole numbers, most of them distinct. Rounding may have merged some."""
    values = floats.astype(np.float64).reshape(-1)
    values = values[np.isfinite(values)]
    return (
        bool((values == np.floor(values)).all()) and len(np.unique(values)) > len(values) / 2 > 0.5
    )


def noted_ids(file: Path, metadata: Mapping[str, str]) -> dict[str, StoredTensor]:
    """The lists in a file's metadata strings: as JSON, or joined by commas or lines."""
    found = {}
    for name, text in metadata.items():
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            count = len(re.split(r"[,\s]+", text.strip()))
            if count > 1 and _IDS_NAME.fullmatch(name):
                found[name] = StoredTensor.unreadable(file, (count,), "text", "is no JSON list")
            continue
        if isinstance(value, list | dict) and (ids := StoredTensor.of_ids(file, value)):
            found[name] = ids
    return found
