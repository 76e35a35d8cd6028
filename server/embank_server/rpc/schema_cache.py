"""Compiles schemas away from the step and the event loop, and keeps what is in use."""

import asyncio
import contextlib
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from embank_server.rpc.calls import outcome
from embank_server.transport.interface import Message

Compiled = TypeVar("Compiled")
Key = tuple[bytes, *tuple[Hashable, ...]]  # A schema, and what it was compiled against.

_LONG_SCHEMA_BYTES = 16 << 10  # Some hundreds of features. Shorter ones do not wait behind these.
_SHORT_SWITCH_S = 0.00005


class SchemaCache(Generic[Compiled]):
    """Holds up to `most_bytes`, and drops what has gone unused for longest.

    `get` is for any thread, and `compiled` belongs to the event loop.
    """

    def __init__(self, most_bytes: int, size_of: Callable[[Compiled], int]) -> None:
        self.size_bytes = 0
        self._most_bytes = most_bytes
        self._size_of = size_of
        self._entries: OrderedDict[Key, tuple[Compiled, int]] = OrderedDict()
        self._changing = threading.Lock()
        self._threads = [ThreadPoolExecutor(1, "embank-compile") for _ in ("short", "long")]
        self._lines: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    def get(self, key: Key) -> Compiled | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    async def compiled(self, key: Key, make: Callable[[], Compiled], asker: Message) -> Compiled:
        """Raises what `make` does. Callers take turns, and so do the connections of each."""
        if (found := self.get(key)) is not None:
            return found
        is_long = len(key[0]) > _LONG_SCHEMA_BYTES
        async with (
            self._line(is_long, asker.caller, asker.connection_id),
            self._line(is_long, asker.caller),
        ):
            if (found := self.get(key)) is not None:
                return found
            with _short_switches():
                return await outcome(self._threads[is_long].submit(self.add, key, make))

    def _line(self, *whose: Hashable) -> asyncio.Lock:
        return self._lines.setdefault(whose, asyncio.Lock())

    def add(self, key: Key, make: Callable[[], Compiled]) -> Compiled:
        if (found := self.get(key)) is not None:  # Another caller has asked for it too.
            return found
        compiled = make()
        size_bytes = len(key[0]) + self._size_of(compiled)
        with self._changing:
            self.size_bytes += size_bytes
            while self._entries and self.size_bytes > self._most_bytes:
                self.size_bytes -= self._entries.popitem(last=False)[1][1]
            self._entries[key] = compiled, size_bytes
        return compiled


_usual_switches_s: list[float] = []  # One for each compilation under way.


@contextlib.contextmanager
def _short_switches() -> Iterator[None]:
    """Compiling holds the GIL, so a step waits for one switch at each return to Python."""
    _usual_switches_s.append(sys.getswitchinterval())
    sys.setswitchinterval(_SHORT_SWITCH_S)
    try:
        yield
    finally:
        sys.setswitchinterval(_usual_switches_s.pop())
