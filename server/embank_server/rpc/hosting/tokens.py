"""Reads bearer tokens from their files, and tells a transport which methods each may call."""

import hashlib
import logging
from pathlib import Path

from embank.calls import WRITES
from embank_server.access.callers import Callers
from embank_server.errors import CannotServe
from embank_server.rpc.hosting.methods import METHODS, SERVICE
from embank_server.transport.interface import Verdicts

log = logging.getLogger(__name__)


class Tokens:
    """The tokens that are valid now.

    A write token may also read. Without read tokens and named callers, reading needs none.

    A named caller's token passes for every method: which tables it reaches is decided later.
    """

    def __init__(self, read_tokens: Path | None, write_tokens: Path | None, named: Callers) -> None:
        self._named = named
        self._paths = read_tokens, write_tokens
        for path in filter(None, self._paths):
            if not tokens_in(path):
                raise CannotServe(f"{path} holds no token")
        self._contents: list[tuple[list[str], list[str]]] = []
        self.verdicts: dict[str, Verdicts] = {}
        self.reread()

    def reread(self) -> bool:
        """True if `verdicts` has changed. Only what a file holds now counts, so that no mistake in
        it keeps a revoked token alive."""
        contents = [_read(path) if path else ([], []) for path in self._paths]
        is_same = not self._named.reread() and contents == self._contents
        if is_same or not any([*self._paths, self._named.path]):
            return False
        self._contents = contents
        (readers, problems), (writers, more_problems) = contents
        for problem in problems + more_problems:
            log.error("%s; only the tokens that can be read are accepted", problem)
        no_token: Verdicts = {b"": "no_token"}
        named = self._named.by_digest
        writing = {**no_token, **_verdicts(readers, "read_only"), **_verdicts(writers, 0), **named}
        reading = {**no_token, **_verdicts(readers + writers, 0), **named}
        guards_reads = self._paths[0] or self._named.path
        guarded = [path for path, each in METHODS.items() if guards_reads and not each.is_health]
        self.verdicts = dict.fromkeys(guarded, reading)
        self.verdicts |= {f"/{SERVICE}/{rpc}": writing for rpc in WRITES}
        return True


def tokens_in(path: Path) -> list[str]:
    tokens, problems = _read(path)
    if problems:
        raise CannotServe(problems[0])
    return tokens


def _read(path: Path) -> tuple[list[str], list[str]]:
    """The tokens, one a line, and what is wrong with the file. `#` starts a comment."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        return [], [f"cannot read {path}: {error.strerror}"]
    tokens, problems = [], []
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            if all("!" <= char <= "~" for char in line):
                tokens.append(line)
            else:
                cause = "a token is one word of ASCII letters, digits and punctuation, in UTF-8"
                problems.append(f"{path}, line {number}: {cause}")
    return tokens, problems


def _verdicts(tokens: list[str], verdict: int | str) -> Verdicts:
    return {hashlib.sha256(token.encode()).digest(): verdict for token in tokens}
