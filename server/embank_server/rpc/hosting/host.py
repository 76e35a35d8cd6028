"""Runs a service on a transport, from its first listen to the end of its drain."""

import asyncio
import gc
import logging
import signal
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast

from embank_server.access.callers import Callers
from embank_server.access.usage import Usage
from embank_server.errors import CannotServe
from embank_server.monitoring.instruments import Labels
from embank_server.monitoring.metrics import SECONDS, CallMetrics
from embank_server.rpc.calls import Call, Calls
from embank_server.rpc.hosting import standard
from embank_server.rpc.hosting.methods import METHODS, REFLECTION, rpc_name
from embank_server.rpc.hosting.rules import REFUSALS, rules_of
from embank_server.rpc.hosting.tls import Certificates
from embank_server.rpc.hosting.tokens import verdicts
from embank_server.rpc.hosting.watchdog import Watchdog
from embank_server.rpc.status import CODES, status_of
from embank_server.settings import HostSettings
from embank_server.transport import interface
from embank_server.transport.choice import open_transport
from embank_server.transport.interface import Message, Wiring

if TYPE_CHECKING:
    from embank_server.rpc.hosting.tracing import Tracing

log = logging.getLogger(__name__)

Rpc = Literal["Convert", "Rebatch", "Pad", "ListTables", "Upsert", "Erase", "ListSources"]


class Service(Protocol):
    """A server or a router."""

    @property
    def metrics(self) -> CallMetrics: ...

    def lookups(self, calls: Calls) -> interface.Engine | interface.OnLookups:
        """What takes the messages of lookups: in batches, or one by one on the event loop."""

    async def start(self, on_fatal: Callable[[Exception], object]) -> None:
        """Returns when ready to serve. `on_fatal` ends the process, from any thread."""

    async def answer(self, rpc: Rpc, call: Call) -> Sequence[Any]:
        """The buffers of the reply to any other RPC. What it raises fails that one request."""

    def busy(self) -> Mapping[Hashable, int]:
        """For the watchdog, from its thread."""

    async def close(self) -> None: ...


class Host:
    def __init__(self, settings: HostSettings, service: Service) -> None:
        self._settings = settings
        self._service = service
        self._loop = asyncio.get_running_loop()
        self._stopping: asyncio.Future[Exception | None] = self._loop.create_future()
        self._callers = Callers(settings.access, settings.read_tokens, settings.write_tokens)
        self._calls = Calls(settings.limits, service.metrics, self._callers, self.stop)
        self._health = standard.Health()
        self._is_ready = False
        self._watchdog = Watchdog(service.busy, self._update)
        self._tracing = _tracing(settings.trace_endpoint)
        wiring = Wiring(
            listen=settings.listen,
            shares_port=settings.workers > 1,
            io_threads=settings.io_threads,
            rules=rules_of(settings),
            refusals={name: status_of(refusal) for name, refusal in REFUSALS.items()},
            pems=Certificates(settings.tls).current if settings.tls else None,
            engine=service.lookups(self._calls),
            on_message=self._on_message,
            on_gone=self._on_gone,
            on_span=self._tracing.record if self._tracing else lambda _: None,
            on_fatal=self.stop,
        )
        self._transport = open_transport(settings.transport, wiring)
        self._set_tokens()
        self._transport.set_closed("starting")
        self._export_metrics()

    def stop(self, cause: Exception | None = None) -> None:
        """From any thread. With a `cause`, `run` raises it and does not drain."""
        self._loop.call_soon_threadsafe(self._stop, cause)

    def _stop(self, cause: Exception | None) -> None:
        if not self._stopping.done():
            self._stopping.set_result(cause)

    async def run(self, on_ready: Callable[[], object]) -> None:
        for number in signal.SIGTERM, signal.SIGINT:
            self._loop.add_signal_handler(number, self.stop)
        await self._transport.start()
        starting: asyncio.Future[Any] = asyncio.ensure_future(self._service.start(self.stop))
        await asyncio.wait([starting, self._stopping], return_when=asyncio.FIRST_COMPLETED)
        if not starting.done():
            return
        starting.result()
        gc.freeze()  # What start-up made stays, and a full collection need not walk it.
        self._set_ready(True)
        self._transport.set_closed(None)
        heartbeat = self._transport.heartbeat
        threading.Thread(target=self._watchdog.run, args=[heartbeat], daemon=True).start()
        on_ready()
        cause = await self._stopping
        self._set_ready(False)
        if cause is not None:
            raise cause
        await self._drain()

    async def _drain(self) -> None:
        log.info("draining")
        await asyncio.sleep(self._settings.drain_delay_s)  # Load balancers take time to notice.
        self._transport.set_closed("stopping")
        give_up_at = self._loop.time() + self._settings.drain_timeout_s
        while True:
            await asyncio.sleep(0.05)
            _, requests, streams = self._transport.held()
            if not (requests or streams):
                break
            if self._loop.time() > give_up_at:
                log.warning("gave up on %d requests at --drain-timeout-s", requests)
                break
        self._health.end_watches()
        await self._transport.stop(grace_s=1)
        await self._service.close()
        if self._tracing is not None:
            await asyncio.to_thread(self._tracing.close)

    def _on_message(self, message: Message) -> None:
        method = METHODS[message.path]
        if method.is_health:
            self._health.answer(message)
        elif method.path == REFLECTION:
            standard.reflect(message)
        else:
            call = Call(self._calls, message)
            call.run(self._service.answer(cast(Rpc, rpc_name(method.path)), call))

    def _on_gone(self, call_id: int) -> None:
        self._calls.on_gone(call_id)
        self._health.on_gone(call_id)

    def _set_ready(self, is_ready: bool) -> None:
        self._is_ready = is_ready
        self._update()

    def _is_serving(self) -> bool:
        return self._is_ready and not self._watchdog.is_stuck

    def _update(self) -> None:
        """Also runs twice a second."""
        self._health.set(self._is_serving())
        if self._callers.reread():
            self._set_tokens()

    def _set_tokens(self) -> None:
        self._transport.set_shares(self._callers.shares)
        self._transport.set_tokens(verdicts(self._callers))

    def _export_metrics(self) -> None:
        metrics, held = self._service.metrics, self._transport.held
        metrics.serving.watch(self._is_serving)
        metrics.transport.values[self._settings.transport,] = 1
        metrics.queue_bytes.watch(lambda: held()[0])
        metrics.queue_requests.watch(lambda: held()[1])
        metrics.streams.watch(lambda: held()[2])

        def refused(labels: Callable[[str, str], Labels], whole: bool) -> dict[Labels, list[float]]:
            counts: Counter[Labels] = Counter()
            for (path, name, _), count in self._transport.refused().items():
                if not METHODS[path].is_health and (_is_request(path, name) or not whole):
                    counts[labels(rpc_name(path), REFUSALS[name].reason)] += count
            return {key: [count] for key, count in counts.items()}

        def instant() -> dict[Labels, list[float]]:
            counts = refused(lambda rpc, _: (rpc,), whole=True)
            return {key: [*count, *[0] * (len(SECONDS) + 1)] for key, count in counts.items()}

        codes = {str(reason): code.name for reason, code in CODES.items()}
        metrics.refusals.include(lambda: refused(lambda _, reason: (reason,), whole=False))
        metrics.requests.include(lambda: refused(lambda rpc, why: (rpc, codes[why]), whole=True))
        metrics.request_seconds.include(instant)
        if self._callers.path is not None:
            self._calls.usage.export(metrics, self._callers, self._refused_by_caller)

    def _refused_by_caller(self) -> Usage:
        usage = Usage()
        for (path, name, caller), count in self._transport.refused().items():
            usage.requests[caller] += count * _is_request(path, name)
            usage.refusals[caller, REFUSALS[name].reason] += count
        return usage


def _is_request(path: str, refusal: str) -> bool:
    """A stream's end and an unread reply are refusals, but no further requests."""
    is_denied = REFUSALS[refusal].reason == "BAD_TOKEN"
    return is_denied or (refusal != "stall" and not METHODS[path].reads_stream)


def _tracing(endpoint: str | None) -> "Tracing | None":
    if endpoint is None:
        return None
    try:
        from embank_server.rpc.hosting.tracing import Tracing
    except ModuleNotFoundError:
        raise CannotServe(
            '--trace-endpoint needs the tracing extra: pip install ".[tracing]"'
        ) from None
    return Tracing(endpoint)
