"""Detects a text table's delimiter, header and columns from its first lines, or refuses."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from embank_server.importers.columnar.arrow_values import (
    is_number,
    is_value,
    is_vector,
    text_id_kind,
)
from embank_server.importers.columnar.columns import ID_NAME, Column, Kind
from embank_server.importers.options import ImportOptions
from embank_server.importers.text.quoting import is_unquoted
from embank_server.importers.text.records import BLANKS, SPACE, Record, split_records
from embank_server.importers.text.words import is_phrase, split_token
from embank_server.store.errors import InvalidInput

_DELIMITERS = ("\t", ";", "|", ",", SPACE)  # The earlier wins a tie.
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": SPACE}
_SAMPLE_RECORDS = 100

_LINE = re.compile(r".*\n|.+")
_WHOLE = re.compile(r"[-+]?\d+", re.ASCII)
_WORD2VEC_HEADER = re.compile(r"([0-9]{1,18}) ([0-9]{1,9})")
_MAY_GROUP_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    width: int
    columns: Sequence[Column]  # Without those that are blank throughout.
    named: bool
    skipped_lines: int  # Titles and the header.
    promised_rows: int | None  # By word2vec's first line.
    sample: Sequence[Sequence[str]]  # The trimmed cells of the first rows of full width.


def read_dialect(head: str, options: ImportOptions) -> Dialect:
    if "\0" in head:
        raise InvalidInput(
            f"{options.file} is not plain text; pass --encoding if it is UTF-16, or "
            "--file-type word2vec-binary if it is that"
        )
    delimiter = _delimiter(head, options)
    records = _first_records(head, delimiter, options)
    widths = Counter(len(each.cells) for each in records if any(map(is_value, each.cells)))
    if not widths:
        raise InvalidInput(f"{options.file} has no rows of numbers in its first lines")
    width = max(widths, key=lambda each: (widths[each], each))

    spaced = delimiter == SPACE
    if spaced:
        options.refuse(["quoting"], "text with spaces between its cells")
        records, width = _join_phrases(records, width, head, options)
    promised_rows = _word2vec_rows(records, width, options) if spaced else None
    names, start = _header(records, width, spaced, options) if promised_rows is None else (None, 1)
    filled, width = width, len(names) if names else width
    sample = [
        cells + [""] * (width - len(cells))
        for _, cells in records[start:]
        if filled <= len(cells) <= width
    ]
    if not sample:
        raise InvalidInput(f"{options.file} has a header, but no rows that fit it")
    columns = []
    for position, cells in enumerate(zip(*sample, strict=True)):
        name = str(position + 1) if names is None else names[position]
        if any(cells) or (names and name):
            is_word = position == 0 and promised_rows is not None
            columns.append(Column(position, name, "string" if is_word else _kind(cells, position)))
    skipped_lines = records[start].line - 1
    return Dialect(delimiter, width, columns, bool(names), skipped_lines, promised_rows, sample)


def decimal_mark(cells: Sequence[str], options: ImportOptions) -> str:
    """The decimal mark of a table whose first values are `cells`."""
    commas = [cell for cell in cells if "," in cell]
    if options.decimal or 2 * len(commas) <= sum("," in cell or "." in cell for cell in cells):
        return options.decimal or "."
    if all(_MAY_GROUP_THOUSANDS.fullmatch(cell) for cell in commas):
        raise InvalidInput(
            f"{options.file}: the comma in {commas[0]} may group thousands; "
            "pass --decimal , if it is the decimal mark"
        )
    return ","


def _first_records(head: str, delimiter: str, options: ImportOptions) -> list[Record]:
    quoted = options.quoting != "none"
    if delimiter == "\t" and options.quoting is None:
        quoted = not is_unquoted(head)
    skipped = options.skip_lines or 0
    count = _SAMPLE_RECORDS + 10
    while True:  # A record may have many lines, and the last one here may be incomplete.
        lines = _lines(head, skipped + count)[skipped:]
        records = split_records("".join(lines), delimiter, quoted, skipped + 1)
        if len(records) > _SAMPLE_RECORDS or len(lines) < count:
            break
        count *= 4
    return [
        Record(line, [cell.strip(BLANKS) for cell in cells])
        for line, cells in records[:_SAMPLE_RECORDS]
    ]


def _lines(head: str, count: int) -> list[str]:
    return [line[0] for line in itertools.islice(_LINE.finditer(head), count)]


def _join_phrases(
    records: list[Record], width: int, head: str, options: ImportOptions
) -> tuple[list[Record], int]:
    """The records and their width, with each token of several words, or of none, as one cell."""
    lines = _lines(head, records[-1].line)
    header = options.header is not False and _WORD2VEC_HEADER.fullmatch(" ".join(records[0].cells))
    rows = records[1:] if header else records
    # A row starts with a word unless its token is a space, and ends with its values.
    spaces = {line for line, _ in rows if lines[line - 1][:2].isspace()}
    counts = [
        len(list(itertools.takewhile(is_number, reversed(cells if line in spaces else cells[1:]))))
        for line, cells in rows
    ]
    words = [cells[0] for line, cells in rows if line not in spaces]
    dim = int(header[2]) if header else min(filter(None, counts), default=0)
    if not dim or not (header or text_id_kind(words) == "string"):
        return records, width
    joined = {
        line: split_token(lines[line - 1], dim, exact=False)
        for (line, _), count in zip(rows, counts, strict=True)
        if count >= dim
    }
    # Where every row has several words, these are columns and not phrases.
    plain = header or any(len(cells) == dim + 1 for _, cells in rows)
    if not plain or 2 * sum(map(is_phrase, joined.values())) <= len(joined):
        return records, width
    return [Record(line, joined.get(line, cells)) for line, cells in records], dim + 1


def _delimiter(head: str, options: ImportOptions) -> str:
    if options.delimiter is not None:
        delimiter = _DELIMITER_NAMES.get(options.delimiter, options.delimiter)
        if len(delimiter.encode()) != 1 or delimiter in '"\r\n':
            raise InvalidInput(f"--delimiter is one character, tab or space, not {delimiter!r}")
        return delimiter

    understood = {
        each: sum(
            _value_characters(cells, each) for _, cells in _first_records(head, each, options)
        )
        for each in _DELIMITERS
    }
    if 2 * understood["\t"] > understood[SPACE]:  # White space also splits ids such as Apollo 13.
        del understood[SPACE]
    return max(understood, key=understood.__getitem__)


def _value_characters(cells: Sequence[str], delimiter: str) -> int:
    if len(cells) == 1 and not (cells[0].startswith("[") and cells[0].endswith("]")):
        return 0  # Any line of numbers that was not split would pass for a vector.
    return sum(map(len, filter(is_number if delimiter == SPACE else is_value, cells)))


def _word2vec_rows(records: Sequence[Record], width: int, options: ImportOptions) -> int | None:
    """The row count, if the first line is word2vec's `COUNT DIM`."""
    line, cells = records[0]
    if options.header is False or not _WORD2VEC_HEADER.fullmatch(" ".join(cells)):
        return None
    rows, dim = map(int, cells)
    if width == 2 and len(records) > 1 and not options.header:
        if dim == 1:
            raise _unclear_header(line, options)
        return None
    if dim != width - 1 and len(records) > 1:
        raise InvalidInput(
            f"{options.file}, line {line} announces dim {dim}, but the rows have {width - 1} values"
        )
    return rows


def _header(
    records: Sequence[Record], width: int, spaced: bool, options: ImportOptions
) -> tuple[list[str] | None, int]:
    """The column names, and the index of the first record after the titles and the header."""
    if options.header is False:
        return None, 0
    full = [index for index, each in enumerate(records) if len(each.cells) == width]
    if options.header:
        return records[full[0]].cells, full[0] + 1
    first = next(index for index in full if any(map(is_value, records[index].cells)))
    # Lines with values in between are ragged rows, which are reported when they are read.
    texts = [at for at in range(first) if not any(map(is_value, records[at].cells))]
    names, after = (records[texts[-1]].cells, texts[-1] + 1) if texts else ([], 0)
    if len(names) == width:
        return names, after
    if _numbers_the_columns(records[first:], options):
        return records[first].cells, first + 1
    if len(names) > width and not spaced:  # The last columns are mostly blank.
        return names, after
    if len(names) == width - 1 > 1 and _is_row_label(records[first].cells[0], names):
        return ["", *names], after
    # Above string ids, a line of text may be a row that has lost its values.
    return None, first if len(texts) == first and is_value(records[first].cells[0]) else 0


def _is_row_label(cell: str, names: Sequence[str]) -> bool:
    """Whether the cell is one of R's row names, which have no entry in the header."""
    return not ID_NAME.fullmatch(names[0]) and not is_vector(cell)


def _numbers_the_columns(records: Sequence[Record], options: ImportOptions) -> bool:
    """Whether the first record is a header such as pandas' `,0,1,2`."""
    (line, cells), below = records[0], records[1:]
    numbers = [cell for cell in cells if is_value(cell)]
    start = int("0" not in numbers)
    counting = map(str, range(start, start + len(numbers)))
    if sorted(numbers) != sorted(counting) or not below:
        return False
    for name, cell in zip(cells, below[0].cells, strict=False):
        if not is_value(name) and (not name or ID_NAME.fullmatch(name) or is_value(cell)):
            return True
    fractions = [[is_value(c) and not _WHOLE.fullmatch(c) for c in each.cells] for each in below]
    if start == 0 and len(numbers) == len(cells) and any(each[0] for each in fractions):
        return True
    if start == 0 or any(map(any, fractions)):
        raise _unclear_header(line, options)
    return False


def _unclear_header(line: int, options: ImportOptions) -> InvalidInput:
    return InvalidInput(
        f"{options.file}, line {line} may be a header or a row; pass --header or --no-header"
    )


def _kind(cells: Sequence[str], position: int) -> Kind:
    """The kind of most of the cells, so that a bad one is reported and does not hide its column."""
    filled = [cell for cell in cells if cell]
    if not filled:
        return "other"
    numbers = [cell for cell in filled if is_number(cell)]
    if 2 * len(numbers) < len(filled):
        vectors = sum(map(is_vector, filled))
        return "vector" if 2 * vectors >= len(filled) else "string"
    if position == 0:  # Ids that were saved as floats must not become a dimension.
        whole_cells = sum(float(cell.replace(",", ".")).is_integer() for cell in numbers)
        whole = 2 * whole_cells > len(numbers)
    else:
        whole = all(_WHOLE.fullmatch(cell) for cell in numbers)
    return "integer" if whole else "float"
