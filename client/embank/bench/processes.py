"""Generators in processes of their own, which share each load."""

import asyncio
import gc
import multiprocessing
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from typing import Any, Literal, Self

from embank.bench import native
from embank.bench.generator import PROGRESS_EVERY_S, Generator, Load, run_on_time
from embank.bench.sender import Sender, Target
from embank.bench.tally import Tally
from embank.errors import EmbankError, InvalidRequest

SenderName = Literal["auto", "native", "python"]


@dataclass(frozen=True)
class Progress:
    answered: int = 0
    failed: int = 0

    @classmethod
    def of(cls, tally: Tally) -> Self:
        return cls(tally.answered, tally.errors.total())


class Generators:
    """Each process takes its share of the requests. `sender` says which sender they use."""

    def __init__(
        self,
        target: Target,
        requests: Sequence[bytes],
        processes: int = 1,
        seed: int = 0,
        sender: SenderName = "auto",
    ) -> None:
        obstacle = None if sender == "python" else native.obstacle(target)
        if obstacle and sender == "native":
            raise InvalidRequest(f"the native sender cannot be used: {obstacle}")
        self.sender: SenderName = "python" if obstacle or sender == "python" else "native"
        self._target = target
        self._shares = [requests[n::processes] or requests for n in range(processes)]
        self._seed = seed
        self._pipes: list[Any] = []
        self._processes: list[multiprocessing.process.BaseProcess] = []

    def __enter__(self) -> Self:
        context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork.
        for _ in self._shares:
            ours, theirs = context.Pipe()
            process = context.Process(target=_generate, args=[theirs], daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        # Sent once all have started, so that they import side by side.
        for pipe, share in zip(self._pipes, self._shares, strict=True):
            _send(pipe, (self.sender, self._target, share))
        for pipe in self._pipes:
            _receive(pipe)
        return self

    def __exit__(self, *exception: object) -> None:
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.terminate()
            process.join()
            pipe.close()

    def run(self, load: Load, report: Callable[[Progress], object] = lambda _: None) -> Tally:
        """Calls `report` a few times a second with the counts so far."""
        processes = len(self._pipes)
        for number, pipe in enumerate(self._pipes):
            share = replace(
                load,
                rate=None if load.rate is None else load.rate / processes,
                concurrency=len(range(number, load.concurrency, processes)),
            )
            _send(pipe, (share, self._seed + number))
        self._seed += processes
        total = Tally(load.duration_s)
        progress = dict.fromkeys(self._pipes, Progress())
        running = set(self._pipes)
        while running:
            for pipe in wait(running):
                message = _receive(pipe)
                if isinstance(message, Tally):
                    total.merge(message)
                    running.remove(pipe)
                else:
                    progress[pipe] = message
            counts = progress.values()
            report(Progress(sum(n.answered for n in counts), sum(n.failed for n in counts)))
        return total


def _send(pipe: Any, message: object) -> None:
    with suppress(ConnectionError):  # The next receive reports it.
        pipe.send(message)


def _receive(pipe: Any) -> Any:
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        raise EmbankError("a generator process has died") from None


def _generate(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    with suppress(EOFError, ConnectionError):  # Unless it died first.
        sender, target, requests = pipe.recv()
        if sender == "native":
            _send_natively(pipe, target, requests)
        else:
            run_on_time(_send_in_python(pipe, target, requests))


def _send_natively(pipe: Connection, target: Target, requests: Sequence[bytes]) -> None:
    sender = native.NativeSender(target, requests)
    pipe.send("ready")
    while True:
        load, seed = pipe.recv()
        pipe.send(sender.run(load, seed, lambda tally: pipe.send(Progress.of(tally))))


async def _send_in_python(pipe: Connection, target: Target, requests: Sequence[bytes]) -> None:
    gc.freeze()  # A collection over all the imports would show in the tail.
    async with Sender(target, requests) as sender:
        pipe.send("ready")
        while True:
            load, seed = pipe.recv()
            generator = Generator(sender.send, load, seed)
            run = asyncio.create_task(generator.run())
            while not run.done():
                await asyncio.wait([run], timeout=PROGRESS_EVERY_S)
                pipe.send(Progress.of(generator.tally))
            pipe.send(run.result())
