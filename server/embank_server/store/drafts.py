"""Private folders, in which writers make table files without holding the commit lock."""

import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from embank_server.store.files import DRAFT_FILE_NAME, forever, locked, naming_full_disk, never
from embank_server.store.layout import DRAFT_NAME, Layout, names_in

_OWNER_LOCK = "owner.lock"


@contextmanager
def draft_folder(layout: Layout, wait: Callable[[], bool] = forever) -> Iterator[Path]:
    """A folder that is deleted on exit, or by the next writer if this process is killed."""
    folder = layout.drafts / secrets.token_hex(16)
    with naming_full_disk(layout.root), ExitStack() as stack:
        remove_dead_drafts(layout, wait)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        with locked(layout.commit_lock, wait):  # Or it could be taken for a dead one.
            folder.mkdir(parents=True)
            stack.enter_context(locked(folder / _OWNER_LOCK))
        yield folder


def remove_commit_drafts(layout: Layout) -> None:
    """For the holder of the commit lock. A writer that went past the lock has to start again."""
    for name in names_in(layout.root, DRAFT_FILE_NAME):
        (layout.root / name).unlink(missing_ok=True)


def remove_dead_drafts(layout: Layout, wait: Callable[[], bool] = forever) -> None:
    dead = []
    with locked(layout.commit_lock, wait):
        for name in names_in(layout.drafts, DRAFT_NAME):
            # The lock is refused if its owner lives, or is another user.
            with suppress(OSError), locked(layout.drafts / name / _OWNER_LOCK, never):
                dead.append(layout.drafts / name)
    for folder in dead:
        shutil.rmtree(folder, ignore_errors=True)
