"""What a lookup costs the host when a GPU serves it, with THE DRIVER STUBBED to take no time.

These are no GPU figures: see `stub.py`. The stub's answers cannot be checked, only counted.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu import rank as gpu_rank
from benchmarks.measure import Figure, print_table
from benchmarks.workloads import RANK, SINGLE
from harness.servers import serve

LOADS = [
    ("lone `single`", SINGLE, 1),
    ("lone `rank`", RANK, 1),
    ("keyed `rank`, 32 callers", replace(RANK, keyed=True), 32),
    ("the same, in FP8", replace(RANK, keyed=True, dtype="fp8_e4m3"), 32),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=RANK.rows, help="of each table")
    parser.add_argument("--seconds", type=float, default=0.6, help="of a round")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        gpu_rank.publish_tables(store := Path(folder) / "store", replace(RANK, rows=options.rows))
        with (
            serve(store) as on_cpu,
            serve(store, "--device", "cuda:0", module="benchmarks.gpu.stub") as on_stub,
        ):
            for name, work, callers in LOADS:
                kind = gpu_rank.KINDS[work.keyed]
                bodies = gpu_rank.requests(replace(work, rows=options.rows), kind, 256)
                servers = {"CPU": on_cpu, "stub": on_stub}
                found = gpu_rank.press(servers, bodies, callers, options.seconds, rounds=5)
                cpu, stub = found["CPU"].cpu_us, found["stub"].cpu_us
                ratio = Figure([a / b for a, b in zip(stub.rounds, cpu.rounds, strict=True)])
                rows.append((name, cpu, stub, f"{ratio:.2f}"))
    print("Host CPU in us a request, with THE DRIVER STUBBED.\n")
    print_table(["", "CPU server", "stubbed GPU", "ratio"], rows)
    print(f"FP8 against fp16 on the stubbed GPU: {rows[-1][2].median / rows[-2][2].median:.2f}")


if __name__ == "__main__":
    main()
