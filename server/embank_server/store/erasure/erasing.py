"""Erasing ids from every table that a glob matches, and letting them be written again."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import embank
from embank.inputs.ids import ids_of_one_kind
from embank.names.aliases import other_names
from embank_server.store.erasure import spares
from embank_server.store.erasure.erased import (
    Erased,
    IdList,
    Int64s,
    digest_of,
    locate,
    newest_wins,
    write_list,
)
from embank_server.store.erasure.hits import InMemory, count_rows
from embank_server.store.errors import Damaged, InvalidInput, StoreError, VersionPruned
from embank_server.store.files import forever
from embank_server.store.id_kinds import check_id_kind, check_miss
from embank_server.store.log.commits import Erasure, ErasureList, Metadata, TableEntry
from embank_server.store.log.transaction import Transaction, transact
from embank_server.store.names import CALLER_KEY, check_glob, check_metadata, matches, matching
from embank_server.store.reader import State, Store

logger = logging.getLogger(__name__)

# For each caller, besides the names of tables. Every table is matched against each glob.
MAX_GLOBS = 4096
INLINE_IDS = 16  # A list of so many stands in the commit, which saves writing a file.


class Asked(NamedTuple):
    """The arguments of `embank_server.erase`, as a caller gave them."""

    glob: str
    ids: Any
    lift: bool = False
    ahead: bool = False
    metadata: Metadata | None = None


def erase(
    store: Store,
    asked: Asked,
    in_memory: InMemory | None = None,
    wait: Callable[[], bool] = forever,
) -> embank.Erasure:
    """`wait` is as in `locked`."""
    glob, notes = asked.glob, check_metadata(asked.metadata)
    ids, strings = _checked(glob, asked.ids)
    if not len(ids):
        raise InvalidInput(f"there are no ids to {'lift' if asked.lift else 'erase'}")
    if asked.lift and asked.ahead:
        raise InvalidInput("--ahead (ahead=True) does not apply to a lift")

    def check(state: State) -> list[TableEntry]:
        tables = _matching(state, glob, ids, strings)
        if not asked.lift:
            _check_aliases(state, glob, ids)
        if not (tables or asked.ahead or asked.lift):
            raise InvalidInput(
                f"no table matches {glob!r}; to erase from tables that are yet to come, or that "
                "only old versions have, pass --ahead (ahead=True in Python)"
            )
        if all(each.glob != glob for each in state.erasures):
            _check_new_glob(state, glob, asked.lift, notes.get(CALLER_KEY))
        return tables

    def change(lists: _Lists) -> tuple[Erasure, int]:
        if lists.state.manifest.version != before.manifest.version:
            check(lists.state)
        banned = (erased := lists.erased()).bans(ids)
        if asked.lift:
            listed = erased.listed()
            listed = listed.pick(locate(listed.ids, ids[banned])[1])
            lists.add(listed._replace(lifted=np.ones_like(listed.ids)))
            return Erasure("lift", glob, len(listed.ids), []), 0
        # An id that is erased already keeps its time, so that a repeat puts off no deadline.
        lists.erase(new := ids[~banned], strings)
        hidden_bytes = sum(count * before.tables[name].stride for name, count in hits.items())
        return Erasure("erase", glob, len(new), sorted(hits), sum(hits.values())), hidden_bytes

    tables = check(before := _newest(store))
    hits = {} if asked.lift else count_rows(before, tables, ids, in_memory)
    for entry in () if hits or asked.lift or asked.ahead else tables:
        if entry.has_string_ids is None and not before.erased(entry.name).bans(ids).all():
            check_miss(before, entry)
    return embank.Erasure(_commit(store, glob, change, notes, wait), sum(hits.values()))


def mend(
    store: Store, glob: str, given: Any, metadata: Metadata | None = None, force: bool = False
) -> tuple[int, int]:
    """Replaces the glob's damaged lists. Returns the version, and the number of ids that are lost.

    A list with a sound copy is written again. The others give way to the `given` ids, if those are
    the ones that they had, or with `force`. If too few are given, they stay as lost, which closes
    the rows that they may have named.
    """
    notes, lost_ids = check_metadata(metadata), 0
    ids, strings = _checked(glob, given)
    if force and not len(ids):
        raise InvalidInput("--force needs the ids that are to replace the lost ones")

    def change(lists: _Lists) -> tuple[Erasure, int]:
        nonlocal lost_ids
        _matching(lists.state, glob, ids, strings)
        found, lists.own = lists.own, []
        for entry in found:
            copies = _sound_copies(store, entry)
            if len(copies) == len(entry.files):
                lists.own.append(entry)
            elif copies:
                lists.own.append(lists.written(copies[0]))
            else:
                lists.own.append(replace(entry, files=(), **lists.stamp))
        lost = [each for each in lists.own if each.is_lost]
        if lists.own == found and not (lost and len(ids)):
            raise InvalidInput(f"no list of ids erased with the glob {glob!r} is damaged")
        # A lift that followed the lost lists stands.
        later = lists.erased(lists.own.index(lost[-1]) if lost else len(lists.own))
        new = np.setdiff1d(ids[~lists.erased().bans(ids)], later.listed().ids)
        if lost and not (force or _are_all(ids, lists, later)):
            count = sum(each.ids for each in lost)
            if len(new) + later.has(ids).sum() >= count:
                raise InvalidInput(
                    f"{count:,} ids are lost, and the given ones are not known to be those, so "
                    "nothing was written; give all that the glob has erased and no others, or pass "
                    "--force if you are sure that none is missing, since its row would come back"
                )
            for entry in lost:  # What is given now need not be given again.
                fewer = max(1, entry.ids - len(new) * entry.ids // count)
                lists.own[lists.own.index(entry)] = replace(entry, ids=fewer)
            lost_ids = count - len(new)
        elif lost:
            lists.own, lists.digest = [each for each in lists.own if not each.is_lost], None
            if not len(new):  # A commit records only the globs of which it writes a list.
                lists.own[-1] = replace(lists.own[-1], digest=None, **lists.stamp)
        lists.erase(new, strings)
        return Erasure("mend", glob, len(new), []), 0

    return _commit(store, glob, change, notes, forever), lost_ids


def _are_all(given: Int64s, lists: "_Lists", later: Erased) -> bool:
    """Whether the sound lists and the `given` ids have all that the glob had before its loss."""
    listed = lists.erased().listed()
    listed = listed.pick((listed.lifted == 0) | later.has(listed.ids))  # Or it may be erased again.
    is_older = listed.versions < min(each.written for each in lists.own if each.is_lost)
    before, since = listed.ids[is_older], listed.ids[~is_older]
    # An id that was erased since may or may not have been in a lost list too.
    guesses = given, np.union1d(given, since), np.setdiff1d(given, since)
    return any(digest_of(np.union1d(before, each)) == lists.digest for each in guesses)


def take_over(store: Store, theirs: State, glob: str, metadata: Metadata) -> None:
    """Erases the ids that another store has erased with the glob, unless they were lifted here
    afterwards."""

    def with_glob(state: State) -> Erased:
        return state.erased_by([each for each in state.erasures if each.glob == glob])

    erased = with_glob(theirs)
    listed, strings = erased.listed(), erased.lists[-1].string_ids

    def unknown_to(ours: Erased) -> Int64s:
        own, is_new = ours.listed(), listed.lifted == 0
        found, places = locate(own.ids, listed.ids)
        is_new[found] &= (own.lifted[places] == 1) & (own.times_ms[places] < listed.times_ms[found])
        return listed.pick(is_new).ids

    def change(lists: _Lists) -> tuple[Erasure, int]:
        lists.erase(new := unknown_to(lists.erased()), strings)
        return Erasure("erase", glob, len(new), []), 0

    if len(unknown_to(with_glob(_newest(store)))):
        _commit(store, glob, change, metadata, forever)


def _sound_copies(store: Store, entry: ErasureList) -> list[IdList]:
    copies = []
    for file in entry.files:
        with suppress(Damaged):
            copies.append(store.read_copy(entry, file))
    return copies


def _checked(glob: str, given: Any) -> tuple[Int64s, bool]:
    check_glob(glob)
    try:
        ids, strings = ids_of_one_kind(given)
    except ValueError as error:
        raise InvalidInput(str(error)) from None
    return np.unique(ids), strings


def _newest(store: Store) -> State:
    while True:
        with suppress(VersionPruned):  # By others, since we read the head.
            return store.state_at(store.header(store.lineage.checked_head(store.backend.recheck_s)))


def _matching(state: State, glob: str, ids: Int64s, strings: bool) -> list[TableEntry]:
    tables = [state.tables[name] for name in matching(state.tables, glob)]
    for entry in tables:
        check_id_kind(state, entry, ids, strings)
    return tables


def _check_aliases(state: State, glob: str, ids: Int64s) -> None:
    """An erasure goes by real names, so its ids must not go on showing under an alias that the
    glob matches. The message leaves out the real name, which may be none of the caller's."""
    state.check_no_alias(glob)
    others = other_names(state.aliases, state.tables)
    for name in matching(others, glob):
        if not (matches(others[name], glob) or state.erased(others[name]).bans(ids).all()):
            raise InvalidInput(
                f"the glob {glob!r} matches {name!r}, which goes through an alias, and not the "
                "table behind it, so nothing was erased; erase the ids from that table first, or "
                "narrow the glob"
            )


def _check_new_glob(state: State, glob: str, lift: bool, caller: str | None) -> None:
    if lift:
        raise InvalidInput(
            f"nothing was erased with the glob {glob!r}; ids are lifted with the very glob that "
            "erased them, which `embank-server erasures` lists"
        )
    own = {each.glob for each in state.erasures if each.caller == caller}
    if glob not in state.tables and len(own - state.tables.keys()) >= MAX_GLOBS:
        raise InvalidInput(
            f"this caller has erasures under {MAX_GLOBS:,} globs; use one of those, or the name of "
            "a table"
        )


class _NeedsDraft(Exception):
    """A list is too long for the commit. Its folder cannot be made under the commit lock."""


class _Lists:
    """The lists of one glob, as a commit changes them."""

    def __init__(
        self, commit: Transaction, glob: str, caller: str | None, draft: Path | None
    ) -> None:
        self.state = commit.state
        self.own = [each for each in self.state.erasures if each.glob == glob]
        self.stamp: dict[str, Any] = {"written": commit.version, "time": commit.time}
        self._commit, self._glob, self._draft = commit, glob, draft
        self._caller = self.own[0].caller if self.own else caller
        self._strings = self.own[-1].string_ids if self.own else None
        # It stands still while a list is lost. None if it has yet to be worked out.
        self.digest = self.own[-1].digest if self.own else 0
        self._drafted: dict[ErasureList, IdList] = {}

    def erased(self, first: int = 0) -> Erased:
        """By its lists from the `first` on."""
        return Erased(self.own[first:], self._read)

    def _read(self, entry: ErasureList) -> IdList:
        return self._drafted.get(entry) or self.state.id_list(entry)

    def erase(self, ids: Int64s, strings: bool | None) -> None:
        if len(ids):
            self._strings = strings if not self.own or self._strings == strings else None
        if not any(each.is_lost for each in self.own):
            known = digest_of(self.erased().listed().ids) if self.digest is None else self.digest
            self.digest = (known + digest_of(ids[~self.erased().has(ids)])) % 2**64
        columns = self._commit.version, int(self._commit.time * 1000), 0
        self.add(IdList(ids, *(np.full_like(ids, value) for value in columns)))

    def add(self, new: IdList) -> None:
        """Each list is over twice the next, so there are few, and an id is seldom rewritten."""
        own = self.own
        if len(new.ids):
            while own and not own[-1].is_lost and own[-1].ids <= 2 * len(new.ids):
                new = newest_wins([self._read(own.pop()), new])
            own.append(self.written(new))

    def written(self, listed: IdList) -> ErasureList:
        count, newest = len(listed.ids), int(listed.versions.max())
        entry = ErasureList(
            self._glob,
            count,
            newest,
            **self.stamp,
            caller=self._caller,
            string_ids=self._strings,
            digest=self.digest,
        )
        if count <= INLINE_IDS:
            return replace(entry, inline=tuple(tuple(column.tolist()) for column in listed))
        if self._draft is None:
            raise _NeedsDraft
        files = tuple(write_list(self._draft, listed) for _ in range(2))
        entry = replace(entry, files=files)
        self._drafted[entry] = listed
        return entry


def _commit(
    store: Store,
    glob: str,
    change: Callable[[_Lists], tuple[Erasure, int]],
    notes: Metadata,
    wait: Callable[[], bool],
) -> int:
    """`change` returns what it has done, and the bytes of the rows that it has hidden."""

    def build(commit: Transaction) -> tuple[int, Sequence[ErasureList]]:
        erasure, hidden_bytes = change(lists := _Lists(commit, glob, notes.get(CALLER_KEY), draft))
        commit.commit_erasure(erasure, lists.own, hidden_bytes, notes, draft)
        return commit.version, lists.own

    with ExitStack() as stack:
        draft: Path | None = None
        try:
            version, lists = transact(store, build, wait)
        except _NeedsDraft:
            draft = stack.enter_context(store.backend.draft_folder(wait))
            version, lists = transact(store, build, wait)
    try:
        spares.write(store.backend, store.id, lists)
    except (StoreError, OSError) as error:  # The commit stands.
        logger.warning("the erasure has no spare copy until the next pruning: %s", error)
    return version
