"""The shape of the project: which way imports run, its folders, the stubs, and the package."""

import ast
import os
import shutil
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from embank import Client, __version__
from harness.servers import ROOT, serve
from harness.tools import tool

PROTOBUF = ["grpc", "google", "embank.v1", "embank.protobuf"]
RPC = ["embank_server.rpc", "embank_server.router", "embank_server.cli"]

# What the modules in a folder must not import.
FORBIDDEN = {
    "client/embank/torch": ["embank_kernels", "embank_server", "numba"],
    "client/embank": ["embank.torch", "embank_kernels", "embank_server", "torch", "numba"],
    "kernels/embank_kernels": ["embank", "embank_server", *PROTOBUF],
    "kernels/embank_kernels/cpu": ["torch", "triton"],
    "server/embank_server": ["embank_kernels.reference"],
    "server/embank_server/store": [
        "embank_server.engine",
        "embank_server.importers",
        *RPC,
        *PROTOBUF,
    ],
    "server/embank_server/importers": ["embank_server.engine", *RPC, *PROTOBUF],
    "server/embank_server/engine": ["embank_server.importers", *RPC, *PROTOBUF],
    "server/embank_server/lookup": ["embank_server.importers", "grpc", *RPC],
    "server/embank_server/transport": [
        *("embank", "embank_kernels.cpu", "embank_kernels.gpu", "google", *RPC),
        *(f"embank_server.{name}" for name in ("engine", "lookup", "store", "limits")),
    ],
    "server/embank_server/monitoring": [*RPC, *PROTOBUF],
    "server/embank_server/processes": PROTOBUF,
    "server/embank_server/cli": PROTOBUF,
    "tests": ["benchmarks"],
    "benchmarks": ["tests"],
    "harness": ["benchmarks", "tests"],
}
# What the SDK imports only for a caller who has asked for a tensor, or for a store of its own.
ON_DEMAND = [
    ("client/embank/results/quantized.py", "torch"),
    ("client/embank/results/quantized.py", "embank.torch.decoding"),
    ("client/embank/torch/connections.py", "embank_server"),
]


def imports_of(path):
    """Wherever they stand: in functions, under TYPE_CHECKING, or as `import_module("name")`."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (each.value for each in node.args if isinstance(each, ast.Constant))


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_run_one_way(folder):
    paths = set((ROOT / folder).rglob("*.py"))
    if folder == "client/embank":  # The one part of the SDK that needs torch has its own rule.
        paths -= set((ROOT / "client/embank/torch").glob("*.py"))
    imports = {(path, name) for path in paths for name in imports_of(path)}
    assert imports
    imports -= {(ROOT / path, name) for path, name in ON_DEMAND}
    banned = tuple(f"{prefix}." for prefix in FORBIDDEN[folder])
    assert [(path, name) for path, name in imports if f"{name}.".startswith(banned)] == []


def test_no_imports_form_a_circle():
    paths = {
        ".".join(path.relative_to(ROOT / top).with_suffix("").parts).removesuffix(".__init__"): path
        for top in ("client", "kernels", "server")
        for path in (ROOT / top).glob("embank*/**/*.py")
    }

    def module_of(name):
        return name if name in paths else name.rpartition(".")[0]

    graph = {name: set(map(module_of, imports_of(path))) - {name} for name, path in paths.items()}
    assert "embank.errors" in graph["embank.client"]
    TopologicalSorter(graph).prepare()  # Its error names a circle.


def test_no_folder_has_far_more_than_a_dozen_files_of_code():
    tops = "benchmarks", "client", "harness", "kernels", "server/embank_server", "tests"
    paths = [path for top in tops for path in (ROOT / top).rglob("[!_]*.py")]
    sizes = Counter(path.parent for path in [*paths, *ROOT.glob("server/native/src/**/*.rs")])
    assert {folder: size for folder, size in sizes.items() if size > 16} == {}


def test_the_stubs_are_what_the_oldest_tools_make_of_the_proto_files(tmp_path):
    subprocess.run(["make", "-s", "stubs", f"STUBS={tmp_path}"], cwd=ROOT, check=True)

    def stubs(root):
        return {path.name: path.read_text() for path in (root / "embank/v1").glob("*_pb2*")}

    assert stubs(tmp_path)
    assert stubs(tmp_path) == stubs(ROOT / "client")


def test_the_public_names_are_those_that_we_keep():
    import embank_kernels
    import embank_server

    assert embank_server.__all__ == [
        "StoreError",
        "Table",
        "alias",
        "aliases",
        "erase",
        "open",
        "publish",
        "sources",
        "upsert",
    ]
    for package in embank_server, embank_kernels:
        assert all(callable(getattr(package, name)) for name in package.__all__)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("has_rust", [True, False], ids=["with Rust", "without Rust"])
def test_the_package_runs_from_a_wheel_built_from_a_git_url(tmp_path, has_rust):
    env = os.environ | {"EMBANK_NATIVE": "auto"}
    if has_rust:
        tool("cargo")
        env.setdefault("CARGO_TARGET_DIR", str(ROOT / "server/native/target"))  # It saves a minute.
    else:
        folders = env["PATH"].split(os.pathsep)
        env["PATH"] = os.pathsep.join(
            each for each in folders if not shutil.which("rustc", path=each)
        )
    target = tmp_path / "installed"
    install = "-m", "pip", "install", "-q", "--no-deps", "--target", target, f"git+{ROOT.as_uri()}"
    subprocess.run([sys.executable, *install], check=True, env=env)
    script = """if True:
        import embank, embank_kernels, embank_server, numpy
        embank_server.publish("store", {"t": embank_server.Table(numpy.eye(2), format="uint8")})
        print(embank.__file__, embank_kernels.__file__, embank_server.__file__)"""
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}, "text": True}
    files = subprocess.check_output([sys.executable, "-c", script], **outside).split()
    assert [Path(file).parents[1] for file in files] == [target] * 3
    rows = subprocess.check_output(
        [target / "bin/embank-server", "rows", "store", "t", "1"], **outside
    )
    assert rows.startswith("1:")
    assert (target / "embank/py.typed").exists()
    assert (target / f"embank-{__version__}.dist-info").exists()
    assert any(target.glob("embank/bench/_sender*.so")) == has_rust
    shipped = sorted(each.name for each in target.glob("embank/proto/embank/v1/*"))
    assert shipped == sorted(each.name for each in ROOT.glob("proto/embank/v1/*"))
    with serve(tmp_path / "store", env={"PYTHONPATH": str(target)}) as server:
        with Client(server.address) as client:
            assert client.rows("t", [1]).round().tolist() == [[0, 1]]
        assert server.metric("embank_transport", name="native" if has_rust else "grpcio") == 1
    assert server.log().count("the native transport is not built") == (not has_rust)
