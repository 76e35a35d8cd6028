"""A server that is started before its store exists."""

import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import psutil

from embank import Client
from embank_server import Table, publish
from tests.support.servers import START_TIMEOUT_S, Server, wait_until


@contextmanager
def waiting(path, *flags):
    free = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0", "--device", "cpu"]
    command = [sys.executable, "-m", "embank_server", "serve", path, "--wait-for-store", *free]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    server = Server(subprocess.Popen([*command, *flags], **pipes))
    try:
        wait_until(lambda: "waiting for the first import" in server.log(), START_TIMEOUT_S)
        yield server
    finally:
        server.stop()


def listening_ports(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}


def test_it_is_not_serving_until_the_first_import(tmp_path):
    with waiting(tmp_path / "store", "--allow-writes") as server:
        ports = wait_until(lambda: len(found := listening_ports(server)) == 2 and found)
        assert not (tmp_path / "store").exists() and "serving on" not in server.log()
        publish(tmp_path / "store", {"t": Table(np.zeros((1, 2)))})
        server.wait_until_serving()
        assert int(server.address.rpartition(":")[2]) in ports
        with Client(server.address, timeout_s=60) as client:
            assert client.upsert({"t": ([0], [[1.0, 2.0]])}) == 2
    assert server.log().count("waiting for") == 1


def test_sigterm_ends_the_wait(tmp_path):
    with waiting(tmp_path / "store") as server:
        wait_until(lambda: len(listening_ports(server)) == 2)
    assert server.process.returncode == 0
