"""Splits delimited text into cells with Arrow if its rows are regular, and otherwise with `csv`."""

import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv

SPACE = " "  # As a delimiter: any run of ASCII white space, and quotes mean nothing.
BLANKS = " \t\n\v\f\r"
WORD = re.compile(f"[^{BLANKS}]+")

_BYTES_A_THREAD = 1 << 19


class Record(NamedTuple):
    line: int  # Where it starts, counted from 1.
    cells: list[str]  # Without the blank ones at the end, which spreadsheets add at will.


def read_columns(
    text: str, delimiter: str, quoted: bool, types: Sequence[pa.DataType], decimal: str
) -> list[pa.ChunkedArray]:
    """Parses regular rows on several threads. Raises ArrowInvalid unless all fit `types`."""
    schema = {str(position): type for position, type in enumerate(types)}
    columns: list[pa.ChunkedArray] = pyarrow.csv.read_csv(
        pa.scalar(text).as_buffer(),  # A copy that Arrow's threads can free without the GIL.
        pyarrow.csv.ReadOptions(block_size=_BYTES_A_THREAD, column_names=list(schema)),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            quote_char=quoted and '"',
            newlines_in_values=quoted and '"' in text,
        ),
        pyarrow.csv.ConvertOptions(column_types=schema, null_values=[], decimal_point=decimal),
    ).columns
    return columns


def split_records(text: str, delimiter: str, quoted: bool, first_line: int) -> list[Record]:
    """The records that are not blank. Exact and slow: for a file's top, odd blocks and errors."""
    if delimiter == SPACE:
        lines = enumerate(text.split("\n"), first_line)
        return [Record(number, words) for number, line in lines if (words := WORD.findall(line))]
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quotechar='"' if quoted else None)
    records, line = [], first_line
    for cells in reader:
        while cells and not cells[-1].strip(BLANKS):
            cells.pop()
        if cells:
            records.append(Record(line, cells))
        line = first_line + reader.line_num
    return records
