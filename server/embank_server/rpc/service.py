"""The Embeddings service of a server that holds tables."""

import asyncio
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from embank_server.engine.devices.choice import open_device
from embank_server.engine.engine import Engine
from embank_server.monitoring.metrics import ServerMetrics
from embank_server.rpc import tables, transforms
from embank_server.rpc.calls import Call, Calls
from embank_server.rpc.hosting.host import Rpc
from embank_server.rpc.lookups import Lookups
from embank_server.settings import ServeSettings
from embank_server.transport import interface

_HEAVY_PATIENCE = 10  # The largest lookup that the limits allow can take a minute.


class TableService:
    def __init__(self, settings: ServeSettings, worker: int) -> None:
        self.metrics = ServerMetrics()
        self._threads = settings.threads
        device = open_device(settings, worker)
        self._engine = Engine(settings, device, self.metrics)
        self._transforms = transforms.Transforms(settings.threads)
        self._tables = tables.Tables(self._engine)

    def lookups(self, calls: Calls) -> interface.Engine:
        self._lookups = Lookups(self._engine, calls, self.metrics, self._threads)
        return self._lookups.for_transport

    async def start(self, on_fatal: Callable[[Exception], object]) -> None:
        await asyncio.to_thread(self._engine.load)
        self._engine.start(on_fatal)

    async def answer(self, rpc: Rpc, call: Call) -> Sequence[Any]:
        if rpc == "ListTables":
            return [await self._tables.describe(call)]
        if rpc == "Upsert":
            return [await self._tables.upsert(call)]
        if rpc == "ListSources":
            return [await self._tables.sources(call)]
        if rpc == "Erase":
            return [await self._tables.erase(call)]
        return [await self._transforms.answer(rpc, call)]

    def busy(self) -> Mapping[Hashable, int]:
        steps: dict[Hashable, int] = {
            since: _HEAVY_PATIENCE if step.takes_heavy else 1
            for step in self._lookups.steps
            if (since := step.busy_since_ns)
        }
        return {**self._engine.device.busy(), **steps}

    async def close(self) -> None:
        await asyncio.to_thread(self._engine.close)
