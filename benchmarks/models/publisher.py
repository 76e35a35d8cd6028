"""What a Publisher costs: the time from `flush()` to a visible row, and tracking's share of a step.

    python -m benchmarks.models.publisher [--only flush|tracking]

Two ranks train on gloo, with one thread each, beside a real server. Tracking is measured twice, in
CPU time on rank 0: inside the hooks, and as the difference between steps with and without them. The
second leaves nothing out, but is far noisier.
"""

import argparse
import itertools
import logging
import tempfile
import time
import warnings
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from benchmarks.measure import Figure, print_table
from embank import Client
from embank_server import Table, publish
from embank_server.training import Publisher
from embank_server.training.changes import lookups
from harness.ranks import start_ranks
from harness.servers import serve

DIM, FLUSHED_ROWS = 64, 10_000
TABLES, TABLE_ROWS, BATCH, BAG = 8, 100_000, 1024, 10
HOOKS = "_after_lookup", "add"


def tables_of(count: int, rows: int) -> torchrec.EmbeddingBagCollection:
    configs = [
        torchrec.EmbeddingBagConfig(
            name=f"t{n}", embedding_dim=DIM, num_embeddings=rows, feature_names=[f"f{n}"]
        )
        for n in range(count)
    ]
    return torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))


def shard(model: torch.nn.Module, tables: torch.nn.Module) -> DistributedModelParallel:
    """Row-wise and table-wise in turn, in fused kernels."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 0.1})
    ways = [sharding_plan.row_wise(), sharding_plan.table_wise(0)]
    ways += [sharding_plan.row_wise(), sharding_plan.table_wise(1)]
    plan = sharding_plan.construct_module_sharding_plan(
        tables, dict(zip(tables.embedding_bags, itertools.cycle(ways))), device_type="cpu"
    )
    path = next(path for path, module in model.named_modules() if module is tables)
    return DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({path: plan})
    )


def time_flushes(store: Path, address: str, rows: int, through_client: bool, count: int) -> list:
    """Milliseconds until the server has answered with a row of the last rank, as it now is."""
    tables = tables_of(1, rows)
    model, random = shard(tables, tables), np.random.default_rng(0)
    prefix, times = f"{rows}-{through_client}/", []
    with Client(address) as client:
        writer = client if through_client else None
        publisher = Publisher(model, store, format="uint8", prefix=prefix, client=writer)
        client.tables(min_version=publisher.publish())
        for _ in range(3 + count):
            ids = random.choice(rows, FLUSHED_ROWS, replace=False)
            own = torch.from_numpy(ids).chunk(2)[dist.get_rank()]
            bags = torchrec.KeyedJaggedTensor(["f0"], own, lengths=torch.ones_like(own))
            (model(bags).values() @ torch.linspace(-1, 1, DIM)).sum().backward()
            before = client.rows(f"{prefix}t0", [ids.max()])
            dist.barrier()
            start = time.perf_counter()
            version = publisher.flush()
            after = client.rows(f"{prefix}t0", [ids.max()], min_version=version)
            times.append((time.perf_counter() - start) * 1e3)
            assert not np.array_equal(before, after)
    publisher.close()
    return times[3:]


def time_steps(store: Path, has_dense_layers: bool, rounds: int) -> np.ndarray:
    """CPU milliseconds a step: [round, (untracked, tracked), (in all, in hooks)]."""
    tables = tables_of(TABLES, TABLE_ROWS)
    dlrm = DLRM(tables, 13, [512, 256, DIM], [512, 256, 1]) if has_dense_layers else None
    model = shard(dlrm or tables, tables)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    features, lengths = [f"f{n}" for n in range(TABLES)], torch.full((TABLES * BATCH,), BAG)
    torch.manual_seed(dist.get_rank())

    in_hooks = []

    def timed(hook):
        def run(*arguments) -> None:
            start = time.thread_time()
            hook(*arguments)
            in_hooks.append(time.thread_time() - start)

        return run

    def step() -> tuple[float, float]:
        ids = torch.randint(TABLE_ROWS, (TABLES * BATCH * BAG,))
        bags, dense = (
            torchrec.KeyedJaggedTensor(features, ids, lengths=lengths),
            torch.rand(BATCH, 13),
        )
        dist.barrier()
        in_hooks.clear()
        start = time.process_time()
        optimizer.zero_grad()
        (model(dense, bags) if dlrm else model(bags).values()).square().mean().backward()
        optimizer.step()
        return (time.process_time() - start) * 1e3, sum(in_hooks) * 1e3

    times = np.empty((1 + rounds, 2, 2))
    with ExitStack() as patches:
        for name in HOOKS:
            hook = timed(getattr(lookups.Lookups, name))
            patches.enter_context(mock.patch.object(lookups.Lookups, name, hook))
        for round in range(1 + rounds):
            for tracked in (0, 1) if round % 2 else (1, 0):
                publisher = tracked and Publisher(model, store, max_scanned_bytes=0)
                with closing(publisher) if publisher else nullcontext():
                    times[round, tracked] = np.median([step() for _ in range(4)][1:], axis=0)
    return times[1:]


def report_flushes(on_both, store: Path, count: int) -> None:
    publish(store, {"first": Table(np.eye(2))})
    lines = []
    with serve(store, "--allow-writes") as server:
        for rows, through_client in (2_000_000, False), (200_000, True):
            times, _ = on_both(time_flushes, store, server.address, rows, through_client, count)
            p50, p99 = np.percentile(times, [50, 99])
            route = "client" if through_client else "store"
            lines.append([f"{rows:,}", route, f"{p50:.0f}", f"{p99:.0f}"])
    print(f"From flush() to a visible row: {count} flushes of {FLUSHED_ROWS:,} rows of dim {DIM}\n")
    print_table(["table rows", "through", "p50 ms", "p99 ms"], lines)


def report_tracking(on_both, store: Path, rounds: int) -> None:
    lines = []
    for name, has_dense_layers in ("DLRM", True), ("its embeddings alone", False):
        times, _ = on_both(time_steps, store, has_dense_layers, rounds)
        untracked, tracked, hooks = times[:, 0, 0], times[:, 1, 0], times[:, 1, 1]
        low, median, high = np.percentile(tracked / untracked - 1, [0, 50, 100])
        cells = Figure(untracked), f"{Figure(hooks):.1f}", f"{Figure(hooks / untracked):.1%}"
        lines.append([name, *cells, f"{median:+.1%} ({low:+.0%} to {high:+.0%})"])
    print(f"A step: {TABLES} tables, and on each rank {BATCH} bags of {BAG} uniform ids in each\n")
    header = ["model", "step, CPU ms", "hooks, CPU ms", "hooks' share", "tracked against untracked"]
    print_table(header, lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["flush", "tracking"])
    parser.add_argument("--flushes", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, start_ranks(Path(folder)) as on_both:
        if options.only != "tracking":
            report_flushes(on_both, Path(folder, "store"), options.flushes)
        if options.only != "flush":
            report_tracking(on_both, Path(folder, "store"), options.rounds)


if __name__ == "__main__":
    main()
