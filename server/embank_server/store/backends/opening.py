"""Choosing the back end for a path or a URL."""

from pathlib import Path
from typing import Any

from embank_server.store.backends.backend import Backend, CacheSettings
from embank_server.store.backends.folder import Folder
from embank_server.store.errors import InvalidInput
from embank_server.store.layout import StorePath, Url, locate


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
