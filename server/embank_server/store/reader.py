"""Reading a store. It takes no lock and writes nothing, so a read-only mount will do."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import BinaryIO

from embank_server.store.bases import Base, apply_change, read_base, read_patch
from embank_server.store.changes import merge
from embank_server.store.commits import (
    EMPTY,
    Header,
    Manifest,
    TableEntry,
    Upsert,
    from_payload,
    from_record,
)
from embank_server.store.errors import Damaged, InvalidInput, TableNotFound, VersionPruned
from embank_server.store.files import MISMATCH, checksum, parsing, read_record
from embank_server.store.history import read_history
from embank_server.store.layout import Layout, StorePath
from embank_server.store.sources import RowSource


class Store:
    """Holds no open files, and may be shared between threads. All that it returns is checked."""

    def __init__(self, path: StorePath) -> None:
        self.layout = Layout(path)
        self.path = self.layout.root
        self.id = self.layout.read_identity().id
        self._manifest = EMPTY  # The last one that an upsert led to; most upserts lead to the same.

    def head(self) -> int:
        """The newest version, even if its file has been lost; 0 in an empty store.

        The cost does not grow with the number of commits.
        """
        version = self.layout.marked_version()
        while self.has(version + 1):
            version += 1
        return version

    def has(self, version: int) -> bool:
        return self.layout.commit(version).exists()

    def header(self, version: int) -> Header:
        """A commit, without the cost of reading its rows."""
        if version == 0:
            return EMPTY
        with self._open_commit(version) as (header, _):
            return header

    def commit(self, version: int) -> Manifest | Upsert:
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
        manifest = header if isinstance(header, Manifest) else self._manifest
        if manifest.version != header.manifest_version:
            with self.needed_by(header.version):
                named = self.header(header.manifest_version)
            if not isinstance(named, Manifest):
                raise Damaged(self.layout.commit(header.version), "names no manifest")
            manifest = self._manifest = named
        return State(self, header.version, manifest)

    def open_base(self, entry: TableEntry) -> Base:
        """Maps the base, and checks all of it without the GIL and without a copy."""
        return read_base(self.layout.tables, entry)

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

    def upserts(
        self, names: Collection[str] | None = None, only: Iterable[int] | None = None
    ) -> Iterator[Upsert]:
        """Exactly what is to be applied, in order, to the bases of these tables, or of all.

        Each patch comes first, as an upsert of the version that it covers. A caller that knows
        which commits touch these tables can save reading the others by passing them as `only`.
        """
        entries = [self.table(name) for name in (self.tables if names is None else names)]
        with self.store.needed_by(self.version):
            for entry in entries:
                if entry.patch:
                    folder = self.store.layout.tables
                    patch = {entry.name: read_patch(folder, entry.patch, entry.stride)}
                    yield Upsert(
                        entry.covers, entry.updated_at, [], patch, folder / entry.patch.name
                    )
            covers = {entry.name: entry.covers for entry in entries}
            first = min(covers.values(), default=self.version) + 1
            for version in range(first, self.version + 1) if only is None else only:
                if upsert := self._upsert_after(covers, version):
                    yield upsert

    def _upsert_after(self, covers: Mapping[str, int], version: int) -> Upsert | None:
        commit = self.store.commit(version)
        if isinstance(commit, Manifest):
            return None
        changes = {
            name: commit.change_to(self.tables[name])
            for name in commit.changes
            if covers.get(name, version) < version
        }
        return replace(commit, changes=changes) if changes else None

    def read_table(self, name: str) -> RowSource:
        """Every row, with the upserts applied."""
        entry = self.table(name)
        change = merge((upsert.change_to(entry) for upsert in self.upserts([name])), entry.stride)
        with self.store.needed_by(self.version):
            return apply_change(entry, self.store.open_base(entry), change)
