"""The Kafka example against a real broker, on loopback."""

import json
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from confluent_kafka import Producer

from embank import Client
from embank_server import Table, publish
from embank_server.store.log.commits import Manifest
from embank_server.store.reader import Store
from harness.servers import ROOT, serve, wait_until
from harness.tools import tool

IDS, PARTITIONS = 40, 2


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def broker(tmp_path):
    shutil.copy(ROOT / "tests/examples/kafka/pom.xml", tmp_path)
    subprocess.run(
        [tool("mvn"), "-B", "-q", "dependency:copy-dependencies"], cwd=tmp_path, check=True
    )
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        address, controller = (f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b))
    settings = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "controller.quorum.voters": f"1@{controller}",
        "controller.listener.names": "CONTROLLER",
        "listeners": f"PLAINTEXT://{address},CONTROLLER://{controller}",
        "log.dirs": tmp_path / "log",
        "num.partitions": PARTITIONS,
        "offsets.topic.num.partitions": 1,
        "offsets.topic.replication.factor": 1,
        "group.initial.rebalance.delay.ms": 0,
    }
    file = tmp_path / "server.properties"
    file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    java = [tool("java"), "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
    java += ["-cp", f"{tmp_path}/target/dependency/*"]
    cluster = "--cluster-id", "ZW1iYW5rLXRlc3QtMDAwMQ"
    subprocess.run([*java, "kafka.tools.StorageTool", "format", *cluster, "-c", file], check=True)
    with running([*java, "kafka.Kafka", file]):
        yield address


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_consumer_that_is_killed_writes_every_event_once_and_in_order(broker, tmp_path):
    """Event number n sets a row to n, so a replay would show as a row that goes down."""
    publish(store := tmp_path / "store", {"t": Table(np.zeros((IDS, 1), np.float32))})
    producer = Producer({"bootstrap.servers": broker, "enable.idempotence": True})
    expected, counts, rng = np.zeros(IDS), [0] * PARTITIONS, np.random.default_rng(0)

    def produce(events):
        for id in rng.integers(IDS, size=events).tolist():
            counts[id % PARTITIONS] += 1
            expected[id] = sum(counts)
            event = json.dumps({"id": id, "vector": [expected[id]]})
            producer.produce("clicks", event, partition=id % PARTITIONS)
        assert not producer.flush(120)

    with serve(store, "--allow-writes") as server, Client(server.address) as client:
        command = [sys.executable, ROOT / "examples/kafka_consumer.py", broker, "clicks"]
        command += [server.address, "t"]
        for _ in range(2):
            produce(20_000)
            before = client.sources()
            with running(command):
                wait_until(lambda before=before: client.sources() != before, 120)
        last = {f"t/clicks/{number}": count - 1 for number, count in enumerate(counts)}
        assert client.sources() != last, "the kills came too late to show anything"
        with running(command):
            wait_until(lambda: client.sources() == last, 120)
        assert client.rows("t", range(IDS))[:, 0].tolist() == expected.tolist()

    opened, values = Store(store), np.zeros(IDS)
    for version in range(2, opened.head() + 1):
        if not isinstance(commit := opened.commit(version), Manifest):
            ids, rows, _ = commit.changes["t"]
            assert (rows.view(np.float32)[:, 0] > values[ids]).all()
            values[ids] = rows.view(np.float32)[:, 0]
