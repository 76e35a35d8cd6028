"""The native transport: Python's side of the Rust crate in server/native."""

import asyncio
import contextlib
import functools
import logging
import re
import socket
import threading
import time
from collections.abc import Callable

from embank_server.addresses import UnixAddress
from embank_server.errors import CannotServe
from embank_server.transport import _native, interface
from embank_server.transport.interface import Pems, Span, Wiring

log = logging.getLogger(__name__)

_HANDSHAKE_LINES, _HANDSHAKE_PERIOD_S = 10, 60.0


def _check_twins() -> None:
    for record in interface.Arrival, interface.Reply:
        offsets = {name: field[1] for name, field in (record.dtype.fields or {}).items()}
        if _native.layouts()[record.__name__] != (record.dtype.itemsize, offsets):
            raise CannotServe("the native transport was built from other source; install again")


_check_twins()


class NativeTransport:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        engine = wiring.engine if isinstance(wiring.engine, interface.Engine) else None
        if wiring.io_threads == 0 and not engine:
            raise CannotServe("--io-threads must be at least 1: a router has no engine's thread")
        self._bell, doorbell = socket.socketpair()
        self._bell.setblocking(False)
        doorbell.setblocking(False)
        self._server = _native.Server(
            wiring.rules,
            dict(wiring.refusals),
            wiring.pems and _Certificates(wiring.pems).current,
            doorbell.detach(),
            wiring.io_threads or (0 if engine else 1),
            engine,
        )
        self.set_tokens = self._server.set_tokens
        self.set_shares = self._server.set_shares
        self.set_closed = self._server.set_closed
        self.heartbeat = self._server.heartbeat
        self.held = self._server.held
        self.refused = self._server.refused

    async def start(self) -> None:
        wiring = self._wiring
        for address in wiring.listen:
            for listener in address.listeners(wiring.shares_port):
                listener.setblocking(False)
                self._server.listen(listener.detach(), isinstance(address, UnixAddress))
        asyncio.get_running_loop().add_reader(self._bell, self._deliver)
        if isinstance(wiring.engine, interface.Engine):
            self._start_lane(wiring.engine.usual, is_heavy=False)
            self._start_lane(wiring.engine.heavy, is_heavy=True)

    async def stop(self, grace_s: float) -> None:
        self._server.stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                while self._server.connections():
                    await asyncio.sleep(0.01)
        for address in self._wiring.listen:
            if isinstance(address, UnixAddress):
                address.path.unlink(missing_ok=True)

    def _start_lane(self, lane: interface.Lane, is_heavy: bool) -> None:
        steps = [lane.new_step() for _ in range(lane.permits)]
        batches = [self._server.batch(is_heavy, step.messages, step.replies) for step in steps]
        for runner in self._server.runners(is_heavy):
            work = functools.partial(self._run, runner, steps, batches)
            threading.Thread(target=work, name="embank-engine", daemon=True).start()

    def _run(
        self, runner: _native.Runner, steps: list[interface.Step], batches: list[_native.Batch]
    ) -> None:
        try:
            while True:
                permit, count = runner.take()
                steps[permit](batches[permit], count)
        except Exception as error:  # The step answers for each request, so this is a bug.
            self._wiring.on_fatal(error)

    def _deliver(self) -> None:
        self._bell.recv(64)
        messages, gone, spans, has_lookups = self._server.events()
        for message in messages:
            self._wiring.on_message(message)
        if has_lookups and not isinstance(on_lookups := self._wiring.engine, interface.Engine):
            on_lookups(self._server.next_lookup)
        for call_id in gone:
            self._wiring.on_gone(call_id)
        for span in spans:
            self._wiring.on_span(Span(*span))


class _Certificates:
    """rustls is stricter than OpenSSL, so it may refuse files that have passed their check."""

    def __init__(self, pems: Callable[[], Pems]) -> None:
        self._pems, self._failures = pems, _FailedHandshakes()
        self._configure = functools.lru_cache(1)(self._configure_anew)
        try:
            self._tls = _native.Tls(*pems(), self._failures.log)
        except ValueError as error:
            raise CannotServe(_unusable(error)) from None

    def current(self) -> _native.Tls:
        self._configure(self._pems())
        return self._tls

    def _configure_anew(self, pems: Pems) -> None:
        try:
            self._tls = _native.Tls(*pems, self._failures.log)
        except ValueError as error:
            log.warning("%s; keeping the certificate in use", _unusable(error))


class _FailedHandshakes:
    """Logs each cause once in a period, and only a few causes: anyone can make handshakes fail."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._ends_at, self._unlogged = 0.0, 0
        self._lock = threading.Lock()

    def log(self, peer: str | None, cause: str) -> None:
        with self._lock:
            if time.monotonic() >= self._ends_at:
                self._logged, self._ends_at = set(), time.monotonic() + _HANDSHAKE_PERIOD_S
            kind = re.sub(r"\d+", "", cause)  # Such as the time at which a certificate was checked.
            if kind in self._logged or len(self._logged) >= _HANDSHAKE_LINES:
                self._unlogged += 1
                return
            self._logged.add(kind)
            unlogged, self._unlogged = self._unlogged, 0
        others = f" ({unlogged:,} more failed since the last such line)" if unlogged else ""
        log.warning("TLS with %s failed: %.300s%s", peer or "a local client", cause, others)


def _unusable(error: ValueError) -> str:
    return f"the native transport cannot use the TLS files ({error}); --transport grpcio may"
