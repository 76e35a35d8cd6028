"""Where a store is, and the names of its files. Nothing here reads or writes."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from embank_server.store.errors import InvalidInput

# Only what has one of these names is ever deleted.
COMMIT_NAME = re.compile(r"[0-9]{16}\.commit")
TABLE_FILE_NAME = re.compile(r"[0-9a-f]{32}\.safetensors")
DRAFT_NAME = re.compile(r"[0-9a-f]{32}")

_URL = re.compile(r"([A-Za-z0-9]{2,})://?(.*)", re.DOTALL)  # Path("s3://x") keeps one slash.
_BUCKET_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,254}")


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


def locate(path: StorePath) -> Place:
    """The one spelling of a path or a URL."""
    if isinstance(path, Url):
        return path
    if not (url := _URL.fullmatch(os.fspath(path))):
        return Path(path).expanduser().absolute()
    bucket, *parts = url[2].split("/")
    if not _BUCKET_NAME.fullmatch(bucket):
        raise InvalidInput(f"{url[1]}:// must be followed by a bucket's name, and no credentials")
    if any(part in (".", "..") or not part.isprintable() for part in parts):
        raise InvalidInput(f"{url[2]!r} has a `.`, a `..` or a control character in it")
    return Url(url[1].lower(), bucket, "/".join(filter(None, parts)))


class Identity(NamedTuple):
    format: int  # The oldest that a release must know to use the store. It never goes down.
    id: str  # Random: it tells this store from another that once had the same path.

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
        self.drafts: P = root / "drafts"
        self.head: P = root / "head"
        self.commit_lock: P = root / "commit.lock"
        self.maintenance_lock: P = root / "maintenance.lock"

    def commit(self, version: int) -> P:
        return self.commits / f"{version:016}.commit"
