"""Erasing ids from every table that a glob matches, and letting them be written again."""

from collections.abc import Callable
from typing import Any

import numpy as np

from embank.ids import as_ids
from embank_server.store.erasure.erased import (
    Erased,
    IdList,
    Int64s,
    locate,
    newest_wins,
    write_list,
)
from embank_server.store.errors import InvalidInput
from embank_server.store.files import forever
from embank_server.store.log.commits import ErasureFile, Metadata
from embank_server.store.log.transaction import Transaction, transact
from embank_server.store.names import check_glob, check_metadata, matches
from embank_server.store.reader import Store

MAX_GLOBS = 4096  # Every manifest lists them, and every table is matched against each.


def erase(
    store: Store,
    glob: str,
    ids: Any,
    metadata: Metadata | None = None,
    lift: bool = False,
    wait: Callable[[], bool] = forever,
) -> int:
    """Returns the new version. `wait` is as in `locked`."""
    notes = check_metadata(metadata)
    check_glob(glob)
    try:
        asked = np.unique(as_ids(ids))
    except ValueError as error:
        raise InvalidInput(str(error)) from None
    if not len(asked):
        raise InvalidInput(f"there are no ids to {'lift' if lift else 'erase'}")

    def build(commit: Transaction) -> int:
        state = commit.state
        erasures = list(state.manifest.erasures)
        own = state.erasure_lists(lambda entry: entry.glob == glob)
        if not own:
            _check_new_glob(glob, lift, {entry.glob for entry in erasures})
        banned = Erased(own).bans(asked)
        # An id that is erased already keeps its time, so that a repeat puts off no deadline.
        new = _lifted(own, asked[banned]) if lift else _erased(commit, asked[~banned])
        if count := len(new.ids):
            # Each file is over twice the next, so there are few, and an id is seldom rewritten.
            while own and own[-1][0].ids <= 2 * len(new.ids):
                entry, listed = own.pop()
                erasures.remove(entry)
                new = newest_wins([listed, new])
            file = write_list(draft, new)
            erasures.append(ErasureFile(glob, file, len(new.ids), int(new.versions.max())))
        tables = [entry for name, entry in state.tables.items() if matches(name, glob)]
        hidden_bytes = 0 if lift else sum(min(count, each.rows) * each.stride for each in tables)
        return commit.commit_manifest(
            "lift" if lift else "erase",
            [entry.name for entry in tables],
            state.tables,
            backlog_bytes=commit.head.backlog_bytes + hidden_bytes,
            metadata=notes,
            draft=draft,
            erasures=erasures,
            glob=glob,
            ids=count,
        )

    with store.backend.draft_folder(wait) as draft:
        return transact(store, build, wait)


def _check_new_glob(glob: str, lift: bool, globs: set[str]) -> None:
    if lift:
        raise InvalidInput(
            f"nothing was erased with the glob {glob!r}; ids are lifted with the very glob that "
            "erased them, which `embank-server erasures` lists"
        )
    if len(globs) >= MAX_GLOBS:
        raise InvalidInput(f"the store has erasures under {MAX_GLOBS:,} globs; use one of those")


def _erased(commit: Transaction, ids: Int64s) -> IdList:
    columns = commit.version, int(commit.time * 1000), 0
    return IdList(ids, *(np.full_like(ids, value) for value in columns))


def _lifted(own: list[tuple[ErasureFile, IdList]], ids: Int64s) -> IdList:
    listed = newest_wins([each.pick(locate(each.ids, ids)[1]) for _, each in own])
    return listed._replace(lifted=np.ones_like(listed.ids))
