""".npy and .npz files. `numpy.load` would read each array of an .npz into memory whole."""

import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from embank_kernels.cpu.arrays import DTYPES
from embank_server.importers.file_types import default_name
from embank_server.importers.source import Array
from embank_server.importers.stored_tensor import StoredTensor, map_array
from embank_server.store.errors import InvalidInput

_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")
_PICKLED = (
    "holds pickled Python objects, which are never loaded; save it again with a numeric dtype or, "
    "for ids, with astype(str)"
)


def read_npy(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        shape, fortran, dtype = _read_header(path, file)
        offset = file.tell()
    if dtype.hasobject:
        raise InvalidInput(f"{path} {_PICKLED}")
    array = map_array(path, offset, shape, dtype, fortran)
    if path.stat().st_size > offset + array.nbytes:
        raise InvalidInput(
            f"{path} goes on after its array of shape {list(shape)}, as it does when numpy.save "
            "is called on it more than once; save one array"
        )
    return {default_name(path): StoredTensor.of(path, array)}


def read_npz(path: Path) -> dict[str, StoredTensor]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                member.filename.removesuffix(".npy"): _read_member(path, archive, member)
                for member in archive.infolist()
                if member.filename.endswith(".npy")
            }
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InvalidInput(f"{path} is cut off, damaged or not an .npz file: {error}") from error


def member_offset(archive: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Where a zip member's bytes start. Its local header may be longer than the directory says."""
    archive.seek(member.header_offset)
    name_bytes, extra_bytes = _ZIP_LOCAL_HEADER.unpack(archive.read(_ZIP_LOCAL_HEADER.size))
    return member.header_offset + _ZIP_LOCAL_HEADER.size + int(name_bytes) + int(extra_bytes)


def _read_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> StoredTensor:
    with archive.open(member) as file:
        shape, fortran, dtype = _read_header(path, file)
        header_bytes = file.tell()
    if dtype.hasobject:
        return StoredTensor.unreadable(path, shape, "object", _PICKLED)
    if member.file_size != header_bytes + math.prod(shape) * dtype.itemsize:
        raise InvalidInput(f"{path}: the size of {member.filename} does not fit its shape {shape}")
    if fortran and member.compress_type == zipfile.ZIP_STORED:
        with path.open("rb") as raw:
            offset = member_offset(raw, member) + header_bytes
        return StoredTensor.of(path, map_array(path, offset, shape, dtype, fortran))

    def slices(rows: int) -> Iterator[Array]:
        start = 0
        try:
            with zipfile.ZipFile(path) as archive, archive.open(member) as file:
                file.seek(header_bytes)
                if fortran:  # Compressed column after column: no row is complete before the end.
                    whole = np.ndarray(shape, dtype, file.read(), order="F")
                    yield from StoredTensor.of(path, whole).slices(rows)
                    return
                count = shape[0] if shape else 1
                for start in range(0, count, rows):
                    part = (min(rows, count - start), *shape[1:])
                    yield np.ndarray(part, dtype, file.read(math.prod(part) * dtype.itemsize))
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise InvalidInput(f"{path} is damaged at or before row {start}: {error}") from error

    return StoredTensor(path, shape, dtype.name, slices)


def _read_header(path: Path, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise InvalidInput(f"{path} is cut off, damaged or not from NumPy: {error}") from error
    # The format has no name for bf16, so NumPy saves it as two opaque bytes.
    return shape, fortran, DTYPES["bf16"] if dtype == np.dtype("V2") else dtype
