"""The cluster's run on a faulty network, which checks its own answers."""

import subprocess
import sys

import pytest

from harness.servers import ROOT
from harness.tools import tool


@pytest.mark.slow
def test_no_answer_is_wrong_and_none_fails_while_each_share_can_be_reached():
    tool("minio")
    probe = [tool("unshare"), "--map-root-user", "--net", "ip", "tuntap", "add", "mode", "tun"]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this system allows no network namespace with a TUN device")
    command = [sys.executable, "-m", "tests.server.router.network.cluster"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "none again" in run.stdout
