"""Claims, which keep pruning from deleting the table files that a writer is about to commit.

It writes their names to `drafts/ID.files` before it uploads them, and deletes that once it has
committed. Pruning spares what is claimed. A claim whose writer has gone silent is removed in three
steps: it is marked as revoked, an empty commit is made, and only then is it deleted. A writer looks
for the mark after it has chosen its version, so it either sees the mark or loses that version.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress

from embank_server.store.backends.bucket.heartbeat import Heartbeat
from embank_server.store.backends.bucket.s3 import S3, Entry
from embank_server.store.errors import StoreError
from embank_server.store.layout import Url

SILENCE_S = 900.0  # After this, a writer is taken for dead.
_BEAT_S = 60.0
_NAME = re.compile(r"([0-9a-f]{32})\.(files|alive|revoked|probe)")


class Claim:
    def __init__(self, s3: S3, drafts: Url, names: Collection[str]) -> None:
        self._s3, id = s3, secrets.token_hex(16)
        self._files, self._alive, self._revoked = (
            drafts / f"{id}.{kind}" for kind in ("files", "alive", "revoked")
        )
        s3.write(self._files, "\n".join(names).encode())
        self._heartbeat = Heartbeat(s3, self._alive, _BEAT_S)

    def check(self) -> None:
        """The order matters: the mark is deleted after the claim."""
        if self._s3.entry(self._revoked) or not self._s3.entry(self._files):
            raise StoreError(
                f"this writer was silent for so long that pruning gave up on it ({self._files} is "
                "revoked), so nothing was written; try again"
            )

    def end(self, commit_under_way: bool) -> None:
        """A commit that may yet arrive needs its files, so its claim is left to be revoked."""
        self._heartbeat.stop()
        if not commit_under_way:
            with suppress(StoreError):
                self._s3.delete([self._files, self._alive])


def by_writer(s3: S3, drafts: Url) -> dict[str, dict[str, Entry]]:
    """By id, and then by kind."""
    found: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in s3.entries(drafts):
        if match := _NAME.fullmatch(entry.name):
            found[match[1]][match[2]] = entry
    return found


def claimed_files(s3: S3, drafts: Url, ids: Collection[str] | None = None) -> set[str]:
    """By these writers, or by all."""
    if ids is None:
        ids = [id for id, kinds in by_writer(s3, drafts).items() if "files" in kinds]
    names = set()
    for id in ids:
        with suppress(FileNotFoundError):  # Its writer has committed or given up.
            names.update(s3.read(drafts / f"{id}.files")[0].decode(errors="replace").split())
    return names


def revoke_silent(
    s3: S3,
    drafts: Url,
    now: float,
    commit_nothing: Callable[[], object],
    clear: Callable[[set[str]], object],
) -> None:
    """`now` is the bucket's time. `clear` gets the files of the dead, before their claims go."""
    dead = {
        id: kinds
        for id, kinds in by_writer(s3, drafts).items()
        if "revoked" in kinds or all(now - each.time > SILENCE_S for each in kinds.values())
    }
    if claims := [id for id, kinds in dead.items() if "files" in kinds]:
        for id in claims:
            s3.write(drafts / f"{id}.revoked", b"")
        commit_nothing()
    clear(claimed_files(s3, drafts, claims))
    s3.delete(drafts / f"{id}.files" for id in claims)
    s3.delete(drafts / f"{id}.{kind}" for id in dead for kind in ("alive", "revoked", "probe"))
