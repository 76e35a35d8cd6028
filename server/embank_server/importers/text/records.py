"""Splits delimited text into cells with Arrow's parser, whether its rows are regular or not."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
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
        _buffer(text),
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
    records, line = [], first_line
    for cells in _ragged_rows(text, delimiter, quoted):
        start, line = line, line + 1 + "".join(cells).count("\n")
        while cells and not cells[-1].strip(BLANKS):
            cells.pop()
        if cells:
            records.append(Record(start, cells))
    return records


def _ragged_rows(text: str, delimiter: str, quoted: bool) -> list[list[str]]:
    """Arrow reads one width at a time. It hands back each row of another with its number and
    width, and those of each width are then read together."""
    others: dict[int, dict[int, str]] = defaultdict(dict)

    def set_aside(row: Any) -> str:
        others[row.actual_columns][row.number - 1] = row.text
        return "skip"

    def read(text: str, width: int, other_width: Any = None) -> list[list[str]]:
        schema, data = dict.fromkeys(map(str, range(width)), pa.string()), _buffer(text)
        table = pyarrow.csv.read_csv(
            data,
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=data.size + 1, column_names=list(schema)
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char=quoted and '"',
                newlines_in_values=quoted,
                ignore_empty_lines=False,
                invalid_row_handler=other_width,
            ),
            pyarrow.csv.ConvertOptions(column_types=schema),
        )
        rows: list[list[str]] = np.column_stack(
            [each.to_numpy() for each in table.columns]
        ).tolist()
        return rows

    usual = text.count(delimiter, 0, text.find("\n")) + 1
    if usual * text.count("\n") > len(text):  # Blank lines would be padded to that width.
        usual = 1
    # The blank line keeps Arrow from taking a first U+FEFF for a byte order mark.
    regular = read(f"\n{text}", usual, set_aside)
    odd: dict[int, list[str]] = {}
    for width, texts in others.items():
        odd.update(zip(texts, read("\n".join(["", *texts.values()]), width)[1:], strict=True))
    rest = iter(regular)
    return [odd.get(number) or next(rest) for number in range(len(odd) + len(regular))][1:]


def _buffer(text: str) -> pa.Buffer:
    """A copy in Arrow's memory, so that its threads never need the GIL to free it."""
    return pa.scalar(text).as_buffer()
