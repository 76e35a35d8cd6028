"""A router, two shares of two replicas each and their bucket, on a network that goes wrong.

Each is a real process in a network namespace of its own; the callers and the writer share the
bucket's. Ten times a second, an upsert sets every row of two partitioned tables to the number of
its version, so each reply can be checked. Callers never retry. It moves its own process into a
namespace, so `test_cluster.py` runs it as a program.
"""

import os
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from embank import Client, EmbankError, Feature
from embank_server import Table, publish, upsert
from harness.s3 import BUCKET, environment, s3_server
from harness.servers import launch, wait_until
from tests.server.router.network.namespaces import Machine, Network, isolate

STORE = f"s3://{BUCKET}/store"
ROWS, DIM, PARTITIONS = 64, 8, 8
FEATURES = [Feature(name, output="jagged") for name in ("dense", "keyed")]
FAULT_S, TIMEOUT_S = 0.5, 10
REPLICAS = {"0a": "0/2", "0b": "0/2", "1a": "1/2", "1b": "1/2"}


class Fault(NamedTuple):
    name: str
    delay_s: float = 0
    cut: tuple[list[str], list[str]] = [], []


FAULTS = [
    Fault("none"),
    Fault("5 ms each way on every link", delay_s=0.005),
    Fault("a replica is cut from all", cut=(["0a"], ["router", "bucket"])),
    Fault("a replica is cut from the bucket", cut=(["1a"], ["bucket"])),
    Fault("every shard is cut from the bucket", cut=([*REPLICAS], ["bucket"])),
    Fault("a whole share is cut from the bucket", cut=(["1a", "1b"], ["bucket"])),
    Fault("none again"),
]


class Writer(threading.Thread):
    def __init__(self) -> None:
        super().__init__()
        self.version, self.stopping = 1, threading.Event()

    def run(self) -> None:
        for version in count(2):
            if self.stopping.wait(0.1):
                return
            rows = range(ROWS), np.full((ROWS, DIM), version, np.float32)
            self.version = upsert(STORE, {each.name: rows for each in FEATURES})


def look_up_for_a_while(address: str, stream: bool) -> Counter[str]:
    """What came of the lookups."""
    outcomes, until = Counter(), time.monotonic() + FAULT_S
    with Client(address, max_retries=0, timeout_s=TIMEOUT_S, stream=stream) as client:
        while time.monotonic() < until:
            try:
                reply = client.lookup(FEATURES, {each.name: [range(ROWS)] for each in FEATURES})
                rows = np.stack([reply[each.name] for each in FEATURES])
                is_right = rows.shape[1] == ROWS and (rows == reply.version).all()
                outcomes["right" if is_right else "wrong"] += 1
            except EmbankError as error:
                outcomes[error.reason or type(error).__name__] += 1
            time.sleep(0.01)
    return outcomes


def start(stack: ExitStack, machine: Machine, *arguments: object) -> Any:
    listen = "--listen", f"{machine.address}:50051", "--metrics-listen", f"{machine.address}:9464"
    return machine.run(stack.enter_context, launch(*arguments, *listen))


def start_cluster(stack: ExitStack, network: Network, folder: Path) -> tuple[Any, list[Any]]:
    host = network.machines["bucket"].address
    os.environ.update(environment(stack.enter_context(s3_server(folder, host)).port, host))
    ones, keys = np.ones((ROWS, DIM), np.float32), {"dense": None, "keyed": range(ROWS)}
    publish(STORE, {name: Table(ones, each, partitions=PARTITIONS) for name, each in keys.items()})

    def start_replica(name: str) -> Any:
        flags = "--device=cpu", f"--partition={REPLICAS[name]}", f"--cache-dir={folder / name}"
        return start(stack, network.machines[name], "serve", STORE, *flags)

    with ThreadPoolExecutor() as threads:
        replicas = list(threads.map(start_replica, REPLICAS))
    shards = [f"--shard=ipv4:{a.address},{b.address}" for a, b in (replicas[:2], replicas[2:])]
    return start(stack, network.machines["router"], "route", *shards), replicas


def main() -> None:
    isolate()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        network = stack.enter_context(Network(["bucket", "router", *REPLICAS]))
        router, replicas = start_cluster(stack, network, folder)
        callers = stack.enter_context(ThreadPoolExecutor())
        (writer := Writer()).start()
        stack.callback(writer.join)
        stack.callback(writer.stopping.set)

        def has_recovered(version: int) -> bool:
            """Every replica has caught up, and the router has heard of it."""
            versions = [each.metric("embank_store_version") for each in replicas]
            versions += [s.value for s in router.samples() if s.name == "embank_shard_version"]
            return bool(min(versions) >= version)

        look_up = partial(look_up_for_a_while, router.address)
        for fault in FAULTS:
            network.delay_s = fault.delay_s
            network.cut(*fault.cut)
            for outcomes in callers.map(look_up, [False, True]):
                assert set(outcomes) == {"right"}, (fault.name, outcomes)
            network.cut()
            network.delay_s = 0
            wait_until(partial(has_recovered, writer.version), 120)
            print(fault.name)


if __name__ == "__main__":
    main()
