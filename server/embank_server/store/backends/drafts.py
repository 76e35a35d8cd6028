"""Private folders, in which writers make table files without holding the commit lock."""

import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from embank_server.store.files import forever, locked, never
from embank_server.store.layout import DRAFT_NAME

_OWNER_LOCK = "owner.lock"


class Drafts:
    """The draft folders in `parent`. `lock` keeps a new one from being taken for a dead one."""

    def __init__(self, parent: Path, lock: Path) -> None:
        self._parent, self._lock = parent, lock

    @contextmanager
    def new(self, wait: Callable[[], bool] = forever) -> Iterator[Path]:
        """It is deleted on exit, or by the next writer if this process is killed."""
        folder = self._parent / secrets.token_hex(16)
        with ExitStack() as stack:
            self.remove_dead(wait)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            with locked(self._lock, wait):
                folder.mkdir(parents=True)
                stack.enter_context(locked(folder / _OWNER_LOCK))
            yield folder

    def remove_dead(self, wait: Callable[[], bool] = forever) -> None:
        dead = []
        with locked(self._lock, wait):
            for name in names_in(self._parent, DRAFT_NAME):
                # The lock is refused if its owner lives, or is another user.
                with suppress(OSError), locked(self._parent / name / _OWNER_LOCK, never):
                    dead.append(self._parent / name)
        for folder in dead:
            shutil.rmtree(folder, ignore_errors=True)


def names_in(folder: Path, pattern: re.Pattern[str]) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if pattern.fullmatch(name)]  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
