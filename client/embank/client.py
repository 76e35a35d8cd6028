"""The blocking client."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, wraps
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


def _blocking(
    prepare: Callable[Concatenate[Session, P], Call[T]],
) -> Callable[Concatenate["Client", P], T]:
    @wraps(prepare)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = prepare(self, *args, **kwargs)
        while True:
            try:
                return call.decode(self._attempt(call))
            except EmbankError as error:
                time.sleep(call.pause_after(error))

    return method


class Client(Remote):
    """Calls an Embank server or router. Threads may share one; after a fork it reconnects.

    Every method also takes `timeout_s`, and `headers`: gRPC metadata such as a `traceparent`.
    """

    _pool: "Pool[_Stream] | None" = None

    lookup = _blocking(table_calls.lookup)
    rows = _blocking(table_calls.rows)
    score = _blocking(scoring.score)
    search = _blocking(scoring.search)
    tables = _blocking(table_calls.tables)
    upsert = _blocking(table_calls.upsert)
    sources = _blocking(table_calls.sources)
    erase = _blocking(table_calls.erase)
    convert = _blocking(tensor_calls.convert)
    rebatch = _blocking(tensor_calls.rebatch)
    pad = _blocking(tensor_calls.pad)

    def close(self) -> None:
        """Ends the connections. Calls that are under way fail with CANCELLED."""
        with self._lock:
            pool, self._pool, self._closed = self._pool, None, True
        if pool is not None:
            for channel in pool.channels:
                channel.close()
            for stream in pool.streams.values():
                stream.reader.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _attempt(self, call: Call[Any]) -> memoryview:
        if call.may_stream:
            with self._lock:
                stream = self._open_pool().stream()
            with suppress(StreamEnded):  # Sent by itself, the request gets a verdict of its own.
                return stream.ask(call)
        if (pool := self._pool) is None:
            with self._lock:
                pool = self._open_pool()
        method = pool.method(call.rpc)
        forks.busy.append(None)
        try:
            return memoryview(method(call.request, call.remaining_s(), call.headers))
        except grpc.RpcError as failure:
            raise call_error(failure) from None
        except ValueError:  # What gRPC raises if another thread has just closed the channel.
            if self._closed:
                raise closed_error() from None
            raise
        finally:
            forks.busy.pop()

    def _open_pool(self) -> "Pool[_Stream]":
        if self._closed:
            raise closed_error()
        if self._pool is None:
            forks.before_connecting(self)
            _keep_grpc_running()
            self._pool = Pool(self._endpoint, self._connections, grpc, _Stream)
        return self._pool


@cache
def _keep_grpc_running() -> grpc.Channel:
    """gRPC shuts down behind its last channel, and a child that is forked meanwhile hangs.

    Before 1.80, it also reads its sockets only while some thread waits in it, so an idle client
    would miss the answers to its pings. Watching any channel, connected or not, makes one wait.
    """
    unused = grpc.insecure_channel("unix:/dev/null")
    if tuple(map(int, grpc.__version__.split(".")[:2])) < (1, 80):
        unused.subscribe(lambda _: None, try_to_connect=False)
        forks.busy.append(None)
    return unused


class _Stream:
    """One LookupStream. A thread of gRPC's writes its messages, and one of ours reads them."""

    def __init__(self, start: Callable[[Iterator[bytes]], Iterator[bytes]]) -> None:
        self.bundles = Bundles()
        self._changed = threading.Condition(threading.Lock())
        responses = start(self._messages())
        forks.busy.append(None)
        self.reader = threading.Thread(target=self._read, args=[responses], daemon=True)
        self.reader.start()

    def ask(self, call: Call[Any]) -> memoryview:
        answer: Future[memoryview] = Future()
        with self._changed:
            tag = self.bundles.add(call.request, call.deadline, answer)
            self._changed.notify()
        try:
            return answer.result(call.remaining_s())
        except TimeoutError:
            with self._changed:
                self.bundles.forget(tag)
            raise stream_deadline_error() from None

    def _messages(self) -> Iterator[bytes]:
        while True:
            with self._changed:
                while not (message := self.bundles.next_message()):
                    if self.bundles.ended:
                        return
                    self._changed.wait()
            yield message

    def _read(self, responses: Iterator[bytes]) -> None:
        cause = None
        try:
            for message in responses:
                with self._changed:
                    self.bundles.receive(message)
        except grpc.RpcError as failure:
            cause = call_error(failure)
        finally:
            forks.busy.pop()
            with self._changed:
                self.bundles.end(cause)
                self._changed.notify()
