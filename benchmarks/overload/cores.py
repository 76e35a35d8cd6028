"""How much more a server answers with its default threads than with one.

A closed loop of `long` keeps each server busy in turn, over several connections and over one. The
sender shares the servers' cores.
"""

import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks.measure import print_table
from benchmarks.overload.traffic import Traffic
from benchmarks.serving.stores import publish_tables
from benchmarks.workloads import LONG
from embank.bench.generator import Load
from embank_server.engine.devices.host_limits import usable_cores
from harness.servers import serve


def run(transport: str, quick: bool) -> None:
    workload, cores = replace(LONG, rows=20_000) if quick else LONG, usable_cores()
    traffic, flags = Traffic(workload, 64), ("--transport", transport)
    load = Load(concurrency=8 * cores, duration_s=0.8, warmup_s=0.2)
    rounds: dict[int, list[list[float]]] = {2 * cores: [], 1: []}
    with tempfile.TemporaryDirectory() as folder:
        publish_tables(store := Path(folder, "store"), workload)
        with serve(store, *flags, "--threads", 1) as one, serve(store, *flags) as default:
            for _, connections in product(range(1 if quick else 5), rounds):
                tallies = [traffic.run(each, load, connections) for each in (one, default)]
                if errors := tallies[0].errors + tallies[1].errors:
                    raise RuntimeError(f"requests have failed: {errors}")
                rounds[connections].append([each.throughput for each in tallies])
    rows = []
    for connections, rates in rounds.items():
        ratios = [more / fewer for fewer, more in rates]
        medians = (f"{median(each):,.0f}" for each in zip(*rates, strict=True))
        spread = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append((str(connections), *medians, spread))
    print_table(("connections", "`--threads 1`, a second", f"{cores} threads", "ratio"), rows)
