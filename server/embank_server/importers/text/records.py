"""A text file as blocks of whole records, and as records that know their line."""

import contextlib
import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from embank_server.store.errors import InvalidInput

SPACE = " "  # As a delimiter: any run of ASCII white space, and quotes mean nothing.
BLANKS = " \t\n\v\f\r"

_BYTE_ORDER_MARK = "\ufeff"
_BLOCK_CHARACTERS = 1 << 22
_MAX_LINE_CHARACTERS = 1 << 24
_WORD = re.compile(f"[^{BLANKS}]+")

csv.field_size_limit(_MAX_LINE_CHARACTERS)


class Record(NamedTuple):
    line: int  # Where it starts, counted from 1.
    cells: list[str]  # Without the blank ones at the end, which spreadsheets add at will.


@dataclass(frozen=True)
class Text:
    path: Path
    stream: IO[str]
    raw: IO[bytes]

    def lines(self) -> Iterator[str]:
        return (line.removeprefix(_BYTE_ORDER_MARK) for line in iter(self.stream.readline, ""))

    def block(self, quoted: bool) -> str:
        """The next whole lines, or "" at the end. With `quoted`, it also ends outside of quotes."""
        text, rest = self.stream.read(_BLOCK_CHARACTERS), self.stream.readline(_MAX_LINE_CHARACTERS)
        if len(rest) == _MAX_LINE_CHARACTERS:
            raise InvalidInput(f"{self.path} has a line of over {_MAX_LINE_CHARACTERS} characters")
        parts = [text + rest]
        quotes = parts[0].count('"') if quoted and '"' in parts[0] else 0
        room = _BLOCK_CHARACTERS  # A stray quote must not draw in the rest of the file.
        while quotes % 2 and room > 0 and (line := self.stream.readline(_MAX_LINE_CHARACTERS)):
            parts.append(line)
            quotes, room = quotes + line.count('"'), room - len(line)
        return "".join(parts).removeprefix(_BYTE_ORDER_MARK)


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[Text]:
    with path.open("rb") as raw:
        data = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
        try:
            stream = io.TextIOWrapper(data, encoding or "utf-8")
        except LookupError:
            raise InvalidInput(f"--encoding {encoding} is not a text encoding") from None
        try:
            with stream:
                yield Text(path, stream, raw)
        except UnicodeError as error:
            raise InvalidInput(
                f"{path} is not {stream.encoding} text; pass --encoding, such as utf-16 or cp1252"
            ) from error
        except (EOFError, zlib.error, gzip.BadGzipFile, csv.Error) as error:
            raise InvalidInput(f"{path} is cut off or damaged: {error}") from error


def split_records(lines: Iterable[str], delimiter: str, first_line: int) -> Iterator[Record]:
    """Skips blank records. Exact and slow: for the top of a file, odd blocks, and errors."""
    if delimiter == SPACE:
        for number, line in enumerate(lines, first_line):
            if words := _WORD.findall(line):
                yield Record(number, words)
        return
    reader = csv.reader(lines, delimiter=delimiter)
    number = first_line
    for cells in reader:
        while cells and not cells[-1].strip(BLANKS):
            cells.pop()
        if cells:
            yield Record(number, cells)
        number = first_line + reader.line_num
