"""The README's quick start, and the call with grpcurl, run as written but for the port."""

import base64
import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from embank import Client
from harness.servers import ROOT
from harness.tools import tool
from tests.support.manual import Shell, blocks

QUICK_START = (ROOT / "README.md").read_text("utf-8").partition("## Quick start")[2]
SAVING, SERVING, *CALLING = re.findall(r"```\w+\n(.*?)```", QUICK_START, re.DOTALL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readme")


@pytest.fixture(scope="module")
def address(folder):
    with Shell() as shell:
        with contextlib.chdir(folder):
            exec(SAVING, {})
            shell.run(SERVING)
        yield shell.servers["50051"].address


def test_the_quick_start_prints_what_its_comments_say(address, folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)
    program = "".join(CALLING)
    exec(program.replace("127.0.0.1:50051", address), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print.*  # (.*)", program) != []


def test_the_grpcurl_example(address):
    [script] = blocks("api.md", "sh")
    env = os.environ | {"PATH": f"{Path(tool('grpcurl')).parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["sh", "-ec", script.replace("127.0.0.1:50051", address)]
    reply = json.loads(subprocess.check_output(command, env=env))
    values = np.frombuffer(base64.b64decode(reply["pooled"]["values"]["data"]), np.float32)
    with Client(address) as client:
        np.testing.assert_allclose(values, client.rows("movies", [1, 260]).mean(0), atol=1e-6)
