"""The tables that a rollback can leave as they are, so that their writers go on."""

from collections.abc import Collection
from contextlib import suppress

from embank_server.store.errors import Damaged, VersionPruned
from embank_server.store.log.commits import ChangeSize, Manifest
from embank_server.store.reader import State


def unchanged_tables(past: State, now: State, names: Collection[str]) -> set[str]:
    """Those that hold in `now` what they held in `past`, and have no damage to be mended."""
    if past.store.id != now.store.id or not {*past.erasures} <= {*now.erasures}:
        return set()
    alike = {
        name
        for name in now.tables.keys() & names
        if now.tables[name].generation == past.tables[name].generation
    }
    then = _last_changes(past, alike)
    with suppress(Damaged, VersionPruned):
        same = {name for name, time in _last_changes(now, alike).items() if time == then[name]}
        for version in _uncovered(now, same):  # They would go on resting on these commits.
            now.store.commit(version)
        return {name for name in same if _has_sound_files(now, name)}
    return set()


def written_since(earlier: State, now: State) -> set[str]:
    """The tables that the commits after `earlier` have changed, other than by compacting them."""
    names: set[str] = set()
    with now.store.needed_by(earlier.version):
        for header in map(now.store.header, range(earlier.version + 1, now.version + 1)):
            if not isinstance(header, Manifest):
                names.update(name for name, size in header.sizes.items() if _has_rows(size))
            elif header.action != "compact":
                names.update(header.changed)
    return names


def _last_changes(state: State, names: Collection[str]) -> dict[str, float]:
    """When each table's rows last changed. Unlike a version, that tells diverged copies apart."""
    times = {each.name: each.rows_changed_at or each.updated_at for each in map(state.table, names)}
    with state.store.needed_by(state.version):
        for header in map(state.store.header, _uncovered(state, names)):
            for name, size in () if isinstance(header, Manifest) else header.sizes.items():
                if name in times and state.tables[name].covers < header.version and _has_rows(size):
                    times[name] = header.time
    return times


def _has_rows(size: ChangeSize) -> bool:
    return bool(size.written or size.deleted)


def _uncovered(state: State, names: Collection[str]) -> range:
    covers = min((state.tables[name].covers for name in names), default=state.version)
    return range(covers + 1, state.version + 1)


def _has_sound_files(state: State, name: str) -> bool:
    try:
        for file in state.tables[name].files:
            state.store.backend.map_original(file)
    except Damaged:
        return False
    return True
