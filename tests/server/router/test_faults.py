"""Two shards of two replicas each, under checked lookups and upserts, while replicas fail.

Upsert n writes n into a row on each shard, so a reply of mixed versions has two different values.
"""

import shutil
import signal
import threading
from contextlib import ExitStack, contextmanager
from itertools import count

import numpy as np
import pytest

from embank import Client, EmbankError, Feature
from embank_server import Table, publish
from harness.servers import serve, wait_until
from tests.server.router.clusters import only, route

DIM = 8
# Well under the ten seconds in which keepalive finds a frozen replica.
LOOKUP_TIMEOUT_S = 5


class Cluster:
    def __init__(self, stack, folder):
        self.store, self.stale_store = folder / "store", folder / "stale"
        publish(self.store, {name: Table(np.zeros((4, DIM), np.float32)) for name in "ab"})
        shutil.copytree(self.store, self.stale_store)
        self._stack = stack
        self.replicas = {
            name: self._serve(name, "--allow-writes") for name in ("a0", "a1", "b0", "b1")
        }
        shards = [
            f"ipv4:{self.replicas[f'{shard}0'].address},{self.replicas[f'{shard}1'].address}"
            for shard in "ab"
        ]
        self.router = stack.enter_context(route(*shards, flags=["--allow-writes"]))

    def _serve(self, name, *flags, store=None):
        return self._stack.enter_context(serve(store or self.store, *only(name[0]), *flags))

    def restart(self, name, stale=False):
        self.replicas[name].stop()
        listen = "--listen", self.replicas[name].address
        if stale:
            self.replicas[name] = self._serve(name, *listen, store=self.stale_store)
        else:
            self.replicas[name] = self._serve(name, *listen, "--allow-writes")

    def wait_until_used(self, name):
        wait_until(lambda: self.replicas[name].metric("embank_requests_total", rpc="LookupStream"))


class Load:
    """Callers that never retry, so that every failure shows."""

    def __init__(self, address):
        self.address = address
        self.stopping = threading.Event()
        self.failures, self.replies, self.written = [], [], {}

    def look_up(self, tables, stream):
        features = [Feature(table) for table in tables]
        # Past the 256 KiB that gRPC keeps of a call for a retry, unless it is told otherwise.
        bags = {table: [np.repeat([1, 0], [1, 40_000 * (table == "a")])] for table in tables}
        options = {"max_retries": 0, "timeout_s": LOOKUP_TIMEOUT_S, "stream": stream}
        with Client(self.address, **options) as client:
            while not self.stopping.wait(0.02):
                try:
                    reply = client.lookup(features, bags)
                    self.replies.append((reply.version, set(reply.pooled.ravel().tolist())))
                except EmbankError as error:
                    self.failures.append(error)

    def upsert(self, numbers):
        with Client(self.address, timeout_s=0.5) as client:
            while not self.stopping.wait(0.04):
                rows = [1], np.full((1, DIM), number := next(numbers), np.float32)
                try:
                    self.written[client.upsert({"a": rows, "b": rows})] = number
                except EmbankError:
                    continue  # An upsert that its replica took with it is not repeated.

    def goes_on(self, upserts=5):
        lookups, upserts = len(self.replies) + 60, len(self.written) + upserts
        wait_until(lambda: len(self.replies) >= lookups and len(self.written) >= upserts, 60)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("faults"))


@contextmanager
def checked_load(address):
    load = Load(address)
    jobs = [(load.look_up, each) for each in [("ab", False), ("ba", True), ("b", False)]]
    jobs.append((load.upsert, [count(1)]))
    threads = [threading.Thread(target=job, args=arguments) for job, arguments in jobs]
    for thread in threads:
        thread.start()
    try:
        load.goes_on()
        yield load
        load.goes_on()
    finally:
        load.stopping.set()
        for thread in threads:
            thread.join()
    assert load.failures == []
    values = dict(load.written)
    for version, seen in load.replies:
        assert seen == {values.setdefault(version, min(seen))}
    assert len(load.written.keys() & dict(load.replies).keys()) > 1


@pytest.mark.slow
def test_no_lookup_fails_or_is_wrong_while_each_shard_has_a_live_replica(cluster):
    def hedges():
        return cluster.router.metric("embank_shard_hedges_total")

    with checked_load(cluster.router.address) as load:
        cluster.replicas["a0"].process.kill()
        load.goes_on()
        cluster.restart("a0")

        before, frozen = hedges(), cluster.replicas["b1"].process
        frozen.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: hedges() > before)
            load.goes_on(upserts=0)  # It may hold the store's lock.
        finally:
            frozen.send_signal(signal.SIGCONT)
        load.goes_on()

        # Each stops the moment that its twin is back, without waiting for the router to notice.
        for name in "a1", "a0", "b0", "b1":
            cluster.restart(name)
        cluster.wait_until_used("b1")

        cluster.restart("b0", stale=True)
        cluster.wait_until_used("b0")
        load.goes_on()
        assert cluster.replicas["b0"].metric("embank_store_version") == 1
        newest = max(load.replies)[0]
        for _ in range(8):  # Not even a caller that has seen no version gets its old rows.
            with Client(cluster.router.address, max_retries=0) as client:
                assert client.lookup([Feature("b")], {"b": [[1]]}).version >= newest
    assert cluster.router.metric("embank_shard_reasks_total") > 0
    assert "ERROR" not in cluster.router.log()
