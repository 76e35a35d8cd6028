"""The README's examples, run as they are written but for the port."""

import base64
import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from embank import Client
from harness.servers import ROOT, serve, wait_until
from harness.tools import tool

BLOCKS = re.findall(r"```\w+\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
SCOPE = {}  # Of the two blocks about a torch model.


def block(start, server=None):
    [found] = [each for each in BLOCKS if each.startswith(start)]
    return found.replace("127.0.0.1:50051", server.address) if server else found


def shell(script, programs, folder):
    env = os.environ | {"PATH": f"{Path(programs).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.check_output(["sh", "-ec", script], cwd=folder, env=env, text=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readme")
    rows = np.random.default_rng(0).standard_normal((4, 8), np.float32)
    for name, array in {"movies": rows, "genres": rows, "movie_ids": [1, 31, 260, 1029]}.items():
        np.save(folder / name, array)
    with contextlib.chdir(folder):
        exec(block("import torch"), SCOPE)
    _, *imports, serving = block("pip install").splitlines()
    shell("\n".join(imports), sys.executable, folder)
    _, _, store, *flags = serving.split()
    with serve(folder / store, *flags) as running:
        shell(block("embank-server import"), sys.executable, folder)
        with Client(running.address) as client:
            wait_until(lambda: "genres" in client.tables())
        yield running


def test_the_grpcurl_example(server, tmp_path):
    reply = json.loads(shell(block("grpcurl", server), tool("grpcurl"), tmp_path))
    values = np.frombuffer(base64.b64decode(reply["pooled"]["values"]["data"]), np.float32)
    with Client(server.address) as client:
        np.testing.assert_allclose(values, client.rows("movies", [1, 260]).mean(0), atol=1e-6)


def test_the_torch_example(server, capsys):
    ids = SCOPE["torch"].tensor([[31, 1029], [260, 7]])
    before = SCOPE["model"](ids).detach()
    exec(block("from embank import Client\n", server), SCOPE)
    assert capsys.readouterr().out == "torch.Size([2, 1])\n"
    np.testing.assert_allclose(SCOPE["model"](ids).detach(), before, atol=0.05)  # uint8 rows.


def test_the_python_example(server, capsys):
    exec(block("from embank import Bag", server), {})
    assert capsys.readouterr().out == "(1, 50, 8) (2, 8)\n(2,)\n"
