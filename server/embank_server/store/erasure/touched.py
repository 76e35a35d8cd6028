"""The ids that upserts have written or deleted since a version, for counting an erasure's hits.

What was read is remembered until the next manifest, so a run of erasures reads each commit once.
"""

from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from embank_server.store.erasure.erased import Int64s, locate
from embank_server.store.log.commits import Manifest, Upsert
from embank_server.store.reader import State, Store


class Touches(NamedTuple):
    """One entry for each time that an id of a table was written or deleted, oldest first."""

    ids: Int64s
    versions: Int64s
    is_deleted: NDArray[np.bool_]

    def pick(self, entries: NDArray[np.bool_] | NDArray[np.intp]) -> "Touches":
        return Touches._make(column[entries] for column in self)


_NONE = Touches(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, bool))


class _Seen(NamedTuple):
    after: int
    through: int
    touches: Touches  # Of the versions between those two.


class _Memory(NamedTuple):
    manifest_version: int
    upserted: dict[int, frozenset[str]]  # By version, the tables that it upserts.
    seen: dict[str, _Seen]  # By table.


_memories: WeakKeyDictionary[Store, _Memory] = WeakKeyDictionary()


def last_touches(state: State, after: Mapping[str, int], ids: Int64s) -> dict[str, Touches]:
    """For each table, the last touch of each of the ascending `ids` `after` its version."""
    found = {}
    for name, touches in _touches(state, after).items():
        touches = touches.pick(locate(ids, touches.ids)[0] & (touches.versions > after[name]))
        from_end = np.unique(touches.ids[::-1], return_index=True)[1]
        found[name] = touches.pick(len(touches.ids) - 1 - from_end)
    return found


def _touches(state: State, after: Mapping[str, int]) -> dict[str, Touches]:
    """For the tables that have any. They may begin earlier than was asked."""
    store, memory = state.store, _memories.get(state.store)
    if not memory or memory.manifest_version != state.manifest.version:
        memory = _memories[store] = _Memory(state.manifest.version, {}, {})
    known: dict[str, _Seen] = {}
    for name, version in after.items():
        seen = memory.seen.get(name)
        is_of_use = seen and seen.after <= version <= seen.through <= state.version
        known[name] = seen if seen and is_of_use else _Seen(version, version, _NONE)
    parts = {name: [each.touches] for name, each in known.items()}
    first = min((each.through for each in known.values()), default=state.version) + 1
    for version in range(first, state.version + 1):
        if (names := memory.upserted.get(version)) is None:
            header = store.header(version)
            names = frozenset(() if isinstance(header, Manifest) else header.sizes)
            memory.upserted[version] = names
        if wanted := [name for name in names if name in known and known[name].through < version]:
            commit = store.commit(version)
            assert isinstance(commit, Upsert)
            for name in wanted:
                written, _, deleted = commit.changes[name]
                ids = np.concatenate([written, deleted])
                is_deleted = np.arange(len(ids)) >= len(written)
                parts[name].append(Touches(ids, np.full_like(ids, version), is_deleted))
    for name, own in parts.items():
        if len(own) > 1:
            own[0] = Touches._make(map(np.concatenate, zip(*own, strict=True)))
        memory.seen[name] = _Seen(known[name].after, state.version, own[0])
    return {name: own[0] for name, own in parts.items() if len(own[0].ids)}
