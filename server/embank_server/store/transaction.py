"""The one way to add a version: take the lock, read the head, write the next commit."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from embank_server.store.changes import Change
from embank_server.store.commits import (
    Action,
    Header,
    Manifest,
    Metadata,
    TableEntry,
    UpsertHeader,
    to_payload,
    to_record,
)
from embank_server.store.errors import StoreError
from embank_server.store.files import (
    checksum,
    encode_record,
    locked,
    naming_full_disk,
    sync_folder,
    write_durably,
)
from embank_server.store.reader import State, Store


@contextmanager
def transaction(store: Store) -> Iterator["Transaction"]:
    """Keeps every other writer waiting, so slow work belongs before it."""
    with naming_full_disk(store.path), locked(store.layout.commit_lock):
        yield Transaction(store)


class Transaction:
    """Makes at most one commit. The head is read only when asked for, so that a rollback can
    follow one that is damaged."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._identity = store.layout.read_identity()
        if self._identity.id != store.id:
            raise StoreError(f"the store at {store.path} was replaced by another; start again")
        self.version = store.head() + 1
        self.time = time.time()

    @cached_property
    def head(self) -> Header:
        return self._store.header(self.version - 1)

    @cached_property
    def state(self) -> State:
        return self._store.state_at(self.head)

    def commit_upsert(
        self, changes: Mapping[str, Change], metadata: list[Metadata]
    ) -> UpsertHeader:
        sizes, payload = to_payload(changes)
        header = UpsertHeader(
            version=self.version,
            time=self.time,
            metadata=metadata,
            manifest_version=self.head.manifest_version,
            backlog_bytes=self.head.backlog_bytes + sum(part.nbytes for part in payload),
            sizes=sizes,
            payload_checksum=checksum(*payload),
        )
        self._write(header, payload)
        return header

    def commit_manifest(
        self,
        action: Action,
        changed: Iterable[str],
        tables: Mapping[str, TableEntry],
        *,
        backlog_bytes: int,
        metadata: Metadata,
        restored: int | None = None,
        draft: Path | None = None,
    ) -> int:
        """Moves in those of the tables' files that are in `draft`, and returns the version."""
        # A table that was up to date still is, and needs none of the commits before this one.
        tables = {
            name: replace(entry, covers=self.version) if entry.covers == self.version - 1 else entry
            for name, entry in sorted(tables.items())
        }
        manifest = Manifest(
            version=self.version,
            time=self.time,
            metadata=metadata,
            action=action,
            changed=sorted(changed),
            restored=restored,
            backlog_bytes=backlog_bytes,
            tables=tables,
        )
        files = [file.name for entry in tables.values() for file in entry.files]
        drafted = [draft / name for name in files if draft and (draft / name).exists()]
        try:
            self._move_in(drafted)
            self._write(manifest, [])
        except OSError:  # A full disk cannot wait for pruning to delete these.
            if not self._store.has(self.version):
                for path in drafted:
                    (self._store.layout.tables / path.name).unlink(missing_ok=True)
            raise
        return self.version

    def _move_in(self, drafted: list[Path]) -> None:
        layout = self._store.layout
        for path in drafted:
            path.rename(layout.tables / path.name)
        sync_folder(layout.tables)

    def _write(self, header: Header, payload: list[NDArray[Any]]) -> None:
        layout = self._store.layout
        manifest = header if isinstance(header, Manifest) else self.state.manifest
        format = max(self._identity.format, manifest.store_format)
        record = encode_record({"store": self._store.id, **to_record(header)}, format)
        write_durably(layout.commit(self.version), layout.next_file, record, *payload)
        with suppress(OSError):  # The commit stands, and readers look past an old mark.
            layout.mark(self.version)
            if format > self._identity.format:
                layout.write_identity(self._identity._replace(format=format))
