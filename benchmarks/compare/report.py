"""The results as Markdown, and each target with its verdict."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from benchmarks.compare.results import CONTENDERS, MODES, Case, Results
from benchmarks.measure import Figure, print_table, verdict
from benchmarks.serving.load import Turn

CPU, RATE = "server_cpu_us", "requests_per_s"
EITHER = ("unary", "stream")
WORKLOADS = ("single", "rank", "history")
HEADER = ("mode", "server", "server CPU, us", "client CPU, us", "requests/s", "p50, us", "p99, us")


class Target(NamedTuple):
    """A bound on the ratio between our measure and a rival's, in the same load and mode."""

    workloads: Sequence[str]
    load: str
    modes: Sequence[str]
    ours: str
    rival: str
    measure: str
    aim: str  # One of AIMS.
    bound: float


# For each wording: whether the ratio is ours over theirs, and whether the bound is its least.
AIMS = {
    "{}x less CPU": (False, True),
    "{}x the rate": (True, True),
    "at most {}x the CPU": (True, False),
    "at most {}x the p50": (True, False),
    "at most {}x the p99": (True, False),
}
LESS_CPU, THE_RATE, MOST_CPU, MOST_P50, MOST_P99 = AIMS
TARGETS = [
    Target(WORKLOADS, "uniform", EITHER, "embank", "triton", CPU, LESS_CPU, 2),
    Target(["rank"], "uniform", EITHER, "one", "triton", CPU, LESS_CPU, 3),
    Target(["single"], "uniform", ["unary"], "one", "triton", CPU, LESS_CPU, 7),
    Target(["single"], "saturated", ["unary"], "embank", "triton", RATE, THE_RATE, 3.5),
    Target(["history"], "uniform", EITHER, "one", "triton", CPU, LESS_CPU, 2.5),
    Target(["single"], "uniform", ["bundled"], "embank", "redis", CPU, MOST_CPU, 1),
    Target(["rank", "single"], "open", EITHER, "embank", "triton", "p50_us", MOST_P50, 0.5),
    Target(["rank", "single"], "open", EITHER, "embank", "triton", "p99_us", MOST_P99, 1),
    Target(["rank"], "uniform", EITHER, "keyed", "embank", CPU, MOST_CPU, 1.8),
    Target(WORKLOADS, "uniform", MODES, "one", "baseline", CPU, MOST_CPU, 1),
]


def print_cases(results: Results, cases: Sequence[Case]) -> None:
    workload, load = cases[0][:2]
    print(f"`{workload}`, {results.describe(workload, load)}\n")
    print_table(
        HEADER,
        (
            (
                case.mode,
                CONTENDERS[case.contender],
                *(results.figure(case, m) for m in Turn._fields),
            )
            for case in cases
        ),
    )


def print_summary(results: Results) -> None:
    if memory := results.memory_mib:
        names = [name for name in CONTENDERS if any(name in row for row in memory.values())]
        print_table(
            ("memory, MiB", *map(CONTENDERS.get, names)),
            ((f"`{key}`", *(row.get(name, "") for name in names)) for key, row in memory.items()),
        )
    if rows := [*_speed_targets(results), *_memory_targets(results)]:
        print_table(("workload", "server", "beside", "target", "measured", "verdict"), rows)


def _speed_targets(results: Results) -> Iterator[tuple[str, ...]]:
    for target in TARGETS:
        ours_above, least = AIMS[target.aim]
        for workload, mode in product(target.workloads, target.modes):
            ours = Case(workload, target.load, mode, target.ours)
            theirs = ours._replace(contender=target.rival)
            if ours not in results.turns or theirs not in results.turns:
                continue
            above, below = (ours, theirs) if ours_above else (theirs, ours)
            ratio = _ratio(results, above, below, target.measure)
            met = ratio.median >= target.bound if least else ratio.median <= target.bound
            yield (
                f"`{workload}`, {target.load}",
                *(f"{CONTENDERS[case.contender]}, {mode}" for case in (ours, theirs)),
                target.aim.format(target.bound),
                f"{ratio:.2f}",
                verdict(met),
            )


def _memory_targets(results: Results) -> Iterator[tuple[str, ...]]:
    for (workload, sizes), ours in product(results.memory_mib.items(), ["one"]):
        if ours in sizes and "baseline" in sizes:
            ratio = sizes[ours] / sizes["baseline"]
            servers = CONTENDERS[ours], CONTENDERS["baseline"]
            aim = "at most 1x the memory"
            yield f"`{workload}`", *servers, aim, f"{ratio:.2f}", verdict(ratio <= 1)


def _ratio(results: Results, above: Case, below: Case, measure: str) -> Figure:
    """Round by round, so that a slow spell of the machine weighs on both sides."""
    pairs = zip(*(results.figure(case, measure).rounds for case in (above, below)), strict=True)
    return Figure([a / b for a, b in pairs])
