"""A pool of lookup streams to one shard. A request on a stream costs far less than a call.

A stream stays with the replica that round robin gave it. So streams are short-lived, and whatever
one fails to answer is left to a unary call, which gRPC retries.

The SDK's `Pool` would not do: its streams have one token, and last until they fail.
"""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any

import grpc

from embank.async_client import AsyncStream
from embank.errors import EmbankError
from embank.transport.bundles import MAX_BUNDLE_BYTES, StreamEnded
from embank_server.router.shards.channels import Headers
from embank_server.rpc.hosting.methods import SERVICE

_MAX_AGE_S = 1.0  # Also how long a token that a shard has revoked goes on working.
_MAX_STREAMS = 64
_LONGEST_WAIT_S = 3600.0


class _PooledStream:
    def __init__(self, channel: grpc.aio.Channel, headers: Headers) -> None:
        method: Any = channel.stream_stream(f"/{SERVICE}/LookupStream")
        self.stream = AsyncStream(partial(method, metadata=headers))
        self.unanswered = 0
        self.usable = True


class Sent(asyncio.Future[memoryview | EmbankError | None]):
    """One lookup to a shard. Its result is what its stream answered, or None if no stream will.

    Whoever made it must close it. `deadline` is by `perf_counter`.
    """

    def __init__(
        self, request: bytes, headers: Headers, deadline: float, patience_s: float
    ) -> None:
        super().__init__()
        self.request, self.headers, self.deadline = request, headers, deadline
        self.patience_s = patience_s
        self.sent_at = self.answered_at = perf_counter()
        self.stream: _PooledStream | None = None
        self.tag = 0

    def set_result(self, result: memoryview | EmbankError | None, /) -> None:
        self.answered_at = perf_counter()
        super().set_result(result)

    def set_exception(self, exception: Any, /) -> None:
        self.set_result(None if isinstance(exception, StreamEnded) else exception)

    def close(self) -> None:
        if pooled := self.stream:
            pooled.unanswered -= 1
            if not self.done():  # A hedge has overtaken it, or its caller has left.
                pooled.usable = False
                pooled.stream.bundles.forget(self.tag)


class StreamPool:
    """A stream for each channel and token."""

    def __init__(self, channels: Sequence[grpc.aio.Channel]) -> None:
        self._channels = channels
        self._streams: dict[tuple[int, Headers], _PooledStream] = {}
        self._closers: set[asyncio.Task[None]] = set()
        self._turn = 0

    def send(self, sent: Sent, timeout_s: float) -> None:
        # Trace headers belong to one request, and a stream has one set for all.
        is_plain = all(key == "authorization" for key, _ in sent.headers)
        if is_plain and len(sent.request) <= MAX_BUNDLE_BYTES:
            sent.stream = self._choose(sent.headers)
        if sent.stream is None:
            sent.set_result(None)
            return
        deadline = time.monotonic() + min(timeout_s, _LONGEST_WAIT_S)
        sent.tag = sent.stream.stream.send(sent.request, deadline, sent)
        sent.stream.unanswered += 1

    def _choose(self, headers: Headers) -> _PooledStream | None:
        """The stream that is about to send a message, or else the next one."""
        pooled = self._streams.get((self._turn, headers))
        if pooled is None or not pooled.stream.bundles.about_to_send:
            self._turn = (self._turn + 1) % len(self._channels)
            pooled = self._streams.get((self._turn, headers))
        if pooled is not None and pooled.usable and not pooled.stream.bundles.ended:
            return pooled
        if len(self._closers) >= _MAX_STREAMS:
            return None
        key = self._turn, headers
        pooled = self._streams[key] = _PooledStream(self._channels[self._turn], headers)
        closer = asyncio.create_task(self._close_when_old(key, pooled))
        self._closers.add(closer)
        closer.add_done_callback(self._closers.discard)
        return pooled

    async def _close_when_old(self, key: tuple[int, Headers], pooled: _PooledStream) -> None:
        await asyncio.sleep(_MAX_AGE_S)
        if self._streams.get(key) is pooled:
            del self._streams[key]
        while pooled.unanswered:
            await asyncio.sleep(_MAX_AGE_S)
        await pooled.stream.close()
