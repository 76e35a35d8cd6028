"""The tokens of word2vec and GloVe files, which are never quoted and may hold anything."""

import codecs
import re
import statistics
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from embank_server.importers.columnar.arrow_values import is_number, text_keys
from embank_server.importers.options import IdKind, ImportOptions
from embank_server.importers.source import BadValue
from embank_server.importers.text.records import BLANKS, WORD
from embank_server.importers.text.streams import not_text

KEEP_BYTES = "surrogateescape"  # Bytes that are no text stay in a token, for `word_keys` to judge.

_KEPT_BYTE = re.compile("[\udc80-\udcff]")
_DECIMALS = re.compile(r"[.,]([0-9]*)")


def split_token(line: str, cells: int, exact: bool) -> list[str]:
    """The token, whatever spaces it has, and the last `cells` words of the line.

    With `exact`, the token is all that comes before the one space that ends it. Otherwise, and
    where the values are aligned, spaces around it are padding unless it has nothing else.
    """
    words = list(WORD.finditer(line))[-cells:]
    token = line[: max(0, words[0].start() - 1)]
    padded = not exact or "  " in line[words[0].start() : words[-1].end()]
    return [(padded and token.strip(BLANKS)) or token, *(word[0] for word in words)]


def is_phrase(cells: Sequence[str]) -> bool:
    """Whether a token of several words, such as `route 66`, is surely no row with extra values.

    Its numbers must have under half as many decimals as the values usually do.
    """
    token, *values = cells
    numbers = list(filter(is_number, WORD.findall(token)[1:]))
    return not numbers or 2 * max(map(_decimals, numbers)) < statistics.median(
        map(_decimals, values)
    )


def _decimals(number: str) -> int:
    found = _DECIMALS.search(number)
    return (len(found[1]) if found else 0) + 9 * ("e" in number.lower())


def word_keys(
    tokens: Sequence[str], kind: IdKind, options: ImportOptions, own_quotes: bool
) -> NDArray[np.int64]:
    """The ids of tokens. With --encoding utf-8, one that was cut within a character is hashed as
    its remaining bytes."""
    odd = {}
    for index, token in enumerate(tokens):
        if not token.isascii() and _KEPT_BYTE.search(token):
            odd[index] = _cut_token(token, index, options.encoding)
        elif len(token) == 1 and token.isspace():
            odd[index] = token.encode()
    plain = ["?" if index in odd else token for index, token in enumerate(tokens)]
    keys = text_keys(pa.array(plain, pa.string()), kind, options.ids is not None, own_quotes)
    for index, data in odd.items():
        keys.view(np.uint64)[index] = xxhash.xxh64_intdigest(data)
    return keys


def _cut_token(token: str, index: int, encoding: str | None) -> bytes:
    data = token.encode(errors=KEEP_BYTES)
    try:
        codecs.getincrementaldecoder("utf-8")().decode(data)  # Allows an unfinished last character.
    except UnicodeError:
        raise BadValue(index, not_text(encoding)) from None
    if encoding is None:
        raise BadValue(index, f"{not_text(None)}, or utf-8 if tokens were cut within a character")
    return data
