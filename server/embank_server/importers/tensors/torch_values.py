"""Rebuilds tensors, NumPy arrays and containers from the calls recorded in a pickle."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from embank_server.importers.source import Array
from embank_server.importers.stored_tensor import StoredTensor
from embank_server.importers.tensors.torch_pickle import Pickled, Storage, numpy_dtype

_SUB_BYTE_CODES = {"QUInt4x2": 4, "QUInt2x4": 2}
_A_SHARE = (
    "is one rank's share of a sharded tensor; call torch.distributed.checkpoint.save("
    "model.state_dict(), checkpoint_id=FOLDER) on every rank, and import FOLDER with --allow-pickle"
)


def as_tensor(file: Path, value: Any) -> StoredTensor | None:
    """None for whatever is neither a tensor nor a NumPy array."""
    if not isinstance(value, Pickled):
        return None
    package, function, args = value.name.partition(".")[0], _function(value), value.args
    if package == "numpy":
        return _numpy_tensor(file, value)
    if value.name.startswith("torch.distributed.") and function == "ShardedTensor":
        shape = as_plain(value.state[1].state["size"])
        return StoredTensor.unreadable(file, tuple(shape), "sharded", _A_SHARE)
    if value.name.startswith("__torch__.") and function == "EmbeddingPackedParamsBase":
        return as_tensor(file, as_plain(value.state[1])[0])
    if package != "torch" or not function.startswith("_rebuild_"):
        return None
    match function.removeprefix("_rebuild_"):
        case "tensor" | "tensor_v2" | "tensor_v3":
            return _strided(file, function, args)
        case "qtensor":
            return _quantized(file, args)
        case "from_type" | "from_type_v2":
            inner = args[0](*args[2])
            inner.state = args[3]
            return as_tensor(file, inner)
        case "wrapper_subclass":
            return _wrapper(file, value)
        case "meta_tensor_no_storage":
            return StoredTensor.unreadable(file, tuple(args[1]), "meta", "was saved without values")
        case "sparse_tensor":
            shape = next(each for each in map(as_plain, args[1]) if isinstance(each, tuple))
            return StoredTensor.unreadable(file, shape, "sparse", "is sparse; save its to_dense()")
        case "parameter" | "parameter_with_state" | "device_tensor_from_cpu_tensor":
            return as_tensor(file, args[0])
        case "device_tensor_from_numpy":
            return as_tensor(file, args[0])
    return None


def as_plain(value: Any) -> Any:
    """The dict, list, number or bytes that `value` is. Any other object gives its attributes."""
    if not isinstance(value, Pickled):
        return value
    function, args = _function(value), value.args
    if value.name.startswith("torch.jit._pickle.") or function in ("Size", "set", "frozenset"):
        return set(args[0]) if function.endswith("set") else args[0]
    if value.name == "_codecs.encode":
        return args[0].encode("latin-1")
    if function in ("range", "xrange") and all(type(each) is int for each in args):
        return range(*args)
    if value.name.startswith("numpy.") and function == "scalar" and len(args) == 2:
        dtype = _numpy_dtype(args[0])
        readable = dtype.itemsize and dtype.kind != "V"
        return np.frombuffer(_bytes(args[1]), dtype)[0].item() if readable else None
    if function == "OrderedDict":
        return dict(args[0] if args else ()) | value.items
    state = value.state
    if isinstance(state, dict) and "_modules" in state:  # A whole module, under state-dict names.
        parts = (
            as_plain(state.get(part)) or {} for part in ("_parameters", "_buffers", "_modules")
        )
        return {name: each for part in parts for name, each in part.items()}
    if isinstance(state, dict) or value.items:
        return (state if isinstance(state, dict) else {}) | value.items
    return value.appended or [*args, *([] if state is None else [state])]


def is_list(value: Pickled) -> bool:
    return bool(value.appended) or value.name.startswith("torch.jit._pickle.")


def _function(value: Pickled) -> str:
    return value.name.rpartition(".")[2]


def _view(storage: Storage, dtype: np.dtype[Any], offset: int, shape: Any, steps: Any) -> Array:
    """A strided view of a storage. NumPy checks that it lies within it."""
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = [step * dtype.itemsize for step in steps]
    return np.ndarray(shape, dtype, storage.read().data, offset * dtype.itemsize, strides)


def _strided(file: Path, function: str, args: tuple[Any, ...]) -> StoredTensor:
    storage, offset, shape, steps = args[0], args[1], tuple(as_plain(args[2])), args[3]
    dtype = storage.dtype
    if function.endswith("v3") and (dtype := numpy_dtype(args[6].name)) is None:
        return StoredTensor.unreadable(file, shape, args[6].name)
    if isinstance(args[-1], dict) and args[-1].get("neg"):
        return StoredTensor.unreadable(file, shape, dtype.name, "is a negated view; save a clone()")
    return StoredTensor.of(file, _view(storage, dtype, offset, shape, steps))


def _quantized(file: Path, args: tuple[Any, ...]) -> StoredTensor:
    """A quantized torch tensor, whose values are (code - zero point) * scale."""
    storage, offset, shape, steps, (_, scale, zero_point, *axis) = args[:5]
    bits = _SUB_BYTE_CODES.get(storage.kind, 8)
    dense = len(shape) == 2 and tuple(steps) == (shape[1], 1) and not offset
    if (
        len(shape) != 2
        or axis not in ([], [0])
        or storage.dtype.itemsize != 1
        or (bits < 8 and not (dense and shape[1] * bits % 8 == 0))
    ):
        problem = "is not quantized as an embedding table is; save its dequantize()"
        return StoredTensor.unreadable(file, tuple(shape), storage.kind.lower(), problem)
    if bits < 8:
        width = shape[1] * bits // 8
        shape, steps = (shape[0], width), (width, 1)

    def for_each_row(value: Any) -> Array:
        tensor = as_tensor(file, value)
        return np.broadcast_to(tensor.whole() if tensor else np.asarray(value), shape[:1])

    codes = StoredTensor.of(file, _view(storage, storage.dtype, offset, shape, steps), bits)
    scales = for_each_row(scale)
    return replace(codes, scales=scales, biases=-for_each_row(zero_point) * scales)


def _wrapper(file: Path, value: Pickled) -> StoredTensor:
    """A tensor subclass that keeps its values in attributes of its own."""
    kind, shape = value.args[0].name, tuple(as_plain(value.args[2]))
    if kind in ("torchrec.tensor_types.UInt4Tensor", "torchrec.tensor_types.UInt2Tensor"):
        codes = as_tensor(file, value.state["elem"])
        assert codes is not None
        return replace(codes, code_bits=8 // value.state["N"])
    if kind.startswith("torch.distributed.") or kind.endswith("LocalShardsWrapper"):
        return StoredTensor.unreadable(file, shape, "sharded", _A_SHARE)
    return StoredTensor.unreadable(file, shape, kind, f"is a {kind}; save it as a plain tensor")


def _numpy_tensor(file: Path, value: Pickled) -> StoredTensor | None:
    if _function(value) == "_reconstruct" and len(value.state) == 5:
        _, shape, dtype, fortran, content = value.state
    elif _function(value) == "_frombuffer":
        content, dtype, shape, order = value.args[:4]
        fortran = order == "F"
    else:
        return None
    if isinstance(content, list):
        ids = StoredTensor.of_ids(file, list(map(as_plain, content))) if len(shape) == 1 else None
        return ids or StoredTensor.unreadable(file, shape, "object")
    array = np.ndarray(shape, _numpy_dtype(dtype), _bytes(content), order="F" if fortran else "C")
    return StoredTensor.of(file, array)


def _numpy_dtype(value: Pickled) -> np.dtype[Any]:
    code = value.args[0]
    dtype = np.dtype(code) if isinstance(code, str) else numpy_dtype(code.name.partition(".")[2])
    if dtype is None or dtype.hasobject:  # NumPy would take the bytes for pointers.
        return np.dtype("V0")
    return dtype.newbyteorder(">") if value.state[1] == ">" else dtype


def _bytes(value: Any) -> bytes:
    plain = as_plain(value)
    return plain.encode("latin-1") if isinstance(plain, str) else plain or b""
