"""The transport on grpc.aio, for installs without Rust. The native one is tested against it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from time import monotonic_ns, sleep
from typing import Any

import grpc

from embank_server.errors import CannotServe
from embank_server.transport.grpcio_calls import Context, Exchange, Hub
from embank_server.transport.interface import Method, Pems, Span, Status, Verdicts, Wiring

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_CANCELLED = Status(grpc.StatusCode.CANCELLED.value[0], "the caller has gone")
_OK = Status(0, "")


class GrpcioTransport:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._hub = Hub(wiring)
        self._server: grpc.aio.Server

    async def start(self) -> None:
        wiring = self._wiring
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)
        interceptors = [_TokenCheck(self._hub, self._end)] if self._hub.tokens else []
        self._server = grpc.aio.server(interceptors=interceptors, options=_options(wiring))
        self._server.add_generic_rpc_handlers([_Handlers(wiring.rules.methods, self._handler)])
        credentials = wiring.pems and _credentials(wiring.pems)
        for address in wiring.listen:
            try:
                if credentials:
                    self._server.add_secure_port(str(address), credentials)
                else:
                    self._server.add_insecure_port(str(address))
            except RuntimeError:
                raise CannotServe(f"cannot listen on {address}") from None
        await self._server.start()

    def set_tokens(self, tokens: Mapping[str, Verdicts]) -> None:
        self._hub.tokens = tokens

    def set_shares(self, shares: Mapping[int, float]) -> None:
        self._hub.shares.update(shares)

    def set_closed(self, refusal: str | None) -> None:
        self._hub.close(refusal)

    def heartbeat(self, wait_s: float, is_stuck: bool) -> None:
        sleep(wait_s)

    def held(self) -> tuple[int, int, int]:
        pools = self._hub.pools
        return pools.bytes.total, pools.requests.total + self._hub.unsent(), pools.streams.total

    def refused(self) -> Mapping[tuple[str, str, int], int]:
        return self._hub.refused.copy()

    async def stop(self, grace_s: float) -> None:
        await self._server.stop(grace_s)

    def _handler(self, method: Method) -> Any:
        """Without serializers, so that handlers take and give bytes."""
        handle = partial(self._handle, method)
        if method.reads_stream:
            return grpc.stream_stream_rpc_method_handler(handle)
        if method.writes_stream:
            return grpc.unary_stream_rpc_method_handler(handle)
        return grpc.unary_unary_rpc_method_handler(handle)

    async def _handle(self, method: Method, request: Any, context: Context) -> bytes | None:
        hub = self._hub
        verdict = hub.check_token(method.path, context.invocation_metadata()) if hub.tokens else 0
        if isinstance(verdict, Status):  # It was revoked while gRPC read the message.
            await self._end(method, context, monotonic_ns(), verdict)
            return None
        exchange = Exchange(hub, method, context, verdict)
        # gRPC's task ends when the reply has been written. A callback on the context would make a
        # reference cycle, which would keep the reply alive until a garbage collection.
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(exchange.leave)
        try:
            outcome = await (exchange.stream if method.writes_stream else exchange.unary)(request)
        except asyncio.CancelledError:
            self._trace(method, context, exchange.began_ns, _CANCELLED)
            raise
        if isinstance(outcome, Status):
            await self._end(method, context, exchange.began_ns, outcome)
            return None
        self._trace(method, context, exchange.began_ns, _OK)
        return outcome

    async def _end(self, method: Method, context: Context, began_ns: int, status: Status) -> None:
        self._trace(method, context, began_ns, status)
        await context.abort(_CODES[status.code], status.message, tuple(status.trailers))

    def _trace(self, method: Method, context: Context, began_ns: int, status: Status) -> None:
        if (traced := self._wiring.rules.traced) is not None and not method.is_health:
            headers = Exchange.text_headers(context)
            if not traced or traced in dict(headers):
                span = Span(method.path, headers, began_ns, monotonic_ns(), *status[:2])
                self._wiring.on_span(span)


class _Handlers(grpc.GenericRpcHandler):
    def __init__(self, methods: Any, handler: Callable[[Method], Any]) -> None:
        self._by_path = {method.path: handler(method) for method in methods}

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        return self._by_path.get(handler_call_details.method)


class _TokenCheck(grpc.aio.ServerInterceptor):
    """Only an interceptor runs before gRPC reads a unary call's message."""

    def __init__(self, hub: Hub, end: Callable[[Method, Context, int, Status], Any]) -> None:
        self._hub = hub
        self._end = end
        self._methods = {method.path: method for method in hub.rules.methods}

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        path = handler_call_details.method
        status = self._hub.check_token(path, handler_call_details.invocation_metadata)
        if not isinstance(status, Status):
            return await continuation(handler_call_details)

        async def refuse(_: object, context: Context) -> None:
            await self._end(self._methods[path], context, monotonic_ns(), status)

        return grpc.stream_stream_rpc_method_handler(refuse)  # Of any kind, it reads no message.


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback for each caller that leaves while its reply is being written."""
    return not str(record.msg).startswith("ExecuteBatchError")


def _options(wiring: Wiring) -> list[tuple[str, int]]:
    rules = wiring.rules
    options: dict[str, float] = {
        "grpc.so_reuseport": wiring.shares_port,
        "grpc.max_receive_message_length": rules.request_bytes,
        "grpc.max_send_message_length": -1,
        "grpc.keepalive_time_ms": 1000 * rules.ping_after_s,
        "grpc.keepalive_timeout_ms": 1000 * rules.ping_timeout_s,
        "grpc.http2.ping_timeout_ms": 1000 * rules.ping_timeout_s,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.max_pings_without_data": 0,
        "grpc.http2.min_ping_interval_without_data_ms": 5_000,
        "grpc.server_handshake_timeout_ms": 10_000,
        "grpc.max_allowed_incoming_connections": rules.connections,
        "grpc.enable_channelz": 0,
    }
    if rules.age_s is not None:
        options["grpc.max_connection_age_ms"] = 1000 * rules.age_s
    return [(name, int(value)) for name, value in options.items()]


def _credentials(pems: Callable[[], Pems]) -> grpc.ServerCredentials:
    in_use = pems()

    def configuration() -> grpc.ServerCertificateConfiguration:
        key, chain, client_ca = in_use
        return grpc.ssl_server_certificate_configuration([(key, chain)], client_ca)

    def renewed() -> Any:
        """gRPC asks before every handshake. None keeps what it has."""
        nonlocal in_use
        before, in_use = in_use, pems()
        return None if in_use == before else configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), renewed, in_use[2] is not None)
