"""A server that is started before its store exists."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import numpy as np
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from embank import Client
from embank_server import Table, publish
from harness.servers import START_TIMEOUT_S, Server, wait_until


@contextmanager
def waiting(path, *flags):
    socket = Path(tempfile.mkdtemp()) / "s"  # The name of a socket has to be short.
    free = ["--listen", f"unix:{socket}", "--metrics-listen", "127.0.0.1:0", "--device", "cpu"]
    command = [sys.executable, "-m", "embank_server", "serve", path, "--wait-for-store", *free]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    server = Server(subprocess.Popen([*command, *flags], **pipes))
    server.socket = socket
    try:
        wait_until(lambda: "waiting for the first import" in server.log(), START_TIMEOUT_S)
        yield server
    finally:
        server.stop()
        shutil.rmtree(socket.parent)


def health(server):
    with suppress(grpc.RpcError), grpc.insecure_channel(f"unix:{server.socket}") as channel:
        return HealthStub(channel).Check(HealthCheckRequest(), timeout=30).status


def test_it_is_not_serving_until_the_first_import(tmp_path):
    with waiting(tmp_path / "store", "--allow-writes") as server:
        assert wait_until(lambda: health(server)) == HealthCheckResponse.NOT_SERVING
        assert not (tmp_path / "store").exists()
        publish(tmp_path / "store", {"t": Table(np.zeros((1, 2)))})
        server.wait_until_serving()
        assert health(server) == HealthCheckResponse.SERVING
        with Client(server.address, timeout_s=60) as client:
            assert client.upsert({"t": ([0], [[1.0, 2.0]])}) == 2
    assert server.log().count("waiting for") == 1


def test_sigterm_ends_the_wait(tmp_path):
    with waiting(tmp_path / "store") as server:
        wait_until(lambda: health(server))
    assert server.process.returncode == 0
