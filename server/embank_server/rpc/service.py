"""The Embeddings service of a server that holds tables."""

import asyncio
from collections.abc import Callable

from embank_server.engine.devices import open_device
from embank_server.engine.engine import Engine
from embank_server.monitoring.metrics import ServerMetrics
from embank_server.rpc import tables, transforms
from embank_server.rpc.calls import Call
from embank_server.rpc.hosting import Rpc
from embank_server.rpc.lookups import Lookups
from embank_server.settings import ServeSettings

_TRANSFORMS = {
    "Convert": transforms.decode_convert,
    "Rebatch": transforms.decode_rebatch,
    "Pad": transforms.decode_pad,
}


class TableService:
    def __init__(self, settings: ServeSettings, worker: int) -> None:
        self.metrics = ServerMetrics()
        self._limits = settings.host.limits
        device = open_device(settings.devices[worker], settings.host_tables)
        self._engine = Engine(settings, device, self.metrics)
        self._transforms = transforms.Transforms(device)
        self.lookup = Lookups(self._engine, self._limits, self.metrics).lookup

    async def start(self, on_fatal: Callable[[Exception], object]) -> None:
        await asyncio.to_thread(self._engine.load)
        self._engine.start(on_fatal)

    async def answer(self, rpc: Rpc, request: bytes, call: Call) -> bytes:
        if rpc == "ListTables":
            return await tables.list_tables(self._engine, self._limits, request, call)
        if rpc == "Upsert":
            return await tables.upsert(self._engine, self._limits, request, call)
        return await self._transforms.answer(_TRANSFORMS[rpc], request, call)

    async def close(self) -> None:
        await asyncio.to_thread(self._engine.close)
