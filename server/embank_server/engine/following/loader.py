"""Brings tables from the store into a device's memory."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from embank_server.engine.devices.device import Device
from embank_server.engine.tables.descriptors import Counter
from embank_server.engine.tables.partitions import MappedPartitions, merge_bases
from embank_server.engine.tables.table import Int64s, LoadedTable
from embank_server.errors import quoted
from embank_server.store.errors import Damaged, StoreError
from embank_server.store.log.commits import ErasureList, TableEntry, Upsert
from embank_server.store.names import matches
from embank_server.store.reader import State
from embank_server.store.tables.bases import Base
from embank_server.store.tables.partitions import change_within, share_of

Tables = Mapping[str, LoadedTable]
# Is told of a table that cannot be loaded. If it returns, the other tables go on without that one.
OnFailure = Callable[[str, Exception], None]

LOAD_ERRORS = StoreError, MemoryError, OSError


class Outgrown(MemoryError):
    """Upserts have made a table too large. No other table may wait for it."""


class NewErasures(NamedTuple):
    """Those of a state that came after version `since`."""

    state: State
    since: int
    lists: Sequence[ErasureList]

    @classmethod
    def of(cls, state: State, since: int) -> "NewErasures":
        return cls(state, since, [each for each in state.erasures if each.version > since])

    def ids(self, table: str) -> Int64s | None:
        own = [each for each in self.lists if matches(table, each.glob)]
        return self.state.erased_by(own).after(self.since) if own else None


def _fail(table: str, error: Exception) -> None:
    raise error


class Loader:
    """Selects the tables that this server holds, loads them, and applies upserts to them."""

    def __init__(
        self,
        device: Device,
        globs: Sequence[str],
        max_table_bytes: int | None,
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        """`shard` is the I and the N of --partition."""
        self._shard = shard
        self._device = device
        self._globs = globs
        self.max_bytes = max_table_bytes or device.table_room_bytes

    def selected(self, state: State) -> set[str]:
        globs = self._globs
        return {n for n in state.tables if not globs or any(matches(n, glob) for glob in globs)}

    def unmatched_globs(self, names: Collection[str]) -> list[str]:
        return [glob for glob in self._globs if not any(matches(name, glob) for name in names)]

    def load(
        self, state: State, names: Collection[str], current: Tables, on_failure: OnFailure = _fail
    ) -> dict[str, LoadedTable]:
        """The named tables at the state's version. Leaves `current` as it is, and shares with it
        the bases that have not changed. A damaged commit fails the whole call."""
        tables: dict[str, LoadedTable] = {}

        def leave_out(name: str, error: Exception) -> None:
            tables.pop(name, None)
            on_failure(name, error)

        for name in self._with_room(state, names, current, on_failure):
            try:
                tables[name] = self._patched(state, self._base(state, name, current.get(name)))
            except (Damaged, MemoryError, OSError) as error:
                on_failure(name, error)
        for upsert in state.upserts(list(tables)):
            tables |= self.apply(upsert, tables, leave_out)
        return tables

    def apply(
        self, commit: Upsert | NewErasures, tables: Tables, on_failure: OnFailure = _fail
    ) -> dict[str, LoadedTable]:
        """The tables that change. As they are in `tables`, they take no more changes."""
        changed = {}
        for name in commit.changes if isinstance(commit, Upsert) else list(tables):
            if table := tables.get(name):
                try:
                    if (later := self._after(commit, table)) is not table:
                        changed[name] = later
                except (MemoryError, OSError) as error:
                    on_failure(name, error)
                except Damaged as error:
                    if isinstance(commit, Upsert):
                        raise
                    on_failure(name, error)
        return changed

    def _after(self, commit: Upsert | NewErasures, table: LoadedTable) -> LoadedTable:
        if isinstance(commit, Upsert):
            entry = table.entry
            count = len(entry.partitions)
            change = change_within(commit.change_to(entry), table.share, count, entry.keyed)
            if table.is_partial and not change.size_bytes:
                return table
            return table.changed(change, commit.version, commit.time, self._device)
        ids = commit.ids(table.entry.name)
        return table if ids is None else table.without(ids, self._device)

    def _with_room(
        self, state: State, names: Collection[str], current: Tables, on_failure: OnFailure
    ) -> list[str]:
        """Tables that are being served come first, and then those that have had their size for
        longer, as on a restart."""
        entries = state.tables
        staying = (current.keys() & entries.keys()) - set(names)
        sizes = {name: self._size_bytes(entries[name]) for name in (*staying, *names)}
        taken, fitting = sum(sizes[name] for name in staying), []

        def rank(name: str) -> tuple[bool, int, int, str]:
            sized_at = max(entries[name].generation, entries[name].grown_at)
            return name not in current, sized_at, sizes[name], name

        for name in sorted(names, key=rank):
            size_bytes = sizes[name]
            if taken + size_bytes <= self.max_bytes:
                taken += size_bytes
                fitting.append(name)
                continue
            problem = (
                f"table {quoted(name)} takes {size_bytes:,} bytes, and other tables take {taken:,} "
                f"of the {self.max_bytes:,} that there is room for; serve fewer with --tables or "
                "--partition, or raise --max-table-bytes"
            )
            has_grown = entries[name].grown_at > entries[name].generation
            on_failure(name, Outgrown(problem) if has_grown else MemoryError(problem))
        return fitting

    def _share(self, entry: TableEntry) -> range:
        return share_of(len(entry.partitions), self._shard)

    def _size_bytes(self, entry: TableEntry) -> int:
        return entry.row_bytes * sum(entry.partitions[at].rows for at in self._share(entry))

    def _patched(self, state: State, table: LoadedTable) -> LoadedTable:
        entry, erased = table.entry, state.erased_in_bases(table.entry.name)
        if parts := [erased[number] for number in table.share if len(erased[number])]:
            table = table.without(np.sort(np.concatenate(parts)), self._device)
        for number in table.share:
            if (patch := state.patch(entry.name, number)).size_bytes:
                table = table.changed(patch, entry.covers, entry.updated_at, self._device)
        return table

    def _base(self, state: State, name: str, current: LoadedTable | None) -> LoadedTable:
        entry = state.tables[name]
        share = self._share(entry)
        if current and share and _bases_of(current.entry, current.share) == _bases_of(entry, share):
            region, key_index, mapped = current.base, current.key_index, current.mapped
        else:
            bases, mapped = self._open_bases(state, entry, current), None
            if len(entry.partitions) == 1:
                base = bases[0]
            elif self._device.name == "cpu":
                mapped = MappedPartitions(entry, bases)
                base = Base(np.empty((0, entry.stride), np.uint8), None)
            else:
                base = merge_bases(entry, bases)
            region, key_index = self._device.place(name, base.rows, base.index), base.index
        counters = np.zeros(len(Counter), np.int64) if current is None else current.counters
        rows = sum(entry.partitions[number].rows for number in share)
        return LoadedTable(
            entry, share, region, rows, key_index, mapped, counters, rows, entry.updated_at
        )

    def _open_bases(
        self, state: State, entry: TableEntry, current: LoadedTable | None
    ) -> dict[int, Base]:
        """A compaction leaves most partitions as they are, and those stay mapped."""
        known = {}
        if current is not None and current.mapped is not None:
            before = _bases_of(current.entry, current.share)
            known = dict(zip(before, current.mapped.bases.values(), strict=True))
        share = self._share(entry)
        with state.store.needed_by(state.version):
            return {
                number: known.get(key) or state.store.open_base(entry, number)
                for number, key in zip(share, _bases_of(entry, share), strict=True)
            }


def _bases_of(entry: TableEntry, share: range) -> list[tuple[object, ...]]:
    """Each file, and all that `open_base` has checked it against."""
    table = len(entry.partitions), entry.stride, entry.keyed
    return [(at, entry.partitions[at].base, entry.partitions[at].rows, table) for at in share]
