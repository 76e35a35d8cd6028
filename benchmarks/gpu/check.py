"""Tests and measures the GPU path on cuda:0, in under 10 minutes, with whatever Python runs this.

Every part is a process of its own with a time limit, and one that fails or lacks a package does
not stop the others. The folder gets each part's log and gpu-check.json. The exit status is 0 if
every part ran and passed, though FBGEMM's may be left out. A missed target shows in the table only.
The targets are for an H100.

It needs no Rust and no network. Servers and senders are native if the tree has the extension built,
by any Python. A package that this Python lacks is taken from a wheel in build/gpu-wheels.

--rehearse runs the same parts at tiny sizes under Triton's interpreter, and reports no figures.
"""

import argparse
import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

from benchmarks.measure import Figure, print_table, verdict

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "build/gpu-wheels"
REHEARSAL = "REHEARSAL under Triton's interpreter: no GPU was used and nothing was measured"

TOTAL_LIMIT_S = 570
EXTENSIONS = "server/embank_server/transport/_native", "client/embank/bench/_sender"

KERNELS = "numpy", "ml-dtypes", "numba", "torch", "triton"
SERVER = (
    *KERNELS,
    *("click", "cuda-bindings", "googleapis-common-protos", "grpcio", "grpcio-health-checking"),
    *("grpcio-reflection", "nvidia-ml-py", "prometheus-client", "protobuf"),
    *("python-json-logger", "rich", "uvloop", "xxhash"),
)
TESTS = "pytest", "pytest-timeout"
PYTEST = "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"
COMPILE = "from benchmarks.gpu.part import compile_kernels; compile_kernels()"


@dataclass
class Part:
    name: str
    packages: tuple[str, ...]
    arguments: tuple[str, ...]
    limit_s: float
    is_optional: bool = False


@dataclass
class Result:
    part: str
    outcome: str  # "passed", "failed" or "not run".
    detail: str
    findings: list[dict[str, Any]] = field(default_factory=list)


def stages(rehearse: bool) -> list[list[Part]]:
    """The parts of a stage run side by side, so each timed part has a stage to itself."""
    plugin = ("-p", "harness.gpu.interpreter") if rehearse else ()
    peer = "fbgemm-gpu-cpu" if rehearse else "fbgemm-gpu"
    return [
        [Part("compile", SERVER, ("-c", COMPILE), 130)],
        [
            Part("kernel-tests", KERNELS + TESTS, (*PYTEST, *plugin, "tests/kernels/shared"), 130),
            Part("device-tests", SERVER + TESTS, (*PYTEST, *plugin, "tests/gpu/on_device"), 130),
            Part("server-tests", SERVER + TESTS, (*PYTEST, "tests/gpu/test_serving.py"), 130),
        ],
        [Part("server", SERVER, ("-m", "benchmarks.gpu.server"), 150)],
        [Part("races", SERVER, ("-m", "benchmarks.gpu.races"), 100)],
        [Part("crowded", SERVER, ("-m", "benchmarks.gpu.crowded"), 120)],
        [Part("load", SERVER, ("-m", "benchmarks.gpu.load"), 70)],
        [Part("bandwidth", KERNELS, ("-m", "benchmarks.gpu.bandwidth"), 60)],
        [Part("fbgemm", (*KERNELS, peer), ("-m", "benchmarks.gpu.fbgemm"), 90, is_optional=True)],
        [Part("engine", SERVER, ("-m", "benchmarks.gpu.engine"), 100)],
        [Part("search", SERVER, ("-m", "benchmarks.gpu.search"), 90)],
    ]


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def unpack_missing_packages() -> None:
    """Puts them last on this process's path, and `environment` on that of the parts."""
    for wheel in WHEELS.glob("*.whl"):
        if version_of(wheel.name.split("-")[0]) is None:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(WHEELS / "unpacked")
    sys.path.append(str(WHEELS / "unpacked"))


def link_extension() -> bool:
    """Whether the tree has the extension, which is one library under two names.

    Any Python can load it, but an editable install may name it for its own alone.
    """
    built = [path for name in EXTENSIONS for path in ROOT.glob(f"{name}.*.so") if path.exists()]
    for name in EXTENSIONS if built else ():
        if not any((ROOT / f"{name}{suffix}").exists() for suffix in EXTENSION_SUFFIXES):
            (link := ROOT / f"{name}.abi3.so").unlink(missing_ok=True)  # One that leads nowhere.
            link.symlink_to(os.path.relpath(built[0], link.parent))
    return bool(built)


def environment(rehearse: bool) -> dict[str, str]:
    folders = [str(ROOT / each) for each in ("", "client", "kernels", "server")]
    folders.append(str(WHEELS / "unpacked"))
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([*folders, *filter(None, [os.environ.get("PYTHONPATH")])]),
        "PYTHONUNBUFFERED": "1",
        "EMBANK_TEST_BACKEND": "interpreter" if rehearse else "cuda",
        "TRITON_INTERPRET": str(int(rehearse)),
    }


def gpu_name() -> str | None:
    """Asked in another process, so that this one holds no context and survives a broken torch."""
    command = [sys.executable, "-c", "import torch; print(torch.cuda.get_device_name(0))"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


def run(part: Part, out: Path, rehearse: bool, left_s: float = TOTAL_LIMIT_S) -> Result:
    missing = [each for each in part.packages if version_of(each) is None]
    if missing:
        return Result(part.name, "not run", f"needs {', '.join(missing)}")
    if left_s < part.limit_s / 2 and not rehearse:
        return Result(part.name, "not run", f"out of time; run it with --parts {part.name}")
    log = out / f"{part.name}.log"
    limit_s = part.limit_s * 5 if rehearse else min(part.limit_s, int(left_s))
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *part.arguments],
            cwd=ROOT,
            env=environment(rehearse),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        try:
            status = process.wait(limit_s)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):  # The part's servers must go with it.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    lines = log.read_text(errors="replace").splitlines()
    findings = [json.loads(line) for line in lines if line.startswith('{"measure"')]
    last_line = "".join(lines[-1:]).replace("|", "/")[:200]
    if status is None:
        return Result(part.name, "failed", f"stopped after {limit_s} s; see {log.name}", findings)
    if status:
        return Result(part.name, "failed", f"{last_line}; see {log.name}", findings)
    return Result(part.name, "passed", "" if findings else last_line, findings)


def finding_row(finding: dict[str, Any]) -> tuple[str, str, str, str]:
    measured = "rounds" in finding
    figure = f"{Figure(finding['rounds']):,.2f} {finding['unit']}" if measured else "not measured"
    judged = verdict(finding["met"]) if "met" in finding else ""
    target = f"{finding['target']} {finding['unit']}" if "target" in finding else ""
    return finding["measure"], figure, target, judged


def main() -> None:
    names = [part.name for stage in stages(False) for part in stage]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=names, default=names, help="run only these")
    options = parser.parse_args()

    unpack_missing_packages()
    gpu = None if options.rehearse else gpu_name()
    if gpu is None and not options.rehearse:
        sys.exit(f"torch in {sys.executable} finds no GPU; --rehearse runs without one")
    options.out.mkdir(parents=True, exist_ok=True)
    versions = {"python": platform.python_version()} | {each: version_of(each) for each in KERNELS}
    is_native = link_extension() and os.environ.get("EMBANK_TRANSPORT") != "grpcio"
    versions["transport"] = "native" if is_native else "grpcio"
    title = f"{gpu or REHEARSAL} ({', '.join(f'{name} {v}' for name, v in versions.items())})"
    summary = {"rehearsal": options.rehearse, "gpu": gpu, "versions": versions}

    start, results = time.monotonic(), []
    with ThreadPoolExecutor(1 if options.rehearse else None) as threads:
        for stage in stages(options.rehearse):
            parts = [part for part in stage if part.name in options.parts]
            left_s = TOTAL_LIMIT_S - (time.monotonic() - start)
            run_part = partial(run, out=options.out, rehearse=options.rehearse, left_s=left_s)
            for result in threads.map(run_part, parts):
                results.append(result)
                elapsed_s = time.monotonic() - start
                print(f"{elapsed_s:4.0f} s  {result.part}: {result.outcome}", file=sys.stderr)
                text = json.dumps(summary | {"parts": [asdict(each) for each in results]}, indent=2)
                (options.out / "gpu-check.json").write_text(text + "\n")

    print(f"\n{title}\n")
    print_table(["part", "outcome", "detail"], [(r.part, r.outcome, r.detail) for r in results])
    findings = [finding_row(finding) for result in results for finding in result.findings]
    print_table(["measure", "median (range)", "target on an H100", "verdict"], findings)
    excused = {(p.name, "not run") for s in stages(options.rehearse) for p in s if p.is_optional}
    sys.exit(any(r.outcome != "passed" and (r.part, r.outcome) not in excused for r in results))


if __name__ == "__main__":
    main()
