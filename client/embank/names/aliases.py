"""What a name stands for under a store's aliases. The SDK, the store and routers all ask here.

An alias that ends in "/" stands for a prefix: under {"live/": "tue/"}, "live/items" is "tue/items".
"""

from collections.abc import Collection, Iterator, Mapping

Aliases = Mapping[str, str]  # Each with its target, which is never an alias itself.

MAX_NAME_BYTES = 255


def is_prefix(name: str) -> bool:
    return name.endswith("/")


def covering(aliases: Aliases, name: str) -> Iterator[str]:
    """The aliases that apply to a name. A store has at most one."""
    if name in aliases:
        yield name
    for end, char in enumerate(name[:-1][:MAX_NAME_BYTES] if aliases else "", 1):
        if char == "/" and name[:end] in aliases:
            yield name[:end]


def resolve(aliases: Aliases, name: str) -> str:
    """The real name, whether or not there is such a table."""
    alias = next(covering(aliases, name), None)
    return name if alias is None else aliases[alias] + name.removeprefix(alias)


def named_by(target: str, tables: Collection[str]) -> dict[str, str]:
    """The tables that a name or a prefix selects, each under what follows `target` in its name."""
    if not is_prefix(target):
        return {"": target} if target in tables else {}
    return {name.removeprefix(target): name for name in tables if name.startswith(target)}


def other_names(aliases: Aliases, tables: Collection[str]) -> dict[str, str]:
    """Each name that the aliases give to one of the tables, with that table's own."""
    return {
        alias + rest: table
        for alias, target in aliases.items()
        for rest, table in named_by(target, tables).items()
    }
