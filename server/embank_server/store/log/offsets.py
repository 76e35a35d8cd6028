"""How far each stream of events has been written, so that a replay writes nothing twice.

A manifest has the offsets of all sources. An upsert with a source has those that have moved since
the manifest, and later upserts name that commit. So two commits tell them all.
"""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from embank_server.store.errors import InvalidInput
from embank_server.store.log.commits import Offsets
from embank_server.store.names import check_name

MAX_SOURCES = 4096  # Of each caller.


class Source(NamedTuple):
    caller: str  # Empty for a writer without a name.
    name: str
    offset: int


def checked_source(given: Any, caller: str) -> Source:
    """`given` is a caller's (name, offset)."""
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise InvalidInput(f"source must be a pair of (name, offset), not {given!r:.60}")
    name, offset = given
    check_name(name, "source")
    is_integer = hasattr(offset, "__index__") and not isinstance(offset, bool)
    if not (is_integer and 0 <= operator.index(offset) < 2**64):
        raise InvalidInput(f"source {name!r}: an offset is from 0 to 2**64 - 1, not {offset!r:.40}")
    return Source(caller, name, operator.index(offset))


def joined(older: Offsets, newer: Offsets) -> dict[str, dict[str, int]]:
    callers = older.keys() | newer.keys()
    return {each: {**older.get(each, {}), **newer.get(each, {})} for each in callers}


class Progress:
    """The offsets of one version, as the upserts of the next commit move them on."""

    def __init__(self, at_manifest: Offsets, since: Offsets) -> None:
        self._at_manifest = at_manifest
        self.since = joined(since, {})

    def advance(self, source: Source) -> bool:
        """False if the offset is not newer than the source's last."""
        earlier: Mapping[str, int] = self._at_manifest.get(source.caller, {})
        own = self.since.get(source.caller, {})
        last = own.get(source.name, earlier.get(source.name))
        if last is None and len(earlier.keys() | own.keys()) >= MAX_SOURCES:
            raise InvalidInput(
                f"source {source.name!r} is new, and this caller has {MAX_SOURCES:,} already; use "
                "one of their names, which `sources()` lists"
            )
        if is_newer := last is None or source.offset > last:
            self.since.setdefault(source.caller, own)[source.name] = source.offset
        return is_newer
