"""The text that users keep in a store: table names and commit metadata."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from embank.names.aliases import MAX_NAME_BYTES
from embank_server.store.errors import InvalidInput
from embank_server.store.log.commits import Metadata

MAX_METADATA_BYTES = 64 << 10
CALLER_KEY = "embank.caller"  # In the metadata of a commit that a server made for a named caller.


def check_name(name: str, of: str) -> None:
    size = _utf8_size(name, f"{'an' if of == 'alias' else 'a'} {of} name")
    if not 1 <= size <= MAX_NAME_BYTES:
        raise InvalidInput(
            f"{of} name {name[:40]!r} has {size} bytes; a name has from 1 to {MAX_NAME_BYTES}"
        )


def check_table_name(name: str) -> None:
    check_name(name, "table")


def check_glob(glob: str) -> None:
    size = _utf8_size(glob, "a table glob")
    if not 1 <= size <= MAX_NAME_BYTES:
        raise InvalidInput(
            f"table glob {glob[:40]!r} has {size} bytes; a glob has from 1 to {MAX_NAME_BYTES}"
        )


def check_metadata(metadata: Metadata | None) -> Metadata:
    """Returns a copy."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise InvalidInput(f"metadata must be a dict of strings, not {type(metadata).__name__}")
    size = sum(
        _utf8_size(key, "a metadata key") + _utf8_size(value, f"metadata {key[:40]!r}")
        for key, value in metadata.items()
    )
    if size > MAX_METADATA_BYTES:
        raise InvalidInput(f"metadata has {size:,} bytes; the limit is {MAX_METADATA_BYTES:,}")
    return dict(metadata)


def _utf8_size(text: object, what: str) -> int:
    if not isinstance(text, str):
        raise InvalidInput(f"{what} must be a string, not {type(text).__name__}")
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise InvalidInput(f"{what} is not valid Unicode: {text[:40]!a}") from None


def matches(name: str, glob: str) -> bool:
    """A name matches itself, even if it has a glob's special characters."""
    return name == glob or fnmatchcase(name, glob)


def matching(names: Collection[str], glob: str) -> list[str]:
    """Those that `matches` finds. A plain name takes no look at the others."""
    if set(glob).isdisjoint("*?["):
        return [glob] if glob in names else []
    return [name for name in names if matches(name, glob)]


def select_tables(names: Collection[str], patterns: Iterable[str]) -> set[str]:
    """A pattern that is a table's name selects only that table; any other is a glob."""
    selected = set()
    for pattern in patterns:
        found = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not found:
            raise InvalidInput(f"no table matches {pattern!r}")
        selected.update(found)
    return selected
