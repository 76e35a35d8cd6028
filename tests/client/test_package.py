"""The package as its users get it: its names, its manual, and the oldest libraries it allows."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import embank
from embank_server import Table, publish
from harness.servers import serve

ROOT = Path(__file__).parents[2]
OLDEST = ROOT / ".venv-oldest/bin/python"


def test_the_public_names():
    assert sorted(name for name in dir(embank) if getattr(embank, name).__doc__) == [
        *("AccessDenied", "AsyncClient", "Bag", "Batch", "Client", "DeadlineExceeded"),
        *("EmbankError", "Erasure", "FailedPrecondition", "Feature", "Hashed", "InvalidRequest"),
        *("NotFound", "Overloaded"),
        *(
            "Quantized",
            "Reply",
            "Scores",
            "StringIds",
            "TableInfo",
            "Tls",
            "Unavailable",
            "hash_id",
        ),
    ]
    methods = [
        "close",
        "convert",
        "erase",
        "lookup",
        "pad",
        "rebatch",
        "rows",
        "score",
        "search",
        "sources",
        "tables",
        "upsert",
        "version",
    ]
    for client in embank.Client, embank.AsyncClient:
        assert [name for name in dir(client) if not name.startswith("_")] == methods


def test_the_sdk_leaves_torch_alone_where_it_is_installed():
    code = "from embank import *; import embank.cli.measuring, sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numba", "embank_kernels", "embank_server", "matplotlib"} & set(modules)


def test_the_manual_runs_on_the_oldest_libraries_without_torch(tmp_path):
    rows = np.random.default_rng(0).normal(size=(1030, 64))
    tables = {"movies": Table(rows, keys=range(1030), format="uint8"), "genres": Table(rows[:20])}
    publish(tmp_path / "store", tables)
    manual = (ROOT / "docs/sdk.md").read_text("utf-8")
    examples = re.findall(r"```python\n(.*?)```", manual, re.S)
    commands = re.findall(r"^embank (.*)", manual, re.M)
    commands.append("bench localhost:50051 --stream --duration-s 0.2 --warmup-s 0 --batch-size 1")
    assert len(examples) > 3 and len(commands) > 3
    oldest = (
        "import grpc, importlib.util\n"
        "assert grpc.__version__ == '1.64.1' and not importlib.util.find_spec('torch')\n"
    )
    with serve(tmp_path / "store") as server:
        runs = [["-c", "".join([oldest, *examples])]]
        runs += [["-m", "embank", *command.split()] for command in commands]
        for arguments in runs:
            arguments = [each.replace("localhost:50051", server.address) for each in arguments]
            subprocess.run([OLDEST, *arguments], check=True, cwd=tmp_path)

        plot = [OLDEST, "-m", "embank", "bench", server.address, "--plot", "latency.png"]
        refused = subprocess.run(plot, capture_output=True, text=True, cwd=tmp_path)
    assert refused.returncode == 1
    assert "'plot' extra" in refused.stderr


ON_NUMPY_1 = """
import numpy as np, torch
import embank_kernels as ek, embank_server
from embank import Feature

assert np.__version__ == "1.26.4"
rows = np.float32([[0, 255, 7], [255, 0, 9]])
for dtype in torch.float32, torch.bfloat16:
    codes = ek.quantize_rows(torch.tensor(rows, dtype=dtype), "uint8")
    assert ek.dequantize_rows(codes, "uint8", 3).tolist() == rows.tolist()
embank_server.publish("store", {"t": embank_server.Table(rows, ["a", "b"], format="uint8")})
with embank_server.open("store") as reader:
    reader.lookup([Feature("t")], {"t": [["a"]]}, dtype="fp8_e4m3")
    assert reader.lookup([Feature("t")], {"t": [["a", "b"]]})["t"].tolist() == [[255, 255, 16]]
    assert reader.search("t", query=[0, 0, 1], top_k=1).values.tolist() == [9]
"""


@pytest.mark.slow
def test_the_ops_and_the_engine_run_on_the_oldest_numpy(tmp_path):
    for folder in OLDEST.parents[1].glob("lib/*/site-packages/numpy*"):
        (tmp_path / folder.name).symlink_to(folder)
    subprocess.run([sys.executable, "-c", ON_NUMPY_1], check=True, cwd=tmp_path)
