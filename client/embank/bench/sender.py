"""The Python sender. It sends ready-made lookups: no encoding, no arrays and no retries."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Self

import grpc

from embank.async_client import AsyncStream, close_pool
from embank.errors import call_error
from embank.protobuf.fields import integer_field, read_fields
from embank.transport.bundles import StreamEnded
from embank.transport.channels import Endpoint, Tls
from embank.transport.pool import Pool
from embank.v1.lookup_pb2 import LookupRequest, LookupResponse, StageTime

# Few requests ask for stage times, so that asking does not change the figures.
STAGE_TIMES_EVERY = 16
ASK_FOR_STAGE_TIMES = integer_field(LookupRequest.REPORT_STAGE_TIMES_FIELD_NUMBER, 1)


@dataclass(frozen=True)
class Target:
    """A server and how to call it, as `Client` takes them."""

    address: str
    tls: Tls | None = None
    token: str | None = None
    timeout_s: float = 10.0
    connections: int = 4
    stream: bool = False


class Sender:
    """Goes round and round through serialized LookupRequests. Made inside an event loop."""

    def __init__(self, target: Target, requests: Sequence[bytes]) -> None:
        endpoint = Endpoint(target.address, target.tls, target.token)
        self._pool = Pool(endpoint, target.connections, grpc.aio, AsyncStream)
        self._headers = endpoint.headers
        self._target = target
        self._requests = cycle(requests)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await close_pool(self._pool)

    async def send(self, number: int) -> dict[str, float] | None:
        if number % STAGE_TIMES_EVERY:
            await self.ask(next(self._requests))
            return None
        fields = read_fields(await self.ask(next(self._requests) + ASK_FOR_STAGE_TIMES))
        times = fields.get(LookupResponse.STAGE_TIMES_FIELD_NUMBER, ())
        return {each.stage: each.seconds for each in map(StageTime.FromString, map(bytes, times))}

    async def ask(self, request: bytes) -> memoryview:
        """The serialized LookupResponse."""
        timeout_s = self._target.timeout_s
        try:
            if self._target.stream:
                return await self._pool.stream().ask(request, time.monotonic() + timeout_s)
            lookup = self._pool.method("Lookup")
            return memoryview(await lookup(request, timeout=timeout_s, metadata=self._headers))
        except StreamEnded as ended:
            raise ended.cause from None
        except grpc.RpcError as failure:
            raise call_error(failure) from None
