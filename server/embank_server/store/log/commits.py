"""The two kinds of commit, manifests and upserts. `encoding.py` has their form on disk.

An erasure is an upsert without rows, so that its cost does not grow with the number of tables.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from embank.names.aliases import Aliases
from embank_kernels.formats import RowFormat
from embank_server.store.errors import Damaged
from embank_server.store.layout import Place
from embank_server.store.log.changes import Change

Action = Literal[
    "create", "import", "drop", "rollback", "restore", "compact", "erase", "lift", "alias", "expire"
]
Metadata = Mapping[str, str]
Offsets = Mapping[str, Mapping[str, int]]  # By caller, and then by source. See `offsets.py`.

MAX_PARTITIONS = 4096

_KEY_BYTES = 24  # An index has three slots of 16 bytes for two keys.


@dataclass(frozen=True)
class StoredFile:
    name: str
    size_bytes: int
    checksum: str


@dataclass(frozen=True)
class Partition:
    """The files that hold some of a table's ids, or all of them. See `partitions.py`."""

    base: StoredFile
    rows: int  # Of the base alone.
    patch: StoredFile | None = None  # Upserts merged into one change, too few to rewrite the base.
    # The erasures up to these versions left no row in the file. Later ones hide its rows.
    base_swept: int = 0
    patch_swept: int = 0
    # A dense table's patch lists its erased ids as deleted. Format 2 only zeroed their rows.
    only_zeroed: bool = False

    @property
    def swept(self) -> int:
        return min(self.base_swept, self.patch_swept) if self.patch else self.base_swept


class Tick(NamedTuple):
    """A moment by which some of a table's rows had been written. See `expiry/timeline.py`."""

    number: int
    wall: float
    boot: str
    uptime_s: float
    stored: float | None  # By the storage's clock, if that is not the host's.


@dataclass(frozen=True)
class TableEntry:
    """One table of a manifest.

    A table is its bases, then their patches, then every upsert after the version it `covers`.
    """

    name: str
    format: RowFormat
    dim: int
    keyed: bool
    generation: int  # The version that last imported it or rolled it back.
    partitions: tuple[Partition, ...]  # One, unless the table is partitioned.
    covers: int
    updated_at: float  # Unix time of the last change up to `covers`.
    string_ids: bool | None = None  # Whether the keys are hashes of strings, if that is known.
    grown_at: int = 0  # The last compaction since `generation` that gave it more rows.
    ticks: tuple[Tick, ...] = ()  # For the rows in its files, if it is keyed.
    expire_after_s: float | None = None
    rows_changed_at: float | None = None  # `updated_at`, but for upserts of no rows.

    @property
    def has_string_ids(self) -> bool | None:
        """None if that is not known, as for a table that was published without a row."""
        return self.string_ids if self.keyed else False

    @cached_property
    def rows(self) -> int:
        """Of the bases alone."""
        return sum(each.rows for each in self.partitions)

    @property
    def base(self) -> StoredFile:
        """Of a table that is not partitioned."""
        [only] = self.partitions
        return only.base

    @property
    def patch(self) -> StoredFile | None:
        """Of a table that is not partitioned."""
        [only] = self.partitions
        return only.patch

    @property
    def swept(self) -> int:
        return min(each.swept for each in self.partitions)

    @property
    def stride(self) -> int:
        return self.format.stride(self.dim)

    @cached_property
    def row_bytes(self) -> int:
        """What a row takes in a base, with its share of the key index."""
        return self.stride + _KEY_BYTES * self.keyed

    @property
    def files(self) -> list[StoredFile]:
        return [file for each in self.partitions for file in (each.base, each.patch) if file]


@dataclass(frozen=True)
class ErasureList:
    """Ids that were erased with one glob. Of two lists that have an id, the later one counts.

    A short list is `inline`, and a long one is in `files`. With neither, it is lost: it was
    damaged, and the user could not give its ids again.
    """

    glob: str
    ids: int
    version: int  # The newest that erased one of them.
    written: int  # The version that wrote this list,
    time: float  # and its time.
    files: tuple[StoredFile, ...] = ()  # Copies of each other.
    inline: tuple[tuple[int, ...], ...] = ()  # The columns of an `IdList`.
    caller: str | None = None  # Who first used the glob.
    string_ids: bool | None = None  # The kind of all ids that the glob had erased by then, if one.
    digest: int | None = None  # Of all ids that the glob had listed by then, for mending.

    @property
    def is_lost(self) -> bool:
        return not (self.files or self.inline)


@dataclass(frozen=True)
class Erasure:
    """What a commit that changed the lists of one glob did."""

    action: Literal["erase", "lift", "mend"]
    glob: str
    ids: int  # That it made a difference to.
    tables: list[str]  # That lost rows,
    rows: int | None = None  # and how many. Format 2 did not count them.


@dataclass(frozen=True)
class Manifest:
    """A commit that lists every table."""

    version: int
    time: float
    metadata: Metadata
    action: Action
    changed: list[str]  # The tables and aliases that the action was about.
    restored: int | None  # The version that a rollback or a restore went back to.
    backlog_bytes: int  # Upserted since the last compaction.
    tables: Mapping[str, TableEntry]
    erasures: Sequence[ErasureList] = ()  # All that were ever made, each glob's oldest first.
    erasure: Erasure | None = None
    offsets: Offsets | None = None
    aliases: Aliases | None = None
    dropped: int = 0  # Rows of erased ids that were left out.
    boot: str = ""  # With `uptime_s`, the writer's second clock. See `clocks.py`.
    uptime_s: float = 0.0

    @property
    def manifest_version(self) -> int:
        return self.version

    @property
    def erasures_version(self) -> int:
        return 0

    @property
    def offsets_version(self) -> int:
        return 0

    @property
    def files(self) -> list[StoredFile]:
        """Those of its tables."""
        return [file for entry in self.tables.values() for file in entry.files]

    @cached_property
    def base_bytes(self) -> int:
        return sum(p.base.size_bytes for entry in self.tables.values() for p in entry.partitions)

    @cached_property
    def expiring(self) -> list[tuple[TableEntry, float]]:
        """The tables whose ids expire, and after how long."""
        return [(each, s) for each in self.tables.values() if (s := each.expire_after_s)]

    @cached_property
    def covers(self) -> int:
        """No table needs an upsert up to this version."""
        return min((entry.covers for entry in self.tables.values()), default=self.version)


EMPTY = Manifest(0, 0.0, {}, "create", [], None, 0, {})


@dataclass(frozen=True)
class Upsert:
    """A commit that changes rows, and lists nothing else."""

    version: int
    time: float
    metadata: list[Metadata]  # Of each of the upserts that shared this commit, without repeats.
    changes: Mapping[str, Change]
    path: Place  # Where it was read from.
    erasure: Erasure | None = None
    expired: bool = False  # This and the rest are as in its header.
    boot: str = ""
    uptime_s: float = 0.0

    def change_to(self, entry: TableEntry) -> Change:
        """Checked against the table, since kernels read its rows by their addresses."""
        change = self.changes[entry.name]
        fits = change.rows.shape[1] == entry.stride
        for ids in () if entry.keyed else (change.ids, change.deleted):
            fits &= not len(ids) or int(ids.view(np.uint64).max()) < entry.rows
        if not fits:
            raise Damaged(self.path, f"has rows or ids that do not fit table {entry.name!r}")
        return change


class ChangeSize(NamedTuple):
    written: int
    deleted: int
    stride: int


@dataclass(frozen=True)
class UpsertHeader:
    """All of an upsert but its ids and rows."""

    version: int
    time: float
    metadata: list[Metadata]
    manifest_version: int  # Of the newest manifest before it.
    backlog_bytes: int
    sizes: Mapping[str, ChangeSize]
    payload_checksum: str
    dropped: int = 0  # Rows of erased ids that were left out.
    erasures_version: int = 0  # Of the newest erasure since the manifest, which may be this one.
    # Only in an erasure: the lists of every glob that has changed since the manifest.
    erasures: Sequence[ErasureList] = ()
    erasure: Erasure | None = None
    offsets_version: int = 0  # Of the newest upsert with a source since the manifest.
    offsets: Offsets | None = None  # Only in such an upsert: all that have moved since then.
    expired: bool = False  # Whether it is upkeep's delete of expired ids.
    boot: str = ""  # With `uptime_s`, the writer's second clock. See `clocks.py`.
    uptime_s: float = 0.0


Header = Manifest | UpsertHeader
