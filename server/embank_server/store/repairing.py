"""Putting damaged and missing files back from a backup, in a way that is safe under a server.

A file is checked before it goes in, and gets its name by a rename, so no mapped file is written to.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from embank_server.store.drafts import draft_folder
from embank_server.store.errors import Damaged, InvalidInput, VersionPruned
from embank_server.store.files import Record, locked, read_record, replace_durably, sync_name
from embank_server.store.history import read_retention
from embank_server.store.layout import COMMIT_NAME, Identity, Layout, StorePath
from embank_server.store.mappings import MappedFile
from embank_server.store.reader import Store
from embank_server.store.table_files import copy_table_file
from embank_server.store.verification import Verified, verify


def repair(path: StorePath, backup: Store) -> tuple[list[Path], Verified]:
    """Returns the files that were put back, and the state that the store is left in."""
    mended = []
    try:
        store = Store(path)
    except Damaged as damage:
        _mend_identity(Layout(path), backup)
        store = Store(path)
        mended.append(damage.path)
    if store.id != backup.id:
        raise _not_a_copy(store.layout, backup)
    with locked(store.layout.maintenance_lock), draft_folder(store.layout) as draft:
        while True:  # A manifest that is back can name more files.
            verified = verify(store)
            found = [d.path for d in verified.damage if d.path not in mended]
            if not (more := list(_mend(store, backup, found, verified, draft))):
                return mended, verified
            mended += more


def _mend(
    store: Store, backup: Store, paths: list[Path], verified: Verified, draft: Path
) -> Iterator[Path]:
    """Yields those that the backup has whole."""
    table_files = {file.name: file for file in verified.table_files}
    commits_agree = any(COMMIT_NAME.fullmatch(path.name) for path in paths) and _agree(
        store.layout, backup.layout
    )
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        with suppress(Damaged, VersionPruned, FileNotFoundError):
            if path.name in table_files:
                mapped = MappedFile(backup.layout.tables, table_files[path.name])
                copy_table_file(mapped, draft).rename(path)
                sync_name(path)
            elif path == store.layout.retention:
                read_retention(backup.layout)
                replace_durably(store.path, path, backup.layout.retention.read_bytes())
            elif commits_agree:
                backup.commit(version := int(path.stem))
                replace_durably(store.path, path, backup.layout.commit(version).read_bytes())
            else:
                raise InvalidInput(
                    f"{backup.path} and {store.path} took different commits after one was copied "
                    "from the other, so they cannot be mixed; see `embank-server restore`"
                )
            yield path


def _agree(ours: Layout, theirs: Layout) -> bool:
    """Whether the newest commit that both have whole is the same, as all before it then are."""
    for version in sorted({*ours.listed_versions()} & {*theirs.listed_versions()}, reverse=True):
        with suppress(Damaged):
            return _record(ours, version) == _record(theirs, version)
    return True


def _record(layout: Layout, version: int) -> Record:
    with layout.commit(version).open("rb") as file:
        return read_record(file)


def _mend_identity(layout: Layout, backup: Store) -> None:
    for version in reversed(layout.listed_versions()):
        with suppress(Damaged):
            record = _record(layout, version)
            if record["store"] == backup.id:
                layout.replace_identity(Identity(record["format"], backup.id))
                return
    raise _not_a_copy(layout, backup)


def _not_a_copy(layout: Layout, backup: Store) -> InvalidInput:
    return InvalidInput(
        f"{backup.path} is not a copy of {layout.root}; `embank-server restore` takes tables from "
        "any store"
    )
