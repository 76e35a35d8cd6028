"""The kinds of file that can be imported. A new kind is a reader and a line in `FILE_TYPES`."""

import os
from pathlib import Path
from typing import Literal, NamedTuple

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")

_KEYS = ("keys", "ids", "encoding", "header", "quoting")
_ARRAY = (*_KEYS, "layout", "dim")
_TENSORS = (*_ARRAY, "tensor", "keys_tensor", "fallback_id")
_COLUMNS = (*_KEYS, "id_column", "vector_columns")
_TEXT = (*_COLUMNS, "skip_lines", "delimiter", "decimal")


class FileType(NamedTuple):
    """A reader that gives `tensors` takes a path and returns them by name. One that gives a `table`
    takes the options and returns a source. Each is imported on demand, as pyarrow loads slowly."""

    gives: Literal["tensors", "table"]
    reader: str  # MODULE:FUNCTION, within this package.
    endings: tuple[str, ...]
    options: tuple[str, ...]  # Besides those for every file.


def _also_compressed(*endings: str) -> tuple[str, ...]:
    return tuple(ending + codec for ending in endings for codec in ("", *COMPRESSED))


FILE_TYPES = {
    "npy": FileType("tensors", "tensors.numpy_files:read_npy", (".npy",), _ARRAY),
    "npz": FileType("tensors", "tensors.numpy_files:read_npz", (".npz",), _TENSORS),
    "safetensors": FileType(
        "tensors",
        "tensors.safetensors_files:read_safetensors",
        (".safetensors", ".safetensors.index.json"),
        _TENSORS,
    ),
    "torch": FileType(
        "tensors",
        "tensors.torch_files:read_torch",
        (".pt", ".pth", ".ckpt", ".bin", ".pt.tar", ".pth.tar", ".bin.index.json"),
        _TENSORS,
    ),
    "torch-distributed": FileType(
        "tensors", "tensors.torch_distributed:read_checkpoint", (), _TENSORS
    ),
    "hugectr": FileType("table", "tensors.hugectr:read_hugectr", (), ("dim",)),
    "parquet": FileType("table", "columnar.tables:read_parquet", (".parquet", ".pq"), _COLUMNS),
    "arrow": FileType(
        "table", "columnar.tables:read_arrow", (".arrow", ".arrows", ".feather", ".ipc"), _COLUMNS
    ),
    "text": FileType(
        "table",
        "text.tables:read_text",
        (*_also_compressed(".csv", ".tsv", ".txt", ".vec"), ".zip"),
        _TEXT,
    ),
    # It shares its ending with torch, so it is told by its first line.
    "word2vec-binary": FileType("table", "text.word2vec:read_binary", (), ("ids", "encoding")),
}


def unpacked(path: Path) -> Path:
    """The name without its compression suffix: movies.csv for movies.csv.gz."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED else path


def default_name(path: Path) -> str:
    """The table name for a file: `movies` for movies.npy, movies.csv.gz and movies.pth.tar."""
    name = Path(os.path.abspath(path)).name  # noqa: PTH100  # A link keeps the name that was typed.
    inner = Path(name.removesuffix(".tar")) if path.is_file() else Path(name)
    if inner.suffix.lower() == ".zip" and not inner.stem.endswith(FILE_TYPES["text"].endings):
        return inner.stem
    return unpacked(inner).stem
