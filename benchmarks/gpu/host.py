"""What `rank` costs the host when a GPU serves it, with DEVICE WORK STUBBED to take no time.

These are no GPU figures: see `stub.py`. The stub's answers cannot be checked, only counted.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import benchmarks.gpu.stub  # noqa: F401
from benchmarks.gpu import rank as gpu_rank
from benchmarks.gpu.rank import BATCH, KINDS
from benchmarks.measure import Figure, print_table, take_turns
from benchmarks.workloads import RANK
from embank_server.engine.devices.cpu import CpuDevice
from embank_server.engine.devices.cuda.device import CudaDevice
from tests.support.servers import serve

CPU, STUB = "CPU server", "stubbed GPU"
CONTENDERS = [(CPU, "dense"), *((STUB, kind) for kind in KINDS)]


def step_us(store: Path, bodies: dict[str, list[bytes]], calls: int) -> list[Figure]:
    devices = {CPU: CpuDevice(), STUB: CudaDevice(0)}
    devices[STUB].warm_up()
    turns = {}
    for name, kind in CONTENDERS:
        snapshot = gpu_rank.load_tables(store, devices[name], f"{kind}/*")
        turns[f"{name} {kind}"] = gpu_rank.Turns(devices[name], snapshot, bodies[kind])
    times = take_turns(turns, calls, rounds=5).values()
    return [Figure([each / BATCH for each in figure.rounds]) for figure in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=RANK.rows, help="of each table")
    parser.add_argument("--batches", type=int, default=14, help="in a round")
    options = parser.parse_args()
    work = replace(RANK, rows=options.rows)
    bodies = {kind: gpu_rank.requests(work, kind, 8 * BATCH) for kind in KINDS}
    results = {(*each, bundled): [] for each in CONTENDERS for bundled in (True, False)}
    with tempfile.TemporaryDirectory() as folder:
        gpu_rank.publish_tables(store := Path(folder) / "store", work)
        steps = step_us(store, bodies, options.batches)
        with (
            serve(store, "--tables", "dense/*") as on_cpu,
            serve(store, "--device", "cuda:0", module="benchmarks.gpu.stub") as on_stub,
        ):
            for kind in KINDS:
                gpu_rank.call(on_stub, bodies[kind][0])  # It loads the kernels.
            for _ in range(1 + 5):
                for (name, kind, bundled), rounds in results.items():
                    server, count = on_cpu if name == CPU else on_stub, options.batches * BATCH
                    rounds.append(gpu_rank.press(server, bodies[kind], count, bundled))

    def cells(name: str, kind: str, bundled: bool) -> tuple[Figure, str]:
        rounds = results[name, kind, bundled][1:]
        batch = Figure([each["batch"] for each in rounds]).median
        return Figure([each["cpu_us"] for each in rounds]), f"{batch:.1f}"

    print("Host CPU in us a request, with DEVICE WORK STUBBED.\n")
    print_table(
        ["", "tables", "the step alone", "server, a stream", "batch", "server, calls", "batch"],
        [
            (*each, step, *cells(*each, True), *cells(*each, False))
            for each, step in zip(CONTENDERS, steps, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
