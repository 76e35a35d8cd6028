import os
import pty
import re
import signal
import socket
import subprocess
import sys

import psutil

from harness.servers import ROOT

DEMO = [sys.executable, "-m", "examples.movielens"]


def test_the_demo_beats_popularity_in_every_format_and_exits(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path), "EMBANK_DEVICE": "cpu"}
    output = subprocess.check_output(DEMO, cwd=ROOT, env=environment, text=True)

    assert len(re.findall(r"\((19|20)\d\d\)", output)) == 5 + 10
    rows = re.findall(r"^ +(\w+) +([\d,]+) +(0\.\d+) ", output, re.MULTILINE)
    sizes, replies = (
        {n: int(size.replace(",", "")) for n, size, _ in r} for r in (rows[:4], rows[4:])
    )
    assert replies["fp32"] == 2 * replies["fp16"] > 2 * replies["uint8"] > 2 * replies["fp8_e4m3"]
    assert sizes["fp32"] > sizes["uint8"] == sizes["fp8_e4m3"] > sizes["uint4"]
    baseline = float(re.search(r"most popular +(0\.\d+)", output)[1])
    assert all(float(recall) > 1.5 * baseline > 0 for _, _, recall in rows)
    assert not list(tmp_path.glob("embank-demo-*"))


def test_on_a_terminal_the_demo_serves_beside_a_taken_port_until_it_is_stopped():
    ours, theirs = pty.openpty()
    with socket.create_server(("127.0.0.1", 0)) as taken, os.fdopen(ours) as terminal:
        command = [*DEMO, "--port", str(taken.getsockname()[1])]
        environment = os.environ | {"TERM": "dumb", "EMBANK_DEVICE": "cpu"}
        with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=theirs) as demo:
            os.close(theirs)
            try:
                suggested = next(line for line in terminal if "embank lookup" in line)
                [server] = psutil.Process(demo.pid).children()
                rows = subprocess.check_output(suggested, shell=True, cwd=ROOT, text=True)
            finally:
                demo.send_signal(signal.SIGTERM)

    assert [line.split()[0] for line in rows.splitlines()] == ["1", "260"]
    assert demo.returncode == 0
    assert not server.is_running()
