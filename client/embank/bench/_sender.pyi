"""The crate's `sender` module. It reads the attributes of the records in `native.py`."""

from typing import TypedDict

from embank.bench.native import Envelope, Sampling, Schedule, Server

class Taken(TypedDict):
    answered: int
    unsent: int
    latencies: bytes
    lateness: bytes
    failures: list[tuple[int | None, bytes, int]]
    samples: list[bytes]

class Sender:
    def __init__(
        self,
        server: Server,
        requests: list[bytes],
        sampling: Sampling | None,
        envelope: Envelope | None,
    ) -> None: ...
    def reach(self) -> None: ...
    def run(self, load: Schedule) -> tuple[float, float]: ...
    def take(self) -> Taken: ...
