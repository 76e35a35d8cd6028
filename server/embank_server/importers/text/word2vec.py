"""word2vec's binary files: a line `COUNT DIM`, then each token, a space, and its fp32 values."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from embank_kernels.formats import FP32
from embank_server.importers.file_types import default_name
from embank_server.importers.options import ImportOptions
from embank_server.importers.source import Array, BadValue, Block, Source, block_rows
from embank_server.importers.text.streams import codec_name, open_bytes
from embank_server.store.errors import InvalidInput

_HEADER = re.compile(rb"([0-9]{1,18}) ([1-9][0-9]{0,5}) ?\r?\n")
_TEXT_ROW = re.compile(rb"[^\n]*? [-+.0-9eE ]+\r?(\n|\Z)")
_FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")
_READ_BYTES = 1 << 20
_MAX_TOKEN_BYTES = 1 << 12
# Nothing but a space ends a token, so one with a space in it shifts the bytes that follow. These
# two are what shifted bytes look like.
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f]")
_LARGEST_VALUE = 1e12
_SHIFTED = "does a token at or before it hold a space? Save such vectors as text"


def word2vec_type(path: Path) -> str | None:
    """The file type of a .bin file that is word2vec's. gensim writes text under that name too."""
    with open_bytes(path) as (data, _):
        head = data.read(_READ_BYTES)
    if head.startswith(_FASTTEXT_MAGIC):
        raise InvalidInput(f"{path} is a fastText model; import the .vec file that goes with it")
    if not (header := _HEADER.match(head)):
        return None
    row = _TEXT_ROW.match(head, header.end(), header.end() + _MAX_TOKEN_BYTES + 32 * int(header[2]))
    return "text" if row and len(row[0].split()) >= max(2, int(header[2])) else "word2vec-binary"


def read_binary(options: ImportOptions) -> Source:
    from embank_server.importers.columnar.arrow_values import text_id_kind
    from embank_server.importers.text.words import KEEP_BYTES, word_keys

    path, codec = options.file, codec_name(options.encoding)
    errors = KEEP_BYTES if codec == "utf-8" else "strict"
    if options.ids == "none":
        options.refuse(["ids"], "word2vec files, whose tokens are the ids")
    with open_bytes(path) as (data, _):
        header = _HEADER.fullmatch(data.readline(100))
    if not header:
        raise InvalidInput(f"{path} does not start with word2vec's line of COUNT and DIM")
    rows, dim = map(int, header.groups())
    sample = itertools.islice(_entries(path, rows, dim), 100)
    ids = options.ids or text_id_kind([token.decode(codec, "replace") for token, _ in sample])

    def locate(row: int) -> str:
        return f"{path}, row {row}"

    def blocks() -> Iterator[Block]:
        entries, done = _entries(path, rows, dim), 0
        while batch := list(itertools.islice(entries, block_rows(dim))):
            tokens, vectors = zip(*batch, strict=True)
            values: Array = np.frombuffer(b"".join(vectors), "<f4").reshape(-1, dim)
            try:
                if (wild := (np.abs(values) > _LARGEST_VALUE).any(axis=1)).any():
                    raise BadValue(int(wild.argmax()), f"has values out of all range; {_SHIFTED}")
                keys = word_keys(
                    [each.decode(codec, errors) for each in tokens], ids, options, True
                )
            except BadValue as error:
                raise InvalidInput(f"{locate(done + error.index)} {error}") from None
            done += len(batch)
            yield Block(values, keys, done / rows)

    return Source(default_name(path), dim, FP32, ids, rows, blocks(), locate)


def _entries(path: Path, rows: int, dim: int) -> Iterator[tuple[bytes, bytes]]:
    """Each token and its values. The original tool puts a newline after them; gensim does not."""
    size = 4 * dim
    with open_bytes(path) as (data, _):
        data.readline()
        buffer, at, newlines = b"", 0, False
        for row in range(rows):
            if len(buffer) - at < _MAX_TOKEN_BYTES + size:
                buffer, at = buffer[at:] + data.read(_READ_BYTES + size), 0
            newline = buffer.startswith(b"\n", at)
            newlines = newline if row == 1 else newlines
            at += newline
            end = buffer.find(b" ", at + 1, at + _MAX_TOKEN_BYTES)  # A token may be one space.
            if (end < 0 and len(buffer) < at + _MAX_TOKEN_BYTES) or end + size >= len(buffer):
                raise InvalidInput(f"{path} is cut off in row {row} of {rows}")
            if end < 0 or newline != newlines or _CONTROL.search(buffer, at, end):
                raise InvalidInput(f"{path}, row {row} does not start with a token; {_SHIFTED}")
            token, at = buffer[at:end], end + 1 + size
            yield token, buffer[end + 1 : at]
        if buffer[at:] + data.read(2) not in (b"", b"\n"):
            raise InvalidInput(f"{path} goes on after row {rows - 1}, its last; {_SHIFTED}")
