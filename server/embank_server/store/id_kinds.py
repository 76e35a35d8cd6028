"""Integer ids and string ids: the checks that keep one kind from standing in for the other."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

from embank_server.store.erasure.erased import Int64s
from embank_server.store.errors import Damaged, InvalidInput, VersionPruned
from embank_server.store.log.commits import TableEntry
from embank_server.store.log.transaction import Transaction
from embank_server.store.names import matching
from embank_server.store.reader import State, Store

_SMALL = 2**40  # Of the hashes of strings, one in eight million is smaller.

# By table and generation, for those whose kind is not recorded.
_guesses: WeakKeyDictionary[Store, dict[tuple[str, int], bool | None]] = WeakKeyDictionary()


def check_id_kind(state: State, entry: TableEntry, ids: Int64s, strings: bool) -> None:
    """The wrong kind would name other rows than are meant. No id at all is of either kind."""
    if not len(ids):
        return
    has_strings = entry.has_string_ids
    if has_strings is None and (strings or _seem_hashes(ids) is False):
        has_strings = _keys_seem_hashes(state, entry)
    if has_strings in (None, strings):
        return
    has = f"table {entry.name!r} {'seems to have' if entry.has_string_ids is None else 'has'}"
    if strings:
        raise InvalidInput(f"{has} integer ids, and these are strings")
    raise InvalidInput(
        f"{has} string ids, and these are integers; pass the strings "
        "(--strings), or say that they are hashes already: Hashed(ids) in Python, --hashed in a "
        "command, string_ids in a request"
    )


def check_miss(state: State, entry: TableEntry) -> None:
    """For an erasure that hits no row of a table of unrecorded kind: it may have the wrong one."""
    if not is_blank(state, entry) and _keys_seem_hashes(state, entry) is not False:
        raise InvalidInput(
            f"no row has these ids, and table {entry.name!r} does not record whether its ids are "
            "integers or strings, so nothing was erased; if they are of its kind, pass --ahead "
            "(ahead=True in Python), or import the table again"
        )


def is_blank(state: State, entry: TableEntry) -> bool:
    """Whether the table has neither keys nor a kind of ids, so that its first write decides."""
    if entry.has_string_ids is not None or entry.rows:
        return False
    _keys_seem_hashes(state, entry)
    return (entry.name, entry.generation) not in _guesses[state.store]


def record_kinds(commit: Transaction, kinds: Mapping[str, bool]) -> None:
    """For those of the tables that are still blank. No answer changes, as in a compaction."""
    tables = commit.state.tables
    blank = [name for name in kinds.keys() & tables if is_blank(commit.state, tables[name])]
    if known := {name: replace(tables[name], string_ids=kinds[name]) for name in blank}:
        backlog = commit.head.backlog_bytes
        commit.commit_manifest(
            "compact", known, {**tables, **known}, backlog_bytes=backlog, metadata={}
        )


def _keys_seem_hashes(state: State, entry: TableEntry) -> bool | None:
    """For a table from an earlier release, which did not always record the kind."""
    known, table = _guesses.setdefault(state.store, {}), (entry.name, entry.generation)
    if table not in known:
        with suppress(Damaged, VersionPruned):  # An erasure must get through a damaged store.
            for _, keys in state.read_table(entry.name).chunks:
                if keys is not None and len(keys):
                    known[table] = _seem_hashes(keys)
                    break
    return known.get(table)


def _seem_hashes(ids: Int64s) -> bool | None:
    """Hashes are large, and integers that people choose seldom are. None if there are both."""
    is_large = (ids <= -_SMALL) | (ids >= _SMALL)
    return bool(is_large[0]) if is_large.all() == is_large.any() else None


def check_erasures_reach(state: State, name: str, strings: bool | None, after: int = 0) -> None:
    """Refuses a table that arrives with another kind of ids than were erased `after` that version.

    An erasure is checked against the tables of its time, and this does the same for other times.
    """
    if strings is None:
        return
    has_now = state.tables[name].has_string_ids if name in state.tables else None
    if has_now == strings:
        after = max(after, state.version)
    lasts = {each.glob: each for each in state.erased(name).lists}
    others = [glob for glob, last in lasts.items() if last.string_ids == (not strings)]
    for glob in others:
        is_alone = not {*matching(state.tables, glob)} - {name}
        if lasts[glob].version > after and (is_alone or len(others) == len(lasts)):
            own, other = ("string", "integer") if strings else ("integer", "string")
            where = "with that glob" if is_alone else f"with a glob of no table of {other} ids"
            drop = "drop the table, and " if has_now == (not strings) else ""
            raise InvalidInput(
                f"table {name!r} has {own} ids, and the glob {glob!r} has erased only {other} ids, "
                f"so it would miss their rows; first {drop}erase them as {own}s, {where} and "
                "--ahead"
            )


def table_to_read(state: State, name: str) -> TableEntry:
    """By its name or an alias. Raises if it would show rows that a later erasure was meant for."""
    entry = state.table(state.resolve(name))
    if any(each.version > state.version for each in state.erasures):
        newest = state.store.newest_sound(state.store.head())
        try:
            check_erasures_reach(newest, entry.name, entry.has_string_ids, state.version)
        except InvalidInput:
            raise InvalidInput(
                f"version {state.version} of table {entry.name!r} cannot be read: only ids of the "
                "other kind (integers or strings) have been erased since, which would miss its rows"
            ) from None
    return entry
