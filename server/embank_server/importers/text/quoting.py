"""Tells whether the quotes in a TSV file enclose cells or are part of them.

pandas, R and spreadsheets quote cells as in CSV. gensim and the TensorBoard projector write tokens
as they are, and reading those as CSV would strip quotes from ids and merge rows.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from embank_server.importers.columnar.arrow_values import is_value, is_vector
from embank_server.store.errors import InvalidInput

ADVICE = "pass --quoting csv if quotes enclose cells, or --quoting none if they are part of them"

_QUOTED_CELL = re.compile(r'"(?<![^\t\n]")((?:[^"]++|"")*+)"(?![^\t\n])')
_NEEDS_QUOTES = re.compile(r'["\t\n]')
_QUOTED_BY_SOME = re.compile(r"[,;]|^\s|\s$|^$")  # Excel and Spark quote more than they must.
_MARK = re.compile("\0")  # Stands for a quoted cell.
_FILLED_LINE = re.compile(r"\S.*", re.ASCII)


def is_unquoted(head: str) -> bool:
    """Whether the top of a TSV file has quotes where no CSV writer would put them."""
    if '"' not in head:
        return False
    widths = Counter(line.count("\t") + 1 for line in head.split("\n", 100)[:100] if "\t" in line)
    width = max(widths, key=widths.__getitem__, default=1)
    cells = _QUOTED_CELL.findall(head)
    return '"' in _QUOTED_CELL.sub("", head) or any(spans_rows(each, "\t", width) for each in cells)


def spans_rows(cell: str, delimiter: str, width: int) -> bool:
    """Whether a cell is really whole rows, from one stray quote to the next."""
    lines = cell.count("\n")
    if not lines or is_vector(cell):
        return False
    values = sum(map(is_value, cell.replace("\n", delimiter).split(delimiter)[1:-1]))
    full_width = cell.count(delimiter) == lines * (width - 1)
    return values >= lines * (1 if full_width else max(2, width // 2))


def tsv_is_quoted(
    blocks: Iterable[tuple[Path, int, str]],
    is_rows: Callable[[str], bool],
    id_position: int | None,
) -> bool:
    """Reads `blocks`, each with its file and first line, until one of them settles it.

    `is_rows` tells a quoted cell that is really several rows. `id_position` is the column of string
    ids, the only one in which it matters whether quotes that nothing called for are kept.
    """
    needed, needless, unclear = False, None, None
    for number, (path, line, text) in enumerate(blocks):
        if '"' not in text:
            continue
        cells = _QUOTED_CELL.findall(text)
        masked = _QUOTED_CELL.sub("\0", text)
        if '"' in masked or any(map(is_rows, cells)):
            return False
        rows = _FILLED_LINE.findall(masked)
        places = [
            (row, each.count("\t", 0, mark.start()))
            for row, each in enumerate(masked.split("\n"))
            for mark in _MARK.finditer(each)
        ]
        if not number and len(rows) in Counter(position for _, position in places).values():
            return True  # A writer that quotes every string.
        for cell, (row, position) in zip(cells, places, strict=False):
            place = f"{path}, line {line + row}"
            line += cell.count("\n")
            if _NEEDS_QUOTES.search(cell):
                needed = True
            elif position == id_position and _QUOTED_BY_SOME.search(cell):
                unclear = unclear or place
            elif position == id_position:
                needless = needless or place
    if doubt := needless if needed else (not needless and unclear):
        raise InvalidInput(f"{doubt} has quotes that may or may not be part of its id; {ADVICE}")
    return not needless
