"""The asyncio client."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import grpc

from embank.errors import EmbankError, call_error, closed_error
from embank.methods import scoring, table_calls, tensor_calls
from embank.transport import forks
from embank.transport.bundles import Bundles, StreamEnded, stream_deadline_error
from embank.transport.calls import Call, Remote, Session
from embank.transport.pool import Pool

P = ParamSpec("P")
T = TypeVar("T")


def _awaitable(
    prepare: Callable[Concatenate[Session, P], Call[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @wraps(prepare)
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = prepare(self, *args, **kwargs)
        while True:
            try:
                return call.decode(await self._attempt(call))
            except EmbankError as error:
                await asyncio.sleep(call.pause_after(error))

    return method


class AsyncClient(Remote):
    """`Client` for asyncio. It belongs to the event loop of its first call."""

    _pool: "Pool[AsyncStream] | None" = None

    lookup = _awaitable(table_calls.lookup)
    rows = _awaitable(table_calls.rows)
    score = _awaitable(scoring.score)
    search = _awaitable(scoring.search)
    tables = _awaitable(table_calls.tables)
    upsert = _awaitable(table_calls.upsert)
    sources = _awaitable(table_calls.sources)
    erase = _awaitable(table_calls.erase)
    convert = _awaitable(tensor_calls.convert)
    rebatch = _awaitable(tensor_calls.rebatch)
    pad = _awaitable(tensor_calls.pad)

    async def close(self) -> None:
        """Ends the connections. Calls that are under way fail with CANCELLED."""
        pool, self._pool, self._closed = self._pool, None, True
        if pool is not None:
            await close_pool(pool)
            forks.busy.pop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _attempt(self, call: Call[Any]) -> memoryview:
        if call.may_stream:
            with suppress(StreamEnded):  # Sent by itself, the request gets a verdict of its own.
                return await self._open_pool().stream().ask(call.request, call.deadline)
        method = self._open_pool().method(call.rpc)
        try:
            reply = await method(call.request, timeout=call.remaining_s(), metadata=call.headers)
        except grpc.RpcError as failure:
            raise call_error(failure) from None
        except asyncio.CancelledError:
            # gRPC cancels the calls of a closing channel as if their tasks had been cancelled.
            task = asyncio.current_task()
            if self._closed and task is not None and not task.cancelling():
                raise closed_error() from None
            raise
        return memoryview(reply)

    def _open_pool(self) -> "Pool[AsyncStream]":
        if self._closed:
            raise closed_error()
        if self._pool is None:
            forks.before_connecting(self)
            self._pool = Pool(self._endpoint, self._connections, grpc.aio, AsyncStream)
            forks.busy.append(None)
        return self._pool


class AsyncStream:
    """One LookupStream. Requests made in one turn of the event loop share a message."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self.bundles = Bundles()
        self._loop = asyncio.get_running_loop()
        self._waiting = asyncio.Event()
        self._call = start()
        self._writer = asyncio.create_task(self._write())
        self._reader = asyncio.create_task(self._read())

    def send(self, request: bytes, deadline: float, answer: asyncio.Future[Any]) -> int:
        """Returns the tag by which `bundles` can forget the request."""
        tag = self.bundles.add(request, deadline, answer)
        self._waiting.set()
        return tag

    async def ask(self, request: bytes, deadline: float) -> memoryview:
        answer: asyncio.Future[memoryview] = self._loop.create_future()
        tag = self.send(request, deadline, answer)
        timer = self._loop.call_later(deadline - time.monotonic(), _expire, answer)
        try:
            return await answer
        finally:
            timer.cancel()
            self.bundles.forget(tag)

    async def close(self) -> None:
        self.bundles.end(closed_error())
        self._reader.cancel()
        self._writer.cancel()
        await asyncio.wait([self._reader, self._writer])

    async def _write(self) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # The reader learns the cause.
            while True:
                await self._waiting.wait()
                while message := self.bundles.next_message():
                    await self._call.write(message)
                self._waiting.clear()

    async def _read(self) -> None:
        cause = None
        try:
            async for message in self._call:
                self.bundles.receive(message)
        except grpc.RpcError as failure:
            cause = call_error(failure)
        finally:
            self.bundles.end(cause)
            self._writer.cancel()


async def close_pool(pool: Pool[AsyncStream]) -> None:
    for channel in pool.channels:
        await channel.close()
    for stream in pool.streams.values():
        await stream.close()


def _expire(answer: asyncio.Future[memoryview]) -> None:
    if not answer.done():
        answer.set_exception(stream_deadline_error())
