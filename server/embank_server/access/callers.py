"""The callers in the --access file, each with the number by which a transport knows it."""

import logging
from pathlib import Path

from embank_server.access.file import MAX_FILE_BYTES, Entry, parse
from embank_server.access.rights import UNLIMITED, Rights
from embank_server.errors import CannotServe, Refusal
from embank_server.transport.bearer import token_digest
from embank_server.transport.interface import Message

log = logging.getLogger(__name__)

UNKNOWN_TOKEN = "the bearer token is not known"
_NO_RIGHTS = Rights(None, [], [])


class Callers:
    """Numbers the named callers, finds their rights, and follows changes to the file.

    A name keeps its number for the life of the process, so a message that is under way never
    becomes another caller's. 0 is for calls without a named caller.

    `reread` belongs to the event loop, and the rest is for any thread.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.problems: list[str] = []
        self.names: dict[int, str] = {}
        self.by_digest: dict[bytes, int] = {}
        self.shares: dict[int, float] = {}  # Changed in place, since queues keep it.
        self._rights = {0: UNLIMITED}
        self._numbers: dict[str, int] = {}
        self._content: bytes | str = b""
        self._was_broken = False
        if path is not None:
            self._content = _read(path)
            entries, problems = _parsed(self._content)
            if problems:
                raise CannotServe(f"{path}: {problems[0]}")
            self._apply(entries)

    def rights(self, number: int) -> Rights:
        """Raises if the file no longer names the caller."""
        if (rights := self._rights.get(number)) is None:
            raise Refusal("BAD_TOKEN", UNKNOWN_TOKEN)
        return rights

    def rights_of(self, message: Message) -> Rights:
        """Also raises if the message's token has been revoked since it arrived."""
        number = message.caller
        if number and self.by_digest.get(token_digest(message.headers())) != number:
            raise Refusal("BAD_TOKEN", UNKNOWN_TOKEN)
        return self.rights(number)

    def censored(self, number: int, refusal: Refusal) -> Refusal:
        return self._rights.get(number, _NO_RIGHTS).censored(refusal)

    def reread(self) -> bool:
        """True if the callers may have changed. Only what the file holds now counts, so that no
        mistake in it keeps a revoked token alive."""
        if self.path is None:
            return False
        if (content := _read(self.path)) == self._content:
            self._was_broken = bool(self.problems)
            return False
        entries, problems = _parsed(content)
        was_broken, self._was_broken = self._was_broken, bool(problems)
        if problems and not was_broken:
            return False  # It may be half written. Next time it counts, whatever it holds.
        self._content, self.problems = content, problems
        self._apply(entries)
        for problem in problems:
            log.error("%s: %s", self.path, problem)
        log.info("read %s again; callers accepted: %d", self.path, len(entries))
        return True

    def _apply(self, entries: list[Entry]) -> None:
        numbers = self._numbers
        numbered = {numbers.setdefault(each.name, len(numbers) + 1): each for each in entries}
        rights = {0: UNLIMITED}
        for number, (name, _, read, write, _) in numbered.items():
            old = self._rights.get(number)
            is_same = old is not None and (old.read, old.write) == (read, write)
            rights[number] = old if old and is_same else Rights(name, read, write)
        self._rights = rights
        self.names = {number: each.name for number, each in numbered.items()}
        self.by_digest = {key: number for number, each in numbered.items() for key in each.digests}
        least = min((each.share for each in entries), default=1)
        self.shares.update(
            {0: 1} | {number: each.share / least for number, each in numbered.items()}
        )


def _read(path: Path) -> bytes | str:
    """The file's bytes, or why there are none."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        return f"it cannot be read: {error.strerror}"


def _parsed(content: bytes | str) -> tuple[list[Entry], list[str]]:
    entries, problems = ([], [content]) if isinstance(content, str) else parse(content)
    return entries, problems if entries or problems else ["it names no caller"]
