"""Reading a store. It takes no lock and writes nothing, so a read-only mount will do."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import BinaryIO

from embank_server.store.bases import Base, apply_change, read_base, read_patch
from embank_server.store.census import Census
from embank_server.store.changes import Change, last_wins, merge, no_change
from embank_server.store.commits import (
    EMPTY,
    Header,
    Manifest,
    TableEntry,
    Upsert,
    from_payload,
    from_record,
)
from embank_server.store.errors import (
    Damaged,
    InvalidInput,
    TableNotFound,
    VersionPruned,
    VersionTaken,
)
from embank_server.store.files import MISMATCH, checksum, parsing, read_record
from embank_server.store.history import read_history
from embank_server.store.layout import Layout, StorePath
from embank_server.store.lineage import Lineage
from embank_server.store.mappings import FileWatch, MappedFile
from embank_server.store.sources import RowSource


class Store:
    """Holds no open files, and may be shared between threads. All that it returns is checked."""

    def __init__(self, path: StorePath, watch: FileWatch | None = None) -> None:
        """`watch` is told of every base that is mapped."""
        self.layout = Layout(path)
        self.path = self.layout.root
        self.id = self.layout.read_identity().id
        self.lineage = Lineage(self.layout, self.id)
        self.census = Census(self.layout)
        self._watch = watch
        self._damaged: set[int] = set()
        # The last manifest that an upsert led to, with its seal. Most upserts lead to the same.
        self._manifest = b"", EMPTY

    def head(self) -> int:
        """The newest version; 0 in an empty store."""
        return self.layout.newest_version()

    def has(self, version: int) -> bool:
        return self.layout.commit(version).exists()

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
        return Upsert(version, header.time, header.metadata, changes, path)

    def state(self, version: int) -> "State":
        """The tables as they were at `version`."""
        head = self.head()
        if not min(1, head) <= version <= head:
            raise InvalidInput(f"there is no version {version}; the store's newest is {head}")
        if version < head:
            self.check_kept(version)
        return self.state_at(self.header(version))

    def state_at(self, header: Header) -> "State":
        """`state`, for a caller that has read the version's header already."""
        if isinstance(header, Manifest):
            return State(self, header.version, header)
        seal, (known, manifest) = self.layout.seal(header.manifest_version), self._manifest
        if (seal, header.manifest_version) != (known, manifest.version):
            with self.needed_by(header.version):
                named = self.header(header.manifest_version)
            if not isinstance(named, Manifest):
                raise Damaged(self.layout.commit(header.version), "names no manifest")
            _, manifest = self._manifest = seal, named
        return State(self, header.version, manifest)

    def open_base(self, entry: TableEntry) -> Base:
        """Maps the base, and checks all of it without the GIL and without a copy."""
        map_file = self._watch.map if self._watch else MappedFile
        return read_base(map_file(self.layout.tables, entry.base), entry)

    def check_needs(self, manifest: Manifest, version: int) -> None:
        """For the writer of `version`: raises Damaged if it would rest on a commit that is missing,
        or that this process has found damaged."""
        needed = range(min(manifest.covers + 1, manifest.version), version)
        for damaged in sorted(each for each in self._damaged.copy() if each in needed):
            self.commit(damaged)
        if (listed := self.census.take_if_due(version - 1)) is None:
            return
        if (newest := max(listed, default=0)) >= version:  # The mark was left before a gap.
            self.layout.mark(newest)
            raise VersionTaken
        if missing := set(needed) - listed:
            raise Damaged(self.layout.commit(min(missing)), "is missing")

    def check_kept(self, version: int) -> None:
        if not read_history(self.layout).keeps(version):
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
            file = path.open("rb")
        except FileNotFoundError:
            self.check_kept(version)
            raise Damaged(path, "is missing") from None
        with file:
            record = read_record(file)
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

    @property
    def tables(self) -> Mapping[str, TableEntry]:
        return self.manifest.tables

    def table(self, name: str) -> TableEntry:
        if name not in self.tables:
            raise TableNotFound(name, self.version)
        return self.tables[name]

    def patch(self, name: str) -> Change:
        """What is to be applied to the table's base, before its `upserts`."""
        entry = self.table(name)
        if not entry.patch:
            return no_change(entry.stride)
        folder = self.store.layout.tables
        with self.store.needed_by(self.version):
            patch = {name: read_patch(folder, entry.patch, entry.stride)}
        as_upsert = Upsert(entry.covers, entry.updated_at, [], patch, folder / entry.patch.name)
        return as_upsert.change_to(entry)

    def upserts(self, names: Collection[str]) -> Iterator[Upsert]:
        """Exactly the changes to these tables that their files do not cover, in order.

        Each commit is read once, and its rows only if some of them are wanted.
        """
        covers = {name: self.table(name).covers for name in names}
        with self.store.needed_by(self.version):
            for version in range(min(covers.values(), default=self.version) + 1, self.version + 1):
                header = self.store.header(version)
                touched = () if isinstance(header, Manifest) else header.sizes
                if wanted := [name for name in touched if covers.get(name, version) < version]:
                    commit = self.store.commit(version)
                    assert isinstance(commit, Upsert)
                    changes = {name: commit.change_to(self.tables[name]) for name in wanted}
                    yield replace(commit, changes=changes)

    def read_table(self, name: str) -> RowSource:
        """Every row, with the upserts applied."""
        entry = self.table(name)
        upserted = merge(upsert.changes for upsert in self.upserts([name]))
        change = last_wins([self.patch(name), *upserted.values()])
        with self.store.needed_by(self.version):
            return apply_change(entry, self.store.open_base(entry), change)
