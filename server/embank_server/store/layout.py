"""Where a store keeps what, how a new one is made, and how its newest version is found."""

import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from embank_server.store.errors import Damaged, InvalidInput, NoStore
from embank_server.store.files import (
    SEAL_BYTES,
    DraftFile,
    check_format,
    locked,
    replace_durably,
    sync_folder,
    sync_name,
)

StorePath = str | os.PathLike[str]

# Only what has one of these names is ever deleted.
COMMIT_NAME = re.compile(r"[0-9]{16}\.commit")
TABLE_FILE_NAME = re.compile(r"[0-9a-f]{32}\.safetensors")
DRAFT_NAME = re.compile(r"[0-9a-f]{32}")
_MARK_NAME = re.compile(r"[0-9]{16}")


class Identity(NamedTuple):
    format: int  # The oldest that a release must know to use the store. It never goes down.
    id: str  # Random: it tells this store from another that once had the same path.

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode() + b"\n"


class Layout:
    def __init__(self, path: StorePath) -> None:
        if re.match(r"[a-z0-9]{2,}:/", os.fspath(path)):  # Path("s3://x") keeps one slash.
            raise InvalidInput(f"a store is a folder, not a URL such as {path}; mount it first")
        self.root = Path(path).expanduser().absolute()
        self.identity = self.root / "embank-store.json"
        self.retention = self.root / "retention.jsonl"
        self.history = self.root / "history"
        self.commits = self.root / "commits"
        self.tables = self.root / "tables"
        self.drafts = self.root / "drafts"
        self.head = self.root / "head"
        self.commit_lock = self.root / "commit.lock"
        self.maintenance_lock = self.root / "maintenance.lock"

    def commit(self, version: int) -> Path:
        return self.commits / f"{version:016}.commit"

    def listed_versions(self) -> list[int]:
        return sorted(int(name[:16]) for name in names_in(self.commits, COMMIT_NAME))

    def seal(self, version: int) -> bytes:
        """A commit's first line, whose checksum tells it from any other. Empty if it is missing."""
        try:
            with self.commit(version).open("rb", buffering=0) as file:
                return file.read(SEAL_BYTES)
        except (FileNotFoundError, NotADirectoryError):
            return b""

    def exists(self) -> bool:
        return self.identity.exists() or bool(self.listed_versions())

    @contextmanager
    def founding(self) -> Iterator[None]:
        """Makes the folder for a first import. If that fails, all is put back as it was."""
        if self.root.is_file():
            raise InvalidInput(f"a store is a folder, and {self.root} is a file")
        parts = [self.identity, *self._folders(), self.drafts, self.commit_lock]
        absent = [path for path in (*parts, self.root, *self.root.parents) if not path.exists()]
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            yield
        except BaseException:
            if self.identity in absent:
                with suppress(OSError):
                    self._remove_if_unused(absent)
            raise

    def _remove_if_unused(self, paths: list[Path]) -> None:
        with locked(self.commit_lock):
            if not self.listed_versions() and not names_in(self.drafts, DRAFT_NAME):
                for path in filter(Path.exists, paths):
                    (path.rmdir if path.is_dir() else path.unlink)()

    def create(self) -> None:
        """Makes the folder an empty store, at version 0, unless it is a store already."""
        if self.exists():
            return
        with locked(self.commit_lock), DraftFile(self.root) as draft:
            for folder in self._folders():
                folder.mkdir(exist_ok=True)
            draft.write(Identity(1, secrets.token_hex(16)).encode())
            draft.create(self.identity)
        sync_name(self.identity)
        sync_folder(self.root.parent)

    def _folders(self) -> list[Path]:
        return [self.commits, self.tables, self.head, self.history]

    def replace_identity(self, identity: Identity) -> None:
        replace_durably(self.root, self.identity, identity.encode())

    def read_identity(self) -> Identity:
        if not self.identity.is_file():
            if not self.listed_versions():
                raise NoStore(self.root)
            if not self.identity.is_file():  # Or the first import has just come in.
                raise Damaged(self.identity, "is missing")
        try:
            identity = json.loads(self.identity.read_bytes())
            check_format(identity["format"], self.identity)
            return Identity(identity["format"], str(identity["id"]))
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(self.identity, "is not the JSON that was written") from error

    def newest_version(self) -> int:
        """Even if its file has been lost; 0 in an empty store. Does not list the commits."""
        version = self.marked_version()
        while self.commit(version + 1).exists():
            version += 1
        return version

    def marked_version(self) -> int:
        """A version that has been committed: the newest, unless its writer is yet to mark it.

        The mark is the name of an empty file, so it moves atomically and even on a full disk.
        """
        if marks := names_in(self.head, _MARK_NAME):
            return int(max(marks))
        return max(self.listed_versions(), default=0)

    def mark(self, version: int) -> None:
        """Moves the mark up to `version`, which is durable, and never down."""
        new = self.head / f"{version:016}"
        marks = names_in(self.head, _MARK_NAME)
        try:
            for name in marks:
                if name < new.name:
                    (self.head / name).rename(new)
        except FileNotFoundError:  # Another writer has moved it.
            self.mark(version)
        if not marks:
            self.head.mkdir(exist_ok=True)
            new.touch()


def names_in(folder: Path, pattern: re.Pattern[str]) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if pattern.fullmatch(name)]  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
