"""The --access file: TOML with a [[caller]] table for each caller."""

import re
import tomllib
from collections import Counter
from typing import Any, NamedTuple

from embank_server.errors import quoted
from embank_server.store.names import check_glob

MAX_FILE_BYTES = 1 << 20
MAX_CALLERS = 1024
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]{0,63}")

_DIGEST = re.compile(r"[0-9a-fA-F]{64}")
_KEYS = "name", "token_sha256", "read", "write", "share"
_MIN_SHARE, _MAX_SHARE = 0.1, 1000
_PARSE_ATTEMPTS = 3


class Entry(NamedTuple):
    """One [[caller]] table, checked."""

    name: str
    digests: frozenset[bytes]
    read: tuple[str, ...]
    write: tuple[str, ...]
    share: float


def parse(data: bytes) -> tuple[list[Entry], list[str]]:
    """Returns the callers whose entries are valid, and what is wrong with the rest.

    No problem repeats a value, which might be a token.
    """
    if len(data) > MAX_FILE_BYTES:
        return [], [f"it has over {MAX_FILE_BYTES:,} bytes"]
    document, problems = _document(data.decode("utf-8-sig", errors="replace"))
    tables = document.pop("caller", [])
    problems += [f"{quoted(key)} is not known; a caller starts with [[caller]]" for key in document]
    if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
        return [], [*problems, "a caller starts with [[caller]], in double brackets"]
    if len(tables) > MAX_CALLERS:
        return [], [*problems, f"it has {len(tables):,} callers; the limit is {MAX_CALLERS:,}"]
    entries = []
    for number, table in enumerate(tables, 1):
        try:
            entries.append(_entry(table))
        except ValueError as error:
            problems.append(f"caller {number}: {error}")
    names = Counter(entry.name for entry in entries)
    digests = Counter(digest for entry in entries for digest in entry.digests)
    distinct = []
    for entry in entries:
        if names[entry.name] > 1:
            problems.append(f"two callers are named {entry.name!r}")
        elif any(digests[digest] > 1 for digest in entry.digests):
            problems.append(f"caller {entry.name!r} has a token that another has too")
        else:
            distinct.append(entry)
    return distinct, list(dict.fromkeys(problems))


def _document(text: str) -> tuple[dict[str, Any], list[str]]:
    """Parses the TOML. After a syntax error, it keeps only the tables above the faulty one."""
    lines, problems = text.split("\n"), list[str]()
    for _ in range(_PARSE_ATTEMPTS):
        try:
            return tomllib.loads("\n".join(lines) + "\n"), problems[:1]
        except (ValueError, RecursionError) as error:
            problems.append(f"it is not TOML: {error}")
            place = re.search(r"at line (\d+), column \d+\)$", str(error))
            above = enumerate(lines[: int(place[1])] if place else lines)
            del lines[max((at for at, line in above if line.lstrip()[:2] == "[["), default=0) :]
    return {}, problems[:1]


def _entry(table: dict[str, Any]) -> Entry:
    if unknown := [key for key in table if key not in _KEYS]:
        raise ValueError(f"{quoted(unknown[0])} is not one of {', '.join(_KEYS)}")
    if not isinstance(name := table.get("name"), str) or not NAME.fullmatch(name):
        raise ValueError(
            "name must be 1 to 64 ASCII letters, digits and _.:/@-, the first a letter or digit"
        )
    digests, read, write = (_strings(table, key) for key in ("token_sha256", "read", "write"))
    if "token_sha256" not in table or not all(map(_DIGEST.fullmatch, digests)):
        raise ValueError("token_sha256 must list the SHA-256 of each token, as 64 hex digits")
    for glob in read + write:
        check_glob(glob)
    share = table.get("share", 1)
    if type(share) not in (int, float) or not _MIN_SHARE <= share <= _MAX_SHARE:
        raise ValueError(f"share must be a number from {_MIN_SHARE} to {_MAX_SHARE}")
    return Entry(name, frozenset(map(bytes.fromhex, digests)), read, write, share)


def _strings(table: dict[str, Any], key: str) -> tuple[str, ...]:
    values = table.get(key, [])
    if not isinstance(values, list) or not all(isinstance(each, str) for each in values):
        raise ValueError(f"{key} must be a list of strings")
    return tuple(values)
