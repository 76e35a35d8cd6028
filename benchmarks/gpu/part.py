"""What the measuring parts of `make gpu-check` share: their device, their timing and their output.

Import it before Triton. A part prints each finding as a line of JSON as soon as it has it. Unless
EMBANK_TEST_BACKEND is cuda, it is a rehearsal under the interpreter, and prints no figure.
"""

import json
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import TypeVar

import torch

from benchmarks.measure import Figure, take_turns
from harness.gpu.target import ON_GPU

if not ON_GPU:
    import_module("harness.gpu.interpreter")

DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")

T = TypeVar("T")


def sized(full: T, tiny: T) -> T:
    return full if ON_GPU else tiny


# A server has its default flags, but the interpreter is slow enough for it to shed load.
SERVER_MODULE = sized("embank_server", "harness.gpu.server")
PATIENT = sized((), ("--max-queue-wait-ms", "60000"))


def time_us(contenders: Mapping[str, Callable[[int], object]], calls: int) -> dict[str, Figure]:
    return take_turns(contenders, sized(calls, 1), rounds=sized(7, 1))


def time_on_device_us(contenders: Mapping[str, Callable[[int], object]]) -> dict[str, Figure]:
    """Waits for the GPU after every call, so each pays for its own launch."""

    def waited_for(call: Callable[[int], object]) -> Callable[[int], object]:
        return lambda number: (call(number), ON_GPU and torch.cuda.synchronize())

    return time_us({name: waited_for(call) for name, call in contenders.items()}, calls=5)


def report(
    measure: str,
    figure: Figure,
    unit: str,
    at_least: float | None = None,
    under: float | None = None,
) -> None:
    finding: dict[str, object] = {"measure": measure, "unit": unit}
    if at_least is not None:
        finding |= {"target": f"at least {at_least}", "met": figure.median >= at_least}
    if under is not None:
        finding |= {"target": f"under {under}", "met": figure.median < under}
    if ON_GPU:
        finding["rounds"] = list(figure.rounds)
    else:
        finding.pop("met", None)
    print(json.dumps(finding), flush=True)


def compile_kernels() -> None:
    """Fills Triton's cache and Numba's, so that no later part spends its time on that."""
    torch.zeros(1, device=DEVICE)  # Kernels are loaded into a context.
    start = time.perf_counter()
    import_module("embank_server.lookup.gpu.stages")
    import_module("embank_server.search.gpu")
    import_module("embank_server.rpc.service")
    with ThreadPoolExecutor(1) as thread:
        on_cpu = thread.submit(import_module("embank_kernels.cpu").warm_up)
        import_module("embank_kernels.gpu").warm_up()
        on_cpu.result()
    report("compiling or loading every kernel", Figure([time.perf_counter() - start]), "s")


def run_sections(*sections: Callable[[], None]) -> None:
    """One that fails does not stop the others, but fails the part."""
    failures = []
    for section in sections:
        torch.manual_seed(0)
        try:
            section()
        except Exception as error:
            traceback.print_exc()
            failures.append(f"{section.__name__}: {error!r:.100}")
    sys.exit("; ".join(failures) or None)
