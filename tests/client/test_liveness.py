"""Clients get away from connections that have gone silent, and keep those that are only idle.

Each case takes the ten seconds of a keepalive, so they all run at once.
"""

import asyncio
import itertools
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest

from embank import EmbankError
from harness.servers import serve, wait_until
from tests.client.fakes import CLIENTS, background_loop
from tests.client.tables import ROWS
from tests.client.test_package import OLDEST

IDLE_CLIENT = """if True:
    import embank, sys
    with embank.Client(sys.argv[1], max_retries=0) as client:
        for _ in range(4):
            client.rows("dense", [1])
        print(flush=True)
        sys.stdin.read()
        for _ in range(4):
            client.rows("dense", [1])"""


class Middlebox:
    """Forwards TCP. Like a NAT that forgets, it can drop connections and tell neither end."""

    def __init__(self, target):
        self.accepted = self._forgotten = 0
        self._target = target.split(":")

    def forget(self):
        self._forgotten = self.accepted

    async def forward(self, reader, writer):
        self.accepted = number = self.accepted + 1

        async def copy(source, sink):
            with closing(sink), suppress(ConnectionError):
                while data := await source.read(1 << 16):
                    if number > self._forgotten:
                        sink.write(data)

        far_reader, far_writer = await asyncio.open_connection(*self._target)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))


@contextmanager
def middlebox(target):
    box, loop = Middlebox(target), background_loop()
    starting = asyncio.start_server(box.forward, "127.0.0.1", 0)
    listener = asyncio.run_coroutine_threadsafe(starting, loop).result()
    box.address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    try:
        yield box
    finally:
        loop.call_soon_threadsafe(listener.close)


def recovers(client):
    """Returns once enough calls in a row have succeeded to have used every connection."""

    def all_succeed():
        with suppress(EmbankError):
            return all((client.rows("dense", [n]) == ROWS[n]).all() for n in range(24))

    wait_until(all_succeed, 25)


@pytest.mark.slow
def test_clients_leave_frozen_replicas_and_dropped_connections_but_keep_idle_ones(store, transport):
    with ExitStack() as stack:
        env = {"EMBANK_TRANSPORT": transport}
        server, frozen = (stack.enter_context(serve(store, env=env)) for _ in range(2))
        dropping, idle = (stack.enter_context(middlebox(server.address)) for _ in range(2))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        oldest = stack.enter_context(
            subprocess.Popen([OLDEST, "-c", IDLE_CLIENT, idle.address], **pipes)
        )
        addresses = f"ipv4:{server.address},{frozen.address}", dropping.address
        clients = [
            stack.enter_context(kind(address, stream=stream, timeout_s=0.5, max_retries=0))
            for kind, address, stream in itertools.product(CLIENTS, addresses, [False, True])
        ]
        for client in clients:
            recovers(client)
        assert frozen.metric("embank_requests_total") > 0
        oldest.stdout.readline()

        dropping.forget()
        frozen.process.send_signal(signal.SIGSTOP)
        stack.callback(frozen.process.send_signal, signal.SIGCONT)
        with ThreadPoolExecutor(len(clients)) as threads:
            list(threads.map(recovers, clients))

        oldest.communicate(timeout=30)
        assert (oldest.returncode, idle.accepted) == (0, 4)
