"""Converts Arrow arrays of text or numbers to ids and to rows of values."""

import re
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embank import hash_id
from embank.inputs.arrays import EXACT_IN_FP32
from embank_server.importers.options import IdKind
from embank_server.importers.source import Array, BadValue

_NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf|infinity))"

_INTEGER = re.compile(r"[-+]?[0-9]+")
_WITH_EITHER_MARK = re.compile(_NUMBER.replace(r"\.", "[.,]"), re.ASCII)
_VECTOR = re.compile(
    rf"[\[({{]+\s*(?:np\.float|{_NUMBER}(?![a-zA-Z])).*"
    rf"|(?>{_NUMBER})(?:(?:,(?>{_NUMBER}))+|(?:,\s+(?>{_NUMBER}))+|(?:\s+(?>{_NUMBER}))+)",
    re.ASCII | re.DOTALL,
)
# Padding, backslash-escaped quotes and quotes that are probably the writer's and not the id's.
_DOUBTFUL_ID = r'^\s|\s$|.\\.*"$'
_DOUBTFUL_QUOTES = r'^".+"$'
_SHOWN_CHARACTERS = 40


def is_number(text: str) -> bool:
    """Whether the text is a number, with a decimal point or a decimal comma."""
    return bool(_WITH_EITHER_MARK.fullmatch(text))


def is_vector(text: str) -> bool:
    return bool(_VECTOR.fullmatch(text))


def is_value(text: str) -> bool:
    return is_number(text) or is_vector(text)


def text_id_kind(cells: Sequence[str]) -> IdKind:
    """Ids that are mostly numbers count as integers, so that an odd one is an error and does not
    turn them all into strings."""
    numbers = sum(is_number(cell.strip()) for cell in cells)
    return "integer" if 2 * numbers >= len(cells) else "string"


def text_keys(
    cells: pa.Array, kind: IdKind, stated: bool, own_quotes: bool = False
) -> NDArray[np.int64]:
    """`stated` says that the user chose `kind`, which settles ids that could be read two ways.
    `own_quotes` says that any quotes around an id are known to be part of it."""
    if kind == "integer":
        return _parse_integers(pc.ascii_trim_whitespace(cells), stated)
    doubtful = _DOUBTFUL_ID if own_quotes else f"{_DOUBTFUL_ID}|{_DOUBTFUL_QUOTES}"
    if not stated and (index := first_true(pc.match_substring_regex(cells, doubtful))) >= 0:
        raise BadValue(
            index,
            f"has the id {quoted(cells, index)}, whose spaces or quotes may not be part of it; "
            "remove them, or pass --ids string to keep them",
        )
    if (index := first_true(pc.equal(pc.binary_length(cells), 0))) >= 0:
        raise BadValue(index, "has no id")
    return np.fromiter(map(hash_id, cells.to_pylist()), np.int64, len(cells))


def _parse_integers(cells: pa.Array, leading_zeros: bool) -> NDArray[np.int64]:
    pattern = r"^-?[0-9]+$" if leading_zeros else r"^(0|-?[1-9][0-9]*)$"
    if (index := first_true(pc.invert(pc.match_substring_regex(cells, pattern)))) >= 0:
        raise BadValue(index, _not_an_integer(cells, index))
    negative = pc.starts_with(cells, "-")
    try:
        signed = pc.if_else(negative, cells, "0").cast(pa.int64()).to_numpy()
        unsigned = pc.if_else(negative, "0", cells).cast(pa.uint64()).to_numpy()
    except pa.ArrowInvalid:
        fits = [len(c) < 100 and -(2**63) <= int(c) < 2**64 for c in cells.to_pylist()]
        index = fits.index(False)
        problem = f"has the id {quoted(cells, index)}, beyond 64 bits; pass --ids string to hash it"
        raise BadValue(index, problem) from None
    keys: NDArray[np.int64] = signed | unsigned.view(np.int64)
    return keys


def _not_an_integer(cells: pa.Array, index: int) -> str:
    text, has = cells[index].as_py(), f"has the id {quoted(cells, index)}"
    if not text:
        return "has no id"
    if re.fullmatch(r"-?[0-9]+", text):
        return f"{has}, with a leading zero; pass --ids string or --ids integer"
    if is_number(text):
        return (
            f"{has}, which is not a plain integer and may have lost digits; save the ids as "
            "integers, or pass --ids string, or --ids none if the table has no ids"
        )
    return f"{has}, which is not an integer; if all the ids are strings, pass --ids string"


def parse_numbers(cells: pa.Array, dim: int, decimal: str) -> Array:
    """Trimmed cells, row after row, to fp32 [n, dim]."""
    spelled = cells
    if decimal == ",":  # A point is then no part of a number: it could group thousands.
        spelled = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    try:
        values: Array = spelled.cast(pa.float32()).to_numpy()
    except pa.ArrowInvalid:
        index = first_true(pc.invert(pc.match_substring_regex(spelled, f"^{_NUMBER}$")))
        raise BadValue(index // dim, _not_a_number(cells, index, decimal)) from None
    for index in np.flatnonzero(abs(values) >= EXACT_IN_FP32).tolist():
        text = cells[index].as_py()
        if _INTEGER.fullmatch(text) and Decimal(text) != float(values[index]):
            problem = f"has the integer {text[:_SHOWN_CHARACTERS]}, which fp32 would change"
            raise BadValue(index // dim, f"{problem}; if it is a value, write it as a float")
    return values.reshape(-1, dim)


def _not_a_number(cells: pa.Array, index: int, decimal: str) -> str:
    text = cells[index].as_py()
    if not text:
        return "has an empty cell among its values"
    if text == "...":
        return "has a vector that was shortened with '...' as it was printed; save it as a list"
    problem = f"has the value {quoted(cells, index)}, which is not a number"
    if is_number(text):
        return f"{problem} with the decimal mark {decimal!r}; --decimal chooses the mark"
    return problem


def split_vectors(cells: pa.Array) -> pa.Array:
    """Trimmed cells such as `[1, 2]`, `[1 2]`, `{1,2}` and `1,2` to lists of texts."""
    if pc.any(pc.starts_with(cells, "[np.")).as_py():  # How NumPy 2 prints list(row).
        cells = pc.replace_substring_regex(cells, r"np\.float\d+\(([^)]*)\)", r"\1")
    inner = pc.replace_substring(pc.ascii_trim(cells, "[({})]"), ",", " ")
    return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(inner))


def check_brackets(cells: pa.Array) -> None:
    lengths = pc.binary_length(cells)
    opens = pc.less(pc.binary_length(pc.ascii_ltrim(cells, "[({")), lengths)
    closes = pc.less(pc.binary_length(pc.ascii_rtrim(cells, "])}")), lengths)
    if (index := first_true(pc.xor(opens, closes))) >= 0:
        raise BadValue(index, "has a vector with an unmatched bracket; is it cut off?")


def list_items(lists: pa.Array, dim: int) -> pa.Array:
    """The items of lists that must each have `dim` of them."""
    lengths = pc.list_value_length(lists).fill_null(0)
    if (index := first_true(pc.not_equal(lengths, dim))) >= 0:
        raise BadValue(index, f"has a vector of {lengths[index]} values, but the others have {dim}")
    return lists.flatten()


def usual_length(lists: pa.Array) -> int:
    """The most common length, so that an error names the odd row even if that comes first."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return max(1, int(np.bincount(lengths[lengths > 0], minlength=1).argmax()))


def first_true(mask: pa.Array) -> int:
    """The index of the first true value, or -1."""
    return int(pc.index(mask, True).as_py())


def quoted(cells: pa.Array, index: int) -> str:
    text = cells[index].as_py()
    return repr(text[:_SHOWN_CHARACTERS]) + ("..." if len(text) > _SHOWN_CHARACTERS else "")
