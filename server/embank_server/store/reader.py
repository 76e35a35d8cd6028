"""Reading a store, which takes no lock and writes nothing, so a read-only mount will do."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np

from embank.names.aliases import Aliases, other_names, resolve
from embank_server.store.backends.backend import Backend
from embank_server.store.backends.opening import open_backend
from embank_server.store.erasure import spares
from embank_server.store.erasure.erased import Erased, IdList, Int64s, read_list
from embank_server.store.errors import (
    Damaged,
    DamagedList,
    InvalidInput,
    IsAlias,
    LostList,
    TableNotFound,
    VersionPruned,
    VersionTaken,
)
from embank_server.store.files import MISMATCH, checksum, parsing, read_record
from embank_server.store.layout import Layout, Place, StorePath
from embank_server.store.log.changes import Change, last_wins, merge, no_change
from embank_server.store.log.commits import (
    EMPTY,
    ErasureList,
    Header,
    Manifest,
    Offsets,
    StoredFile,
    TableEntry,
    Upsert,
    UpsertHeader,
)
from embank_server.store.log.encoding import from_payload, from_record
from embank_server.store.log.history import read_history
from embank_server.store.log.lineage import Lineage
from embank_server.store.log.offsets import joined
from embank_server.store.names import matches
from embank_server.store.tables.bases import Base, read_base, read_patch
from embank_server.store.tables.contents import Contents
from embank_server.store.tables.mappings import FileWatch
from embank_server.store.tables.partitions import split_change, split_ids
from embank_server.store.tables.sources import RowSource
from embank_server.store.tables.ticks import with_ticks

logger = logging.getLogger(__name__)


class Store:
    """Reads the versions of one store.

    Holds no open files, and may be shared between threads. All that it returns is checked.
    """

    def __init__(self, path: StorePath | Backend[Any], watch: FileWatch | None = None) -> None:
        """`watch` is told of every base that is mapped."""
        self.backend = path if isinstance(path, Backend) else open_backend(path)
        self.layout: Layout[Any] = self.backend.layout
        self.path: Place = self.layout.root
        self.id = self.backend.read_identity().id
        self.lineage = Lineage(self.backend, self.id)
        self._watch = watch
        self._damaged: set[int] = set()
        # The last manifest that an upsert led to, with its seal. Most upserts lead to the same.
        self._manifest = b"", EMPTY
        # Likewise the last erasure, by its seal, and all the lists that it leaves the store with.
        self._erasures: tuple[bytes, Sequence[ErasureList]] = b"", ()
        self._offsets: tuple[bytes, Offsets] = b"", {}
        self._id_lists: dict[ErasureList, IdList] = {}

    def head(self) -> int:
        """The newest version; 0 in an empty store."""
        return self.backend.newest_version()

    def header(self, version: int) -> Header:
        """A commit, without the cost of reading its rows."""
        if version == 0:
            return EMPTY
        with self._open_commit(version) as (header, _):
            return header

    def commit(self, version: int) -> Manifest | Upsert:
        try:
            commit = self._read_commit(version)
        except Damaged:
            self._damaged.add(version)
            raise
        self._damaged.discard(version)
        return commit

    def _read_commit(self, version: int) -> Manifest | Upsert:
        with self._open_commit(version) as (header, file):
            if isinstance(header, Manifest):
                return header
            payload = file.read()
        path = self.layout.commit(version)
        if checksum(payload) != header.payload_checksum:
            raise Damaged(path, MISMATCH)
        with parsing(path):
            changes = from_payload(header.sizes, payload)
        rest = header.erasure, header.expired, header.boot, header.uptime_s
        return Upsert(version, header.time, header.metadata, changes, path, *rest)

    def state(self, version: int) -> "State":
        """The tables as they were at `version`, less all that has been erased since."""
        head = self.head()
        if not min(1, head) <= version <= head:
            raise InvalidInput(f"there is no version {version}; the store's newest is {head}")
        if version == head:
            return self.state_at(self.header(version))
        self.check_kept(version)
        return replace(self.state_at(self.header(version)), later=self.newest_erasures(head))

    def newest_erasures(self, head: int) -> Sequence[ErasureList]:
        return self.newest_sound(head).erasures

    def newest_sound(self, head: int) -> "State":
        """Looks past damaged commits, as a rollback has to. The state has their erasures too."""
        with suppress(Damaged, VersionPruned):
            return self.state_at(self.header(head))
        sound = State(self, 0, EMPTY)
        for version in reversed(self.backend.listed_versions()):
            with suppress(Damaged, VersionPruned):
                sound = self.state_at(self.header(version))
                break
        if sound.version < head and self.backend.read_identity().format == 2:
            logger.warning(
                "the commits after version %d are damaged, and release 0.2 kept no spare of an "
                "erasure; repeat any that were made since",
                sound.version,
            )
        later = spares.read(self.backend, self.id, range(sound.version + 1, head + 1))
        return replace(sound, later=spares.overlay(sound.erasures, later))

    def refresh_spares(self, head: int) -> None:
        """For the holder of the maintenance lock. A full disk must not make pruning fail."""
        with suppress(OSError):
            spares.refresh(self.backend, self.id, head, self.state_at(self.header(head)).erasures)

    def id_list(self, entry: ErasureList, among: Sequence[ErasureList]) -> IdList:
        """Kept in memory for as long as it is `among` those in use."""
        if entry.inline:
            return IdList._make(np.array(entry.inline, np.int64))
        if entry.is_lost:
            raise LostList(self.path, f"a list of {entry.ids:,} ids erased with {entry.glob!r}")
        if (listed := self._id_lists.get(entry)) is None:
            listed, known = self._read_any_copy(entry), self._id_lists
            kept = {each: known[each] for each in among if each.files and each in known}
            self._id_lists = kept | {entry: listed}
        return listed

    def _read_any_copy(self, entry: ErasureList) -> IdList:
        for file in entry.files[:-1]:
            try:
                return self.read_copy(entry, file)
            except Damaged as error:
                logger.warning("%s; reading its spare copy meanwhile", error)
        return self.read_copy(entry, entry.files[-1])

    def read_copy(self, entry: ErasureList, file: StoredFile) -> IdList:
        try:
            return read_list(self.backend.map_original(file), entry)
        except Damaged as error:
            raise DamagedList(error.path, error.problem, entry.glob) from None

    def state_at(self, header: Header) -> "State":
        """The state as it was then, with no later erasure applied."""
        if isinstance(header, Manifest):
            return State(self, header.version, header)
        seal, (known, manifest) = self.backend.seal(header.manifest_version), self._manifest
        if (seal, header.manifest_version) != (known, manifest.version):
            with self.needed_by(header.version):
                named = self.header(header.manifest_version)
            if not isinstance(named, Manifest):
                raise Damaged(self.layout.commit(header.version), "names no manifest")
            _, manifest = self._manifest = seal, named
        return State(self, header.version, manifest, self._erasures_at(header, manifest))

    def _erasures_at(self, header: UpsertHeader, manifest: Manifest) -> Sequence[ErasureList]:
        """Nothing if they are the manifest's."""
        if not (version := header.erasures_version):
            return ()
        seal, (known, erasures) = self.backend.seal(version), self._erasures
        if seal != known or not seal:
            with self.needed_by(header.version):
                named = header if version == header.version else self.header(version)
            if not named.erasure or named.manifest_version != manifest.version:
                raise Damaged(self.layout.commit(header.version), "names no erasure")
            _, erasures = self._erasures = seal, spares.overlay(manifest.erasures, named.erasures)
        return erasures

    def offsets(self, header: Header) -> Offsets:
        """Where every source stood at that version."""
        return joined(self.state_at(header).manifest.offsets or {}, self.moved_offsets(header))

    def moved_offsets(self, header: Header) -> Offsets:
        """Those that have moved since the version's manifest."""
        if (version := header.offsets_version) in (0, header.version):
            return (header.offsets or {}) if version else {}
        seal, (known, offsets) = self.backend.seal(version), self._offsets
        if seal != known or not seal:
            with self.needed_by(header.version):
                _, offsets = self._offsets = seal, self.header(version).offsets or {}
        return offsets

    def open_base(self, entry: TableEntry, partition: int = 0) -> Base:
        """Maps the base, and checks all of it without the GIL and without a copy."""
        file = self.backend.map_file(entry.partitions[partition].base, self._watch)
        return read_base(file, entry, partition)

    def check_needs(self, manifest: Manifest, version: int) -> None:
        """For the writer of `version`: raises Damaged if it would rest on a commit that is missing,
        or that this process has found damaged."""
        needed = range(min(manifest.covers + 1, manifest.version), version)
        for damaged in sorted(each for each in self._damaged.copy() if each in needed):
            self.commit(damaged)
        if (listed := self.backend.versions_if_due(version - 1)) is None:
            return
        if (newest := max(listed, default=0)) >= version:  # The mark was left before a gap.
            self.backend.mark(newest)
            raise VersionTaken
        if missing := set(needed) - listed:
            raise Damaged(self.layout.commit(min(missing)), "is missing")

    def check_kept(self, version: int) -> None:
        if not read_history(self.backend).keeps(version):
            raise VersionPruned(version)

    @contextmanager
    def needed_by(self, version: int) -> Iterator[None]:
        """A file that `version` needs may be gone only if the version itself has been pruned."""
        try:
            yield
        except Damaged:
            self.check_kept(version)
            raise
        except VersionPruned as error:
            self.check_kept(version)
            raise Damaged(self.layout.commit(error.version), "is missing") from None

    @contextmanager
    def _open_commit(self, version: int) -> Iterator[tuple[Header, BinaryIO]]:
        path = self.layout.commit(version)
        try:
            file = self.backend.open(path)
        except FileNotFoundError:
            self.check_kept(version)
            raise Damaged(path, "is missing") from None
        with file:
            record = read_record(file, path)
            with parsing(path):
                if record["store"] != self.id:
                    raise Damaged(path, f"is not from the store that {self.layout.identity} named")
                if record["version"] != version:
                    raise Damaged(path, f"holds version {record['version']}")
                header = from_record(record)
            yield header, file


@dataclass(frozen=True)
class State:
    """One version: the newest manifest at or before it, and the upserts on top."""

    store: Store
    version: int
    manifest: Manifest
    later: Sequence[ErasureList] = ()  # All erasures, if there are later ones than the manifest's.

    @property
    def erasures(self) -> Sequence[ErasureList]:
        return self.later or self.manifest.erasures

    @property
    def files(self) -> list[StoredFile]:
        return self.manifest.files + [file for each in self.erasures for file in each.files]

    def erased(self, name: str) -> Erased:
        """What is erased from a table of this name, whether or not there is one."""
        return self.erased_by([each for each in self.erasures if matches(name, each.glob)])

    def erased_by(self, lists: Sequence[ErasureList]) -> Erased:
        return Erased(lists, self.id_list)

    def id_list(self, entry: ErasureList) -> IdList:
        with self.store.needed_by(self.version):
            return self.store.id_list(entry, self.erasures)

    @property
    def tables(self) -> Mapping[str, TableEntry]:
        return self.manifest.tables

    @property
    def aliases(self) -> Aliases:
        return self.manifest.aliases or {}

    def resolve(self, name: str) -> str:
        """For a read: the name of the table that `name` is, or is an alias of."""
        real = self.table(resolve(self.aliases, name)).name
        self.check_hidden_as(name, real, self.version)
        return real

    def check_hidden_as(self, name: str, real: str, after: int, other_way: str = "") -> None:
        """Raises if table `real`, read as `name`, would show ids that were erased from that name
        `after` a version."""
        erased = self.erased_by([e for e in self.erased(name).lists if not matches(real, e.glob)])
        ids = (listed := erased.listed()).ids[listed.versions > after]
        if len(ids) and (count := (erased.bans(ids) & ~self.erased(real).bans(ids)).sum()):
            raise InvalidInput(
                f"ids that are erased from {name!r} and not from {real!r}: {count:,}; an alias "
                f"would show them again; first erase them from that table too{other_way}"
            )

    def safe_aliases(self, aliases: Aliases, tables: Collection[str], after: int) -> Aliases:
        """Those of an earlier version's that pass `check_hidden_as` for its tables."""
        safe = {}
        for alias, target in aliases.items():
            with suppress(InvalidInput, Damaged):
                for name, real in other_names({alias: target}, tables).items():
                    self.check_hidden_as(name, real, after)
                safe[alias] = target
        return safe

    def check_no_alias(self, name: str) -> None:
        if resolve(self.aliases, name) != name:
            raise IsAlias(name)

    def table(self, name: str) -> TableEntry:
        """By its real name."""
        if name not in self.tables:
            self.check_no_alias(name)
            raise TableNotFound(name, self.version)
        return self.tables[name]

    def patch(self, name: str, partition: int = 0, ticked: bool = False) -> Change:
        """What is to be applied to a base, after `erased_in_bases` and before `upserts`.

        If `ticked`, its rows are as `with_ticks` gives them.
        """
        entry = self.table(name)
        own, change = entry.partitions[partition], no_change(entry.stride)
        change = with_ticks(change, 0) if ticked else change
        with self.store.needed_by(self.version):
            if own.patch:
                place = self.store.layout.tables / own.patch.name
                change, ticks = read_patch(self.store.backend.map_file(own.patch), entry.stride)
                Upsert(entry.covers, entry.updated_at, [], {name: change}, place).change_to(entry)
                change = with_ticks(change, ticks) if ticked else change
                change = self.erased(name).hide_in(change, own.patch_swept)
            if own.only_zeroed and not entry.keyed and len(ids := self.erased(name).listed().ids):
                base = self.store.open_base(entry, partition)
                held = base.removal(ids).deleted
                zeroed = base.removal(held[~base.rows[base.find(held)].any(axis=1)])
                change = change.deleting(np.isin(change.ids, ids) & ~change.rows.any(axis=1))
                change = last_wins([zeroed, change])
        return change

    def erased_in_bases(self, name: str) -> list[Int64s]:
        """For each partition, the ascending ids whose rows its base may hold and must not show."""
        entry, erased, none = self.table(name), self.erased(name), np.empty(0, np.int64)
        after = {
            swept: split_ids(erased.after(swept), len(entry.partitions), entry.keyed)
            for swept in {each.base_swept for each in entry.partitions}
        }
        return [after[each.base_swept].get(at, none) for at, each in enumerate(entry.partitions)]

    def upserts(self, names: Collection[str]) -> Iterator[Upsert]:
        """Exactly the changes to these tables that their files do not cover, in order.

        Each commit is read once, and its rows only if some of them are wanted.
        """
        covers = {name: self.table(name).covers for name in names}
        erased = {name: self.erased(name) for name in names}
        with self.store.needed_by(self.version):
            for version in range(min(covers.values(), default=self.version) + 1, self.version + 1):
                header = self.store.header(version)
                touched = () if isinstance(header, Manifest) else header.sizes
                if wanted := [name for name in touched if covers.get(name, version) < version]:
                    commit = self.store.commit(version)
                    assert isinstance(commit, Upsert)
                    changes = {
                        each.name: erased[each.name].hide_in(commit.change_to(each), version)
                        for each in map(self.table, wanted)
                    }
                    yield replace(commit, changes=changes)

    def read_table(self, name: str) -> RowSource:
        """Every row, with the upserts applied."""
        return self.contents(name).source()

    def contents(self, name: str) -> Contents:
        entry = self.table(name)
        upserted = merge(upsert.changes for upsert in self.upserts([name]))
        count, none = len(entry.partitions), no_change(entry.stride)
        changes = split_change(upserted.pop(name, none), count, entry.keyed)
        partitions = []
        for number, erased in enumerate(self.erased_in_bases(name)):
            with self.store.needed_by(self.version):
                base = self.store.open_base(entry, number)
            in_order = [base.removal(erased), self.patch(name, number), changes.pop(number, none)]
            partitions.append((base, last_wins(in_order)))
        return Contents(entry, partitions)
