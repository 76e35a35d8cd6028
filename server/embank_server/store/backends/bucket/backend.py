"""The `Backend` for a bucket."""

import io
import math
import re
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from numpy.typing import NDArray

from embank_server.store.backends.backend import Attempt, Backend, CacheSettings, Wait
from embank_server.store.backends.bucket import cache, claims, uploads
from embank_server.store.backends.bucket.commit_files import CommitFiles
from embank_server.store.backends.bucket.s3 import S3
from embank_server.store.backends.bucket.turns import Turns, leased
from embank_server.store.errors import OutcomeUnknown, StoreError, Unreachable
from embank_server.store.files import as_bytes, check_size, forever
from embank_server.store.layout import COMMIT_NAME, Identity, Layout, Url
from embank_server.store.log.commits import StoredFile
from embank_server.store.log.history import read_history
from embank_server.store.parallel import in_parallel
from embank_server.store.tables.mappings import FileWatch, MappedFile

_TRUSTED_S = 300.0  # That no file has vanished, and that we may not write.
_RACERS = 4
_LOSSES_BEFORE_A_TURN = 2


@dataclass
class _Draft:
    """What a draft folder has in the bucket."""

    held: list[claims.Claim] = field(default_factory=list)
    uploaded: set[str] = field(default_factory=set)
    commit_under_way: bool = False


class Bucket(Backend[Url]):
    poll_s = 0.25
    recheck_s = 1.0
    has_own_clock = True

    def __init__(self, root: Url, settings: CacheSettings | None = None) -> None:
        self.layout = layout = Layout(root)
        self._s3 = s3 = S3(root.bucket)
        self._commits = CommitFiles(s3, layout)
        self._turns = Turns(s3, layout.commit_lock)
        folder, max_bytes = settings or CacheSettings()
        folder = folder.expanduser().absolute() if folder else cache.default_folder()
        self._cache = cache.Cache(s3, layout.tables, folder, settings is not None, max_bytes)
        self.environment = {cache.FOLDER_VARIABLE: str(folder)}
        self._drafts: dict[Path, _Draft] = {}
        self._decides_races = False
        self._seen_files: set[StoredFile] = set()
        self._listed_at = self._refused_at = -math.inf

    def open(self, place: Url) -> BinaryIO:
        if COMMIT_NAME.fullmatch(place.name):
            return self._commits.open(int(place.name[:16]))
        return io.BytesIO(self._s3.read(place)[0])

    def read_start(self, place: Url, size_bytes: int) -> bytes:
        with suppress(FileNotFoundError):
            if data := self._s3.read(place, 0, size_bytes)[0]:
                return data
        self._commits.doubt_newest()
        return b""

    def read_part(self, place: Url, start: int, size_bytes: int) -> bytes:
        return self._s3.read(place, start, start + size_bytes)[0]

    def size(self, place: Url) -> int | None:
        entry = self._s3.entry(place)
        return entry and entry.size_bytes

    def names(self, folder: Url, pattern: re.Pattern[str]) -> list[str]:
        if folder == self.layout.commits:
            return self._commits.listed()
        return [each.name for each in self._s3.entries(folder) if pattern.fullmatch(each.name)]

    def replace(self, place: Url, content: bytes) -> None:
        self._s3.write(place, content)
        if COMMIT_NAME.fullmatch(place.name):
            self._commits.forget(int(place.name[:16]))

    def change_marks(self, folder: Url, add: Iterable[str], remove: Iterable[str]) -> None:
        for name in add:
            self._s3.write(folder / name, b"")
        self._s3.delete(folder / name for name in remove)

    def delete(self, places: Collection[Url], dry_run: bool = False) -> int:
        names, tables = {place.name for place in places}, self.layout.tables
        size_bytes = self._commits.delete(names, None if dry_run else self.now())
        files = [each for each in self._s3.entries(tables) if each.name in names]
        if not dry_run:
            self._s3.delete(tables / each.name for each in files)
        return size_bytes + sum(each.size_bytes for each in files)

    def commit_times(self) -> dict[int, float]:
        return self._commits.times()

    def now(self) -> float:
        self._s3.write(clock := self.layout.root / "clock", b"")
        entry = self._s3.entry(clock)
        return entry.time if entry else -math.inf

    @contextmanager
    def draft_folder(self, wait: Wait = forever) -> Iterator[Path]:
        with cache.scratch_folder(self._cache.root) as folder:
            draft = self._drafts[folder] = _Draft()
            try:
                yield folder
            finally:
                del self._drafts[folder]
                for claim in draft.held:
                    claim.end(draft.commit_under_way)

    def hold(self, draft: Path, files: Iterable[StoredFile]) -> None:
        self._claim(self._drafts[draft], [file.name for file in files])

    def _claim(self, draft: _Draft, names: list[str]) -> None:
        if names:
            draft.held.append(claims.Claim(self._s3, self.layout.drafts, names))

    def put_table_file(self, drafted: Path, name: str) -> None:
        self._s3.upload(drafted, self.layout.tables / name)
        drafted.unlink()

    def check_table_files(self, files: Iterable[StoredFile]) -> None:
        def check(file: StoredFile) -> None:
            place = self.layout.tables / file.name
            check_size(place, self.size(place), file.size_bytes)
            self._seen_files.add(file)

        in_parallel(check, set(files) - self._seen_files)

    def map_file(self, stored: StoredFile, watch: FileWatch | None = None) -> MappedFile:
        return self._cache.map(stored, watch)

    def map_original(self, stored: StoredFile) -> MappedFile:
        return self._cache.map_download(stored)

    def keep_local_copies(self, files: Iterable[StoredFile]) -> None:
        self._cache.keep_only({file.name for file in files})

    def newest_version(self) -> int:
        return self._commits.newest()

    def mark(self, version: int) -> None:
        self._commits.skip_to(version)

    def versions_if_due(self, head: int) -> set[int] | None:
        if time.monotonic() < self._listed_at + _TRUSTED_S:
            return None
        self._seen_files = set()
        return set(self.listed_versions())

    @contextmanager
    def attempt(self) -> Iterator[Attempt]:
        self._check_conditional_writes()
        self._turns.give_way()
        attempt = _Attempt(self)
        try:
            yield attempt
        finally:
            if attempt.losses >= _LOSSES_BEFORE_A_TURN:
                self._turns.end()

    def _check_conditional_writes(self) -> None:
        """Some servers ignore If-None-Match, and some look and then write."""
        if self._decides_races:
            return
        url, won = self.layout.drafts / f"{secrets.token_hex(16)}.probe", list[bool]()
        in_parallel(lambda racer: won.append(self._s3.create(url, b"%d" % racer)), range(_RACERS))
        self._s3.delete([url])
        if sum(won) != 1:
            raise StoreError(
                f"the server of {self.layout.root} let {sum(won)} of {_RACERS} writers create the "
                "same object, so commits would be lost; it must honour If-None-Match on PUT"
            )
        self._decides_races = True

    @contextmanager
    def founding(self) -> Iterator[None]:
        self._check_conditional_writes()  # Before hours of work.
        yield

    def create(self) -> None:
        if not self.exists():
            self._s3.create(self.layout.identity, Identity.new().encode())

    def is_writable(self) -> bool:
        if time.monotonic() > self._refused_at + _TRUSTED_S:
            try:
                self._check_conditional_writes()
            except Unreachable:
                self._refused_at = time.monotonic()
        return self._decides_races

    def commit_lock(self, wait: Wait = forever) -> AbstractContextManager[None]:
        return nullcontext()

    def maintenance_lock(self, wait: Wait = forever) -> AbstractContextManager[None]:
        return leased(self._s3, self.layout.maintenance_lock, wait)

    def remove_dead_drafts(self, commit_nothing: Callable[[], object]) -> None:
        clear = partial(uploads.abort_dead, self._s3, self.layout, now := self.now())
        claims.revoke_silent(self._s3, self.layout.drafts, now, commit_nothing, clear)

    def fence_writers(self, dry_run: bool) -> set[str]:
        return claims.claimed_files(self._s3, self.layout.drafts)

    def count_drafts(self) -> int:
        writers = claims.by_writer(self._s3, self.layout.drafts)
        claimed = claims.claimed_files(self._s3, self.layout.drafts)
        unfinished = uploads.unfinished(self._s3, self.layout, claimed)
        return len(unfinished) + sum("files" in kinds for kinds in writers.values())


class _Attempt(Attempt):
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._draft = _Draft()
        self._token = secrets.token_hex(16).encode()
        self.losses = 0

    def move_in(self, draft: Path, names: Iterable[str]) -> None:
        bucket = self._bucket
        self._draft = sent = bucket._drafts[draft]
        new = [name for name in {*names} - sent.uploaded if (draft / name).exists()]
        bucket._claim(sent, new)
        in_parallel(lambda name: bucket.put_table_file(draft / name, name), new, width=2)
        sent.uploaded.update(new)
        in_parallel(claims.Claim.check, sent.held)

    def create(self, version: int, parts: Sequence[bytes | NDArray[Any]]) -> bool:
        bucket, draft = self._bucket, self._draft
        if time.monotonic() > bucket._listed_at + _TRUSTED_S:  # It has found nothing missing.
            bucket._listed_at = time.monotonic()
        content = b"".join(map(as_bytes, parts))
        draft.commit_under_way = True
        created = bucket._commits.create(version, content, self._is_kept)
        draft.commit_under_way = False
        if not created:
            self.losses += 1
            if self.losses >= _LOSSES_BEFORE_A_TURN:
                bucket._turns.take(self._token)
        return created

    def _is_kept(self, version: int) -> bool:
        try:
            return read_history(self._bucket).keeps(version)
        except Unreachable as error:
            raise OutcomeUnknown(self._bucket.layout.commit(version), str(error)) from None
