"""Finds the erasures whose rows may still be on the disk, and when those are due to go."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from embank_server.store.erasure.erased import Erased
from embank_server.store.errors import Damaged
from embank_server.store.layout import TABLE_FILE_NAME
from embank_server.store.log.clocks import USUAL_SKEW_S
from embank_server.store.log.commits import Manifest
from embank_server.store.log.history import DAY_S, Retention, read_history
from embank_server.store.names import matching
from embank_server.store.reader import State, Store
from embank_server.store.upkeep.needs import Needs

# Shares of the retention's days, counted from an erasure. Sweeps wait, so that one rewrite of a
# base serves many erasures. Old versions go before the end, since pruning runs only now and then.
_SWEEP_AFTER, _FORGET_AFTER = 1 / 7, 6 / 7


class GlobStatus(NamedTuple):
    glob: str
    erased: int
    lifted: int
    lost: int  # Ids that a lost list had.
    waiting: int  # Ids whose rows a kept version may hold.
    since: float | None  # When the first of those was erased.
    in_newest: bool  # Whether the newest version is one of those.


def sweep_due_at(since: float, keep: Retention, now: float) -> float:
    """An erasure from the future was made by a wrong clock, which must not put it off."""
    return now if since > now + USUAL_SKEW_S else since + keep.days * DAY_S * _SWEEP_AFTER


def forget_due_at(since: float, keep: Retention) -> float:
    return since + keep.days * DAY_S * _FORGET_AFTER


def waiting_since(state: State) -> float | None:
    """When the first erasure was made whose rows the version's files and commits may hold."""
    times = (
        erased.first_time_after(_swept(state.manifest, glob)) for glob, erased in _by_glob(state)
    )
    return min((each for each in times if each is not None), default=None)


def first_waiting(state: State) -> int | None:
    """The version of the first erasure whose rows the version's files and commits may hold."""
    firsts = (erased.first_after(_swept(state.manifest, glob)) for glob, erased in _by_glob(state))
    return min((each for each in firsts if each is not None), default=None)


def _by_glob(state: State) -> Iterator[tuple[str, Erased]]:
    lists = defaultdict(list)
    for each in state.erasures:
        lists[each.glob].append(each)
    for glob in sorted(lists):
        yield glob, state.erased_by(lists[glob])


def _swept(manifest: Manifest, glob: str) -> int:
    """No row is left of the glob's erasures up to this version.

    An upsert that one table needs can also hold rows of another, even of one that is dropped.
    """
    files = (manifest.tables[name].swept for name in matching(manifest.tables, glob))
    return min([manifest.covers, *files])


def status(store: Store) -> tuple[list[GlobStatus], int]:
    """Each glob's erasures, and the number of files that belong to no kept version.

    Those are left by writers that were killed, are being written or belong to a damaged version,
    and may hold any row.
    """
    newest = store.state(store.head())
    history, needs, manifests = read_history(store.backend), Needs(), {}
    unreadable = 0
    for version in history.versions(newest.version):
        try:
            needs.add(state := store.state_at(store.header(version)))
            manifests[state.manifest.version] = state.manifest
        except Damaged:
            unreadable += 1
    found = []
    for glob, erased in _by_glob(newest):
        swept = min(_swept(manifest, glob) for manifest in manifests.values())
        listed, lost = erased.listed(), [each for each in erased.lists if each.is_lost]
        lifted = listed.lifted
        waiting = int((listed.versions > swept).sum())
        waiting += sum(each.ids for each in lost if each.version > swept)
        found.append(
            GlobStatus(
                glob,
                erased=int((lifted == 0).sum()),
                lifted=int(lifted.sum()),
                lost=sum(each.ids for each in lost),
                waiting=waiting,
                since=erased.first_time_after(swept),
                in_newest=erased.first_time_after(_swept(newest.manifest, glob)) is not None,
            )
        )
    backend, used = store.backend, {file.name for file in needs.files}
    table_files = {*backend.names(store.layout.tables, TABLE_FILE_NAME)} - used
    commits = {each for each in backend.listed_versions() if each < history.oldest} - needs.commits
    return found, len(table_files) + len(commits) + unreadable + backend.count_drafts()
