"""Finds TorchRec's scales and managed ids among the keys of a state dict."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from embank.names.table_names import TORCHREC_WEIGHT
from embank_server.importers.stored_tensor import StoredTensor
from embank_server.store.errors import InvalidInput

_MCH_EMPTY_SLOT = np.iinfo(np.int64).max
_HASH_EMPTY_SLOT = -1


@dataclass(frozen=True)
class ManagedIds:
    """The id that each row of a table stands for, and whether any does."""

    ids: NDArray[np.int64]
    used: NDArray[np.bool_]


def takes_fallback_id(name: str, tensors: Mapping[str, StoredTensor]) -> bool:
    """Whether the table has a row for unknown ids."""
    match = TORCHREC_WEIGHT.fullmatch(name)
    return match is not None and f"{_collision_module(match)}_mch_sorted_raw_ids" in tensors


def is_managed_state(name: str) -> bool:
    return "_managed_collision_modules." in name


def _collision_module(weight: re.Match[str]) -> str:
    owner = weight["module"].removesuffix("_embedding_module.")
    return f"{owner}_managed_collision_collection._managed_collision_modules.{weight['table']}."


def split_scales(name: str, tensors: Mapping[str, StoredTensor]) -> list[StoredTensor]:
    """The table's scales and biases, if they were saved apart from its codes."""
    found = [tensors[each] for each in (f"{name}_qscale", f"{name}_qbias") if each in tensors]
    if len(found) == 1:
        raise InvalidInput(f"{found[0].file} has only one of {name}_qscale and {name}_qbias")
    return found


def known_dims(name: str, tensors: Mapping[str, StoredTensor]) -> set[int]:
    """The dims in the table's quantized collection, if its FBGEMM modules were saved with it."""
    match = TORCHREC_WEIGHT.fullmatch(name)
    return {
        int(dim)
        for other, tensor in tensors.items()
        if match and other.startswith(f"{match['module']}tbes.") and other.endswith(".D_offsets")
        for dim in np.diff(tensor.whole())
    }


def managed_ids(
    name: str, tensors: Mapping[str, StoredTensor], fallback_id: int | None
) -> ManagedIds | None:
    """The ids of a table's rows, or None if it has no managed collisions."""
    match = TORCHREC_WEIGHT.fullmatch(name)
    if not match:
        return None
    module = _collision_module(match)
    state = {key.removeprefix(module): tensors[key] for key in tensors if key.startswith(module)}
    place, rows = f"{tensors[name].file}, {name}", tensors[name].shape[0]
    if {"_mch_sorted_raw_ids", "_mch_remapped_ids_mapping"} <= state.keys():
        raw_ids = state["_mch_sorted_raw_ids"].whole()
        return _invert(
            place, raw_ids, state["_mch_remapped_ids_mapping"].whole(), rows, fallback_id
        )
    if "_hash_zch_identities" in state:
        ids = state["_hash_zch_identities"].whole().reshape(-1).astype(np.int64)
        if len(ids) != rows:
            raise InvalidInput(f"{place} has {rows} rows, but {len(ids)} managed ids")
        return ManagedIds(ids, ids != _HASH_EMPTY_SLOT)
    if state or match["module"].endswith("_embedding_module."):
        raise InvalidInput(
            f"{place} is behind managed collisions, but the file lacks the ids of an "
            "MCHManagedCollisionModule or a HashZchManagedCollisionModule"
        )
    return None


def _invert(
    place: str,
    raw_ids: NDArray[np.int64],
    slots: NDArray[np.int64],
    rows: int,
    fallback_id: int | None,
) -> ManagedIds:
    """The id of each row, from MCH's raw ids, which are sorted by id and not by row."""
    if raw_ids.shape != slots.shape or not len(slots) or slots.min() < 0 or slots.max() >= rows:
        raise InvalidInput(f"{place}: its managed ids do not fit its {rows} rows")
    known = raw_ids != _MCH_EMPTY_SLOT
    managed = ManagedIds(np.zeros(rows, np.int64), np.zeros(rows, np.bool_))
    managed.ids[slots[known]] = raw_ids[known]
    managed.used[slots[known]] = True
    if managed.used.sum() != known.sum():
        raise InvalidInput(f"{place}: several of its managed ids share a row")
    if fallback_id is not None:
        last = len(slots) - 1  # Where TorchRec sends the ids that it does not know.
        if managed.used[last]:
            raise InvalidInput(f"{place} has no row for unknown ids; drop --fallback-id")
        managed.ids.view(np.uint64)[last] = fallback_id % 2**64
        managed.used[last] = True
    return managed
