"""Names the string behind an id that a server did not find. The server saw only its hash."""

from collections.abc import Iterator, Mapping
from typing import Any
from uuid import UUID

from embank.errors import EmbankError, NotFound
from embank.inputs.arrays import as_array
from embank.inputs.batches import Batch
from embank.inputs.features import Feature
from embank.inputs.ids import Hashed, as_id


def with_string(error: EmbankError, given: Any) -> EmbankError:
    """`error`, naming the string if its missing id is the hash of one in `given`."""
    if error.reason != "ID_NOT_FOUND":
        return error
    for string in _strings(given):
        if str(as_id(string, "ids")) == error.metadata.get("id"):
            text = str(string, errors="backslashreplace") if isinstance(string, bytes) else string
            message = f"no row for the string id {str(text)!r:.200}: {error}"
            return NotFound(message, error.code, error.reason, error.metadata | {"string": text})
    return error


def _strings(given: Any) -> Iterator[str | bytes]:
    """Those in features, and in every form of input that a lookup takes."""
    match given:
        case None | int():
            pass
        case str() | bytes():
            yield given
        case UUID():
            yield str(given)
        case list() | tuple():
            for each in given:
                yield from _strings(each)
        case Mapping():
            yield from _strings(list(given.values()))
        case Feature():
            yield from _strings(given.fallback_id)
        case Batch() | Hashed():
            yield from _strings(given.ids)
        case _ if callable(getattr(given, "lengths", None)):
            yield from _strings(given.values())
        case _:
            array = as_array(given, "ids")
            # NumPy wraps an object that it does not know, and would hand it back for ever.
            if array.dtype.kind in "OSTU" and array.ndim:
                yield from _strings(array.tolist())
