"""Embank beside Triton Inference Server, threaded grpcio and Redis.

Run it as `make compare`, with options in ARGS="...". It needs Linux on x86-64, redis-server, and
h2load (Debian's nghttp2-client). It keeps Embank's stores in build/compare for the next run.

Every server holds the same uint8 tables and listens on loopback. Embank is one process at its
defaults, with metrics on: `embank` has the native transport, `one` the same with --threads 1,
`keyed` 64-bit ids, `grpcio` the other transport, and `baseline` the commit that --baseline names.
The peers run FBGEMM on one thread, with metrics off. Redis answers one MGET a request, and its
client pools.

Answers are checked for equality first. Then the contenders take turns, round after round, on the
same fresh ids, sent as ready-made bytes by one client process. Server CPU is the user and system
time of all of a server's processes, and memory their proportional set size after the uniform load.
A cell gives the median round, then the lowest and the highest.

Modes: `unary`; `stream`, where 16 callers share one stream, a request to a message; and `bundled`,
where the 16 requests travel in one message. Triton has no bundles, so there its client stacks the
16 into one request, which takes equal shapes and makes them fail together. Redis pipelines them.

Loads: 16 callers in a closed loop with `uniform` or `zipf` ids; `saturated`, where h2load keeps 64
copies of one request in flight; and `open`, Poisson arrivals at half of the rate that Triton
reached in the same mode under the uniform load, with latency counted from when a request was due.
Triton's dynamic batcher waits for all 16 or 64 requests in the closed loops, and does not wait in
the open one: each is its best setting there.
"""

import argparse
import itertools
import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib import metadata
from pathlib import Path

import uvloop

from benchmarks.compare import chart, report
from benchmarks.compare.contenders import PEER_PACKAGES, STARTERS, Server, embank
from benchmarks.compare.h2load import IN_FLIGHT
from benchmarks.compare.results import CONTENDERS, LOADS, MODES, Case, Results
from benchmarks.compare.rounds import Rounds
from benchmarks.serving.load import keep_freed_memory
from benchmarks.workloads import HISTORY, RANK, SINGLE, Workload
from embank.bench.generator import run_on_time
from harness.meters import memory_mib

WORKLOADS = {each.name: each for each in (SINGLE, RANK, HISTORY)}
TRITON_SETTINGS = {"saturated": {"batch": IN_FLIGHT}, "open": {"delay_us": 0}}  # By load.


def is_measured(case: Case) -> bool:
    workload, load, mode, contender = case
    if contender == "keyed" and (workload, load) != ("rank", "uniform"):
        return False
    if mode == "bundled":  # Only small requests gain from it.
        return (workload, load) == ("single", "uniform") and contender != "threaded"
    if load == "uniform":
        return (mode, contender) != ("stream", "redis")
    if load == "saturated":  # On larger requests, a Python caller saturates a server too.
        return (workload, mode) == ("single", "unary") and contender not in ("threaded", "redis")
    workloads = ["rank"] if load == "zipf" else ["rank", "single"]
    return workload in workloads and contender in ("embank", "triton")


def compare(workload: Workload, options: argparse.Namespace, results: Results) -> None:
    wanted = itertools.product([workload.name], options.loads, options.modes, options.contenders)
    planned = list(filter(is_measured, map(Case._make, wanted)))
    starters = STARTERS | {"baseline": partial(embank, transport="auto", commit=options.baseline)}
    with ExitStack() as stack:

        def start(name: str, **settings: int) -> Server:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            return stack.enter_context(starters[name](workload, folder, **settings))

        names = list(dict.fromkeys(case.contender for case in planned))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            servers = dict(zip(names, threads.map(start, names), strict=True))
        for load, group in itertools.groupby(planned, lambda case: case.load):
            cases = list(group)
            rounds = Rounds(workload, dict(servers), options.rounds, options.turn_s)
            if load in TRITON_SETTINGS and "triton" in servers:
                rounds.servers["triton"] = start("triton", **TRITON_SETTINGS[load])
            if load == "open":
                rates = {case.mode: options.rate or top_rate(results, case) / 2 for case in cases}
                results.open_requests_per_s[workload.name] = rates
                results.turns |= run_on_time(rounds.run(cases, rates))
            else:
                results.turns |= uvloop.run(rounds.run(cases))
            if load == "uniform":
                sizes = {name: round(memory_mib(server.pid)) for name, server in servers.items()}
                results.memory_mib[workload.name] = sizes
            report.print_cases(results, cases)


def top_rate(results: Results, case: Case) -> float:
    closed_loop = case._replace(load="uniform", contender="triton")
    return results.figure(closed_loop, "requests_per_s").median


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else os.uname().machine}"


def versions(with_redis: bool) -> dict[str, str]:
    found = {name: metadata.version(name) for name in ("embank", "grpcio", "numba")}
    for name in ("nvidia-pytriton", "fbgemm-gpu-cpu"):
        for package in metadata.distributions(name=name, path=[str(PEER_PACKAGES)]):
            found[name] = package.version
    if with_redis:
        banner = subprocess.check_output(["redis-server", "--version"], text=True)
        found["redis-server"] = banner.split("v=")[1].split()[0]
    return found


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compare",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    subsets = {"workloads": WORKLOADS, "contenders": CONTENDERS, "modes": MODES, "loads": LOADS}
    for name, choices in subsets.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--baseline", metavar="COMMIT", help="serve from this commit as well")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--turn-s", type=float, default=0.5, help="how long a turn lasts, roughly")
    parser.add_argument("--quick", action="store_true", help="a rehearsal: two short rounds")
    parser.add_argument("--rate", type=float, help="requests a second of the open loop")
    parser.add_argument(
        "--out", type=Path, default="build", help="folder for compare.json and compare.svg"
    )
    options = parser.parse_args()
    for name, choices in subsets.items():
        setattr(options, name, [each for each in choices if each in getattr(options, name)])
    if not options.baseline:
        options.contenders = [each for each in options.contenders if each != "baseline"]
    if "saturated" in options.loads and not shutil.which("h2load"):
        parser.error("install h2load (`apt-get install nghttp2-client`), or choose other --loads")
    if options.quick:
        options.rounds, options.turn_s = 2, 0.15
    if "redis" in options.contenders and not shutil.which("redis-server"):
        parser.error("install Redis (`apt-get install redis-server`), or omit it from --contenders")
    if {"triton", "threaded"} & set(options.contenders) and not PEER_PACKAGES.exists():
        parser.error("the peers are not installed; `make compare` installs them")
    if not (options.rate or ("triton" in options.contenders and "uniform" in options.loads)):
        if options.loads == ["open"]:
            parser.error("the open loop needs --rate, or Triton's top rate from the uniform load")
        options.loads = [load for load in options.loads if load != "open"]
    return options


def main() -> None:
    options = parse_options()
    keep_freed_memory()
    results = Results(describe_machine(), versions("redis" in options.contenders))
    if options.baseline:
        results.versions["baseline"] = options.baseline
    print(results.machine, *map(" ".join, results.versions.items()), sep="; ", end="\n\n")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.workloads:
        compare(WORKLOADS[name], options, results)
        results.save(options.out / "compare.json")
    report.print_summary(results)
    chart.draw(options.out / "compare.json", options.out / "compare.svg")


if __name__ == "__main__":
    main()
