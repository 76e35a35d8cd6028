"""The ids that go with a tensor: from an .npy file, a text file, or another tensor."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from embank_server.importers.options import IdKind, ImportOptions
from embank_server.importers.source import Array, BadValue
from embank_server.importers.stored_tensor import StoredTensor
from embank_server.importers.tensors.numpy_files import read_npy
from embank_server.importers.text.records import Record, open_text, split_records
from embank_server.store.errors import InvalidInput

_BATCH_KEYS = 1 << 16
_DELIMITERS = {".csv": ",", ".tsv": "\t"}


@dataclass(frozen=True)
class Keys:
    values: NDArray[np.int64]
    kind: IdKind
    locate: Callable[[int], str] | None = None


def read_keys(path: Path, options: ImportOptions) -> Keys:
    if path.suffix.lower() != ".npy":
        return _read_text(path, options)
    (tensor,) = read_npy(path).values()
    return tensor_keys(str(path), tensor, options.ids)


def tensor_keys(place: str, tensor: StoredTensor, kind: str | None) -> Keys:
    if not tensor.shape or tensor.shape[1:] not in ((), (1,)):
        raise InvalidInput(f"{place} has shape {list(tensor.shape)}, but keys have one axis")
    if not tensor.dtype.startswith(("int", "uint", "str", "bytes")):
        raise InvalidInput(
            f"{place} is {tensor.dtype}, but keys are integers or strings; "
            "ids that were floats may have lost digits"
        )
    array = tensor.whole().reshape(-1)
    if array.dtype.kind in "iu" and kind != "string":
        return Keys(array.astype(np.int64, copy=False), "integer")
    return _from_strings(place, array, "integer" if kind == "integer" else "string")


def _from_strings(place: str, array: Array, kind: IdKind) -> Keys:
    import pyarrow as pa

    from embank_server.importers.columnar.arrow_values import text_keys

    keys = np.empty(len(array), np.int64)
    for start in range(0, len(array), _BATCH_KEYS):
        try:
            cells = pa.array(array[start : start + _BATCH_KEYS].tolist()).cast(pa.string())
            keys[start : start + len(cells)] = text_keys(cells, kind, stated=True)
        except BadValue as error:
            raise InvalidInput(f"{place}, row {start + error.index} {error}") from None
        except (pa.ArrowInvalid, UnicodeError) as error:
            raise InvalidInput(f"{place}: a key from row {start} on is not UTF-8") from error
    return Keys(keys, kind)


def _read_text(path: Path, options: ImportOptions) -> Keys:
    import pyarrow as pa

    from embank_server.importers.columnar.arrow_values import text_id_kind, text_keys

    kind, parts = options.ids, [np.empty(0, np.int64)]
    records = _key_records(path, options)
    while batch := list(itertools.islice(records, _BATCH_KEYS)):
        cells = [record.cells[0] for record in batch]
        kind = kind or text_id_kind(cells[:1000])
        try:
            parts.append(text_keys(pa.array(cells), kind, stated=options.ids is not None))
        except BadValue as error:
            hint = "" if error.index or len(parts) > 1 else ", or --header if this is a header"
            raise InvalidInput(f"{path}, line {batch[error.index].line} {error}{hint}") from None

    def locate(row: int) -> str:
        return f"{path}, line {next(itertools.islice(_key_records(path, options), row, None)).line}"

    return Keys(np.concatenate(parts), "string" if kind == "string" else "integer", locate)


def _key_records(path: Path, options: ImportOptions) -> Iterator[Record]:
    with open_text(path, options.encoding) as text:
        if path.suffix.lower() in _DELIMITERS:
            records = split_records(text.lines(), _DELIMITERS[path.suffix.lower()], 1)
        else:
            lines = enumerate(text.lines(), 1)
            records = (Record(at, [line.rstrip("\n")]) for at, line in lines if line.strip())
        for record in itertools.islice(records, int(bool(options.header)), None):
            if len(record.cells) > 1:
                raise InvalidInput(f"{path}, line {record.line} has several columns, not one key")
            yield record
