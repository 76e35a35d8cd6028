"""The Embank server, and the functions that write to its store or read it in the same process.

The names load on first use, so that the command line starts without the kernels.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from embank import __version__ as __version__

if TYPE_CHECKING:
    from embank_server.local.reader import open
    from embank_server.store.api import Table, alias, aliases, erase, publish, sources, upsert
    from embank_server.store.errors import StoreError

__all__ = [
    "StoreError",
    "Table",
    "alias",
    "aliases",
    "erase",
    "open",
    "publish",
    "sources",
    "upsert",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"StoreError": "store.errors", "open": "local.reader"}.get(name, "store.api")
    return getattr(import_module(f"embank_server.{module}"), name)
