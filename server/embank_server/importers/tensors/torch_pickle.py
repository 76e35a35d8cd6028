"""The pickles and storages in what `torch.save` and `torch.jit.save` write.

No name in a pickle is ever imported or called. Each becomes a `Pickled`, which only records what
it is given. torch's own safe loader cannot serve: it knows neither pickle protocol 4 nor
TorchScript, and stops at the first object that is not a tensor.
"""

import functools
import io
import pickle
import re
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import ml_dtypes
import numpy as np

from embank_server.importers.source import Array
from embank_server.importers.tensors.numpy_files import member_offset
from embank_server.store.errors import InvalidInput

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QInt32": "int32",
}


class Pickled:
    """Stands for a call of the function or class `name`, and for what was then put into it."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]
    appended: list[Any]

    def __new__(cls, *args: Any, **keywords: Any) -> "Pickled":
        self = super().__new__(cls)
        self.args, self.state, self.items, self.appended = args, None, {}, []
        return self

    def __call__(self, *args: Any) -> "Pickled":
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.appended.append(value)

    add = append


@dataclass(frozen=True)
class Storage:
    kind: str  # Such as Float, of torch.FloatStorage.
    dtype: np.dtype[Any]
    read: Callable[[], Array]  # Its bytes, mapped unless the archive was compressed afterwards.


def numpy_dtype(name: str) -> np.dtype[Any] | None:
    """The NumPy dtype for a torch dtype such as torch.bfloat16, or None if there is none."""
    name = name.removeprefix("torch.")
    if name == "bfloat16" or name.startswith("float8_"):
        return np.dtype(getattr(ml_dtypes, name)) if hasattr(ml_dtypes, name) else None
    return (
        np.dtype(name)
        if re.fullmatch(r"(u?int|float)(8|16|32|64)|complex(64|128)|bool", name)
        else None
    )


def load(place: str, data: Array) -> Any:
    """What was saved as the bytes `data`: plain Python values, `Pickled` and `Storage`."""
    start = data[:64].tobytes()
    is_zip = start.startswith(b"PK\3\4")
    is_legacy = _LEGACY_MAGIC.to_bytes(10, "little") in start or b"%d" % _LEGACY_MAGIC in start
    if not (is_zip or is_legacy or len(start) < 16):
        what = "is a plain pickle, " if start.startswith(pickle.PROTO) else "is "
        raise InvalidInput(f"{place} {what}not from torch.save; --file-type names another type")
    try:
        with io.BufferedReader(_ArrayFile(data)) as file:
            return _load_archive(place, file, data) if is_zip else _load_legacy(file, data)
    except InvalidInput:
        raise
    except Exception as error:  # Unpickling damaged bytes can raise nearly anything.
        raise InvalidInput(f"{place} is cut off or damaged: {error}") from error


def _load_archive(place: str, file: IO[bytes], data: Array) -> Any:
    archive = zipfile.ZipFile(file)
    members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
    if "data.pkl" not in members:
        raise InvalidInput(
            f"{place} is a zip archive, but not from torch.save or torch.jit.save; "
            "save the model's state_dict() with torch.save"
        )
    big_endian = "byteorder" in members and archive.read(members["byteorder"]) == b"big"

    def unpickle(name: str) -> Any:
        def find(key: str, size_bytes: int) -> Callable[[], Array]:
            member = members[f"{name}/{key}"]
            if member.compress_type == zipfile.ZIP_STORED:
                stored = data[member_offset(file, member) :][: member.file_size]
                return lambda: stored
            return functools.cache(lambda: _inflate(data, member))

        pickled = io.BytesIO(archive.read(members[f"{name}.pkl"]))
        return _Unpickler(pickled, find, big_endian).load()

    saved = unpickle("data")
    if "constants.pkl" in members and isinstance(saved, Pickled):
        # Tracing and freezing move tensors here, and TorchScript's code calls them by these names.
        constants = {f"c{at}": each for at, each in enumerate(unpickle("constants"))}
        saved.items["CONSTANTS"] = constants
    return saved


def _inflate(data: Array, member: zipfile.ZipInfo) -> Array:
    with io.BufferedReader(_ArrayFile(data)) as file:
        return np.frombuffer(zipfile.ZipFile(file).read(member.filename), np.uint8)


def _load_legacy(file: IO[bytes], data: Array) -> Any:
    """Before torch 1.6: five pickles, then each storage after its count of elements."""
    sizes: dict[str, int] = {}
    stored: dict[str, Array] = {}

    def find(key: str, size_bytes: int) -> Callable[[], Array]:
        sizes[key] = size_bytes
        return lambda: stored[key]

    *_, saved, keys = (_Unpickler(file, find, False).load() for _ in range(5))
    end = file.tell()
    for key in keys:
        start = end + struct.calcsize("<q")
        end = start + sizes[key]
        stored[key] = data[start:end]
    if end > len(data):
        raise EOFError(f"{end - len(data)} bytes are missing")
    return saved


# The unpickler in C would allocate its memo up to any index that the file names.
class _Unpickler(pickle._Unpickler):
    def __init__(
        self, file: IO[bytes], find: Callable[[str, int], Callable[[], Array]], big_endian: bool
    ) -> None:
        super().__init__(file, encoding="latin-1")  # How Python 2's strings keep their bytes.
        self._find, self._big_endian = find, big_endian

    def find_class(self, module: str, name: str) -> Any:
        if module in ("builtins", "__builtin__") and name == "getattr":  # Names a nested class.
            return lambda owner, attribute: _stand_in(f"{owner.name}.{attribute}")
        return _stand_in(f"{module}.{name}")

    def persistent_load(self, saved_id: Any) -> Any:
        if saved_id[0] == "module":
            return saved_id[1]
        _, storage_class, key, _, count, *view = saved_id
        if any(view):
            raise InvalidInput("a file from before torch 0.4 must be saved again by a newer torch")
        kind = storage_class.name.rpartition(".")[2].removesuffix("Storage")
        dtype = numpy_dtype(_STORAGE_DTYPES.get(kind, "uint8"))
        assert dtype is not None
        read = self._find(key, count * dtype.itemsize)
        return Storage(kind, dtype.newbyteorder(">") if self._big_endian else dtype, read)


@functools.lru_cache(1024)
def _stand_in(name: str) -> type[Pickled]:
    return type("Pickled", (Pickled,), {"name": name})


class _ArrayFile(io.RawIOBase):
    """`io.BytesIO` without the copy."""

    def __init__(self, data: Array) -> None:
        self._data, self._position = data.data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._data))[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = self._data[self._position : self._position + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)
