"""What `torch.save` writes, read without running any code from the file."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from embank_kernels.cpu.arrays import DTYPES
from embank_server.importers.source import Array
from embank_server.importers.stored_tensor import StoredTensor
from embank_server.store.errors import InvalidInput

_WRAPPERS = ("state_dict", "model", "model_state_dict")


class _PackedCodes(torch.Tensor):
    """Is unpickled in place of TorchRec's sub-byte tensors, so that TorchRec is not needed."""

    N: int  # Codes to a byte.
    elem: torch.Tensor
    NAMES: ClassVar = ("torchrec.tensor_types.UInt4Tensor", "torchrec.tensor_types.UInt2Tensor")

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented  # torch rebuilds only subclasses that define this.


def read_state_dict(path: Path) -> dict[str, StoredTensor]:
    saved = _load(path)
    if isinstance(saved, torch.Tensor):
        saved = {path.stem: saved}
    if not isinstance(saved, Mapping):
        raise InvalidInput(f"{path} holds a {type(saved).__name__}, not a state dict or a tensor")
    for wrapper in _WRAPPERS:
        if isinstance(saved.get(wrapper), Mapping):
            # Beside the model is the optimizer, whose state has the shapes of the tables.
            loose = {name: each for name, each in saved.items() if isinstance(each, torch.Tensor)}
            saved = loose | dict(saved[wrapper])
    return {name: _stored(path, tensor) for name, tensor in _flatten(saved, "")}


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any] | None:
    if dtype == torch.bfloat16:
        return DTYPES["bf16"]
    name = str(dtype).removeprefix("torch.")
    return np.dtype(name) if re.fullmatch(r"float(16|32|64)|u?int(8|16|32|64)", name) else None


def _load(path: Path) -> object:
    stand_ins: list[Any] = [(_PackedCodes, name) for name in _PackedCodes.NAMES]
    mappable = zipfile.is_zipfile(path)  # Files from before torch 1.6 are not.
    try:
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except Exception as error:  # Unpickling damaged bytes can raise nearly anything.
        unsafe = re.search(r"GLOBAL (\S+)", str(error))
        if unsafe and isinstance(error, pickle.UnpicklingError):
            raise InvalidInput(
                f"{path} holds a pickled {unsafe[1]}, and loading that could run code; save only "
                "the tensors, with torch.save(model.state_dict(), ...)"
            ) from error
        raise InvalidInput(f"{path} is cut off, damaged or not from torch.save") from error


def _flatten(saved: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in saved.items():
        if isinstance(value, torch.Tensor):
            yield f"{prefix}{name}", value
        elif isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")


def _stored(path: Path, tensor: torch.Tensor) -> StoredTensor:
    if isinstance(tensor, _PackedCodes):
        return StoredTensor.of(path, tensor.elem.numpy(), code_bits=8 // tensor.N)
    if tensor.is_meta or tensor.layout != torch.strided:
        kind = "meta" if tensor.is_meta else str(tensor.layout)
        return StoredTensor.unreadable(path, tuple(tensor.shape), kind)
    if numpy_dtype(tensor.dtype) is None:
        return StoredTensor.unreadable(path, tuple(tensor.shape), str(tensor.dtype))
    return StoredTensor.of(path, _view(tensor.detach()))


def _view(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        bits: Array = tensor.view(torch.int16).numpy()
        return bits.view(DTYPES["bf16"])
    return tensor.numpy()
