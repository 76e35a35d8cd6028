"""Starts each server on loopback, at the settings that gave it the least CPU per request."""

import dataclasses
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.compare import redis_client
from benchmarks.compare.kserve import MODEL, KserveDialect
from benchmarks.serving.links import Dialect, Link, connect
from benchmarks.serving.load import CALLERS
from benchmarks.serving.lookups import dialect_of, scattered
from benchmarks.serving.stores import publish_tables
from benchmarks.workloads import Workload
from harness.servers import serve

HOST = "127.0.0.1"
ROOT = Path(__file__).parents[2]
PEERS = ROOT / ".venv-peers"
PEER_PACKAGES = Path(sysconfig.get_path("purelib", "venv", {"base": str(PEERS)}))
KEPT = ROOT / "build/compare"
START_TIMEOUT_S = 120

# The peers get the two things that Embank does for itself: huge pages for the tables, and an
# allocator that keeps large freed buffers.
TUNED_MEMORY = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_CONF": "thp:always",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
# In a closed loop Triton uses the least CPU when it waits for all callers, which this allows.
FULL_BATCH_DELAY_US = 100_000

_PUBLISH = """
from benchmarks.serving.stores import publish_tables
from benchmarks.workloads import Workload
publish_tables({store!r}, {workload!r})
"""
_publishing, _importing = threading.Lock(), threading.Lock()  # Servers start side by side.


class Server(NamedTuple):
    pid: int
    connect: Callable[[bool], AbstractAsyncContextManager[Link]]  # Takes whether to stream.
    address: str | None = None  # Of a gRPC server, like the next.
    dialect: Dialect | None = None


@contextmanager
def embank(
    workload: Workload,
    folder: Path,
    transport: str = "native",
    keyed: bool = False,
    commit: str | None = None,
    flags: Sequence[str] = (),
) -> Iterator[Server]:
    """From the working tree, or from `commit` of the git history."""
    env = {"EMBANK_TRANSPORT": transport} | ({"PYTHONPATH": _installed(commit)} if commit else {})
    # A copy of its own, so that it shares no page and no cache line with another contender.
    store = shutil.copytree(_store(workload, keyed, commit), folder / "store")
    dialect = dialect_of(workload, scattered) if keyed else dialect_of(workload)
    with serve(store, *flags, env=env) as server:
        yield _grpc_server(server.process.pid, server.address, dialect)


@contextmanager
def triton(
    workload: Workload, folder: Path, delay_us: int = FULL_BATCH_DELAY_US, batch: int = CALLERS
) -> Iterator[Server]:
    """A second model instance, or smaller batches, only raised its CPU per request."""
    home = PEER_PACKAGES / "pytriton/tritonserver"
    model = folder / "models" / MODEL
    (model / "1").mkdir(parents=True)
    (model / "1/model.py").symlink_to(Path(__file__).parent / "servers/triton_model.py")
    (model / "1/benchmarks").symlink_to(ROOT / "benchmarks")  # The backend ignores PYTHONPATH.
    stubs = home / "python_backend_stubs" / sysconfig.get_python_version()
    (folder / "python").mkdir()
    for file in (*(home / "backends/python").iterdir(), *stubs.iterdir()):
        (folder / "python" / file.name).symlink_to(file)
    (model / "config.pbtxt").write_text(f"""
        backend: "python"
        max_batch_size: {batch}
        input [
          {{ name: "ids" data_type: TYPE_INT64 dims: [-1] allow_ragged_batch: true }},
          {{ name: "lengths" data_type: TYPE_INT32 dims: [{workload.tables * workload.samples}] }}
        ]
        output {{ name: "values" data_type: TYPE_FP16 dims: [-1] }}
        instance_group {{ kind: KIND_CPU count: 1 }}
        dynamic_batching {{ max_queue_delay_microseconds: {delay_us} }}
        parameters {{ key: "workload" value {{ string_value: '{_as_json(workload)}' }} }}
    """)
    port = _free_port()
    command = [
        home / "bin/tritonserver",
        f"--model-repository={model.parent}",
        f"--backend-directory={folder}",
        f"--grpc-address={HOST}",
        f"--grpc-port={port}",
        "--disable-auto-complete-config",
        "--exit-timeout-secs=0",
        *(f"--allow-{each}=false" for each in ("http", "metrics", "sagemaker", "vertex-ai")),
    ]
    python = {  # The backend embeds Python, and has to be told where that is.
        "PATH": f"{PEERS / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }
    with _running(command, port, folder, python) as pid:
        yield _grpc_server(pid, f"{HOST}:{port}", _kserve())


@contextmanager
def threaded(workload: Workload, folder: Path) -> Iterator[Server]:
    port = _free_port()
    module = ["-m", "benchmarks.compare.servers.threaded", f"{HOST}:{port}", _as_json(workload)]
    with _running([PEERS / "bin/python", *module], port, folder, {}) as pid:
        yield _grpc_server(pid, f"{HOST}:{port}", _kserve())


@contextmanager
def redis(workload: Workload, folder: Path) -> Iterator[Server]:
    port = _free_port()
    command = ["redis-server", "--bind", HOST, "--port", port, "--save", "", "--disable-thp", "no"]
    with _running(command, port, folder, {}) as pid:
        redis_client.fill((HOST, port), workload)
        yield Server(pid, lambda _: redis_client.connect((HOST, port), workload))


STARTERS = {
    "embank": embank,
    "one": partial(embank, flags=["--threads", "1"]),
    "keyed": partial(embank, keyed=True),
    "grpcio": partial(embank, transport="grpcio"),
    "triton": triton,
    "threaded": threaded,
    "redis": redis,
}


def _installed(commit: str) -> str:
    """The folder that has that commit's packages, with its native transport."""
    if not (folder := KEPT / f"packages-{commit}").exists():
        source = f"git+{ROOT.as_uri()}@{commit}"
        install = "-m", "pip", "install", "-q", "--no-deps", "--target", folder, source
        subprocess.run([sys.executable, *install], check=True)
    return str(folder)


def _store(workload: Workload, keyed: bool, commit: str | None) -> Path:
    """Written by the code that will serve it, and kept for later runs. If it were stale, the check
    of the answers would fail."""
    shape = f"{workload.tables}x{workload.rows}x{workload.dim}"
    store = KEPT / f"{commit or ('keyed' if keyed else 'dense')}-{shape}"
    with _publishing:
        if not store.exists():
            shutil.rmtree(draft := KEPT / "draft", ignore_errors=True)
            KEPT.mkdir(parents=True, exist_ok=True)
            if commit:
                env = os.environ | {"PYTHONPATH": _installed(commit)}
                script = _PUBLISH.format(store=str(draft), workload=workload)
                subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT, env=env)
            else:
                publish_tables(draft, workload, keyed, scattered)
            draft.rename(store)
    return store


@cache
def _kserve() -> KserveDialect:
    with _importing:
        return KserveDialect(PEER_PACKAGES)


def _grpc_server(pid: int, address: str, dialect: Dialect) -> Server:
    return Server(pid, lambda stream: connect(address, dialect, stream), address, dialect)


def _as_json(workload: Workload) -> str:
    return json.dumps(dataclasses.asdict(workload))


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _running(
    command: Sequence[object], port: int, folder: Path, env: Mapping[str, str]
) -> Iterator[int]:
    """Yields the process id once the port is open."""
    log = folder / "log"
    env = {**os.environ, **TUNED_MEMORY, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **env}
    with (
        log.open("w") as output,
        subprocess.Popen(
            list(map(str, command)), cwd=folder, env=env, stdout=output, stderr=output
        ) as process,
    ):
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while not _is_open(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield process.pid
        finally:
            process.terminate()


def _is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
