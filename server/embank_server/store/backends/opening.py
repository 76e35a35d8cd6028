"""Reading a store's path or URL, and choosing the back end for it."""

import os
import re
from pathlib import Path
from typing import Any

from embank_server.store.backends.backend import Backend, CacheSettings
from embank_server.store.backends.folder import Folder
from embank_server.store.errors import InvalidInput
from embank_server.store.layout import Place, StorePath, Url

_URL = re.compile(r"([A-Za-z0-9]{2,})://?(.*)", re.DOTALL)  # Path("s3://x") keeps one slash.
_BUCKET_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,254}")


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


def open_backend(path: StorePath, cache: CacheSettings | None = None) -> Backend[Any]:
    """Reads nothing yet. Only a server passes `cache`."""
    root = locate(path)
    if isinstance(root, Path):
        return Folder(root)
    check_scheme(root)
    from embank_server.store.backends.bucket.backend import Bucket  # It needs the s3 extra.

    return Bucket(root, cache)


def check_scheme(url: Url) -> None:
    if url.scheme != "s3":
        raise InvalidInput(f"{url} is neither a path nor s3://BUCKET/PREFIX")
