"""Torch checkpoints and TorchScript archives, read without torch and without running their code."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from embank_server.importers.file_types import default_name
from embank_server.importers.stored_tensor import StoredTensor, map_array
from embank_server.importers.tensors.indexes import read_sharded
from embank_server.importers.tensors.torch_pickle import Pickled, load
from embank_server.importers.tensors.torch_values import as_plain, as_tensor, is_list

Steps = tuple[Any, ...]  # The keys and positions that lead to a value.

_WRAPPERS = ("state_dict", "model", "model_state_dict")
_PACKED_WEIGHT = re.compile(r"_packed_params\._packed_weight$")  # torch.ao's name for `weight`.
_MAX_DEPTH = 100
_MAX_VISITS = 8  # A small pickle can reach one container by exponentially many ways.


def read_torch(path: Path) -> dict[str, StoredTensor]:
    return read_sharded(path, ("*.bin.index.json", "pytorch_model*.bin"), _read_file)


def saved_tensors(file: Path, saved: Any, name: str) -> dict[str, StoredTensor]:
    """Everything in `saved` that could be a table or its ids. `name` is for a bare tensor."""
    found = list(_walk(file, saved, (), False, Counter(), ()))
    model = _model_steps([steps for steps, tensor in found if not tensor.aside])
    tensors: dict[str, StoredTensor] = {}
    places: dict[str, Steps] = {}
    for steps, tensor in found:
        inside = steps[: len(model)] == model
        key = ".".join(map(str, steps[len(model) :] if inside else steps)) or name
        if _PACKED_WEIGHT.search(key):
            key, tensor = _PACKED_WEIGHT.sub("weight", key), _as_packed(tensor)
        # Beside the model is the optimizer, whose state has the shapes of the tables.
        tensor = replace(tensor, aside=tensor.aside or not (inside or len(steps) == 1))
        if key in tensors and not (tensor.aside or tensors[key].aside):
            both = " and ".join("".join(f"[{k!r}]" for k in each) for each in (places[key], steps))
            tensor = replace(tensor, problem=f"is the name of both {both}; save them apart")
        elif key in tensors and tensor.aside:
            continue
        tensors[key], places[key] = tensor, steps
    return tensors


def _read_file(path: Path) -> dict[str, StoredTensor]:
    data = map_array(path, 0, (path.stat().st_size,), np.dtype(np.uint8))
    return saved_tensors(path, load(str(path), data), default_name(path))


def _as_packed(tensor: StoredTensor) -> StoredTensor:
    """Rounds the scales and biases of four-bit rows to fp16, as torch.ao's lookups do."""
    if tensor.code_bits != 4 or tensor.scales is None or tensor.biases is None:
        return tensor
    scales, biases = (each.astype(np.float16) for each in (tensor.scales, tensor.biases))
    return replace(tensor, scales=scales, biases=biases)


def _model_steps(places: list[Steps]) -> Steps:
    """The keys that lead to the state dict within a training checkpoint."""
    model: Steps = ()
    for wrapper in _WRAPPERS:
        deeper = (*model, wrapper)
        if any(steps[: len(deeper)] == deeper != steps for steps in places):
            model = deeper
    return model


def _walk(
    file: Path, value: Any, steps: Steps, aside: bool, visits: Counter[int], above: tuple[int, ...]
) -> Iterator[tuple[Steps, StoredTensor]]:
    if tensor := as_tensor(file, value):
        yield steps, replace(tensor, aside=aside)
        return
    if id(value) in above or visits[id(value)] == _MAX_VISITS or len(steps) > _MAX_DEPTH:
        return
    plain = as_plain(value)
    if isinstance(plain, set | frozenset):
        yield steps, StoredTensor.unreadable(file, (len(plain),), "object", "has no order")
    if not isinstance(plain, dict | list | tuple | range):
        return
    if isinstance(plain, range):
        ids = StoredTensor(file, (len(plain),), "int64", lambda rows: _range_slices(plain, rows))
        yield steps, ids
        return
    visits[id(value)] += 1
    if isinstance(plain, dict):
        content: Any = {_scalar(key): _scalar(each) for key, each in plain.items()}
    else:
        content = list(map(_scalar, plain))
    # The arguments of an object are no list of anything.
    is_arguments = isinstance(value, Pickled) and isinstance(plain, list) and not is_list(value)
    if not is_arguments and (listed := StoredTensor.of_ids(file, content)):
        yield steps, replace(listed, aside=True)
    children = content.items() if isinstance(content, dict) else enumerate(content)
    for key, child in children:
        if not isinstance(child, str | int | float):
            in_list = aside or not isinstance(content, dict)
            yield from _walk(file, child, (*steps, key), in_list, visits, (*above, id(value)))


def _scalar(value: Any) -> Any:
    is_numpy = isinstance(value, Pickled) and value.name.endswith("multiarray.scalar")
    return as_plain(value) if is_numpy else value


def _range_slices(ids: range, rows: int) -> Iterator[Any]:
    return (np.array(ids[start : start + rows]) for start in range(0, len(ids), rows))
