"""Ids of every kind as int64, without the loss of a bit."""

import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from struct import Struct
from struct import error as PackingError
from typing import Any
from uuid import UUID

import numpy as np
import xxhash
from numpy.typing import NDArray

from embank.errors import InvalidRequest
from embank.inputs.arrays import as_array

_SIGN_BIT = 2**63
_BOOLS = {bool, np.bool_}

STRING_TYPES = str, bytes, UUID  # A UUID stands for its usual text.


@dataclass(frozen=True, eq=False)
class Hashed:
    """Integers that `hash_id` has made of strings, to write to a table of string ids or exclude."""

    ids: Any


def hash_id(text: str) -> int:
    """The id of a string: the XXH64 of its UTF-8 bytes with seed 0, as a signed 64-bit integer."""
    return _signed(xxhash.xxh64_intdigest(text.encode()))


def as_ids(ids: Any, what: str = "ids") -> NDArray[np.int64]:
    """int64 [n], contiguous, from a list, an array or a tensor of integers or strings.

    Unsigned ids keep their bit pattern. Floats are refused, as they may have lost bits already.
    """
    return ids_and_strings(ids, what)[0]


def ids_and_strings(ids: Any, what: str) -> tuple[NDArray[np.int64], NDArray[np.bool_] | None]:
    """`as_ids`, and which of the ids stand for strings; None if they came as plain integers."""
    if isinstance(ids, list | tuple | range):
        return _from_objects(ids, what)
    if isinstance(ids, Hashed):
        hashes = as_ids(ids.ids, what)
        return hashes, np.ones(len(hashes), bool)
    given = as_array(ids, what)
    if given.ndim != 1:
        found = f"shape {list(given.shape)}" if given.ndim else f"a {type(ids).__name__}"
        raise InvalidRequest(f"{what} must be a list or an array with one axis, not {found}")
    if given.dtype.kind in "iu" or not given.size:
        return np.ascontiguousarray(given, np.int64), None
    if given.dtype.kind in "OSTU":
        return _from_objects(given.tolist(), what)
    raise InvalidRequest(f"{what} must be integers or strings, not {given.dtype}")


class StringIds:
    """Turns the hashes that a search returns back into your strings. A server never sees those."""

    def __init__(self, strings: Iterable[str | bytes | UUID] = ()) -> None:
        self._strings: dict[int, str | bytes | UUID] = {}
        self.add(strings)

    def add(self, strings: Iterable[str | bytes | UUID]) -> None:
        if isinstance(strings, STRING_TYPES):
            raise InvalidRequest(f"strings must be a list, such as [{strings!r}]")
        for each in strings:
            if not isinstance(each, STRING_TYPES):
                raise InvalidRequest(f"strings must be strings, not {type(each).__name__}")
            self._strings[as_id(each, "strings")] = each

    def of(self, ids: Any) -> list[Any]:
        """The string of each id, or None if it was never added. Lists of ids give lists."""
        if len(ids) and np.ndim(ids[0]):
            return [self.of(each) for each in ids]
        return [self._strings.get(id) for id in as_ids(ids).tolist()]


def ids_of_one_kind(ids: Any, what: str = "ids") -> tuple[NDArray[np.int64], bool]:
    """For a write: `as_ids`, and whether they stand for strings. No table has both kinds."""
    numbers, strings = ids_and_strings(ids, what)
    if strings is None or strings.all():
        return numbers, strings is not None
    if strings.any():
        raise InvalidRequest(
            f"{what} mix strings (first at position {strings.argmax()}) and integers (first at "
            f"position {strings.argmin()}); a table has one kind of ids"
        )
    return numbers, False


def as_id(value: Any, what: str) -> int:
    if isinstance(value, STRING_TYPES):
        try:
            text = str(value) if isinstance(value, UUID) else value
            return _signed(xxhash.xxh64_intdigest(text.encode() if isinstance(text, str) else text))
        except UnicodeEncodeError:
            raise InvalidRequest(f"{what}: {value!r} cannot be written in UTF-8") from None
    try:
        number = None if isinstance(value, bool | np.bool_) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        kind = type(value).__name__
        raise InvalidRequest(f"{what} must be integers or strings, not {kind} ({value!r:.40})")
    if not -_SIGN_BIT <= number < 2 * _SIGN_BIT:
        raise InvalidRequest(f"{what}: {number} does not fit in 64 bits")
    return _signed(number)


def pack_integers(ids: Sequence[Any]) -> NDArray[np.int64] | None:
    """Read-only ids, if all are signed or all are unsigned 64-bit integers.

    Left to itself, NumPy makes float64 of [2**63, 5]; told to make int64, it cuts 1.5 to 1.
    """
    for code in "qQ":
        with suppress(PackingError, TypeError, DeprecationWarning):  # NumPy 1 warns of its bools.
            packed = np.frombuffer(Struct(f"{len(ids)}{code}").pack(*ids), np.int64)
            # struct takes a bool too, which can only have become 0 or 1.
            [small] = (packed.view(np.uint64) < 2).nonzero()
            suspects = ids if len(small) > len(ids) // 4 else map(ids.__getitem__, small.tolist())
            return packed if _BOOLS.isdisjoint(map(type, suspects)) else None
    return None


def _from_objects(ids: Any, what: str) -> tuple[NDArray[np.int64], NDArray[np.bool_] | None]:
    if (packed := pack_integers(ids)) is not None:
        return packed.copy(), None  # Writable.
    strings = np.array([isinstance(each, STRING_TYPES) for each in ids], bool)
    return np.array([as_id(each, what) for each in ids], np.int64), strings


def _signed(number: int) -> int:
    return number - 2 * _SIGN_BIT if number >= _SIGN_BIT else number
