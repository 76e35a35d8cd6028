"""The callers in the --access file or the token files, and the numbers that transports know."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from embank_server.access import file, token_files
from embank_server.access.file import MAX_FILE_BYTES, Entry
from embank_server.access.rights import UNLIMITED, Rights
from embank_server.errors import CannotServe, Refusal
from embank_server.transport.bearer import token_digest
from embank_server.transport.interface import Message

log = logging.getLogger(__name__)

UNKNOWN_TOKEN = "the bearer token is not known"
_NO_CALLER = "it names no caller"
_NO_RIGHTS = Rights(None, [], [])

Parser = Callable[[bytes], tuple[list[Entry], list[str]]]


class Callers:
    """Numbers the callers, finds their rights, and follows changes to their files.

    A caller keeps its number for the life of the process, so a message that is under way never
    becomes another caller's. 0 is for calls that need no token. The two callers of the token files
    have no name and no share.

    `reread` belongs to the event loop, and the rest is for any thread.
    """

    def __init__(
        self, path: Path | None, read_tokens: Path | None = None, write_tokens: Path | None = None
    ) -> None:
        """`path` is the --access file. It excludes the others, in which a token would outlive its
        caller."""
        assert not (path and (read_tokens or write_tokens))
        self.path = path
        self.guards_reads = bool(path or read_tokens)
        self.guards_writes = bool(self.guards_reads or write_tokens)
        self.problems: list[str] = []
        self.names: dict[int, str] = {}
        self.by_digest: dict[bytes, int] = {}
        self.shares: dict[int, float] = {}  # Changed in place, since queues keep it.
        self._rights = {0: UNLIMITED}
        self._numbers: dict[str, int] = {}
        # Of a token in both token files, the later entry counts.
        files: list[tuple[Path | None, Parser]] = [
            (path, file.parse),
            (read_tokens, partial(token_files.parse, may_write=False)),
            (write_tokens, partial(token_files.parse, may_write=True)),
        ]
        self._files = [(each, parse) for each, parse in files if each]
        self._contents = self._read()
        self._was_broken = False
        entries, problems = self._parse(self._contents)
        if problems:
            raise CannotServe(problems[0])
        self._apply(entries)

    def rights(self, number: int) -> Rights:
        """Raises if the files no longer have the caller."""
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
        """True if the callers may have changed. Only what the files hold now counts, so that no
        mistake in one keeps a revoked token alive."""
        if (contents := self._read()) == self._contents:
            self._was_broken = bool(self.problems)
            return False
        entries, problems = self._parse(contents)
        was_broken, self._was_broken = self._was_broken, bool(problems)
        if problems and not was_broken:
            return False  # It may be half written. Next time it counts, whatever it holds.
        self._contents, self.problems = contents, problems
        self._apply(entries)
        for problem in problems:
            log.error("%s", problem)
        log.info("the callers have changed; tokens accepted: %d", len(self.by_digest))
        return True

    def _read(self) -> list[bytes | str]:
        """Each file's bytes, or why there are none."""
        contents: list[bytes | str] = []
        for path, _ in self._files:
            try:
                with path.open("rb") as opened:
                    contents.append(opened.read(MAX_FILE_BYTES + 1 if self.path else -1))
            except OSError as error:
                contents.append(f"it cannot be read: {error.strerror}")
        return contents

    def _parse(self, contents: list[bytes | str]) -> tuple[list[Entry], list[str]]:
        entries, problems = [], []
        for (path, parse), content in zip(self._files, contents, strict=True):
            found, wrong = ([], [content]) if isinstance(content, str) else parse(content)
            entries += found
            problems += [f"{path}: {each}" for each in wrong or ([] if found else [_NO_CALLER])]
        return entries, problems

    def _apply(self, entries: list[Entry]) -> None:
        numbers = self._numbers
        numbered = {numbers.setdefault(each.name, len(numbers) + 1): each for each in entries}
        rights = {0: UNLIMITED}
        for number, (name, _, read, write, _) in numbered.items():
            old = self._rights.get(number)
            is_same = old is not None and (old.read, old.write) == (read, write)
            rights[number] = (
                old if old and is_same else Rights(name if self.path else None, read, write)
            )
        self._rights = rights
        self.by_digest = {key: number for number, each in numbered.items() for key in each.digests}
        if self.path:
            self.names = {number: each.name for number, each in numbered.items()}
            least = min((each.share for each in entries), default=1)
            self.shares.update(
                {0: 1} | {number: each.share / least for number, each in numbered.items()}
            )
