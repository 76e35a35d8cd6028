"""The whole GPU server beside the CPU server, both with default flags. A part of `make gpu-check`.

The load comes from `embank bench`'s generators, which share the cores with the server. The servers
take turns, and CPU time is the server's own.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.gpu import rank as gpu_rank
from benchmarks.gpu.part import PATIENT, SERVER_MODULE, report, run_sections, sized
from benchmarks.measure import Figure
from benchmarks.workloads import LONG, RANK, SINGLE, Workload
from embank.protobuf.wire import decode_tensor
from embank.v1.lookup_pb2 import Pooled
from harness.servers import Server, serve

SATURATING = sized(192, 2)
# Callers, and the target of the GPU server: a median in us for one caller, and otherwise a rate.
LOADS = [
    (SINGLE, 1, 150),
    (RANK, 1, 350),
    (replace(RANK, name="keyed rank", keyed=True), SATURATING, 25_400),
    (replace(RANK, name="keyed rank in FP8", keyed=True, dtype="fp8_e4m3"), SATURATING, None),
    (LONG, SATURATING, None),
    (SINGLE, SATURATING, None),
]


def scaled(work: Workload) -> Workload:
    return sized(work, replace(work, tables=1, rows=50, samples=1, shortest_bag=2, longest_bag=2))


def values_of(pooled: Pooled) -> np.ndarray:
    values = decode_tensor(pooled.values, "values").astype(np.float32)
    if not pooled.HasField("scales"):
        return values
    return values * decode_tensor(pooled.scales, "scales").repeat(np.diff(pooled.column_offsets), 1)


def compare(servers: dict[str, Server], work: Workload, callers: int, target: int | None) -> None:
    bodies = gpu_rank.requests(scaled(work), gpu_rank.KINDS[work.keyed], sized(256, 2))
    replies = (values_of(gpu_rank.call(each, bodies[0]).pooled) for each in servers.values())
    # Sums may differ in their last bit, and then by one step of the reply's dtype.
    np.testing.assert_allclose(*replies, rtol=2e-3 if work.dtype == "fp16" else 2**-3 + 1e-3)
    found = gpu_rank.press(servers, bodies, callers, sized(0.7, 0.2), rounds=sized(3, 1))
    for name, own in found.items():
        what, goal = f"{name} server, {work.name}", target if name == "GPU" else None
        if callers == 1:
            report(f"{what}, lone, p50", own.p50_us, "us", under=goal)
        else:
            report(f"{what}, saturated", own.rate, "a second", at_least=goal)
            report(f"{what}, saturated, host CPU", own.cpu_us, "us")
    if callers > 1 and target:
        pairs = zip(found["GPU"].rate.rounds, found["CPU"].rate.rounds, strict=True)
        gain = Figure([ours / theirs for ours, theirs in pairs])
        report(f"{work.name}, GPU server against CPU server", gain, "x", at_least=3)


def beside_the_cpu_server() -> None:
    with tempfile.TemporaryDirectory() as folder:
        gpu_rank.publish_tables(store := Path(folder) / "store", scaled(RANK))
        with (
            serve(store, "--device", "cuda:0", *PATIENT, module=SERVER_MODULE) as on_gpu,
            serve(store) as on_cpu,
        ):
            for work, callers, target in LOADS:
                compare({"GPU": on_gpu, "CPU": on_cpu}, work, callers, target)


if __name__ == "__main__":
    run_sections(beside_the_cpu_server)
