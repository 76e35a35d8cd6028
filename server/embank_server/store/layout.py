"""Where a store is, and the names of its files. Nothing here reads or writes."""

import json
import os
import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

FORMAT = 3  # All that is written has this one. Every older one is read.

# Only what has one of these names is ever deleted.
COMMIT_NAME = re.compile(r"[0-9]{16}\.commit")
TABLE_FILE_NAME = re.compile(r"[0-9a-f]{32}\.safetensors")
DRAFT_NAME = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True, order=True)
class Url:
    """An object in a bucket, or the prefix of some."""

    scheme: str
    bucket: str
    key: str

    def __truediv__(self, name: str) -> "Url":
        return Url(self.scheme, self.bucket, f"{self.key}/{name}" if self.key else name)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".rstrip("/")

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]


Place = Path | Url
StorePath = str | os.PathLike[str] | Url
P = TypeVar("P", Path, Url)


class Identity(NamedTuple):
    format: int  # Of its newest file.
    id: str  # Random: it tells this store from another that once had the same path.

    @classmethod
    def new(cls) -> "Identity":
        return cls(FORMAT, secrets.token_hex(16))

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode() + b"\n"


class Layout(Generic[P]):
    def __init__(self, root: P) -> None:
        self.root: P = root
        self.identity: P = root / "embank-store.json"
        self.retention: P = root / "retention.jsonl"
        self.history: P = root / "history"
        self.commits: P = root / "commits"
        self.tables: P = root / "tables"
        self.erasures: P = root / "erasures"
        self.drafts: P = root / "drafts"
        self.head: P = root / "head"
        self.commit_lock: P = root / "commit.lock"
        self.maintenance_lock: P = root / "maintenance.lock"

    def commit(self, version: int) -> P:
        return self.commits / f"{version:016}.commit"
