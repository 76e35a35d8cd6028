"""Choosing the back end for a path or a URL."""

from pathlib import Path
from typing import Any

from embank_server.store.backends.backend import Backend
from embank_server.store.backends.folder import Folder
from embank_server.store.errors import InvalidInput
from embank_server.store.layout import StorePath, locate


def open_backend(path: StorePath) -> Backend[Any]:
    """Reads nothing yet."""
    root = locate(path)
    if isinstance(root, Path):
        return Folder(root)
    raise InvalidInput(f"a store is a folder, not a URL such as {root}; mount it first")
