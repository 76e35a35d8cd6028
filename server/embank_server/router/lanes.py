"""Lookups to one shard over streams, which cost far less than a call each.

A stream stays with the replica that round robin gave it. So streams are short-lived, and whatever
one fails to answer is left to a unary call, which gRPC retries.
"""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any

import grpc

from embank.async_client import AsyncStream
from embank.bundles import MAX_BUNDLE_BYTES, StreamEnded
from embank.errors import EmbankError
from embank_server.router.channels import Headers
from embank_server.rpc.methods import SERVICE

_AGE_S = 1.0  # Also how long a token that a shard has revoked goes on working.
_MOST_LANES = 64
_LONGEST_WAIT_S = 3600.0


class _Lane:
    def __init__(self, channel: grpc.aio.Channel, headers: Headers) -> None:
        method: Any = channel.stream_stream(f"/{SERVICE}/LookupStream")
        self.stream = AsyncStream(partial(method, metadata=headers))
        self.asked = 0
        self.usable = True


class Lanes:
    """A stream for each channel and token."""

    def __init__(self, channels: Sequence[grpc.aio.Channel]) -> None:
        self._channels = channels
        self._lanes: dict[tuple[int, Headers], _Lane] = {}
        self._keepers: set[asyncio.Task[None]] = set()
        self._turn = 0

    async def ask(
        self, request: bytes, headers: Headers, deadline: float
    ) -> memoryview | EmbankError | None:
        """None if the request is yet to be answered. `deadline` is by `perf_counter`."""
        # Trace headers belong to one request, and a stream has one set for all.
        if len(request) > MAX_BUNDLE_BYTES or any(key != "authorization" for key, _ in headers):
            return None
        if (lane := self._lane(headers)) is None:
            return None
        lane.asked += 1
        try:
            timeout_s = min(deadline - perf_counter(), _LONGEST_WAIT_S)
            return await lane.stream.ask(request, time.monotonic() + timeout_s)
        except StreamEnded:
            lane.usable = False
            return None
        except EmbankError as error:
            return error
        except asyncio.CancelledError:  # A hedge has overtaken it, or its caller has left.
            lane.usable = False
            raise
        finally:
            lane.asked -= 1

    def _lane(self, headers: Headers) -> _Lane | None:
        """The one that is gathering a message, or else the next."""
        lane = self._lanes.get((self._turn, headers))
        if lane is None or not lane.stream.bundles.gathering:
            self._turn = (self._turn + 1) % len(self._channels)
            lane = self._lanes.get((self._turn, headers))
        if lane is not None and lane.usable:
            return lane
        if len(self._keepers) >= _MOST_LANES:
            return None
        key = self._turn, headers
        lane = self._lanes[key] = _Lane(self._channels[self._turn], headers)
        keeper = asyncio.create_task(self._keep(key, lane))
        self._keepers.add(keeper)
        keeper.add_done_callback(self._keepers.discard)
        return lane

    async def _keep(self, key: tuple[int, Headers], lane: _Lane) -> None:
        await asyncio.sleep(_AGE_S)
        if self._lanes.get(key) is lane:
            del self._lanes[key]
        while lane.asked:
            await asyncio.sleep(_AGE_S)
        await lane.stream.close()
