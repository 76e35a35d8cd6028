"""CSV, TSV, word2vec and GloVe text: one file, or a folder of parts."""

import bisect
import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embank.inputs.arrays import EXACT_IN_FP32
from embank_kernels.formats import FP32
from embank_server.importers.columnar import arrow_values
from embank_server.importers.columnar.columns import choose_columns
from embank_server.importers.file_types import default_name
from embank_server.importers.options import IdKind, ImportOptions
from embank_server.importers.parts import part_files
from embank_server.importers.source import Array, BadValue, Block, Source
from embank_server.importers.text import quoting, words
from embank_server.importers.text.dialect import decimal_mark, read_dialect
from embank_server.importers.text.records import BLANKS, SPACE, Record, read_columns, split_records
from embank_server.importers.text.streams import codec_name, not_text, open_text
from embank_server.store.errors import InvalidInput


def read_text(options: ImportOptions) -> Source:
    table = _TextTable(options)
    return Source(
        name=default_name(options.file),
        dim=table.dim,
        format=FP32,
        ids=table.ids,
        rows=table.dialect.promised_rows,
        blocks=table.blocks(),
        locate=table.locate,
        id_column=table.id_column,
    )


def _head(parts: Sequence[Path], options: ImportOptions) -> tuple[Path, str]:
    """The top of the first part that has rows. Others may hold a header alone."""
    found = parts[0], ""
    for part in parts:
        with open_text(part, options.encoding, "replace") as text:
            _, head = next(text.blocks(quoted=True), (1, ""))
        if head.strip().count("\n") > (options.skip_lines or 0):
            return part, head
        if head.strip() and not found[1]:
            found = part, head
    return found


def _cells_of_several_lines(columns: Iterable[pa.ChunkedArray]) -> Iterator[str]:
    for column in columns:
        yield from column.filter(pc.match_substring(column, "\n")).to_pylist()


class _TextTable:
    def __init__(self, options: ImportOptions) -> None:
        self._options = options
        self._parts = [part for part in part_files(options.file) if part.stat().st_size]
        self._starts: list[tuple[int, Path, int]] = []  # The row, file and line of each block.
        if not self._parts:
            raise InvalidInput(f"{options.file} is empty")
        self._first, head = _head(self._parts, options)
        self.dialect = dialect = read_dialect(head, options)

        choice = choose_columns(dialect.columns, dialect.named, options)
        self._id = choice.id.position if choice.id else None
        self.id_column = str(choice.id) if choice.id else None
        self._values = [column.position for column in choice.values]
        self._in_one_cell = choice.values[0].kind == "vector"
        self._known = {column.position for column in dialect.columns}

        self.ids: IdKind = "none"
        if self._id is not None:
            sample_ids = [cells[self._id] for cells in dialect.sample]
            self.ids = options.ids or arrow_values.text_id_kind(sample_ids)
        sample = [cells[position] for cells in dialect.sample for position in self._values]
        if self._in_one_cell:
            options.refuse(["decimal"], "vectors in one cell")
            self._decimal = "."
            self.dim = arrow_values.usual_length(arrow_values.split_vectors(pa.array(sample)))
        else:
            self._decimal = decimal_mark(sample, options)
            self.dim = len(self._values)
        # Rows of a token and its values, as word2vec and GloVe write them.
        self._tokens = dialect.delimiter == SPACE and self._id == 0 and self.ids == "string"
        self._exact_tokens = dialect.promised_rows is not None
        is_utf8 = codec_name(options.encoding) == "utf-8"
        self._errors = words.KEEP_BYTES if self._tokens and is_utf8 else "strict"

    def blocks(self) -> Iterator[Block]:
        rows = 0
        for part, line, text, progress in self._texts():
            self._starts.append((rows, part, line))
            try:
                values, keys = self._read_quickly(text) or self._read_exactly(text, part, line)
            except BadValue as error:
                row = rows + error.index
                raise InvalidInput(f"{self.locate(row)} {error}{self._hint(row == 0)}") from None
            rows += len(values)
            yield Block(values, keys, progress)
        if self.dialect.promised_rows not in (None, rows):
            raise InvalidInput(
                f"{self._options.file} announces {self.dialect.promised_rows} rows in its first "
                f"line, but has {rows}; it is cut off or was edited"
            )

    def locate(self, row: int) -> str:
        block = bisect.bisect_right(self._starts, row, key=lambda start: start[0]) - 1
        first_row, part, line = self._starts[block]
        with open_text(part, self._options.encoding, self._errors) as text:
            text.skip(line - 1)
            _, rest = next(text.blocks(self._may_be_quoted))
        return f"{part}, line {self._records(rest, line)[row - first_row].line}"

    def _texts(self) -> Iterator[tuple[Path, int, str, float]]:
        """Each block of rows with its file, its first line and the progress."""
        total, done = sum(part.stat().st_size for part in self._parts), 0
        with open_text(self._first, self._options.encoding, self._errors) as text:
            heading = text.skip(self.dialect.skipped_lines).strip()
        for part in self._parts:
            with open_text(part, self._options.encoding, self._errors) as text:
                if text.skip(self.dialect.skipped_lines).strip() not in (heading, ""):
                    raise InvalidInput(f"{part} does not start with the header of {self._first}")
                for line, block in text.blocks(self._may_be_quoted):
                    yield part, line, block, (done + text.raw.tell()) / total
            done += part.stat().st_size

    @property
    def _may_be_quoted(self) -> bool:
        return self.dialect.delimiter != SPACE and self._options.quoting != "none"

    @functools.cached_property
    def _quoted(self) -> bool:
        """Whether quotes enclose cells. Finding out may take a pass over the whole table."""
        if self.dialect.delimiter != "\t" or self._options.quoting:
            return self._may_be_quoted
        id_position = self._id if self.ids == "string" else None
        blocks = (each[:3] for each in self._texts())
        return quoting.tsv_is_quoted(blocks, self._spans_rows, id_position)

    def _spans_rows(self, cell: str) -> bool:
        return not self._options.quoting and quoting.spans_rows(
            cell, self.dialect.delimiter, self.dialect.width
        )

    def _records(self, text: str, line: int) -> list[Record]:
        return split_records(text, self.dialect.delimiter, '"' in text and self._quoted, line)

    def _read_quickly(self, text: str) -> tuple[Array, Array | None] | None:
        """Parses a regular block. None if anything in it is irregular, harmless or not."""
        delimiter, quoted = self.dialect.delimiter, '"' in text and self._quoted
        first = text.partition("\n")[0]
        width = self.dialect.width
        if first.endswith(delimiter):  # As word2vec's lines do, and a spreadsheet's may.
            width = max(width, first.count(delimiter) + 1)
        types = [pa.string()] * width
        for position in () if self._in_one_cell else self._values:
            types[position] = pa.float32()
        with contextlib.suppress(pa.ArrowInvalid, BadValue, UnicodeEncodeError):
            columns = read_columns(text, delimiter, quoted, types, self._decimal)
            unknown = (each for at, each in enumerate(columns) if at not in self._known)
            if any(pc.any(pc.not_equal(each, "")).as_py() for each in unknown):
                return None
            labels = (each for at, each in enumerate(columns) if at not in self._values)
            if quoted and any(map(self._spans_rows, _cells_of_several_lines(labels))):
                return None
            keys = None if self._id is None else self._keys(columns[self._id].combine_chunks())
            if self._in_one_cell:
                return self._parse_values(columns[self._values[0]].combine_chunks()), keys
            values = np.stack([columns[position].to_numpy() for position in self._values]).T
            if abs(values).max(initial=0) < EXACT_IN_FP32:  # Or only the text tells of integers.
                return values, keys
        return None

    def _read_exactly(self, text: str, part: Path, line: int) -> tuple[Array, Array | None]:
        records = self._records(text, line)
        if self._tokens:
            lines = text.split("\n")
            records = [self._with_token(each, lines[each.line - line]) for each in records]
        rows = [self._full_width(record, part) for record in records]
        blank = set(range(self.dialect.width)) - self._known
        for index, cells in enumerate(rows):
            if any(cells[position].strip(BLANKS) for position in blank):
                raise BadValue(index, "has a value in a column that is blank in the first rows")
        keys = None
        if self._id is not None:
            ids = [cells[self._id] for cells in rows]
            if self._tokens:
                keys = words.word_keys(ids, self.ids, self._options, self._exact_tokens)
            else:
                keys = self._keys(pa.array(ids, pa.string()))
        values = [cells[position] for cells in rows for position in self._values]
        try:
            return self._parse_values(pa.array(values, pa.string())), keys
        except UnicodeEncodeError as error:  # Bytes that only a token may keep.
            row = values.index(error.object) // len(self._values)
            raise BadValue(row, not_text(self._options.encoding)) from None

    def _keys(self, cells: pa.Array) -> Array:
        own_quotes = self.dialect.delimiter != SPACE or self._exact_tokens
        return arrow_values.text_keys(cells, self.ids, self._options.ids is not None, own_quotes)

    def _parse_values(self, cells: pa.Array) -> Array:
        cells = pc.ascii_trim_whitespace(cells)
        if self._in_one_cell:
            arrow_values.check_brackets(cells)
            cells = arrow_values.list_items(arrow_values.split_vectors(cells), self.dim)
        return arrow_values.parse_numbers(cells, self.dim, self._decimal)

    def _with_token(self, record: Record, line: str) -> Record:
        """Joins a token's words into one cell, unless the record is short or they may be values."""
        first, *values = record.cells
        if len(values) == self.dialect.width - 1 and line.startswith(f"{first} {values[0]}"):
            return record
        cells = words.split_token(line, self.dialect.width - 1, self._exact_tokens)
        whole = len(cells) == self.dialect.width and cells[0]
        if whole and (self._options.ids or words.is_phrase(cells)):
            return Record(record.line, cells)
        return record

    def _full_width(self, record: Record, part: Path) -> list[str]:
        cells, extra = record.cells, len(record.cells) - self.dialect.width
        if "\n" in "".join(cells) and any(map(self._spans_rows, cells)):
            raise InvalidInput(
                f"{part}, line {record.line} opens a quote that runs over whole rows; "
                + quoting.ADVICE
            )
        if extra > 0 or len(cells) <= max(self._values):
            hint = self._hint(record.line == self.dialect.skipped_lines + 1)
            if extra > 0 and self._tokens:
                hint += "; if its token is a phrase with numbers in it, pass --ids string"
            elif extra < 0:
                hint = f"; the rest of the line is blank or missing{hint}"
            raise InvalidInput(
                f"{part}, line {record.line} ends at column {len(cells)}, but the table has "
                f"{self.dialect.width} columns{hint}"
            )
        return cells + [""] * -extra

    def _hint(self, first_row: bool) -> str:
        headless = not self.dialect.named and self.dialect.promised_rows is None
        return " (--skip-lines passes over a title)" if first_row and headless else ""
