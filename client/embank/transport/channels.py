"""How to reach a server: channel options, TLS and the bearer token."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from embank.errors import InvalidRequest

SERVICE = "/embank.v1.Embeddings/"
_OTHER_SCHEMES = "http://", "https://", "grpc://"

# A connection that has gone silent, busy or idle, is closed within 10 s, and round robin passes
# over its address until it answers again. Servers allow a ping every 5 s.
KEEPALIVE: list[tuple[str, Any]] = [
    ("grpc.keepalive_time_ms", 5500),
    ("grpc.keepalive_timeout_ms", 4000),
    ("grpc.http2.ping_timeout_ms", 4000),  # This one, not the one above, ends the wait for a ping.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", -1),  # The server has the limits.
    ("grpc.max_send_message_length", -1),
    # Otherwise all channels of a process share one connection, and one worker gets every call.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.lb_policy_name", "round_robin"),
    # By default gRPC waits up to two minutes before it looks for a restarted server.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_channelz", 0),  # Statistics that cost every call some time.
    *KEEPALIVE,
]


@dataclass(frozen=True, kw_only=True)
class Tls:
    """TLS settings. The files are in PEM format, and are read when a client is made.

    Attributes:
        ca: The authorities to trust; gRPC's public roots by default.
        cert: The client's own certificate chain, for mutual TLS.
        key: The private key of `cert`.
        server_name: The name to expect in the server's certificate, if not the address's.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InvalidRequest("mutual TLS needs both a certificate and its key")


class Endpoint:
    """Opens channels to one address, each with connections of its own."""

    def __init__(self, address: str, tls: Tls | None, token: str | None) -> None:
        if _is_path(address):
            raise InvalidRequest(
                f"the address {str(address)!r} is a path, and a client talks to a server: run "
                "`embank-server serve` on the store and use its HOST:PORT or unix:PATH"
            )
        if not (address and isinstance(address, str)) or address.startswith(_OTHER_SCHEMES):
            raise InvalidRequest(f"the address is {address!r}; use HOST:PORT or unix:PATH")
        self.address = address
        self._options = list(_OPTIONS)
        self._credentials = None
        if tls is not None:
            self._credentials = grpc.ssl_channel_credentials(
                _read_pem(tls.ca), _read_pem(tls.key), _read_pem(tls.cert)
            )
            if tls.server_name:
                self._options.append(("grpc.ssl_target_name_override", tls.server_name))
        self.headers: tuple[tuple[str, str], ...] = ()
        if token is not None:
            token = token.strip()
            if not (token and token.isascii() and token.isprintable()):
                raise InvalidRequest("a token must be one line of printable ASCII")
            self.headers = (("authorization", f"Bearer {token}"),)

    def open(self, library: Any) -> Any:
        """A channel from `library`, which is grpc or grpc.aio."""
        if self._credentials is None:
            return library.insecure_channel(self.address, self._options)
        return library.secure_channel(self.address, self._credentials, self._options)


def _is_path(address: object) -> bool:
    """gRPC would take it for a host's name, and fail to resolve it until the deadline."""
    if not isinstance(address, str):
        return isinstance(address, os.PathLike)
    if address.startswith(("/", ".", "~", "s3://", "file:")):
        return True
    return bool(address) and ":" not in address and ("/" in address or Path(address).is_dir())


def _read_pem(path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    content = Path(path).read_bytes()
    if b"-----BEGIN " not in content:
        raise InvalidRequest(f"{path} is not a PEM file")
    return content
