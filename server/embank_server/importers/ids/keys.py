"""Ids that are kept apart from their vectors: in .npy, text or JSON, or in another tensor."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from embank_server.importers.file_types import unpacked
from embank_server.importers.options import IdKind, ImportOptions
from embank_server.importers.source import Array, BadValue, Block, Source
from embank_server.importers.stored_tensor import StoredTensor, vocabulary_problem
from embank_server.importers.tensors.numpy_files import read_npy
from embank_server.importers.text.streams import open_text
from embank_server.store.errors import InvalidInput

if TYPE_CHECKING:
    from embank_server.importers.text.records import Record

_BATCH_KEYS = 1 << 16
_DELIMITERS = {".csv": ",", ".tsv": "\t"}


@dataclass(frozen=True)
class Keys:
    values: NDArray[np.int64]
    kind: IdKind
    locate: Callable[[int], str] | None = None

    def note(self, row: int) -> str:
        """Where a row's key is, to add to an error about that row."""
        return f" (key in {self.locate(row)})" if self.locate else ""


def refuse_text_options(options: ImportOptions) -> None:
    """Refuses the options for text that do not apply, given a table that is not text itself."""
    ending = unpacked(options.keys).suffix.lower() if options.keys else None
    if ending in (None, ".npy", ".json"):
        options.refuse(["encoding", "header"], "anything but text")
    if ending not in _DELIMITERS:
        options.refuse(["quoting"], "anything but CSV and TSV")


def read_keys(path: Path, options: ImportOptions, rows: int | None) -> Keys:
    """Reads a --keys file. `rows` is how many ids it should have, if that is known."""
    if options.ids == "none":
        options.refuse(["keys"], "a table with --ids none")
    if path.suffix.lower() == ".npy":
        (tensor,) = read_npy(path).values()
        return tensor_keys(str(path), tensor, options.ids)
    if unpacked(path).suffix.lower() == ".json":
        return _read_json(path, options)
    return _read_text(path, options, rows)


def with_keys(source: Source, keys: Keys, options: ImportOptions) -> Source:
    """Gives ids to the rows of a dense source, which may not know how many it has."""

    def blocks() -> Iterator[Block]:
        end = 0
        for block in source.blocks:
            start, end = end, end + len(block.values)
            if end <= len(keys.values):
                yield replace(block, keys=keys.values[start:end])
        if end != len(keys.values):
            raise InvalidInput(
                f"{options.file} has {end} rows, but {options.keys} has {len(keys.values)} keys"
            )

    def locate(row: int) -> str:
        return source.locate(row) + keys.note(row)

    return replace(source, ids=keys.kind, blocks=blocks(), locate=locate)


def is_keys(tensor: StoredTensor) -> bool:
    return not tensor.problem and tensor.dtype.startswith(("int", "uint", "str", "bytes"))


def tensor_keys(place: str, tensor: StoredTensor, kind: str | None) -> Keys:
    if tensor.problem:
        raise InvalidInput(f"{place} {tensor.problem}")
    if not tensor.is_list:
        raise InvalidInput(f"{place} has shape {list(tensor.shape)}, but keys have one axis")
    if not is_keys(tensor):
        raise InvalidInput(
            f"{place} is {tensor.dtype}, but keys are integers or strings; "
            "ids that were floats may have lost digits"
        )
    array = tensor.whole().reshape(-1)
    if array.dtype.kind in "iu" and kind != "string":
        return Keys(array.astype(np.int64, copy=False), "integer")
    integers = kind == "integer" or (kind is None and tensor.dtype == "int")
    return _from_strings(place, array, "integer" if integers else "string")


def _from_strings(place: str, array: Array, kind: IdKind) -> Keys:
    import pyarrow as pa

    from embank_server.importers.columnar.arrow_values import text_keys

    keys = np.empty(len(array), np.int64)
    for start in range(0, len(array), _BATCH_KEYS):
        batch = array[start : start + _BATCH_KEYS].tolist()
        try:
            cells = pa.array(batch if array.dtype.kind == "S" else map(str, batch), pa.string())
            keys[start : start + len(cells)] = text_keys(cells, kind, stated=True)
        except BadValue as error:
            raise InvalidInput(f"{place}, row {start + error.index} {error}") from None
        except (pa.ArrowInvalid, UnicodeError) as error:
            raise InvalidInput(f"{place}: a key from row {start} on is not UTF-8") from error
    return Keys(keys, kind)


def _read_json(path: Path, options: ImportOptions) -> Keys:
    from embank_server.importers.columnar.arrow_values import text_id_kind

    with open_text(path, "utf-8-sig") as text:
        document = text.stream.read()
    try:
        saved = json.loads(document)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid JSON: {error}") from None
    tensor = StoredTensor.of_ids(path, saved) if isinstance(saved, list | dict) else None
    if tensor is None and isinstance(saved, dict) and {int, float} & set(map(type, saved.values())):
        raise InvalidInput(f"{path} {vocabulary_problem(saved)}")
    if tensor is None:
        raise InvalidInput(f"{path} holds neither a list of ids nor an object of ids and rows")
    kind = options.ids
    # JSON writes every key of an object as a string, so their type tells nothing.
    if kind is None and isinstance(saved, dict) and tensor.dtype == "str":
        kind = text_id_kind(tensor.whole().tolist())
    return tensor_keys(str(path), tensor, kind)


def _read_text(path: Path, options: ImportOptions, rows: int | None) -> Keys:
    import pyarrow as pa

    from embank_server.importers.columnar.arrow_values import text_id_kind, text_keys

    def records() -> Iterator["Record"]:
        return itertools.islice(_key_records(path, options, quoted), bool(options.header), None)

    quoted = _is_quoted(path, options, rows)
    own_quotes = unpacked(path).suffix.lower() in _DELIMITERS
    kind, parts, unread = options.ids, [np.empty(0, np.int64)], records()
    while batch := list(itertools.islice(unread, _BATCH_KEYS)):
        cells = [record.cells[0] for record in batch]
        kind = kind or text_id_kind(cells[:1000])
        try:
            parts.append(text_keys(pa.array(cells), kind, options.ids is not None, own_quotes))
        except BadValue as error:
            hint = "" if error.index or len(parts) > 1 else ", or --header if this is a header"
            raise InvalidInput(f"{path}, line {batch[error.index].line} {error}{hint}") from None

    def locate(row: int) -> str:
        return f"{path}, line {next(itertools.islice(records(), row, None)).line}"

    return Keys(np.concatenate(parts), "string" if kind == "string" else "integer", locate)


def _is_quoted(path: Path, options: ImportOptions, rows: int | None) -> bool:
    from embank_server.importers.text.quoting import tsv_is_quoted
    from embank_server.importers.text.records import BLANKS

    ending = unpacked(path).suffix.lower()
    if options.quoting or ending != ".tsv":
        return ending in _DELIMITERS and options.quoting != "none"

    def blocks() -> Iterator[tuple[Path, int, str]]:
        with open_text(path, options.encoding) as text:
            text.skip(bool(options.header))
            yield from ((path, line, block) for line, block in text.blocks(quoted=True))

    # With one column, only the count can tell a key of several lines from several keys.
    lines = sum(bool(line.strip(BLANKS)) for *_, block in blocks() for line in block.split("\n"))
    return tsv_is_quoted(blocks(), lambda cell: "\n" in cell and rows in (None, lines), 0)


def _key_records(path: Path, options: ImportOptions, quoted: bool) -> Iterator["Record"]:
    from embank_server.importers.text.records import BLANKS, Record, split_records

    delimiter = _DELIMITERS.get(unpacked(path).suffix.lower())
    with open_text(path, options.encoding) as text:
        for first_line, block in text.blocks(quoted):
            if delimiter:
                records = split_records(block, delimiter, quoted, first_line)
            else:
                lines = enumerate(block.split("\n"), first_line)
                blanks = "" if options.ids == "string" else BLANKS  # A token may be a space.
                records = [Record(at, [line]) for at, line in lines if line.strip(blanks)]
            for record in records:
                if len(record.cells) > 1:
                    raise InvalidInput(
                        f"{path}, line {record.line} has several columns, not one key"
                    )
                yield record
