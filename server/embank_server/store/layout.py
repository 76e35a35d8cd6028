"""Where a store keeps what, how a new one is made, and how its newest version is found."""

import json
import os
import re
import secrets
from pathlib import Path
from typing import NamedTuple

from embank_server.store.errors import Damaged, InvalidInput, StoreError
from embank_server.store.files import check_format, locked, sync_folder, write_durably

StorePath = str | os.PathLike[str]

# Only what has one of these names is ever deleted.
COMMIT_NAME = re.compile(r"[0-9]{16}\.commit")
TABLE_FILE_NAME = re.compile(r"[0-9a-f]{32}\.safetensors")
DRAFT_NAME = re.compile(r"[0-9a-f]{32}")
_MARK_NAME = re.compile(r"[0-9]{16}")


class Identity(NamedTuple):
    format: int  # The oldest that a release must know to use the store. It never goes down.
    id: str  # Random: it tells this store from another that once had the same path.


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
        self.next_file = self.root / "commit.draft"  # For whoever holds `commit_lock`.

    def commit(self, version: int) -> Path:
        return self.commits / f"{version:016}.commit"

    def listed_versions(self) -> list[int]:
        return sorted(int(name[:16]) for name in names_in(self.commits, COMMIT_NAME))

    def create(self) -> None:
        """Makes an empty store, at version 0, unless there is a store already."""
        if self.identity.exists():
            return
        if self.root.is_file():
            raise InvalidInput(f"a store is a folder, and {self.root} is a file")
        self.root.mkdir(parents=True, exist_ok=True)
        with locked(self.commit_lock):
            if not self.identity.exists() and not self.listed_versions():
                for folder in (self.commits, self.tables, self.head, self.history):
                    folder.mkdir(exist_ok=True)
                self.write_identity(Identity(1, secrets.token_hex(16)))
                sync_folder(self.root.parent)

    def write_identity(self, identity: Identity) -> None:
        text = json.dumps(identity._asdict()) + "\n"
        write_durably(self.identity, self.next_file, text.encode())

    def read_identity(self) -> Identity:
        if not self.identity.is_file():
            if self.listed_versions():
                raise Damaged(self.identity, "is missing")
            raise StoreError(f"there is no store at {self.root}; `embank-server import` makes one")
        try:
            identity = json.loads(self.identity.read_bytes())
            check_format(identity["format"], self.identity)
            return Identity(identity["format"], str(identity["id"]))
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(self.identity, "is not the JSON that was written") from error

    def marked_version(self) -> int:
        """A version that has been committed: the newest, unless its writer is yet to mark it.

        The mark is the name of an empty file, so it moves atomically and even on a full disk.
        """
        if marks := names_in(self.head, _MARK_NAME):
            return int(max(marks))
        return max(self.listed_versions(), default=0)

    def mark(self, version: int) -> None:
        """For the holder of `commit_lock`, once `version` is durable."""
        new = self.head / f"{version:016}"
        marks = names_in(self.head, _MARK_NAME)
        for name in marks:
            (self.head / name).rename(new)
        if not marks:
            self.head.mkdir(exist_ok=True)
            new.touch()


def names_in(folder: Path, pattern: re.Pattern[str]) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if pattern.fullmatch(name)]  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
