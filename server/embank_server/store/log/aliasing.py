"""Setting and removing aliases, and the rules that keep them and the tables apart.

No table has a name that an alias covers, no alias covers another, and each names some table.
"""

from collections.abc import Collection
from contextlib import suppress

from embank.names.aliases import Aliases, covering, is_prefix, named_by, other_names, resolve
from embank_server.store.errors import InvalidInput, VersionPruned
from embank_server.store.log.commits import Metadata
from embank_server.store.log.replacing import content_surprises, readable, shape_surprises
from embank_server.store.log.transaction import Transaction, transact
from embank_server.store.names import check_metadata, check_name
from embank_server.store.reader import State, Store

_FORCE = "pass --force (force=True in Python)"


def set_alias(
    store: Store,
    alias: str,
    target: str | None,
    force: bool = False,
    metadata: Metadata | None = None,
) -> int:
    """Without a target, removes the alias. Returns the version."""
    notes = check_metadata(metadata)
    check_name(alias, "alias")
    if target is not None:
        check_name(target, "table")
        check_same_kind(alias, target)
    elif force:
        raise InvalidInput("--force (force=True) does not apply to removing an alias")
    compared: set[tuple[str, int, str, int]] = set()  # Tables and generations that proved alike.

    def changed(state: State) -> Aliases:
        aliases = dict(state.aliases)
        if target is None:
            if aliases.pop(alias, None) is None:
                raise no_alias(alias)
            return aliases
        real = aliases[alias] = resolve(state.aliases, target)
        if not named_by(real, state.tables):
            raise nothing_named(real, state.tables)
        check_apart(aliases, state.tables)
        if not force:
            check_erased_stay_hidden(state, {alias: real}, state.tables, f", or {_FORCE}")
            if state.aliases.get(alias, real) != real:
                _check_move(state, alias, real, compared)
        return aliases

    def build(commit: Transaction) -> int:
        return commit.commit_manifest(
            "alias",
            [alias],
            commit.state.tables,
            backlog_bytes=commit.head.backlog_bytes,
            metadata=notes,
            aliases=changed(commit.state),  # Reads rows only if an import has overtaken us.
        )

    with suppress(VersionPruned):  # The commit checks again.
        changed(store.state(store.head()))
    return transact(store, build)


def check_erased_stay_hidden(
    state: State, aliases: Aliases, tables: Collection[str], other_way: str = ""
) -> None:
    """Ids that were erased under a name must not show under it once a commit has these aliases
    and tables. Names that lead to the same table in `state` were checked up to its version."""
    before = other_names(state.aliases, state.tables)
    is_outdated = any(each.version > state.version for each in state.erasures)
    for name, real in sorted(other_names(aliases, tables).items()):
        checked = state.version if before.get(name) == real else 0
        if is_outdated or not checked:
            state.check_hidden_as(name, real, checked, other_way)


def _check_move(
    state: State, alias: str, target: str, compared: set[tuple[str, int, str, int]]
) -> None:
    """To the readers of an alias, a move replaces every table."""

    def refuse(old: str, surprises: list[str]) -> None:
        if surprises:
            raise InvalidInput(
                f"compared with {old!r}, table {target + rest!r} has {', and '.join(surprises)}, "
                f"so alias {alias!r} was not moved; {way_out}"
            )

    way_out = f"if that is meant, {_FORCE}"
    before = named_by(state.aliases[alias], state.tables)
    for rest, name in before.items():
        if target + rest not in state.tables:
            raise InvalidInput(
                f"there is no table {target + rest!r} to take the place of {name!r}, so alias "
                f"{alias!r} was not moved; {way_out}"
            )
        refuse(name, shape_surprises(state.tables[name], state.tables[target + rest]))
    for rest, name in before.items():
        new = state.tables[target + rest]
        if (
            pair := (name, state.tables[name].generation, new.name, new.generation)
        ) not in compared:
            refuse(name, content_surprises(readable(state, name), state.contents(new.name)))
            compared.add(pair)


def check_same_kind(first: str, second: str) -> None:
    if is_prefix(first) != is_prefix(second):
        raise InvalidInput(
            f"of {first!r} and {second!r}, only one ends in '/'; give two prefixes, which both do, "
            "or two names of tables"
        )


def no_alias(name: str) -> InvalidInput:
    return InvalidInput(f"there is no alias {name!r}; `embank-server alias STORE` lists them")


def nothing_named(target: str, tables: Collection[str]) -> InvalidInput:
    if is_prefix(target):
        return InvalidInput(f"no table's name starts with {target!r}")
    hint = "; end a prefix with '/'" if named_by(target + "/", tables) else ""
    return InvalidInput(f"there is no table {target!r}{hint}")


def check_apart(aliases: Aliases, tables: Collection[str]) -> None:
    """Raises if a name would have two meanings."""
    for kind, names in ("table", tables), ("alias", aliases):
        for name in names if aliases else ():
            for alias in covering(aliases, name):
                if kind == "table" or alias != name:
                    raise InvalidInput(
                        f"alias {alias!r} would hide {kind} {name!r}, so nothing was written; "
                        "give one of them another name"
                    )


def check_none_lost(
    aliases: Aliases, before: Collection[str], after: Collection[str], way_out: str
) -> None:
    """Raises if the aliases name a table of `before` that `after` lacks."""
    lost = set(before) - set(after)
    for alias, target in aliases.items():
        if names := named_by(target, lost).values():
            raise InvalidInput(
                f"alias {alias!r} would lose table {min(names)!r}, so nothing was written; "
                + way_out
            )
