"""What the SDK adds to a call: `python -m benchmarks.sdk_overhead`.

One caller sends `rank` requests to a real server, by turns through raw grpcio and through the SDK.
The raw call sends ready-made bytes, sets no deadline and parses the reply into a message. The SDK
starts from NumPy arrays and ends with a writable array. The overhead is far smaller than the noise
of a call, so the two alternate call by call, and a round's figure is the median difference in wall
time within its pairs. The tables are small, since their size changes nothing in the client and the
server's cache misses would only add noise.

A second table times the reading of one reply: by the SDK's own field reader, and by protobuf.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np

from benchmarks.measure import Figure, print_table, take_turns, verdict
from benchmarks.workloads import RANK
from embank import Batch, Client, Feature, Reply
from embank.features import schema_of
from embank.v1 import lookup_pb2, tensor_pb2
from embank.wire import decode_tensor, encode_tensor
from embank_server import Table, publish
from tests.support.servers import serve

WORKLOAD = replace(RANK, rows=1000)
NAMES = [f"table{number}" for number in range(WORKLOAD.tables)]
METHOD = "/embank.v1.Embeddings/Lookup"
REQUESTS = 16
ROUNDS, PAIRS = 7, 100
TARGETS_US = {"dict of arrays": 150, "dict of lists": 1000}


def ready_made(batch: Batch) -> bytes:
    return lookup_pb2.LookupRequest(
        schema={"features": [{"name": name} for name in NAMES]},
        batch_size=WORKLOAD.samples,
        ids=encode_tensor(batch.ids),
        lengths=encode_tensor(batch.lengths),
        dtype=tensor_pb2.D_TYPE_FP16,
    ).SerializeToString()


def compare(name: str, raw, sdk) -> list[object]:
    """A row of the table."""
    calls = take_turns({"raw": raw, "sdk": sdk}, calls=1, rounds=ROUNDS * PAIRS)
    raw_us, sdk_us = (np.reshape(figure.rounds, (ROUNDS, PAIRS)) for figure in calls.values())
    raw_rounds, sdk_rounds, added = (
        Figure(np.median(us, axis=1).tolist()) for us in (raw_us, sdk_us, sdk_us - raw_us)
    )
    above = f"{added.median:+,.0f} ({min(added.rounds):+,.0f} to {max(added.rounds):+,.0f})"
    most = TARGETS_US.get(name)
    target = f"at most {most:,}: {verdict(added.median <= most)}" if most else ""
    return [name, raw_rounds, sdk_rounds, above, target]


def measure(address: str, rng: np.random.Generator) -> list[list[object]]:
    features = [Feature(name) for name in NAMES]
    drawn = [WORKLOAD.draw(rng) for _ in range(REQUESTS)]
    requests = [ready_made(Batch(*buffers)) for buffers in drawn]
    arrays = [
        dict(zip(NAMES, ids.reshape(len(NAMES), WORKLOAD.samples, -1), strict=True))
        for ids, _ in drawn
    ]
    lists = [{name: bags.tolist() for name, bags in each.items()} for each in arrays]
    with (
        grpc.insecure_channel(address) as channel,
        Client(address) as unary,
        Client(address, stream=True) as stream,
    ):
        raw = channel.unary_unary(
            METHOD,
            response_deserializer=lookup_pb2.LookupResponse.FromString,
        )

        def through(client: Client, inputs):
            return lambda n: client.lookup(features, inputs(n % REQUESTS), dtype="fp16").pooled

        sdk = {
            "`Batch`": through(unary, lambda n: Batch(*drawn[n])),
            "`Batch`, stream": through(stream, lambda n: Batch(*drawn[n])),
            "dict of arrays": through(unary, arrays.__getitem__),
            "dict of lists": through(unary, lists.__getitem__),
        }
        for number, request in enumerate(requests):
            expected = decode_tensor(raw(request).pooled.values, "pooled")
            for call in sdk.values():
                np.testing.assert_array_equal(call(number), expected, strict=True)
        return [
            compare(name, lambda n: raw(requests[n % REQUESTS]), call) for name, call in sdk.items()
        ]


def reading(address: str, rng: np.random.Generator) -> list[list[object]]:
    """Both ways end with a writable array."""
    schema = schema_of([Feature(name) for name in NAMES])
    with grpc.insecure_channel(address) as channel:
        replies = [
            channel.unary_unary(METHOD)(ready_made(Batch(*WORKLOAD.draw(rng))))
            for _ in range(REQUESTS)
        ]

    def by_protobuf(number: int) -> object:
        reply = lookup_pb2.LookupResponse.FromString(replies[number % REQUESTS])
        return decode_tensor(reply.pooled.values, "pooled").copy()

    ways = {
        "the SDK": lambda number: Reply(schema, memoryview(replies[number % REQUESTS])).pooled,
        "protobuf": by_protobuf,
    }
    return [[name, figure] for name, figure in take_turns(ways, PAIRS, ROUNDS).items()]


def main() -> None:
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(len(NAMES), WORKLOAD.rows, WORKLOAD.dim))
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "store"
        publish(store, {name: Table(rows[n], format="uint8") for n, name in enumerate(NAMES)})
        with serve(store) as server:
            table, readers = measure(server.address, rng), reading(server.address, rng)
    print_table(["`rank` through", "raw grpcio, us", "SDK, us", "us above raw", "target"], table)
    print_table(["a `rank` reply read by", "us"], readers)


if __name__ == "__main__":
    main()
