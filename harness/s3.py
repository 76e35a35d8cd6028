"""A real S3 server on loopback, and a proxy in front of it that counts requests and spoils some."""

import contextlib
import http.client
import os
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from obstore.exceptions import BaseError
from obstore.store import S3Store

from harness.servers import START_TIMEOUT_S, wait_until
from harness.tools import tool

BUCKET, KEY, SECRET = "bucket", "embank", "embank-secret"


def environment(port, host="127.0.0.1"):
    """All that a client needs, so that it looks nowhere else."""
    endpoint = f"http://{host}:{port}"
    return {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}


class S3Server(NamedTuple):
    port: int
    process: subprocess.Popen
    client: S3Store  # Goes past any proxy.


@contextlib.contextmanager
def s3_server(folder, host="127.0.0.1"):
    """MinIO with one empty bucket, and with neither its console nor its look for updates."""
    (folder / "data" / BUCKET).mkdir(parents=True)
    with socket.create_server((host, 0)) as free:
        port = free.getsockname()[1]
    settings = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    settings |= {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": os.fspath(folder)}
    command = [tool("minio"), "server", folder / "data", "--quiet", f"--address={host}:{port}"]
    access = {
        "endpoint": f"http://{host}:{port}",
        "access_key_id": KEY,
        "secret_access_key": SECRET,
        "client_options": {"allow_http": True},
    }

    def is_up():
        assert process.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(BaseError, OSError):
            return client.put("up", b"")

    client = S3Store(BUCKET, **access)
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, env=settings, stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(is_up, START_TIMEOUT_S)
            yield S3Server(port, process, client)
        finally:
            process.kill()


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def is_listing(self):
        return "list-type=" in self.path

    @property
    def is_commit(self):
        return self.method == "PUT" and self.path.endswith(".commit") and bool(self.body)


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes  # If it is shorter than its content-length, the connection is cut.


def refusal(status, code):
    body = f"<Error><Code>{code}</Code><Message>from the proxy</Message></Error>".encode()
    return Reply(status, {"content-length": str(len(body))}, body)


class Proxy(ThreadingHTTPServer):
    """`handle(request)` returns a reply, often `forward`'s, or None to cut the connection."""

    request_queue_size = 128

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self._upstream_port = self.server_address[1], upstream_port
        self.requests, self.handle = [], self.forward
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def forward(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self._upstream_port, timeout=60)
        with contextlib.closing(connection):
            with contextlib.suppress(ConnectionError):  # It may answer before it has read all.
                connection.request(request.method, request.path, request.body, request.headers)
            answer = connection.getresponse()
            headers = {name.lower(): value for name, value in answer.getheaders()}
            body = answer.read()
        if headers.pop("transfer-encoding", None):
            headers["content-length"] = str(len(body))
        headers.pop("connection", None)
        return Reply(answer.status, headers, body)

    def once(self, matches, handle):
        """Spoils the next request that `matches`. The event is set when it comes."""
        came, lock = threading.Event(), threading.Lock()

        def first_only(request):
            if matches(request) and lock.acquire(blocking=False):
                came.set()
                return handle(request)
            return self.forward(request)

        self.handle = first_only
        return came

    def handle_error(self, request, client_address):
        """Clients that are killed are what this is for."""

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        self.server.requests.append(request := Request(self.command, self.path, headers, body))
        if (reply := self.server.handle(request)) is None:
            self.close_connection = True
            return
        self.send_response_only(reply.status)
        for header in reply.headers.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)
            self.close_connection = len(reply.body) < int(reply.headers.get("content-length", 0))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass
