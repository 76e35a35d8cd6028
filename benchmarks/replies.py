"""What `rank` costs in each dtype of reply, and when the caller reads the store itself.

The first table is of a server with one thread, kept busy by the native sender of `embank bench`.
The second is of one thread in this process, beside the torch op on tables of the same bytes. Each
contender's answer is checked first.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import embank_kernels as ek
import embank_server
from benchmarks.kernels.pooled import huge_pages
from benchmarks.measure import Figure, keep_freed_memory, print_table, take_turns
from benchmarks.serving.stores import publish_tables, table_name
from benchmarks.serving.tables import Bags, chunks, expected
from benchmarks.workloads import RANK, SINGLE, Workload
from embank import Batch, Client, Feature
from embank.bench.generator import Load
from embank.bench.native import NativeSender
from embank.bench.sender import Target
from embank.inputs.batches import Buffers
from embank.inputs.features import schema_of
from embank.methods.table_calls import encode_lookup
from harness.meters import cpu_seconds
from harness.servers import serve

DTYPES = "fp16", "fp8_e4m3", "fp8_e5m2", "uint8"
# How far a value may be from the truth, as a share of the largest: half a step of the codes.
ERRORS = {"fp16": 0, "fp8_e4m3": 1 / 16, "fp8_e5m2": 1 / 8, "uint8": 1 / 250}
FEATURES = [Feature(table_name(table)) for table in range(RANK.tables)]


def check(workload: Workload, bags: Bags, pooled: np.ndarray, error: float = 0) -> None:
    truth = expected(workload, bags).astype(np.float32)
    np.testing.assert_allclose(pooled.ravel(), truth, rtol=0, atol=error * abs(truth).max())


def dtypes(store: Path, workload: Workload, rounds: int) -> None:
    rng, schema = np.random.default_rng(0), schema_of(FEATURES)
    drawn = [workload.draw(rng) for _ in range(256)]
    spent: dict[str, list[float]] = {dtype: [] for dtype in DTYPES}
    senders, sizes = {}, {}
    with serve(store, "--threads", 1) as server, Client(server.address) as client:
        for dtype in DTYPES:
            pooled = client.lookup(FEATURES, Batch(*drawn[0]), dtype=dtype).pooled
            is_plain = isinstance(pooled, np.ndarray)
            check(workload, drawn[0], pooled if is_plain else pooled.dequantize(), ERRORS[dtype])
            parts = [pooled] if is_plain else [pooled.codes, pooled.scales, pooled.biases]
            sizes[dtype] = sum(part.nbytes for part in parts if part is not None)
            requests = [encode_lookup(schema, Buffers(*bags, None), dtype) for bags in drawn]
            senders[dtype] = NativeSender(Target(server.address, connections=2), requests)
        for _ in range(rounds):
            for dtype, sender in senders.items():
                before = cpu_seconds(server.process.pid)
                tally = sender.run(Load(concurrency=4, duration_s=0.5, warmup_s=0))
                if tally.errors:
                    raise RuntimeError(f"requests have failed: {tally.errors}")
                spent[dtype].append(
                    (cpu_seconds(server.process.pid) - before) / len(tally.latency) * 1e6
                )
    cpu = {dtype: Figure(each) for dtype, each in spent.items()}
    print_table(
        ["dtype", "bytes", "of fp16's", "server CPU, us", "of fp16's"],
        [
            [
                *(dtype, f"{sizes[dtype]:,}", f"{sizes[dtype] / sizes['fp16']:.2f}"),
                *(cpu[dtype], f"{cpu[dtype].median / cpu['fp16'].median:.2f}"),
            ]
            for dtype in DTYPES
        ],
    )


def torch_op(workload: Workload) -> ek.EmbeddingBags:
    specs = []
    for table in range(workload.tables):
        values = np.concatenate([rows.values() for _, rows in chunks(workload, table)])
        rows = ek.quantize_rows(torch.from_numpy(values), "uint8")
        specs.append((huge_pages(rows.numel()).view(rows.shape).copy_(rows), "uint8", workload.dim))
    return ek.EmbeddingBags(specs, dtype=torch.float16)


def in_process(store: Path, workloads: list[Workload], rounds: int) -> None:
    op, rng, rows, calls = torch_op(workloads[0]), np.random.default_rng(1), [], 100
    with (
        embank_server.open(store) as local,
        serve(store) as server,
        Client(server.address) as client,
    ):
        for workload in workloads:
            drawn = [workload.draw(rng) for _ in range(3 * calls * (1 + rounds))]
            batches = [Batch(*bags) for bags in drawn]
            tensors = [tuple(map(torch.from_numpy, bags)) for bags in drawn]
            contenders = {
                "op": lambda n, tensors=tensors: op(*tensors[n]),
                "open": lambda n, b=batches: local.lookup(FEATURES, b[n], dtype="fp16").pooled,
                "client": lambda n, b=batches: client.lookup(FEATURES, b[n], dtype="fp16").pooled,
            }
            for contender in contenders.values():
                check(workload, drawn[0], np.asarray(contender(0)))
            times = take_turns(contenders, calls, rounds)
            ratio = times["open"].median / times["op"].median
            rows.append([f"`{workload.name}`", *times.values(), f"{ratio:.2f}"])
    print_table(["us a call", "`EmbeddingBags`", "`open`", "`Client`", "`open` / op"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=RANK.rows)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    rank, single = (replace(each, rows=arguments.rows) for each in (RANK, SINGLE))
    keep_freed_memory()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        publish_tables(store := Path(folder, "store"), rank)
        dtypes(store, rank, arguments.rounds)
        in_process(store, [rank, single], arguments.rounds)


if __name__ == "__main__":
    main()
