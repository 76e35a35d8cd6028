"""Runs several workers on one port, merges their metrics, and stops all if one ends."""

import contextlib
import multiprocessing
import signal
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING

from embank_server.addresses import TcpAddress
from embank_server.monitoring.instruments import Reading, Scalar
from embank_server.monitoring.logs import configure_logs
from embank_server.processes.worker import ServiceFactory, end_process, run_worker
from embank_server.settings import HostSettings

if TYPE_CHECKING:
    from embank_server.rpc.hosting.host import Host, Service

_READ_TIMEOUT_S = 2.0
_EXIT_TIMEOUT_S = 10.0  # Beyond the drain.


class _Worker:
    """One child process. `news` brings None when the worker is ready, and a message if it fails."""

    def __init__(self, settings: HostSettings, make_service: ServiceFactory, number: int) -> None:
        spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork.
        self.news, child_news = spawn.Pipe(duplex=False)
        self._metrics, child_metrics = spawn.Pipe()
        if number:  # Only one process can listen on a Unix socket.
            ports = [each for each in settings.listen if isinstance(each, TcpAddress)]
            settings = replace(settings, listen=ports)
        arguments = settings, make_service, number, child_news, child_metrics
        self.process = spawn.Process(target=_work, args=arguments, name=f"worker {number}")
        self.process.start()
        child_news.close()
        child_metrics.close()
        self.ready = False
        self._asked = False
        self._readings: list[Reading] = []

    def ask(self) -> None:
        with contextlib.suppress(OSError):
            if not self._asked:
                self._metrics.send(None)
                self._asked = True

    def readings(self, until: float) -> list[Reading]:
        """The worker's metrics.

        The last ones, if it does not answer: left out, its counters would seem to fall.
        """
        with contextlib.suppress(OSError, EOFError):
            if self._metrics.poll(max(until - time.monotonic(), 0) if self.ready else 0):
                self._readings, self._asked = self._metrics.recv(), False
        return self._readings

    @property
    def answers(self) -> bool:
        return self.ready and not self._asked


class Supervisor:
    def __init__(self, settings: HostSettings, make_service: ServiceFactory) -> None:
        self._settings = settings
        self._make_service = make_service
        self._workers: list[_Worker] = []
        self._reading = threading.Lock()

    def read_metrics(self) -> list[Reading]:
        with self._reading:
            workers = [worker for worker in self._workers if worker.ready]
            for worker in workers:
                worker.ask()
            until = time.monotonic() + _READ_TIMEOUT_S
            readings = [reading for worker in workers for reading in worker.readings(until)]
            serving = Scalar("embank_serving", "1 while health says SERVING.", merge=min)
            serving.values[()] = sum(each.answers for each in workers) == self._settings.workers
            return [*readings, serving.read()]

    def run(self, on_ready: Callable[[], object]) -> str | None:
        """Returns when every worker has ended, with the cause if that was a failure."""
        signalled, signalling = socket.socketpair()
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: signalling.send(b"!"))
        for worker in range(self._settings.workers):
            self._workers.append(_Worker(self._settings, self._make_service, worker))
        failure = self._watch(signalled, on_ready)

        for each in self._workers:
            each.process.terminate()
        drain_s = self._settings.drain_delay_s + self._settings.drain_timeout_s
        until = time.monotonic() + drain_s + _EXIT_TIMEOUT_S
        for each in self._workers:
            each.process.join(max(until - time.monotonic(), 0))
            each.process.kill()
            each.process.join()
            if each.process.exitcode not in (0, -signal.SIGTERM):
                failure = failure or _ended(each)
        return failure

    def _watch(self, signalled: socket.socket, on_ready: Callable[[], object]) -> str | None:
        while True:
            waiting = wait([signalled, *(worker.news for worker in self._workers)])
            if signalled in waiting:
                return None
            worker = next(each for each in self._workers if each.news in waiting)
            try:
                if failure := worker.news.recv():
                    return str(failure)
            except EOFError:
                worker.process.join()
                return _ended(worker)
            worker.ready = True
            if all(each.ready for each in self._workers):
                on_ready()


def _ended(worker: _Worker) -> str:
    code = worker.process.exitcode or 0
    how = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
    return f"{worker.process.name} {how}"


def _work(
    settings: HostSettings,
    make_service: ServiceFactory,
    number: int,
    news: Connection,
    metrics: Connection,
) -> None:
    def answer_supervisor(host: "Host", service: "Service") -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                metrics.recv()
                metrics.send(service.metrics.read())
        host.stop()  # The supervisor has died.

    def on_made(host: "Host", service: "Service") -> None:
        threading.Thread(target=answer_supervisor, args=(host, service), daemon=True).start()

    def tell(failure: str | None = None) -> None:
        with contextlib.suppress(OSError):
            news.send(failure)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Until the host listens; the supervisor acts.
    configure_logs(settings.log_format, settings.log_level)
    if failure := run_worker(settings, make_service, number, on_made, tell):
        tell(failure)
    end_process(1 if failure else 0)
