"""Decides whether one glob matches every name that another does."""

import re
from fnmatch import fnmatchcase

# As fnmatch reads a glob: a set of characters, or else one character. An unclosed [ is itself.
_PART = re.compile(r"\[!?+\]?+[^\]]*+\]|.", re.DOTALL)


def covers(outer: str, inner: str) -> bool:
    """True only if `outer` matches every name that `inner` does. In doubt it is False."""
    parts = _PART.findall(inner)
    ends = {0}  # How many parts of `inner` the parts of `outer` so far can stand for.
    for part in _PART.findall(outer):
        if part == "*":
            ends = set(range(min(ends), len(parts) + 1))
        else:
            ends = {at + 1 for at in ends if at < len(parts) and _covers_part(part, parts[at])}
        if not ends:
            return False
    return len(parts) in ends


def _covers_part(outer: str, inner: str) -> bool:
    if inner == "*":
        return False
    is_literal = len(inner) == 1 and inner != "?"
    return outer in ("?", inner) or (is_literal and fnmatchcase(inner, outer))
