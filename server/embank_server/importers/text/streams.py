"""A file, compressed or not, as a stream of bytes or as blocks of whole lines."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from embank_server.importers.source import listing
from embank_server.store.errors import InvalidInput

_BYTE_ORDER_MARK = "\ufeff"
_BLOCK_CHARACTERS = 1 << 22
_MAX_LINE_CHARACTERS = 1 << 24


@dataclass
class Text:
    path: Path
    stream: IO[str]
    raw: IO[bytes]  # Its position is the progress.
    line: int = 1  # The next to be read.

    def lines(self) -> Iterator[str]:
        while line := self._rest_of_line():
            self.line += 1
            yield line.removeprefix(_BYTE_ORDER_MARK)

    def skip(self, lines: int) -> str:
        """Skips that many lines, and returns them."""
        return "".join(itertools.islice(self.lines(), lines))

    def blocks(self, quoted: bool) -> Iterator[tuple[int, str]]:
        """Blocks of lines, each with its first line number. With `quoted`, none ends in quotes."""
        while text := self.stream.read(_BLOCK_CHARACTERS) + self._rest_of_line():
            parts = [text.removeprefix(_BYTE_ORDER_MARK) if self.line == 1 else text]
            quotes = text.count('"') if quoted and '"' in text else 0
            room = _BLOCK_CHARACTERS  # A stray quote must not draw in the rest of the file.
            while quotes % 2 and room > 0 and (line := self._rest_of_line()):
                parts.append(line)
                quotes, room = quotes + line.count('"'), room - len(line)
            block, first_line = "".join(parts), self.line
            self.line += block.count("\n")
            yield first_line, block

    def _rest_of_line(self) -> str:
        line = self.stream.readline(_MAX_LINE_CHARACTERS)
        if len(line) == _MAX_LINE_CHARACTERS:
            raise InvalidInput(f"{self.path} has a line of over {_MAX_LINE_CHARACTERS} characters")
        return line


def codec_name(encoding: str | None) -> str:
    try:
        "a".encode(encoding or "utf-8")
        return codecs.lookup(encoding or "utf-8").name
    except LookupError:
        raise InvalidInput(f"--encoding {encoding} is not a text encoding") from None


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None, errors: str = "strict") -> Iterator[Text]:
    with open_bytes(path) as (data, raw):
        try:
            with io.TextIOWrapper(data, codec_name(encoding), errors) as stream:
                yield Text(path, stream, raw)
        except UnicodeError as error:
            raise InvalidInput(f"{path} {not_text(encoding)}") from error


def not_text(encoding: str | None) -> str:
    return f"is not {encoding or 'utf-8'} text; pass --encoding, such as utf-16 or cp1252"


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The content, and the file that it is unpacked from."""
    with path.open("rb") as raw:
        try:
            with _UNPACKERS.get(path.suffix.lower(), contextlib.nullcontext)(raw) as data:
                yield data, raw
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise InvalidInput(f"{path} is cut off or damaged: {error}") from error


def _open_zstd(raw: IO[bytes]) -> Any:
    import pyarrow as pa

    return io.BufferedReader(pa.CompressedInputStream(raw, "zstd"))


def _open_zip(raw: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(raw)
    # Folders, and what the Finder adds, are no content.
    names = [each for each in archive.namelist() if each.rpartition("/")[2][:1] not in ("", ".")]
    if len(names) != 1:
        raise InvalidInput(
            f"{raw.name} holds {listing(names) or 'no file'}; unpack the one file to import"
        )
    return archive.open(names[0])


_UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zip": _open_zip,
}
