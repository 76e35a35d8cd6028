"""The HTTP port: /metrics for Prometheus, and /healthz for probes that cannot speak gRPC or TLS.

prometheus_client's own server has no /healthz, and no limit on connections.
"""

import contextlib
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import CollectorRegistry

from embank_server.addresses import TcpAddress
from embank_server.monitoring.instruments import Reading, merged

Read = Callable[[], Iterable[Reading]]

_MAX_CONNECTIONS = 64  # Each has a thread and a file. Past this, the oldest is cut off.


@contextlib.contextmanager
def metrics_endpoint(address: TcpAddress, read: Read) -> Iterator[TcpAddress]:
    """Serves on threads of its own, and yields the address with the port that it got."""
    with address.binding():
        server = _Server(address, read)
    with server:
        threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
        try:
            yield TcpAddress(address.host, server.server_address[1])
        finally:
            server.shutdown()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, address: TcpAddress, read: Read) -> None:
        self.address_family, where = address.resolved()[0]
        self.read = read
        self._open: list[socket.socket] = []
        self.registry = CollectorRegistry()
        self.registry.register(self)
        super().__init__(where, _Handler)

    def server_bind(self) -> None:
        # Unlike the inherited method, this asks no name server for the host's full name.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def process_request(self, request: Any, client_address: Any) -> None:
        self._open = [each for each in self._open if each.fileno() >= 0] + [request]
        if len(self._open) > _MAX_CONNECTIONS:
            with contextlib.suppress(OSError):
                self._open.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def collect(self) -> Iterable[Metric]:
        return [reading.family() for reading in merged(self.read())]

    def is_serving(self) -> bool:
        flags = [each.series[()][0] for each in self.read() if each.name == "embank_serving"]
        return bool(flags) and all(flags)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            encode, content_type = choose_encoder(self.headers.get("Accept", ""))
            self._answer(HTTPStatus.OK, encode(self.server.registry), content_type)
        elif path != "/healthz":
            self._answer(HTTPStatus.NOT_FOUND, b"try /metrics or /healthz\n")
        elif self.server.is_serving():
            self._answer(HTTPStatus.OK, b"SERVING\n")
        else:
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE, b"NOT_SERVING\n")

    def _answer(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain") -> None:
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not worth a line each."""
