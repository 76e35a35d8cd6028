"""CSV, TSV, word2vec and GloVe text: one file, or a folder of parts."""

import bisect
import io
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from embank_kernels.formats import FP32
from embank_server.importers.columnar import arrow_values
from embank_server.importers.columnar.columns import choose_columns
from embank_server.importers.options import IdKind, ImportOptions
from embank_server.importers.source import Array, BadValue, Block, Source, default_name, part_files
from embank_server.importers.text.dialect import decimal_mark, read_dialect
from embank_server.importers.text.records import SPACE, Record, open_text, split_records
from embank_server.store.errors import InvalidInput

_BYTES_A_THREAD = 1 << 19


def read_text(options: ImportOptions) -> list[Source]:
    table = _TextTable(options)
    name, rows = default_name(options.file), table.dialect.promised_rows
    return [Source(name, table.dim, FP32, table.ids, rows, table.blocks(), table.locate)]


class _TextTable:
    def __init__(self, options: ImportOptions) -> None:
        self._options = options
        self._parts = [part for part in part_files(options.file) if part.stat().st_size]
        self._starts: list[tuple[int, Path, int]] = []  # The row, file and line of each block.
        if not self._parts:
            raise InvalidInput(f"{options.file} is empty")
        with open_text(self._parts[0], options.encoding) as text:
            self.dialect = dialect = read_dialect(text.block(quoted=True), options)

        choice = choose_columns(dialect.columns, dialect.named, options)
        self._id = choice.id.position if choice.id else None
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
        with open_text(part, self._options.encoding) as text:
            lines = itertools.islice(text.lines(), line - 1, None)
            records = split_records(lines, self.dialect.delimiter, line)
            return f"{part}, line {next(itertools.islice(records, row - first_row, None)).line}"

    def _texts(self) -> Iterator[tuple[Path, int, str, float]]:
        """Each block of rows with its file, its first line and the progress."""
        total, done = sum(part.stat().st_size for part in self._parts), 0
        heading = None
        for part in self._parts:
            with open_text(part, self._options.encoding) as text:
                above = "".join(itertools.islice(text.lines(), self.dialect.skipped_lines))
                heading = above if heading is None else heading
                if above.strip() not in (heading.strip(), ""):
                    raise InvalidInput(f"{part} does not start with the header of {self._parts[0]}")
                line = self.dialect.skipped_lines + 1
                while block := text.block(quoted=self.dialect.delimiter != SPACE):
                    yield part, line, block, (done + text.raw.tell()) / total
                    line += block.count("\n")
            done += part.stat().st_size

    def _read_quickly(self, text: str) -> tuple[Array, Array | None] | None:
        """Arrow's parser. None for a block with anything irregular in it, harmless or not."""
        delimiter = self.dialect.delimiter
        first = text.partition("\n")[0]
        width = self.dialect.width
        if first.endswith(delimiter):  # As word2vec's lines do, and a spreadsheet's may.
            width = max(width, first.count(delimiter) + 1)
        types = [pa.string()] * width
        for position in () if self._in_one_cell else self._values:
            types[position] = pa.float32()
        schema = {str(position): type for position, type in enumerate(types)}
        try:
            columns = pyarrow.csv.read_csv(
                # In Arrow's memory, so that its threads never need the GIL to let go of it.
                pa.scalar(text).as_buffer(),
                pyarrow.csv.ReadOptions(block_size=_BYTES_A_THREAD, column_names=list(schema)),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter,
                    quote_char=delimiter != SPACE and '"',
                    newlines_in_values=delimiter != SPACE and '"' in text,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=schema, null_values=[], decimal_point=self._decimal
                ),
            ).columns
            unknown = (each for at, each in enumerate(columns) if at not in self._known)
            if any(pc.any(pc.not_equal(each, "")).as_py() for each in unknown):
                return None
            keys = None if self._id is None else self._keys(columns[self._id].combine_chunks())
            if self._in_one_cell:
                return self._parse_values(columns[self._values[0]].combine_chunks()), keys
            return np.stack([columns[position].to_numpy() for position in self._values]).T, keys
        except (pa.ArrowInvalid, BadValue):
            return None

    def _read_exactly(self, text: str, part: Path, line: int) -> tuple[Array, Array | None]:
        records = split_records(io.StringIO(text), self.dialect.delimiter, line)
        rows = [self._full_width(record, part) for record in records]
        blank = set(range(self.dialect.width)) - self._known
        for index, cells in enumerate(rows):
            if any(cells[position].strip() for position in blank):
                raise BadValue(index, "has a value in a column that is blank in the first rows")
        keys = None
        if self._id is not None:
            keys = self._keys(pa.array([cells[self._id] for cells in rows], pa.string()))
        values = [cells[position] for cells in rows for position in self._values]
        return self._parse_values(pa.array(values, pa.string())), keys

    def _keys(self, cells: pa.Array) -> Array:
        return arrow_values.text_keys(cells, self.ids, stated=self._options.ids is not None)

    def _parse_values(self, cells: pa.Array) -> Array:
        cells = pc.ascii_trim_whitespace(cells)
        if self._in_one_cell:
            arrow_values.check_brackets(cells)
            cells = arrow_values.list_items(arrow_values.split_vectors(cells), self.dim)
        return arrow_values.parse_numbers(cells, self.dim, self._decimal)

    def _full_width(self, record: Record, part: Path) -> list[str]:
        cells, extra = record.cells, len(record.cells) - self.dialect.width
        if extra > 0 and self.dialect.delimiter == SPACE and self.ids == "string":
            words = cells[: extra + 1]  # Some of GloVe's own tokens have spaces in them.
            if not any(arrow_values.is_number(word) for word in words[1:]):
                return [" ".join(words), *cells[extra + 1 :]]
        if extra > 0 or len(cells) <= max(self._values):
            hint = self._hint(record.line == self.dialect.skipped_lines + 1)
            raise InvalidInput(
                f"{part}, line {record.line} ends at column {len(cells)}, but the table has "
                f"{self.dialect.width} columns{hint}"
            )
        return cells + [""] * -extra

    def _hint(self, first_row: bool) -> str:
        return " (--skip-lines passes over a title)" if first_row and not self.dialect.named else ""
