"""Putting damaged and missing files back from a backup, in a way that is safe under a server.

A file is checked before it goes in, and gets its name by a rename, so no mapped file is written to.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from embank_server.store.backends.backend import Backend
from embank_server.store.backends.opening import open_backend
from embank_server.store.errors import Damaged, InvalidInput, VersionPruned
from embank_server.store.files import Record, read_record
from embank_server.store.layout import COMMIT_NAME, Identity, Place, StorePath
from embank_server.store.log.history import read_retention
from embank_server.store.reader import Store
from embank_server.store.tables.files import copy_table_file
from embank_server.store.upkeep.verification import Verified, verify


def repair(path: StorePath, backup: Store) -> tuple[list[Place], Verified]:
    """Returns the files that were put back, and the state that the store is left in."""
    mended = []
    try:
        store = Store(path)
    except Damaged as damage:
        _mend_identity(open_backend(path), backup)
        store = Store(path)
        mended.append(damage.path)
    if store.id != backup.id:
        raise _not_a_copy(store.path, backup)
    with store.backend.maintenance_lock(), store.backend.draft_folder() as draft:
        while True:  # A manifest that is back can name more files.
            verified = verify(store)
            found = [d.path for d in verified.damage if d.path not in mended]
            if not (more := list(_mend(store, backup, found, verified, draft))):
                return mended, verified
            mended += more


def _mend(
    store: Store, backup: Store, paths: list[Place], verified: Verified, draft: Path
) -> Iterator[Place]:
    """Yields those that the backup has whole."""
    table_files = {file.name: file for file in verified.table_files}
    commits_agree = any(COMMIT_NAME.fullmatch(path.name) for path in paths) and _agree(
        store.backend, backup.backend
    )
    for path in paths:
        with suppress(Damaged, VersionPruned, FileNotFoundError):
            if path.name in table_files:
                mapped = backup.backend.map_original(table_files[path.name])
                store.backend.put_table_file(copy_table_file(mapped, draft), path.name)
            elif path == store.layout.retention:
                read_retention(backup.backend)
                store.backend.replace(path, backup.backend.read(backup.layout.retention))
            elif commits_agree:
                backup.commit(version := int(path.name[:16]))
                store.backend.replace(path, backup.backend.read(backup.layout.commit(version)))
            else:
                raise InvalidInput(
                    f"{backup.path} and {store.path} took different commits after one was copied "
                    "from the other, so they cannot be mixed; see `embank-server restore`"
                )
            yield path


def _agree(ours: Backend[Any], theirs: Backend[Any]) -> bool:
    """Whether the newest commit that both have whole is the same, as all before it then are."""
    for version in sorted({*ours.listed_versions()} & {*theirs.listed_versions()}, reverse=True):
        with suppress(Damaged):
            return _record(ours, version) == _record(theirs, version)
    return True


def _record(backend: Backend[Any], version: int) -> Record:
    with backend.open(place := backend.layout.commit(version)) as file:
        return read_record(file, place)


def _mend_identity(backend: Backend[Any], backup: Store) -> None:
    for version in reversed(backend.listed_versions()):
        with suppress(Damaged):
            record = _record(backend, version)
            if record["store"] == backup.id:
                identity = Identity(record["format"], backup.id)
                backend.replace(backend.layout.identity, identity.encode())
                return
    raise _not_a_copy(backend.layout.root, backup)


def _not_a_copy(path: Place, backup: Store) -> InvalidInput:
    return InvalidInput(
        f"{backup.path} is not a copy of {path}; `embank-server restore` takes tables from "
        "any store"
    )
