"""How the router reaches shards. Finding, checking and choosing replicas is left to gRPC."""

import json
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

import grpc

from embank.transport.calls import WRITES
from embank.transport.channels import KEEPALIVE
from embank_server.access.token_files import tokens_in
from embank_server.errors import CannotServe
from embank_server.rpc.hosting.host import Rpc
from embank_server.rpc.hosting.methods import SERVICE
from embank_server.settings import RouteSettings

Headers = tuple[tuple[str, str], ...]

_FORWARDED = {"authorization", "traceparent", "tracestate", "baggage"}
_READS = ["Lookup", *(rpc for rpc in get_args(Rpc) if rpc not in WRITES)]

_SERVICE_CONFIG = {
    "loadBalancingConfig": [{"round_robin": {}}],
    "healthCheckConfig": {"serviceName": SERVICE},
    "methodConfig": [
        {
            "name": [{"service": SERVICE, "method": rpc} for rpc in _READS],
            # The pauses add up to more than the time to reconnect to a replica that has just
            # come back. A server that is stopping cancels the calls that it has not yet read.
            "retryPolicy": {
                "maxAttempts": 5,
                "initialBackoff": "0.01s",
                "backoffMultiplier": 5,
                "maxBackoff": "1s",
                "retryableStatusCodes": ["UNAVAILABLE", "CANCELLED"],
            },
        }
    ],
}
_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.service_config", json.dumps(_SERVICE_CONFIG)),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.per_rpc_retry_buffer_size", 2**31 - 1),  # Or a request over 256 KiB is not retried.
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # Each channel has connections of its own.
    ("grpc.enable_channelz", 0),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    *KEEPALIVE,
]


def forwarded(metadata: Iterable[Any] | None) -> Headers:
    """Those of a caller's headers that go on to the shards."""
    return tuple((key, value) for key, value in metadata or () if key in _FORWARDED)


class Dialer:
    """Opens channels with the credentials that the files held when they were last read."""

    def __init__(self, settings: RouteSettings) -> None:
        self._settings = settings
        self._pems: list[bytes | None] = []
        self.own_headers: Headers = ()  # Never sent on a caller's behalf.
        self.reread()

    def reread(self) -> bool:
        """True if channels must be opened anew. A bad file raises, and changes nothing."""
        settings = self._settings
        if settings.token_file is not None:
            if len(tokens := tokens_in(settings.token_file)) != 1:
                raise CannotServe(f"{settings.token_file} must hold one token, not {len(tokens)}")
            self.own_headers = (("authorization", f"Bearer {tokens[0]}"),)
        files = settings.tls_ca, settings.tls_key, settings.tls_cert
        pems = [file.read_bytes() if file else None for file in files]
        if pems == self._pems:
            return False
        _check(*files)
        self._pems = pems
        return True

    def open(self, address: str) -> grpc.aio.Channel:
        if self._settings.tls_ca is None:
            return grpc.aio.insecure_channel(address, _OPTIONS)
        name = self._settings.tls_server_name
        options = [*_OPTIONS, ("grpc.ssl_target_name_override", name)] if name else _OPTIONS
        return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(*self._pems), options)


def _check(ca: Path | None, key: Path | None, cert: Path | None) -> None:
    """gRPC would take bad files, and fail every handshake."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    what = f"{ca} holds no PEM certificate"
    try:
        if ca is not None:
            context.load_verify_locations(ca)
        if cert is not None:
            what = f"{cert} and {key} are not a PEM certificate and its unencrypted key"
            context.load_cert_chain(cert, key, password="")
    except OSError:
        raise CannotServe(what) from None
