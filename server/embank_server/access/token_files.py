"""Files of bearer tokens, one a line. --read-tokens and --write-tokens are a caller each."""

import hashlib
from pathlib import Path

from embank_server.access.file import Entry
from embank_server.errors import CannotServe


def parse_tokens(data: bytes) -> tuple[list[str], list[str]]:
    """The tokens, and what is wrong with the other lines. `#` starts a comment."""
    tokens, problems = [], []
    lines = data.decode("utf-8-sig", errors="replace").splitlines()
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            if all("!" <= char <= "~" for char in line):
                tokens.append(line)
            else:
                cause = "a token is one word of ASCII letters, digits and punctuation, in UTF-8"
                problems.append(f"line {number}: {cause}")
    return tokens, problems


def parse(data: bytes, may_write: bool) -> tuple[list[Entry], list[str]]:
    """As `file.parse`. The file's one caller reaches every table."""
    tokens, problems = parse_tokens(data)
    if not tokens:
        return [], problems or ["it holds no token"]
    digests = frozenset(hashlib.sha256(token.encode()).digest() for token in tokens)
    name, write = ("--write-tokens", ("*",)) if may_write else ("--read-tokens", ())
    return [Entry(name, digests, ("*",), write, 1)], problems


def tokens_in(path: Path) -> list[str]:
    try:
        tokens, problems = parse_tokens(path.read_bytes())
    except OSError as error:
        raise CannotServe(f"cannot read {path}: {error.strerror}") from None
    if problems:
        raise CannotServe(f"{path}, {problems[0]}")
    return tokens
