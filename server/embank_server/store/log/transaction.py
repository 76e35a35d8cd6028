"""The one way to add a version: read the head, and create the next commit if it is still absent.

The commit lock only saves writers from doing their work twice. Without it, one of two writers finds
its version taken and builds its commit again. The back end's `Attempt` keeps pruning from deleting
what a commit rests on.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from numpy.typing import NDArray

from embank.names.aliases import Aliases
from embank_server.store.backends.backend import Attempt
from embank_server.store.erasure import spares
from embank_server.store.errors import (
    Damaged,
    DraftRemoved,
    VersionPruned,
    VersionTaken,
)
from embank_server.store.expiry.timeline import with_first_ticks
from embank_server.store.files import checksum, encode_record, forever, naming_full_disk
from embank_server.store.log import clocks
from embank_server.store.log.changes import Change
from embank_server.store.log.commits import (
    Action,
    Erasure,
    ErasureList,
    Header,
    Manifest,
    Metadata,
    Offsets,
    TableEntry,
    UpsertHeader,
)
from embank_server.store.log.encoding import to_payload, to_record
from embank_server.store.log.history import read_history
from embank_server.store.log.offsets import Progress
from embank_server.store.reader import State, Store

T = TypeVar("T")

_MOST_RECENT_GLOBS = (
    32  # That an erasure lists. Past that it writes a manifest, which has them all.
)


def transact(
    store: Store, build: Callable[["Transaction"], T], wait: Callable[[], bool] = forever
) -> T:
    """Calls `build` until its commit stands, and returns what it returns.

    Other writers wait meanwhile, so slow work belongs before this. `wait` is as in `locked`.
    """
    with naming_full_disk(store.path), store.backend.commit_lock(wait):
        while True:
            with suppress(DraftRemoved), store.backend.attempt() as attempt:
                return Transaction(store, attempt).run(build)


class Transaction:
    """One attempt to add a version. Makes at most one commit, which is to be `version`."""

    version: int
    time: float

    def __init__(self, store: Store, attempt: Attempt) -> None:
        self._store = store
        self._attempt = attempt

    def run(self, build: Callable[["Transaction"], T]) -> T:
        while True:
            self.version = self._store.lineage.checked_head() + 1
            self.time = time.time()
            self._head: Header | None = None
            try:
                with suppress(VersionTaken):
                    return build(self)
            except (Damaged, VersionPruned):  # No fault, if others have since pruned our head.
                oldest = read_history(self._store.backend).oldest
                if not self.version <= oldest <= self._store.head():
                    raise

    @property
    def head(self) -> Header:
        """Read only when asked for, so that a rollback can follow a commit that is damaged."""
        self._head = self._head or self._store.header(self.version - 1)
        return self._head

    @property
    def state(self) -> State:
        return self._store.state_at(self.head)

    def progress(self) -> Progress:
        return Progress(self.state.manifest.offsets or {}, self._store.moved_offsets(self.head))

    def commit_upsert(
        self,
        changes: Mapping[str, Change],
        metadata: list[Metadata],
        dropped: int = 0,
        offsets: Offsets | None = None,
        expired: bool = False,
    ) -> UpsertHeader:
        """`offsets` are all that have moved since the manifest, if this commit moves any."""
        sizes, payload = to_payload(changes)
        header = UpsertHeader(
            version=self.version,
            time=self.time,
            metadata=metadata,
            manifest_version=self.head.manifest_version,
            backlog_bytes=self.head.backlog_bytes + sum(part.nbytes for part in payload),
            sizes=sizes,
            payload_checksum=checksum(*payload),
            dropped=dropped,
            erasures_version=self.head.erasures_version,
            offsets_version=self.version if offsets else self.head.offsets_version,
            offsets=offsets,
            expired=expired,
        )
        self._write(header, payload, self.state.manifest, changes)
        return header

    def commit_erasure(
        self,
        erasure: Erasure,
        lists: Sequence[ErasureList],
        hidden_bytes: int,
        metadata: Metadata,
        draft: Path | None,
    ) -> None:
        """Makes `lists` those of the erasure's glob. Moves in those that are in `draft`."""
        manifest = (state := self.state).manifest
        erasures = spares.overlay(state.erasures, lists)
        recent = {each.glob for each in erasures if each.written > manifest.version}
        backlog_bytes = self.head.backlog_bytes + hidden_bytes
        if draft:
            self._attempt.move_in(draft, [file.name for each in lists for file in each.files])
        if len(recent) > _MOST_RECENT_GLOBS:
            self.commit_manifest(
                "erase",
                [],
                state.tables,
                backlog_bytes=backlog_bytes,
                metadata=metadata,
                erasures=erasures,
                erasure=erasure,
            )
            return
        header = UpsertHeader(
            version=self.version,
            time=self.time,
            metadata=[metadata] if metadata else [],
            manifest_version=manifest.version,
            backlog_bytes=backlog_bytes,
            sizes={},
            payload_checksum=checksum(),
            erasures_version=self.version,
            offsets_version=self.head.offsets_version,
            erasures=tuple(each for each in erasures if each.glob in recent),
            erasure=erasure,
        )
        self._write(header, [], manifest, [])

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
        erasures: Sequence[ErasureList] | None = None,
        erasure: Erasure | None = None,
        offsets: Offsets | None = None,
        aliases: Aliases | None = None,
        dropped: int = 0,
    ) -> int:
        """Moves in those of the changed tables' files that are in `draft`. Returns the version.

        The store's erasures, offsets and aliases carry over, unless they are given.
        """
        if offsets is None:
            offsets = self._store.offsets(self.head)
        if aliases is None:
            aliases = self.state.aliases
        if erasures is None:
            erasures = self._store.newest_erasures(self.version - 1)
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
            erasures=tuple(erasures),
            erasure=erasure,
            offsets=offsets,
            aliases=dict(sorted(aliases.items())),
            dropped=dropped,
        )
        written = tables.keys() & manifest.changed
        if draft:
            files = [file for name in written for file in tables[name].files]
            self._attempt.move_in(draft, [file.name for file in files])
        # Only now, since an upload can take long.
        manifest = replace(manifest, tables=with_first_ticks(self._store.backend, tables, written))
        self._write(manifest, [], manifest, written)
        return self.version

    def _write(
        self, header: Header, payload: list[NDArray[Any]], manifest: Manifest, names: Iterable[str]
    ) -> None:
        """Refuses a commit that no server could load. `names` are the tables that it writes."""
        store, backend = self._store, self._store.backend
        identity = backend.read_identity()
        header = replace(header, boot=clocks.boot_id(), uptime_s=clocks.uptime_s())
        record = encode_record({"store": store.id, **to_record(header)})
        backend.check_table_files(file for name in names for file in manifest.tables[name].files)
        store.check_needs(manifest, self.version)
        if not self._attempt.create(self.version, [record, *payload]):
            raise VersionTaken
        store.lineage.remember(self.version, record)
        backend.move_up(identity)
