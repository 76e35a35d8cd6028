"""A second copy of each glob's lists, outside the log, so that damaged commits lose no erasure.

A spare is written after its commit, and is read only by those who must get past damage.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from embank_server.store.backends.backend import Backend
from embank_server.store.errors import Damaged, StoreError
from embank_server.store.files import checksum, encode_record, parsing, read_record
from embank_server.store.log.commits import ErasureList
from embank_server.store.log.encoding import lists_from, lists_to

_NAME = re.compile(r"[0-9]{16}-[0-9a-f]{32}")  # The version that wrote the lists, and their glob.


def overlay(older: Sequence[ErasureList], newer: Sequence[ErasureList]) -> tuple[ErasureList, ...]:
    """The lists of a glob that `newer` has take the place of those in `older`."""
    globs = {each.glob for each in newer}
    return (*(each for each in older if each.glob not in globs), *newer)


def write(backend: Backend[Any], store_id: str, lists: Sequence[ErasureList]) -> None:
    """`lists` are all of one glob."""
    record = {"store": store_id, "version": _version(lists), "erasures": lists_to(lists)}
    backend.replace(backend.layout.erasures / _name(lists), encode_record(record))


def read(backend: Backend[Any], store_id: str, versions: range) -> tuple[ErasureList, ...]:
    """The newest lists of the globs that these versions changed."""
    names = sorted(backend.names(backend.layout.erasures, _NAME))
    newest = {name[17:]: name for name in names if int(name[:16]) in versions}
    found: list[ErasureList] = []
    for place in (backend.layout.erasures / name for name in newest.values()):
        try:
            with backend.open(place) as file, parsing(place):
                record = read_record(file, place)
                found += lists_from(record) if record["store"] == store_id else ()
        except Damaged:
            raise StoreError(
                f"the store is damaged: neither the erasure of version {int(place.name[:16])} nor "
                "its spare can be read; put the commit back with `embank-server repair STORE "
                f"--from BACKUP`, or give that erasure up by deleting {place}, and then repeat it"
            ) from None
    return tuple(found)


def refresh(
    backend: Backend[Any], store_id: str, version: int, erasures: Sequence[ErasureList]
) -> None:
    """Leaves one spare for each glob of that version, and those that later versions have made."""
    by_glob = defaultdict(list)
    for each in erasures:
        by_glob[each.glob].append(each)
    wanted = {_name(lists): lists for lists in by_glob.values()}
    names = {*backend.names(backend.layout.erasures, _NAME)}
    for name in wanted.keys() - names:
        write(backend, store_id, wanted[name])
    if outdated := [name for name in names - wanted.keys() if int(name[:16]) <= version]:
        backend.change_marks(backend.layout.erasures, [], outdated)


def _version(lists: Sequence[ErasureList]) -> int:
    return max(each.written for each in lists)


def _name(lists: Sequence[ErasureList]) -> str:
    return f"{_version(lists):016}-{checksum(lists[0].glob.encode())}"
