"""Writes the events of a Kafka topic to a table, exactly once however often it is killed.

    python examples/kafka_consumer.py BROKER TOPIC SERVER TABLE

An event is JSON such as {"id": 7, "vector": [0.5, 1.5]}, and all events of an id go to one
partition. The offsets are committed with the rows, so Kafka's own are not used.
"""

import json
import sys
from collections import defaultdict

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Message, TopicPartition

from embank import Client


def consume(broker: str, topic: str, client: Client, table: str) -> None:
    stream = f"{table}/{topic}"  # A consumer that writes another table has offsets of its own.

    def resume(consumer: Consumer, partitions: list[TopicPartition]) -> None:
        written = client.sources()
        for each in partitions:
            last = written.get(f"{stream}/{each.partition}")
            each.offset = OFFSET_BEGINNING if last is None else last + 1
        consumer.assign(partitions)

    settings = {
        "bootstrap.servers": broker,
        "group.id": f"embank-{table}",
        "enable.auto.commit": False,
        "auto.offset.reset": "error",  # Events that expired unread must not pass unnoticed.
        "session.timeout.ms": 6000,  # After this, a killed consumer's partitions go to others.
    }
    consumer = Consumer(settings)
    consumer.subscribe([topic], on_assign=resume)
    while True:
        by_partition: dict[int | None, list[Message]] = defaultdict(list)
        for message in consumer.consume(500, timeout=0.1):
            if message.error():
                raise KafkaException(message.error())
            by_partition[message.partition()].append(message)
        for partition, messages in by_partition.items():
            events = [json.loads(each.value()) for each in messages]
            rows = [each["id"] for each in events], [each["vector"] for each in events]
            client.upsert({table: rows}, source=(f"{stream}/{partition}", messages[-1].offset()))


if __name__ == "__main__":
    broker, topic, server, table = sys.argv[1:]
    with Client(server) as client:
        consume(broker, topic, client, table)
