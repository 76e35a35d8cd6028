"""A bounded cache of what has been compiled from schemas.

`functools.lru_cache` bounds only the number of entries, and a schema can be large.
"""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

Compiled = TypeVar("Compiled")

_MAX_SCHEMAS = 1024
_MAX_SCHEMA_BYTES = 1 << 20  # A plan takes some tens of times the bytes of its schema.


class SchemaCache(Generic[Compiled]):
    """Keys start with a schema's bytes. The oldest goes first, so a hit is one dict lookup.

    Any thread may use it.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[bytes, *tuple[Hashable, ...]], Compiled] = {}
        self._schema_bytes = 0
        self._lock = threading.Lock()
        self.get = self._entries.get

    def put(self, key: tuple[bytes, *tuple[Hashable, ...]], compiled: Compiled) -> Compiled:
        with self._lock:
            if key in self._entries:
                return self._entries[key]
            self._schema_bytes += len(key[0])
            while self._entries and (
                len(self._entries) >= _MAX_SCHEMAS or self._schema_bytes > _MAX_SCHEMA_BYTES
            ):
                oldest = next(iter(self._entries))
                self._schema_bytes -= len(oldest[0])
                del self._entries[oldest]
            self._entries[key] = compiled
        return compiled
