"""The reading half of a client, over tables in this process."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from embank.errors import EmbankError, InvalidRequest, Unavailable, closed_error, stream_error
from embank.methods import scoring, table_calls
from embank.transport.calls import Call, Session
from embank.v1.table_pb2 import ListTablesRequest
from embank_server.access.rights import Rights
from embank_server.engine.devices.choice import device_names, open_device
from embank_server.engine.devices.host_limits import usable_cores
from embank_server.engine.engine import Engine
from embank_server.engine.tables.catalog import Catalog
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.limits import Limits
from embank_server.local.replies import LocalReply
from embank_server.lookup.plan import Plan
from embank_server.lookup.solo import Question, SoloSteps, TooEarly
from embank_server.monitoring.metrics import ServerMetrics
from embank_server.rpc import decoding
from embank_server.rpc.schema_cache import SchemaCache
from embank_server.rpc.status import as_refusal, error_message
from embank_server.rpc.tables import describe_tables
from embank_server.search.jobs import Job
from embank_server.search.searcher import Searcher
from embank_server.settings import EngineSettings
from embank_server.store.backends.opening import locate

P = ParamSpec("P")
T = TypeVar("T")

# The caller's own memory is the only limit, and nothing waits in a queue.
_LIMITS = Limits(max_reply_bytes=2**62, max_ids=2**31 - 1, max_queue_wait_ms=10**9)
_READS_ALL = Rights("", read=("*",), write=())
_open_readers: "weakref.WeakSet[Reader]" = weakref.WeakSet()


def open(
    store: str | os.PathLike[str],
    *,
    device: str = "cpu",
    tables: Sequence[str] = (),
    host_tables: Sequence[str] = (),
    gpu_cache_bytes: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    timeout_s: float = 10.0,
) -> "Reader":
    """Loads a store into this process, and follows it as a server does. It starts no server, and
    never writes to the store.

    Args:
        store: A folder or an s3:// URL.
        device: "cpu", or one GPU such as "cuda:0". There a lookup's outputs are CUDA tensors.
        tables: Globs of the tables to load; all by default.
        host_tables, gpu_cache_bytes, cache_dir: As the flags of `embank-server serve`.
        timeout_s: How long a call waits for a version that is yet to come.
    """
    for name, globs in ("tables", tables), ("host_tables", host_tables):
        if isinstance(globs, str):
            raise InvalidRequest(f"{name} must be a list of globs, such as [{globs!r}]")
    try:
        [device] = device_names(str(device), workers=1)
    except ValueError as error:
        raise InvalidRequest(f"device: {error}") from None
    if device == "cpu" and (host_tables or gpu_cache_bytes is not None):
        raise InvalidRequest("host_tables and gpu_cache_bytes apply to a GPU, not to the cpu")
    settings = EngineSettings(
        store=str(locate(store)),
        devices=[device],
        tables=tuple(tables),
        host_tables=tuple(host_tables),
        gpu_cache_bytes=gpu_cache_bytes,
        cache_dir=None if cache_dir is None else Path(cache_dir),
        sweeps=False,
    )
    return Reader(settings, timeout_s)


def _reading(
    prepare: Callable[Concatenate[Session, P], Call[T]],
) -> Callable[Concatenate["Reader", P], T]:
    @wraps(prepare)
    def method(self: "Reader", /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = prepare(self, *args, **kwargs)
        if self._failure is not None:
            raise self._failure()
        try:
            answer = self._answer(call)
        except Exception as error:
            if self._failure is not None:
                raise self._failure() from None
            raise call.explained(stream_error(error_message(as_refusal(error)))) from None
        return call.decode(answer)

    return method


class Reader(Session):
    """Reads as a `Client` does, with the same errors. Threads may share one."""

    lookup = _reading(table_calls.lookup)
    rows = _reading(table_calls.rows)
    score = _reading(scoring.score)
    search = _reading(scoring.search)
    tables = _reading(table_calls.tables)

    _read_reply = LocalReply

    def __init__(self, settings: EngineSettings, timeout_s: float) -> None:
        super().__init__(timeout_s=timeout_s, max_retries=0)
        self._settings = settings
        self._failure: Callable[[], EmbankError] | None = None
        self._plans: SchemaCache[Plan] = SchemaCache(_LIMITS.plan_bytes, lambda it: it.size_bytes)
        device, metrics = open_device(settings, worker=0), ServerMetrics()
        self._steps = SoloSteps(device, _LIMITS, metrics)
        self._searcher = Searcher(device, usable_cores(), _LIMITS, metrics)
        self._loop = loop = asyncio.new_event_loop()  # Where calls wait for a version.
        threading.Thread(target=_run_and_close, args=[loop], name="embank", daemon=True).start()
        try:
            self._engine = engine = self._wait(_new_engine(settings, device, metrics))
            engine.load()
        except BaseException:
            loop.call_soon_threadsafe(loop.stop)
            raise
        engine.start(partial(_give_up, weakref.ref(self)))
        self._stop = weakref.finalize(self, _stop, engine, loop)
        _open_readers.add(self)

    def close(self) -> None:
        """Stops following the store, and frees the tables once the calls under way have ended."""
        self._failure = closed_error
        self._stop()
        for name in "_engine", "_steps", "_searcher":
            vars(self).pop(name, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _arguments(self) -> dict[str, Any]:
        settings = self._settings
        return {
            "store": str(settings.store),
            "device": settings.devices[0],
            "tables": settings.tables,
            "host_tables": settings.host_tables,
            "gpu_cache_bytes": settings.gpu_cache_bytes,
            "cache_dir": settings.cache_dir and str(settings.cache_dir),
            "timeout_s": self._timeout_s,
        }

    def _answer(self, call: Call[Any]) -> Any:
        if call.rpc == "ListTables":
            request = ListTablesRequest.FromString(call.request)
            snapshot = self._snapshot(call, 0, request.min_version)
            return memoryview(describe_tables(snapshot, request.sample_ids, _READS_ALL))
        question = Question(call.request, self._engine.versions, self._plan)
        while True:
            try:
                if call.rpc == "Lookup":
                    return self._steps.tensors(question)
                if call.rpc == "Search":
                    return memoryview(self._search(Job(question, _LIMITS)))
                return memoryview(self._steps.message(question))
            except TooEarly as early:
                self._snapshot(call, early.version, early.min_version)

    def _search(self, job: Job) -> bytes:
        searcher = self._searcher
        searcher.submit(job)
        try:
            return job.reply.result()
        finally:  # It may have been interrupted.
            searcher.call_off(job)

    def _plan(self, schema: bytes, dtype: int, catalog: Catalog) -> Plan:
        def compile() -> Plan:
            features = decoding.decode_schema(schema, _LIMITS)
            return Plan(features, catalog, decoding.reply_dtype(dtype))

        key = schema, dtype, catalog
        return self._plans.get(key) or self._plans.add(key, compile)

    def _snapshot(self, call: Call[Any], version: int, min_version: int) -> Snapshot:
        return self._wait(self._engine.snapshot(version, min_version, call.remaining_s()))

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        if self._failure is not None:  # The loop may have stopped before the work reached it.
            raise self._failure()
        return future.result()


async def _new_engine(*arguments: Any) -> Engine:
    return Engine(*arguments)


def _run_and_close(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    waiting = asyncio.all_tasks(loop)
    for task in waiting:
        task.cancel()
    loop.run_until_complete(asyncio.wait(waiting) if waiting else asyncio.sleep(0))
    loop.close()


def _stop(engine: Engine, loop: asyncio.AbstractEventLoop) -> None:
    engine.close()
    loop.call_soon_threadsafe(loop.stop)


def _give_up(reference: "weakref.ref[Reader]", error: Exception) -> None:
    if (reader := reference()) is not None:
        reader._failure = partial(Unavailable, str(error), reason="NOT_SERVING")


def _forsake_in_child() -> None:
    """No thread follows the store there, so a reader would go on serving erased rows."""
    for reader in _open_readers:
        message = "the store was opened before a fork; open it again in this process"
        reader._failure = partial(InvalidRequest, message)
        reader._stop.detach()


os.register_at_fork(after_in_child=_forsake_in_child)
